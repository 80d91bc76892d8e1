//! The workspaces as one token sees them. To a token that lacks a right which a sandbox needs, that sandbox does not exist.

use std::sync::Arc;

use super::lifecycle::Sandbox;
use super::registry::Registry;
use crate::base::text::list;
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::names::SandboxName;
use crate::protocol::rights::Rights;
use crate::protocol::runner::{Destination, NotCreated, SandboxInfo, SandboxRef};
use crate::runner::role::Role;

#[derive(Clone, Copy)]
pub struct Visible<'a> {
    pub registry: &'a Registry,
    pub rights: Rights,
}

impl Visible<'_> {
    /// The answer holds until the next `await`.
    pub fn get(&self, wanted: &SandboxRef) -> Result<Arc<Sandbox>> {
        match (self.registry.get(wanted), wanted) {
            (Ok(sandbox), _) if self.has(&sandbox) => Ok(sandbox),
            (_, SandboxRef::Id(_)) => Err(Error::not_found("The sandbox has been deleted meanwhile.")),
            (_, SandboxRef::Name(name)) => {
                if let Some(failed) = self.not_created().into_iter().find(|failed| failed.name == *name) {
                    return Err(Error::not_found(format!("There is no sandbox `{name}`. {}", failed.reason)));
                }
                let all = self.registry.all().into_iter();
                let listed = all.filter(|(_, sandbox)| !sandbox.is_throwaway() && self.has(sandbox));
                let listed = list(listed.map(|(name, _)| name.to_string()));
                let reason = format!("There is no sandbox `{name}`. The sandboxes are: {listed}.");
                Err(Error::not_found(reason).hint(Hint::CreateSandbox))
            }
        }
    }

    pub fn workspace(&self, wanted: &Destination) -> Result<Arc<Sandbox>> {
        match wanted {
            Destination::Sandbox(sandbox) => self.get(sandbox),
            Destination::Host => self.check(&self.registry.host).map(|()| self.registry.host.clone()),
        }
    }

    pub fn check(&self, sandbox: &Sandbox) -> Result<()> {
        match &sandbox.role {
            _ if self.has(sandbox) => Ok(()),
            Role::Client(name) => Err(Error::not_found(format!("There is no sandbox `{name}`."))),
            Role::Host | Role::Installer => Err(Error::invalid(format!(
                "The host workspace needs the scopes {}, since it has repositories, and this token lacks one. Work in a \
                 sandbox. The owner can grant the scope by connecting again, or set agent.repositories = [].",
                sandbox.needs().names().join(" and ")
            ))),
        }
    }

    /// Fails if a sandbox that the token does not see has this name.
    pub fn check_name(&self, name: &SandboxName) -> Result<()> {
        if self.registry.get(&SandboxRef::Name(name.clone())).is_ok_and(|sandbox| !self.has(&sandbox)) {
            return Err(Error::invalid(format!(
                "The name {name} is taken by a sandbox that this token cannot use. Choose another."
            )));
        }
        Ok(())
    }

    pub fn has(&self, sandbox: &Sandbox) -> bool {
        self.admits(sandbox.needs())
    }

    pub fn filter(&self, mut all: Vec<SandboxInfo>) -> Vec<SandboxInfo> {
        all.retain(|info| self.admits(info.spec.as_ref().map_or(Rights::ALL, |spec| spec.needs)));
        all
    }

    pub fn not_created(&self) -> Vec<NotCreated> {
        let all = self.registry.not_created().into_iter();
        let visible = all.filter(|failed| self.admits(failed.needs.unwrap_or_default()));
        visible.map(|failed| NotCreated { needs: None, ..failed }).collect()
    }

    fn admits(&self, needs: Rights) -> bool {
        self.rights.covers(needs) || self.registry.settings().admits(self.rights, needs)
    }
}

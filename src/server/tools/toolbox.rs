//! Which tools there are, and who may see each.

use std::sync::Arc;

use futures_util::future::join_all;

use super::sandbox::{browse, create, manage, run_code, snapshots, templates, update};
use super::tool::{Entry, Tool};
use super::{copy, files, gateway, git, github, share, shell};
use crate::base::text::{list, one_line};
use crate::protocol::error::{Error, Kind};
use crate::server::config::Config;
use crate::server::gate_client::Gateway;
use crate::server::oauth::scope::{Scope, Scopes};

pub struct Toolbox {
    /// All but the owner's own actions, which production can change at any time.
    pub fixed: Vec<Arc<Entry>>,
    gateways: Vec<Arc<Gateway>>,
}

/// A call that was turned away before it acted.
pub enum Refusal {
    UnknownTool(String),
    Scope(Scope),
    Other(Error),
}

impl Toolbox {
    pub fn new(config: &Config, gateways: Vec<Arc<Gateway>>) -> Self {
        let placeholders = &[
            ("max_wait_seconds", config.limits.max_wait_seconds.0.to_string()),
            ("auto_stop_minutes", config.sandboxes.auto_stop_minutes.0.to_string()),
            ("image_use", if config.sandboxes.kubernetes.is_some() { "To work in" } else { "To be root in" }.into()),
            ("templates", templates::names(config)),
            ("repositories", list(config.github.repos.keys().take(20).map(|name| &name.0))),
        ];
        let mut tools = vec![
            Entry::of::<shell::RunCommand>(placeholders),
            Entry::of::<shell::ReadJob>(placeholders),
            Entry::of::<shell::ControlJob>(placeholders),
            Entry::of::<files::ReadFile>(placeholders),
            Entry::of::<files::WriteFile>(placeholders),
            Entry::of::<files::EditFile>(placeholders),
            Entry::of::<files::ListDirectory>(placeholders),
            Entry::of::<copy::CopyFiles>(placeholders),
            Entry::of::<create::SandboxCreate>(placeholders),
            Entry::of::<update::SandboxUpdate>(placeholders),
            Entry::of::<manage::SandboxList>(placeholders),
            Entry::of::<manage::SandboxStatus>(placeholders),
            Entry::of::<manage::SandboxStop>(placeholders),
            Entry::of::<snapshots::SandboxSnapshot>(placeholders),
            Entry::of::<snapshots::SandboxRestore>(placeholders),
            Entry::of::<browse::SandboxBrowse>(placeholders),
            Entry::of::<run_code::RunCode>(placeholders),
            Entry::of::<share::Share>(placeholders),
        ];
        if config.has_repositories() {
            tools.push(Entry::of::<git::GitRepositories>(placeholders));
        }
        if !config.github.repos.is_empty() {
            tools.extend([
                Entry::of::<github::read_file::ReadGithubFile>(placeholders),
                Entry::of::<github::checkout::CheckoutGithubRepo>(placeholders),
                Entry::of::<github::commit::CommitAndPushToGithub>(placeholders),
                Entry::of::<github::read_pull_request::ReadGithubPullRequest>(placeholders),
                Entry::of::<github::write_pull_request::WriteGithubPullRequest>(placeholders),
            ]);
        }
        tools.extend(gateways.iter().flat_map(gateway::standard));
        Self { fixed: tools.into_iter().map(Arc::new).collect(), gateways }
    }

    /// The tools that these scopes cover, in a stable order.
    pub async fn list(&self, scopes: Scopes) -> Vec<Arc<Entry>> {
        let mut tools = self.fixed.clone();
        // It serves a resource and a route, and would only lengthen the list.
        tools.retain(|tool| tool.name != manage::SandboxStatus::NAME);
        if scopes.allows(Scope::ProdRead) {
            let actions = join_all(self.gateways.iter().map(gateway::actions)).await;
            tools.extend(actions.into_iter().flat_map(|actions| actions.tools).map(Arc::new));
        }
        tools.retain(|tool| scopes.allows(tool.scope));
        tools
    }

    /// Looks without asking production.
    pub fn find_fixed(&self, name: &str) -> Option<Arc<Entry>> {
        self.fixed.iter().find(|tool| tool.name == name).cloned()
    }

    pub async fn find(&self, name: &str, scopes: Scopes) -> Result<Arc<Entry>, Refusal> {
        if let Some(tool) = self.find_fixed(name) {
            return Ok(tool);
        }
        let unknown = || Refusal::UnknownTool(one_line(name, 64));
        let (prefix, _) = name.split_once("_action_").ok_or_else(unknown)?;
        let gateway = self.gateways.iter().find(|gateway| gateway.name == prefix).ok_or_else(unknown)?;
        if !scopes.allows(Scope::ProdRead) {
            return Err(Refusal::Scope(Scope::ProdRead));
        }
        let actions = Box::pin(gateway::actions(gateway)).await;
        // The gate knows no scopes, and an action may have stopped being read-only.
        if !actions.are_current && !scopes.allows(Scope::ProdWrite) {
            let reason = format!("Production does not answer, so nothing was sent. {prefix}_status says why.");
            return Err(Refusal::Other(Error::unavailable(reason)));
        }
        actions.tools.into_iter().find(|tool| tool.name == name).map(Arc::new).ok_or_else(unknown)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl Refusal {
    pub fn error(&self) -> Error {
        match self {
            Self::UnknownTool(name) => {
                Error::new(Kind::NotFound, format!("There is no tool `{name}`. List the tools again."))
            }
            Self::Scope(scope) => Error::invalid(format!(
                "This call needs the scope `{}`, which this token lacks. The owner can grant it by connecting again.",
                scope.name()
            )),
            Self::Other(error) => error.clone(),
        }
    }
}

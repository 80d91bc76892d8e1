//! Connects the features that must meet. One of them offers a trait, and this gives it the other.

use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use axum::http::Extensions;

use crate::base::time::Time;
use crate::protocol::error::Result;
use crate::protocol::names::SandboxName;
use crate::server::git::state::Git;
use crate::server::links::state::Links;
use crate::server::links::table::{self, Link, Target};
use crate::server::names::Workspace;
use crate::server::oauth::grant::Caller;
use crate::server::sandboxes::state::{OtherFeatures, Sandboxes};
use crate::server::workspaces::state::Workspaces;

pub fn wire(workspaces: &Workspaces, states: &Extensions) -> anyhow::Result<()> {
    let git = state::<Git>(states)?;
    let links = state::<Links>(states)?;
    workspaces.git.get_or_init(|| git.clone());
    state::<Sandboxes>(states)?.others.get_or_init(|| Box::new(ForSandboxes { links, git }));
    Ok(())
}

/// The state that a feature has left in `Parts::states`.
pub fn state<T: Send + Sync + 'static>(states: &Extensions) -> anyhow::Result<Arc<T>> {
    states.get().cloned().with_context(|| format!("no feature has started {}", std::any::type_name::<T>()))
}

struct ForSandboxes {
    links: Arc<Links>,
    git: Arc<Git>,
}

#[async_trait]
impl OtherFeatures for ForSandboxes {
    async fn link_to_file(
        &self,
        caller: &Caller,
        workspace: &Workspace,
        path: String,
        expires: Time,
    ) -> Result<String> {
        let link = Link::new(caller, workspace.clone(), Target::Download(path));
        Ok(self.links.create(link, expires).await?.url)
    }

    async fn forget_links(&self, sandbox: &SandboxName) -> Result<()> {
        table::forget(&self.links.workspaces.services.store, sandbox).await
    }

    fn find_repository(&self, name: &str) -> Result<String> {
        Ok(self.git.repositories.find(name)?.name.clone())
    }
}

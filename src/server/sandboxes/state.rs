//! The state of the sandboxes' tools, and what they need of other features.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;

use super::images::Images;
use super::settings::Settings;
use crate::base::time::Time;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;
use crate::server::limits::throttle::Throttle;
use crate::server::names::Workspace;
use crate::server::oauth::grant::Caller;
use crate::server::workspaces::runner::client::Runner;
use crate::server::workspaces::state::{HasRunner, Workspaces};

pub struct Sandboxes {
    pub workspaces: Arc<Workspaces>,
    pub settings: Arc<Settings>,
    pub images: Arc<Images>,
    /// Each client's new sandboxes an hour.
    pub creations: Throttle,
    pub others: OnceLock<Box<dyn OtherFeatures>>,
}

#[async_trait]
pub trait OtherFeatures: Send + Sync {
    /// Returns the URL of a new link that downloads a file.
    async fn link_to_file(&self, caller: &Caller, workspace: &Workspace, path: String, expires: Time)
    -> Result<String>;

    /// Ends a sandbox's links, so that none leads into a later sandbox of the same name.
    async fn forget_links(&self, sandbox: &SandboxName) -> Result<()>;

    /// The listed name of the git repository that `name` means.
    fn find_repository(&self, name: &str) -> Result<String>;
}

impl Sandboxes {
    pub fn others(&self) -> Result<&dyn OtherFeatures> {
        self.others.get().map(Box::as_ref).ok_or_else(|| Error::internal("The server has not started yet."))
    }
}

impl HasRunner for Sandboxes {
    fn runner(&self) -> &Runner {
        &self.workspaces.runner
    }
}

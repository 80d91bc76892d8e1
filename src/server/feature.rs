//! How a feature is declared. `app/features.rs` lists them.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;

use crate::server::checkup::Report;
use crate::server::checkup::client::TestClient;
use crate::server::config::Config;
use crate::server::parts::Parts;
use crate::server::store::Store;
use crate::server::workspaces;
use crate::server::workspaces::runner::client::Runner;
use crate::server::workspaces::settings::Setup;
use crate::server::workspaces::state::Workspaces;

/// Implemented by the struct of a feature's settings, whose fields are its top-level keys in the configuration file.
/// That struct must let other keys pass, so it has `#[serde(default)]` but not `deny_unknown_fields`.
#[async_trait(?Send)]
pub trait Feature {
    /// Opens its state, and adds its tools, events, routes and tasks. A feature that is not configured starts too, so
    /// that the trail's old records can be shown.
    async fn start(self: Arc<Self>, workspaces: &Arc<Workspaces>, parts: &mut Parts) -> anyhow::Result<()>;

    /// The settings that name a file or a directory. They are taken as relative to the configuration file.
    fn paths(&mut self) -> Vec<&mut PathBuf> {
        Vec::new()
    }

    /// Checks the settings, without opening any file.
    fn check(&self, _: &workspaces::settings::Settings) -> anyhow::Result<()> {
        Ok(())
    }

    /// Adds the files that the agent must not read, and what the runner has to know.
    fn set_up(&self, _: &Config, _: &mut Setup) {}

    /// Reads the files that the settings name, for `check-config`.
    async fn check_files(&self, _: &Setup) -> anyhow::Result<()> {
        Ok(())
    }

    /// `doctor`'s checks that call tools of the running server.
    async fn try_out(&self, _: &TestClient, _: &mut Report) {}

    /// `doctor`'s other checks.
    async fn examine(self: Arc<Self>, _: &Installation, _: &mut Report) -> anyhow::Result<()> {
        Ok(())
    }
}

/// What `doctor` examines.
pub struct Installation {
    pub config: Config,
    pub setup: Arc<Setup>,
    pub store: Store,
    /// There is a runner only if the server runs, since `doctor` must not start one.
    pub runner: Option<Runner>,
}

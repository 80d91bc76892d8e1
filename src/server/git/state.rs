//! The state of git's tools, and of its service for jobs.

use std::sync::Arc;

use super::github::GitHub;
use super::repository::{Repositories, Tickets};
use crate::server::services::Services;
use crate::server::workspaces::runner::client::Runner;
use crate::server::workspaces::state::{HasRunner, Workspaces};

pub struct Git {
    pub services: Arc<Services>,
    pub workspaces: Arc<Workspaces>,
    pub repositories: Repositories,
    pub tickets: Tickets,
    pub github: GitHub,
}

impl Git {
    pub fn host_has(&self, repository: &str) -> bool {
        self.workspaces.setup.settings.agent.has_repository(repository)
    }
}

impl HasRunner for Git {
    fn runner(&self) -> &Runner {
        &self.workspaces.runner
    }
}

//! What the tools of every feature need of the workspaces.

use std::sync::{Arc, OnceLock};

use super::run_time::RunTime;
use super::runner::client::Runner;
use super::runner::isolation::check_isolation;
use super::settings::Setup;
use crate::protocol::error::Result;
use crate::protocol::git::GitRoute;
use crate::protocol::request::Request;
use crate::protocol::runner::{Destination, Hello};
use crate::protocol::worker::Work;
use crate::server::call::context::Context;
use crate::server::limits::deadline::Deadline;
use crate::server::names::JobName;
use crate::server::oauth::grant::Caller;
use crate::server::services::{Services, Transport};

pub struct Workspaces {
    pub services: Arc<Services>,
    pub setup: Arc<Setup>,
    pub runner: Arc<Runner>,
    pub run_time: RunTime,
    pub git: OnceLock<Arc<dyn GitAccess>>,
}

/// Gives jobs their way to git repositories.
pub trait GitAccess: Send + Sync {
    fn route(&self, caller: &Caller, job: &JobName) -> Option<GitRoute>;

    /// Advises a job that has failed with this output. `given` are the repositories of its sandbox, if it ran in one.
    fn advice(&self, caller: &Caller, output: &str, given: Option<&[String]>) -> Option<String>;
}

/// The state of a feature whose tools act in workspaces. It gives their context the methods below.
pub trait HasRunner {
    fn runner(&self) -> &Runner;
}

impl HasRunner for Workspaces {
    fn runner(&self) -> &Runner {
        &self.runner
    }
}

impl<F: HasRunner> Context<F> {
    /// The runner as the caller sees it.
    pub fn runner(&self) -> Runner {
        self.feature.runner().on_behalf(self.caller.scopes)
    }

    pub async fn work<W: Work>(&self, to: impl Into<Destination>, work: &W) -> Result<W::Reply> {
        self.runner().work(to, work, self.deadline).await
    }

    pub async fn ask_runner<R: Request>(&self, request: &R) -> Result<R::Reply> {
        self.runner().ask(request, self.deadline).await
    }
}

impl Workspaces {
    /// Starts the runner, or connects to it, and proves that the agent cannot reach the server's files.
    pub async fn prove_isolation(&self) -> anyhow::Result<()> {
        if self.setup.host_pod.is_some() {
            // None of the agent's code runs here, and the server must start while the cluster is down.
            return self.runner.session().await.map(drop);
        }
        if self.setup.settings.no_isolation {
            tracing::warn!(
                "--no-isolation: the agent can read and change all that its user can. \
                 Unless the server was started as root, that includes the tokens, the password, \
                 the gateway key and the configuration, so scopes and the audit trail bind nobody."
            );
            return self.runner.session().await.map(drop);
        }
        check_isolation(&self.runner, &self.setup).await
    }

    /// Whether this is `stdio`, and the HTTP server runs too. That is so if the runner has it for its owner.
    pub async fn is_beside_server(&self) -> bool {
        self.services.transport == Transport::Stdio
            && self.runner.ask(&Hello, Deadline::usual()).await.is_ok_and(|runner| runner.has_owner)
    }

    pub fn git_route(&self, caller: &Caller, job: &JobName) -> Option<GitRoute> {
        self.git.get()?.route(caller, job)
    }
}

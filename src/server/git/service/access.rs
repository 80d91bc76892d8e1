//! Whether a job may use a repository. It is decided at each request, and again for as long as that lasts.

use std::sync::Arc;
use std::time::Duration;

use super::route::not_on_host;
use crate::base::time::{now, now_ms};
use crate::protocol::error::{Error, Result};
use crate::protocol::runner::GitOrigin;
use crate::protocol::worker::IsRunning;
use crate::server::audit::STRANGER;
use crate::server::call::events::record_intent;
use crate::server::git::events::{Attempt, GitOperation, GitRefused, Operation};
use crate::server::git::repository::{Repository, Ticket};
use crate::server::git::state::Git;
use crate::server::limits::deadline::Deadline;
use crate::server::names::{JobName, Workspace};
use crate::server::oauth::grant::scopes_in_force;
use crate::server::oauth::scope::Scope;

/// Another process can revoke a client or pause the server, so a transfer has to look.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// One job's access to one repository.
#[derive(Clone)]
pub struct Access {
    pub git: Arc<Git>,
    pub repository: Arc<Repository>,
    pub ticket: Ticket,
    job: JobName,
    /// Only the ticket grants this access, and so it is for reading alone.
    is_lent: bool,
}

impl Access {
    pub async fn of(git: &Arc<Git>, origin: &GitOrigin, ticket: &str, repository: &Arc<Repository>) -> Result<Self> {
        let ticket = git.tickets.verify(ticket);
        let client = ticket.as_ref().map_or(STRANGER.into(), |ticket| ticket.client.clone());
        let job = ticket.as_ref().map(|ticket| ticket.job.clone());
        let admitted = async {
            let access = Self::for_origin(git, origin, ticket, repository)?;
            access.check().await.map(|()| access)
        };
        let admitted = admitted.await;
        if let Err(error) = &admitted {
            let attempt = Attempt { operation: None, repository: repository.name.clone(), job };
            git.services.audit.note_limited(&client, &GitRefused { git: attempt, reason: error.message.clone() }).await;
        }
        admitted
    }

    fn for_origin(
        git: &Arc<Git>,
        origin: &GitOrigin,
        ticket: Option<Ticket>,
        repository: &Arc<Repository>,
    ) -> Result<Self> {
        let (workspace, is_given) = match origin {
            GitOrigin::Host if git.host_has(&repository.name) => (Workspace::Host, true),
            GitOrigin::Host => return Err(Error::invalid(not_on_host(&repository.name))),
            GitOrigin::Sandbox { name, repositories } => {
                (Workspace::Sandbox(name.clone()), repositories.contains(&repository.name))
            }
        };
        let job = ticket.as_ref().and_then(|ticket| JobName::parse(&ticket.job).ok());
        let (ticket, job) = ticket.zip(job).filter(|(_, job)| job.workspace == workspace).ok_or_else(|| {
            Error::invalid(
                "This request is from no job of this workspace that may use git. \
                 Use the repository's real URL, and leave the job's GIT_CONFIG_* variables as they are.",
            )
        })?;
        if !is_given && ticket.lent.as_ref() != Some(&repository.name) {
            return Err(not_given(repository));
        }
        Ok(Self { git: git.clone(), repository: repository.clone(), ticket, job, is_lent: !is_given })
    }

    /// Fails if the server is paused, the client has lost its scope or its run time, or the job has ended.
    pub async fn check(&self) -> Result<()> {
        let Self { git, ticket, job, .. } = self;
        git.services.check_not_paused()?;
        if let Some(grant) = ticket.grant {
            let scopes = git.services.store.read(|db| scopes_in_force(db, grant, now()));
            if git.services.store.is_being_revoked(&ticket.client)
                || !scopes.is_ok_and(|scopes| scopes.allows(Scope::Git))
            {
                return Err(Error::invalid(
                    "The access of the client that started this job was revoked, or has expired.",
                ));
            }
        }
        git.workspaces.run_time.check(&ticket.client, now_ms())?;
        if !git.workspaces.runner.work(&job.workspace, &IsRunning(job.id), Deadline::usual()).await? {
            return Err(Error::invalid(format!(
                "The job {job} has ended, and its right to use git with it. \
                 Run git in the foreground: a long command becomes a job by itself."
            )));
        }
        Ok(())
    }

    pub fn check_may_write(&self) -> Result<()> {
        if self.is_lent { Err(not_given(&self.repository)) } else { self.repository.rules.check_is_writable() }
    }

    /// Completes once [`Self::check`] fails.
    pub async fn revoked(&self) {
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            if self.check().await.is_err() {
                return;
            }
        }
    }

    /// Takes one call from the client's quota.
    pub async fn take_quota(&self, operation: Operation) -> Result<()> {
        let spent = self.git.services.take_call(&self.ticket.client);
        if let Err(error) = &spent {
            let attempt = Attempt {
                operation: Some(operation),
                repository: self.repository.name.clone(),
                job: Some(self.ticket.job.clone()),
            };
            let refused = GitRefused { git: attempt, reason: error.message.clone() };
            self.git.services.audit.note_limited(&self.ticket.client, &refused).await;
        }
        spent
    }

    /// Writes to the audit trail. If that fails, the operation must not go on.
    pub async fn record(&self, event: GitOperation) -> Result<()> {
        record_intent(&self.git.services, &self.ticket.client, &event, None).await.map(drop)
    }

    /// What the trail has of every operation.
    pub fn event(&self, operation: Operation) -> GitOperation {
        GitOperation::new(operation, &self.repository.name, Some(&self.ticket.job))
    }
}

fn not_given(repository: &Repository) -> Error {
    let name = &repository.name;
    Error::invalid(format!("This sandbox was not given {name}. sandbox_update can give it, in repositories."))
}

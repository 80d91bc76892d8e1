//! Whether a job may use a repository. It is decided at each request, and again for as long as that lasts.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::base::json::with;
use crate::base::time::now;
use crate::protocol::error::{Error, Result};
use crate::protocol::runner::GitOrigin;
use crate::protocol::worker::IsRunning;
use crate::server::deadline::Deadline;
use crate::server::git::{Repository, Ticket};
use crate::server::oauth::grant::scopes_in_force;
use crate::server::oauth::scope::Scope;
use crate::server::services::Services;
use crate::server::workspace::{JobName, Workspace};

/// Another process can revoke a client or pause the server, so a transfer has to look.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// How many items of a list the audit trail keeps. For a longer list, it keeps the length too.
const MAX_RECORDED: usize = 50;

/// One job's access to one repository.
#[derive(Clone)]
pub struct Access {
    pub services: Arc<Services>,
    pub repository: Arc<Repository>,
    pub ticket: Ticket,
    job: JobName,
    /// Only the ticket grants it, and so it is for reading alone.
    is_lent: bool,
}

impl Access {
    pub async fn of(
        services: &Arc<Services>,
        origin: &GitOrigin,
        ticket: &str,
        repository: &Arc<Repository>,
    ) -> Result<Self> {
        let ticket = services.tickets.verify(ticket);
        let client = ticket.as_ref().map_or("-".into(), |ticket| ticket.client.clone());
        let job = ticket.as_ref().map(|ticket| ticket.job.clone());
        let admitted = async {
            let access = Self::for_origin(services, origin, ticket, repository)?;
            access.check().await.map(|()| access)
        };
        let admitted = admitted.await;
        if let Err(error) = &admitted {
            let detail = json!({ "git": { "repository": repository.name, "job": job }, "reason": error.message });
            services.audit.refusal(&client, detail).await;
        }
        admitted
    }

    fn for_origin(
        services: &Arc<Services>,
        origin: &GitOrigin,
        ticket: Option<Ticket>,
        repository: &Arc<Repository>,
    ) -> Result<Self> {
        let (workspace, is_given) = match origin {
            GitOrigin::Host => (Workspace::Host, true),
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
        Ok(Self { services: services.clone(), repository: repository.clone(), ticket, job, is_lent: !is_given })
    }

    /// Fails if the server is paused, the client has lost its scope or its run time, or the job has ended.
    pub async fn check(&self) -> Result<()> {
        let Self { services, ticket, job, .. } = self;
        services.check_not_paused()?;
        if let Some(grant) = ticket.grant {
            let scopes = services.store.read(|db| scopes_in_force(db, grant, now()));
            if services.store.is_being_revoked(&ticket.client) || !scopes.is_ok_and(|scopes| scopes.allows(Scope::Git))
            {
                return Err(Error::invalid(
                    "The access of the client that started this job was revoked, or has expired.",
                ));
            }
        }
        services.check_run_time(&ticket.client)?;
        if !services.runner.work(&job.workspace, &IsRunning(job.id), Deadline::usual()).await? {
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
    pub async fn take_quota(&self, operation: &str) -> Result<()> {
        let spent = self.services.take_call(&self.ticket.client);
        if let Err(error) = &spent {
            let detail = json!({ "git": self.detail(operation, json!({})), "reason": error.message });
            self.services.audit.refusal(&self.ticket.client, detail).await;
        }
        spent
    }

    /// Writes to the audit trail. If that fails, the operation must not go on.
    pub async fn record(&self, operation: &str, more: Value) -> Result<()> {
        self.services.record(&self.ticket.client, "git", self.detail(operation, more), None).await.map(drop)
    }

    /// What the trail has of an operation.
    pub fn detail(&self, operation: &str, more: Value) -> Value {
        with(json!({ "operation": operation, "repository": self.repository.name, "job": self.ticket.job }), more)
    }
}

/// A list for the audit trail, under this name.
pub fn audit_list(name: &str, items: &[impl serde::Serialize]) -> Value {
    let count = (items.len() > MAX_RECORDED).then_some(items.len());
    let kept: Vec<_> = items.iter().take(MAX_RECORDED).collect();
    with(json!({ name: kept }), json!({ format!("{name}_in_all"): count }))
}

fn not_given(repository: &Repository) -> Error {
    let name = &repository.name;
    Error::invalid(format!("This sandbox was not given {name}. sandbox_update can give it, in repositories."))
}

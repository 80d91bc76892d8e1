//! What a tool runs with.

use std::sync::Arc;
use std::time::Duration;

use crate::server::audit::job_facts::JobStatus;
use crate::server::audit::jobs::Job;
use crate::server::limits::deadline::Deadline;
use crate::server::names::JobName;
use crate::server::oauth::grant::Caller;
use crate::server::services::Services;

/// What is left of a call's time after its longest wait, for the reply to be made.
const MARGIN: Duration = Duration::from_secs(3);

pub struct Context<F> {
    /// The state of the tool's own feature.
    pub feature: Arc<F>,
    pub services: Arc<Services>,
    pub caller: Caller,
    /// The deadline of the whole call, whatever steps it takes.
    pub deadline: Deadline,
    /// The number of its record in the audit trail, if it has one.
    pub call: Option<i64>,
}

impl<F> Context<F> {
    /// The context of the same call, for another feature's code.
    pub fn with<G>(&self, feature: Arc<G>) -> Context<G> {
        Context {
            feature,
            services: self.services.clone(),
            caller: self.caller.clone(),
            deadline: self.deadline,
            call: self.call,
        }
    }

    /// Names the job that this call starts in a workspace, so that the owner's pages have it from now on.
    pub fn starts_job(&self, name: &JobName) {
        if let Some(job) = self.job(name.to_string()) {
            self.services.jobs.add(job);
        }
    }

    /// The job table's row for a job that this call starts. A call without a record has none.
    pub fn job(&self, name: String) -> Option<Job> {
        Some(Job {
            call: self.call?,
            name,
            gateway: None,
            client: self.caller.client.clone(),
            status: JobStatus::Running,
        })
    }

    /// How long to wait for a job. A longer wait than the owner's limit or the deadline allows is shortened.
    pub fn wait(&self, seconds: Option<f64>) -> Duration {
        let max = self.services.config.limits.max_wait_seconds.0 as f64;
        let wanted = Duration::from_secs_f64(seconds.unwrap_or(max).min(max));
        wanted.min(self.deadline.remaining().saturating_sub(MARGIN))
    }
}

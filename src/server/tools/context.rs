//! What a tool runs with.

use std::sync::Arc;
use std::time::Duration;

use crate::protocol::error::Result;
use crate::protocol::gate::JobReport;
use crate::protocol::request::Request;
use crate::protocol::runner::Destination;
use crate::protocol::worker::Work;
use crate::server::deadline::Deadline;
use crate::server::job_table::{Job, RUNNING};
use crate::server::job_watch;
use crate::server::oauth::grant::Caller;
use crate::server::services::Services;

/// What is left of a call's time after its longest wait, for the reply to be made.
const MARGIN: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Context {
    pub services: Arc<Services>,
    pub caller: Caller,
    /// For the whole call, whatever steps it takes.
    pub deadline: Deadline,
    /// The number of its record in the audit trail, if it has one.
    pub call: Option<i64>,
}

impl Context {
    pub async fn work<W: Work>(&self, to: impl Into<Destination>, work: &W) -> Result<W::Reply> {
        self.services.runner.work(to, work, self.deadline).await
    }

    pub async fn ask_runner<R: Request>(&self, request: &R) -> Result<R::Reply> {
        self.services.runner.ask(request, self.deadline).await
    }

    /// Names the job that this call starts, so that the owner's pages have it from now on.
    pub fn starts_job(&self, name: &impl ToString) {
        self.job(name.to_string(), None).into_iter().for_each(|job| self.services.jobs.add(job));
    }

    pub async fn started_on(&self, gateway: &str, report: &JobReport) {
        if let Some(job) = self.job(report.job.clone(), Some(gateway.into())) {
            job_watch::started_on_production(&self.services, job, report).await;
        }
    }

    fn job(&self, name: String, gateway: Option<String>) -> Option<Job> {
        Some(Job { call: self.call?, name, gateway, client: self.caller.client.clone(), status: RUNNING.into() })
    }

    /// How long to wait for a job. A longer wait than the owner's limit or the deadline allows is shortened.
    pub fn wait(&self, seconds: Option<f64>) -> Duration {
        let max = self.services.config.limits.max_wait_seconds.0 as f64;
        let wanted = Duration::from_secs_f64(seconds.unwrap_or(max).min(max));
        wanted.min(self.deadline.remaining().saturating_sub(MARGIN))
    }
}

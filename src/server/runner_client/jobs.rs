//! The jobs of many workspaces at once.

use std::time::Duration;

use futures_util::future::join_all;

use super::client::Runner;
use crate::protocol::error::Result;
use crate::protocol::runner::List;
use crate::protocol::worker::{JobSummary, ListJobs};
use crate::server::deadline::Deadline;
use crate::server::workspace::{JobName, Workspace};

/// One workspace that does not answer must not hide the others.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct AllJobs {
    pub jobs: Vec<(JobName, JobSummary)>,
    /// Those that did not answer, and so may have any job.
    pub silent: Vec<Workspace>,
}

/// Those of the running sandboxes, and of the host if that is wanted.
pub async fn all_jobs(runner: &Runner, with_host: bool, deadline: Deadline) -> Result<AllJobs> {
    let running = runner.ask(&List, deadline).await?.into_iter().filter(|info| info.is_running());
    let workspaces: Vec<Workspace> = with_host
        .then_some(Workspace::Host)
        .into_iter()
        .chain(running.map(|info| Workspace::Sandbox(info.name)))
        .collect();
    let deadline = deadline.within(LIST_TIMEOUT);
    let lists = join_all(workspaces.iter().map(|workspace| runner.work(workspace, &ListJobs, deadline))).await;
    let mut all = AllJobs::default();
    for (workspace, list) in workspaces.into_iter().zip(lists) {
        match list {
            Ok(jobs) => all.jobs.extend(jobs.into_iter().map(|job| (workspace.job(job.job), job))),
            Err(_) => all.silent.push(workspace),
        }
    }
    Ok(all)
}

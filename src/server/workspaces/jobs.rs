//! The jobs of many workspaces at once.

use std::time::Duration;

use futures_util::future::join_all;

use super::runner::client::Runner;
use crate::protocol::error::Result;
use crate::protocol::names::SandboxName;
use crate::protocol::runner::{List, State};
use crate::protocol::worker::{JobSummary, ListJobs};
use crate::server::limits::deadline::Deadline;
use crate::server::names::{JobName, Workspace};

/// One workspace that does not answer must not hide the others.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);
/// A stopped sandbox needs a worker to list its jobs, so only the most recently used are asked.
const MAX_STOPPED: usize = 8;
const EVERY_JOB: ListJobs = ListJobs { max_finished: usize::MAX, even_if_stopped: true };

#[derive(Default)]
pub struct AllJobs {
    pub jobs: Vec<(JobName, JobSummary)>,
    /// The workspaces that did not answer, and so may have any job.
    pub silent: Vec<Workspace>,
    /// The stopped sandboxes that were left out.
    pub not_asked: Vec<SandboxName>,
}

/// The jobs that have a process: those of the running sandboxes, and of the host.
pub async fn live_jobs(runner: &Runner, deadline: Deadline) -> Result<AllJobs> {
    let running = runner.ask(&List, deadline).await?.into_iter().filter(|info| info.is_running());
    let workspaces = [Workspace::Host].into_iter().chain(running.map(|info| Workspace::Sandbox(info.name)));
    Ok(ask(runner, workspaces.collect(), &ListJobs::default(), deadline).await)
}

/// Finished jobs too, and those of the stopped sandboxes that were used last.
pub async fn all_jobs(runner: &Runner, with_host: bool, deadline: Deadline) -> Result<AllJobs> {
    let mut sandboxes = runner.ask(&List, deadline).await?;
    sandboxes.sort_by_key(|info| std::cmp::Reverse(info.last_use));
    let mut workspaces: Vec<Workspace> = with_host.then_some(Workspace::Host).into_iter().collect();
    let mut stopped = 0;
    let mut not_asked = Vec::new();
    for info in sandboxes {
        let is_stopped = info.state == State::Stopped && !info.is_throwaway();
        // A pod takes seconds to start.
        let is_borrowed = is_stopped && !info.is_pod() && stopped < MAX_STOPPED;
        stopped += usize::from(is_borrowed);
        if info.is_running() || is_borrowed {
            workspaces.push(Workspace::Sandbox(info.name));
        } else if is_stopped {
            not_asked.push(info.name);
        }
    }
    Ok(AllJobs { not_asked, ..ask(runner, workspaces, &EVERY_JOB, deadline).await })
}

/// Every job of one workspace, which stays stopped if it is.
pub async fn jobs_of(runner: &Runner, workspace: &Workspace, deadline: Deadline) -> Result<AllJobs> {
    let jobs = runner.work(workspace, &EVERY_JOB, deadline).await?;
    Ok(AllJobs { jobs: jobs.into_iter().map(|job| (workspace.job(job.job), job)).collect(), ..AllJobs::default() })
}

async fn ask(runner: &Runner, workspaces: Vec<Workspace>, list: &ListJobs, deadline: Deadline) -> AllJobs {
    let deadline = deadline.within(LIST_TIMEOUT);
    let lists = join_all(workspaces.iter().map(|workspace| runner.work(workspace, list, deadline))).await;
    let mut all = AllJobs::default();
    for (workspace, list) in workspaces.into_iter().zip(lists) {
        match list {
            Ok(jobs) => all.jobs.extend(jobs.into_iter().map(|job| (workspace.job(job.job), job))),
            Err(_) => all.silent.push(workspace),
        }
    }
    all
}

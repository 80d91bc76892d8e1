//! Follows the jobs that outlast their calls, so that the trail gets each ending.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::state::Workspaces;
use crate::base::text::tail;
use crate::protocol::error::Kind;
use crate::protocol::error::Result;
use crate::protocol::worker::{self, Endings, KillAll, PeekJob};
use crate::server::audit::job_facts::Facts;
use crate::server::audit::jobs::Job;
use crate::server::call::job_changes::{Sighting, note_sighting};
use crate::server::limits::deadline::Deadline;
use crate::server::names::{JobName, Workspace};
use crate::server::redact::Redactor;
use crate::server::services::Services;

const INTERVAL: Duration = Duration::from_secs(2);
/// The interval for a job that need not be asked about soon, and after a failure to ask.
const SLOW_INTERVAL: Duration = Duration::from_secs(15);
const ASK_TIME: Duration = Duration::from_secs(10);
/// How much is kept of each of a sandbox job's streams.
const KEPT_BYTES: usize = 4000;

/// Follows the jobs in workspaces, for as long as the server runs.
pub async fn watch(workspaces: Arc<Workspaces>) {
    follow(&workspaces, |job| job.gateway.is_none(), |jobs| ask_all(&workspaces, jobs)).await;
}

/// Passes the wanted jobs that are open to `ask`, again and again, until the server stops. `ask` returns the names of
/// those that can wait longer than usual.
pub async fn follow<F>(workspaces: &Workspaces, is_wanted: impl Fn(&Job) -> bool, ask: impl Fn(Vec<Job>) -> F)
where
    F: Future<Output = Vec<String>>,
{
    let services = &workspaces.services;
    let mut resting: HashMap<String, Instant> = HashMap::new();
    let rounds = async {
        loop {
            tokio::time::sleep(INTERVAL).await;
            resting.retain(|_, until| *until > Instant::now());
            let mut jobs = services.jobs.open_stored().unwrap_or_default();
            jobs.retain(|job| is_wanted(job) && !resting.contains_key(&job.name));
            if !jobs.is_empty() && !workspaces.is_beside_server().await {
                resting.extend(ask(jobs).await.into_iter().map(|name| (name, Instant::now() + SLOW_INTERVAL)));
            }
        }
    };
    services.stopping.run_until_cancelled(rounds).await;
}

/// Takes note of what a workspace has reported, to whoever has asked. The report has the end of the output.
pub async fn seen(services: &Services, job: &JobName, report: &worker::JobReport) {
    let sighting = Sighting {
        facts: Facts::of_command(job, &report.ending),
        elapsed_ms: Some(report.elapsed_ms),
        output: kept_output(&services.redactor, job, report),
    };
    note_sighting(services, None, sighting).await;
}

/// Notes the end of a job that a call has found ended. What that call read may be only a part of the output.
pub async fn found_ended(workspaces: &Workspaces, job: &JobName, report: &worker::JobReport, deadline: Deadline) {
    let Workspaces { services, runner, .. } = workspaces;
    if services.jobs.find_stored(&job.to_string()).is_ok_and(|known| known.is_some_and(|known| known.is_open())) {
        let peeked = runner.work(&job.workspace, &PeekJob { job: job.id, cursor: None }, deadline).await;
        seen(services, job, peeked.as_ref().map_or(report, |peeked| &peeked.report)).await;
    }
}

/// Ends a sandbox's jobs, and stores how each ended and what it printed last, which would go with the sandbox.
pub async fn before_deletion(workspaces: &Workspaces, sandbox: &Workspace, reason: worker::Reason) -> Result<()> {
    let open = workspaces.services.jobs.all_open().unwrap_or_default().into_iter().filter(|job| job.gateway.is_none());
    let jobs: Vec<JobName> =
        open.filter_map(|job| JobName::parse(&job.name).ok()).filter(|job| job.workspace == *sandbox).collect();
    if jobs.is_empty() {
        return Ok(());
    }
    // A sandbox that is stopped refuses this, and has no job to end.
    let _ = workspaces.runner.work(sandbox, &KillAll { reason, is_final: false }, Deadline::after(ASK_TIME)).await;
    ask(workspaces, sandbox, &jobs).await
}

/// The end of a job's output, for the server to keep. A sandbox takes its jobs' output along when it is deleted, and a
/// throw-away one does so at once.
pub fn kept_output(redactor: &Redactor, job: &JobName, report: &worker::JobReport) -> Option<String> {
    job.workspace.sandbox()?;
    let value = report.outcome.as_ref().and_then(|outcome| outcome.value.as_ref());
    let end = |printed: &String| {
        let mut printed = printed.clone();
        redactor.text(&mut printed);
        tail(printed.trim_end(), KEPT_BYTES)
    };
    let ends: Vec<String> =
        [&report.stdout, &report.stderr].into_iter().chain(value).map(end).filter(|end| !end.is_empty()).collect();
    Some(ends.join("\n"))
}

/// Returns the names of the jobs whose workspaces have not answered.
async fn ask_all(workspaces: &Workspaces, jobs: Vec<Job>) -> Vec<String> {
    let mut by_workspace: HashMap<Workspace, Vec<JobName>> = HashMap::new();
    for job in jobs {
        match JobName::parse(&job.name) {
            Ok(name) => by_workspace.entry(name.workspace.clone()).or_default().push(name),
            Err(_) => lost(&workspaces.services, &job.name).await,
        }
    }
    let answers = join_all(by_workspace.iter().map(|(workspace, jobs)| ask(workspaces, workspace, jobs))).await;
    let unanswered = by_workspace.values().zip(answers).filter(|(_, answer)| answer.is_err());
    unanswered.flat_map(|(jobs, _)| jobs).map(ToString::to_string).collect()
}

async fn ask(workspaces: &Workspaces, workspace: &Workspace, jobs: &[JobName]) -> Result<()> {
    let Workspaces { services, runner, .. } = workspaces;
    let deadline = Deadline::after(ASK_TIME);
    let ids = jobs.iter().map(|job| job.id).collect();
    let endings = match runner.work(workspace, &Endings(ids), deadline).await {
        Err(error) if error.kind == Kind::NotFound => vec![None; jobs.len()],
        endings => endings?,
    };
    for (job, ending) in jobs.iter().zip(endings) {
        match ending {
            None => lost(services, &job.to_string()).await,
            Some(ending) if ending.status == worker::Status::Running => {}
            Some(_) => {
                let peeked = runner.work(workspace, &PeekJob { job: job.id, cursor: None }, deadline).await?;
                seen(services, job, &peeked.report).await;
            }
        }
    }
    Ok(())
}

async fn lost(services: &Services, name: &str) {
    note_sighting(services, None, Sighting::lost(name)).await;
}

//! Follows the jobs that outlast their calls. The trail gets each ending, and the owner hears of production's.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{join, join_all};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::base::json::text;
use crate::base::text::{one_line, tail};
use crate::protocol::error::{Kind, Result};
use crate::protocol::gate::{JobReport, Status};
use crate::protocol::worker::{self, Endings, PeekJob};
use crate::server::audit::Change;
use crate::server::deadline::Deadline;
use crate::server::job_table::{Job, PENDING, RUNNING, UNKNOWN};
use crate::server::notify::Message;
use crate::server::services::Services;
use crate::server::tools::job_outcome;
use crate::server::workspace::{JobName, Workspace};

const INTERVAL: Duration = Duration::from_secs(2);
/// For a job that waits for approval, and after a failure to ask. Production logs each request.
const SLOW_INTERVAL: Duration = Duration::from_secs(15);
/// Of each of a sandbox job's two streams.
const KEPT_BYTES: usize = 4000;

/// Runs for as long as the server does.
pub async fn watch(services: Arc<Services>) {
    let gateways = services.gateways.keys().map(|name| watch_part(&services, Some(name)));
    let all = join(watch_part(&services, None), join_all(gateways));
    services.stopping.run_until_cancelled(all).await;
}

/// For the job that a call has started: tells the owner, and returns the change that stores it.
pub fn started(services: &Services, mut job: Job, facts: &Value) -> Change {
    job.status = facts.get("status").and_then(Value::as_str).map_or(RUNNING.into(), |status| one_line(status, 40));
    let known = job.gateway.as_ref().and_then(|_| services.jobs.find_stored(&job.name).ok().flatten());
    if known.is_none_or(|known| known.status != job.status) {
        announce(services, &job, facts);
    }
    let output = kept_output(services, &job, facts);
    Box::new(move |db| job.save(db, output.as_deref()))
}

/// Takes note of a report on any job, from whoever has asked for one. `facts` is as a tool would return it.
pub async fn seen(services: &Services, facts: &Value) {
    let (name, status) = (text(facts, "/job"), one_line(text(facts, "/status"), 40));
    let changed = || {
        let job = services.jobs.find_stored(name).ok()??;
        (job.is_open() && job.status != status).then(|| Job { status: status.clone(), ..job })
    };
    if status.is_empty() || changed().is_none() {
        return;
    }
    // Several may have seen the same change.
    let _alone = services.job_change.lock().await;
    let Some(job) = changed() else { return };
    announce(services, &job, facts);
    let (client, call, is_open, output) =
        (job.client.clone(), job.call, job.is_open(), kept_output(services, &job, facts));
    let save = move |db: &_| job.save(db, output.as_deref());
    if !is_open {
        let detail = json!({ "job": name, "call": call, "ms": facts.get("elapsed_ms"), "outcome": job_outcome(facts) });
        services.audit.note_with(&client, "job", detail, Some(Box::new(save))).await;
    } else if let Err(error) = services.store.write(save).await {
        tracing::warn!("the status of the job {name} is not stored: {error:#}");
    }
}

/// The jobs of one gateway, or those of all workspaces.
async fn watch_part(services: &Services, gateway: Option<&String>) {
    let mut resting: HashMap<String, Instant> = HashMap::new();
    loop {
        sleep(INTERVAL).await;
        let mut jobs = services.jobs.open_stored().unwrap_or_default();
        // Those of a gateway that is no longer configured go with the workspaces'.
        jobs.retain(|job| job.gateway.as_ref().filter(|name| services.gateways.contains_key(*name)) == gateway);
        resting.retain(|_, until| *until > Instant::now());
        jobs.retain(|job| !resting.contains_key(&job.name));
        if jobs.is_empty() || services.is_beside_server().await {
            continue;
        }
        let slow = match gateway {
            Some(gateway) => ask_production(services, gateway, jobs).await,
            None => ask_workspaces(services, jobs).await,
        };
        resting.extend(slow.into_iter().map(|name| (name, Instant::now() + SLOW_INTERVAL)));
    }
}

/// Returns the jobs that need not be asked about soon.
async fn ask_production(services: &Services, gateway: &str, jobs: Vec<Job>) -> Vec<String> {
    let (Some(gateway), mut slow) = (services.gateways.get(gateway), Vec::new()) else { return Vec::new() };
    for job in jobs {
        let answer = gateway.follow(&job.name, Duration::ZERO, Deadline::usual()).await;
        match answer.and_then(|answer| answer.parse::<JobReport>()) {
            Ok(report) => {
                // A deploy can turn out to repeat another, under whose name it is then reported.
                let status = report.status;
                seen(services, &json!(JobReport { job: job.name.clone(), ..report })).await;
                slow.extend((status != Status::Running).then_some(job.name));
            }
            Err(error) if error.kind == Kind::Invalid => lost(services, &job.name).await,
            Err(_) => slow.push(job.name),
        }
    }
    slow
}

/// The same.
async fn ask_workspaces(services: &Services, jobs: Vec<Job>) -> Vec<String> {
    let mut by_workspace: HashMap<Workspace, Vec<JobName>> = HashMap::new();
    for job in jobs {
        match JobName::parse(&job.name) {
            Ok(name) if job.gateway.is_none() => by_workspace.entry(name.workspace.clone()).or_default().push(name),
            _ => lost(services, &job.name).await,
        }
    }
    let asked =
        by_workspace.iter().map(async |(workspace, jobs)| match ask_workspace(services, workspace, jobs).await {
            Ok(()) => Vec::new(),
            Err(_) => jobs.iter().map(ToString::to_string).collect(),
        });
    join_all(asked).await.concat()
}

async fn ask_workspace(services: &Services, workspace: &Workspace, jobs: &[JobName]) -> Result<()> {
    let (ids, deadline) = (jobs.iter().map(|job| job.id).collect(), Deadline::after(Duration::from_secs(10)));
    let endings = match services.runner.work(workspace, &Endings(ids), deadline).await {
        Err(error) if error.kind == Kind::NotFound => vec![None; jobs.len()],
        endings => endings?,
    };
    for (job, ending) in jobs.iter().zip(endings) {
        match ending {
            None => lost(services, &job.to_string()).await,
            Some(ending) if ending.status == worker::Status::Running => {}
            Some(_) => {
                let peek = PeekJob { job: job.id, cursor: None };
                seen(services, &facts_of(job, &services.runner.work(workspace, &peek, deadline).await?.report)).await;
            }
        }
    }
    Ok(())
}

pub fn facts_of(job: &JobName, report: &worker::JobReport) -> Value {
    let worker::JobReport { ending, stdout, stderr, elapsed_ms, .. } = report;
    let more = json!({ "job": job.to_string(), "stdout": stdout, "stderr": stderr, "elapsed_ms": elapsed_ms });
    crate::base::json::with(json!(ending), more)
}

async fn lost(services: &Services, name: &str) {
    seen(services, &json!({ "job": name, "status": UNKNOWN })).await;
}

/// A sandbox takes its jobs' output along when it is deleted, and a throw-away one does so at once.
fn kept_output(services: &Services, job: &Job, facts: &Value) -> Option<String> {
    JobName::parse(&job.name).ok().filter(|name| job.gateway.is_none() && name.workspace != Workspace::Host)?;
    let streams = ["/stdout", "/stderr", "/value"].map(|stream| {
        let mut printed = text(facts, stream).to_owned();
        services.redactor.text(&mut printed);
        tail(printed.trim_end(), KEPT_BYTES)
    });
    let printed: Vec<String> = streams.into_iter().filter(|printed| !printed.is_empty()).collect();
    facts.get("stdout").map(|_| printed.join("\n"))
}

fn announce(services: &Services, job: &Job, facts: &Value) {
    let Some(gateway) = job.gateway.as_ref().and_then(|name| services.gateways.get(name)) else { return };
    gateway.changes.fetch_add(1, Relaxed);
    let (title, happened) = match job.status.as_str() {
        PENDING => ("Waiting for your approval", "waits for your approval"),
        "failed" | "interrupted" => ("Failed on production", "has failed"),
        "rolled_back" => ("Rolled back on production", "has failed, and was rolled back"),
        "rollback_failed" => ("Production may be down", "has failed, and so has going back"),
        _ => return,
    };
    let action = one_line(text(facts, "/action"), 64);
    let what = match text(facts, "/project") {
        "" => format!("The action {action}"),
        project => format!("The {action} of {}", one_line(project, 64)),
    };
    services.notifier.send(Message {
        title,
        text: format!("{what} on {} {happened}.", gateway.name),
        path: format!("/admin/approve/{}/{}", gateway.name, job.name),
    });
}

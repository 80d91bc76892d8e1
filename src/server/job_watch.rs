//! Follows the jobs that outlast their calls. The trail gets each ending, and the owner hears of production's.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{join, join_all};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep};

use crate::base::json::text;
use crate::base::text::{is_name, one_line, tail};
use crate::protocol::error::{Kind, Result};
use crate::protocol::gate::{JobReport, Status};
use crate::protocol::worker::{self, Endings, KillAll, PeekJob};
use crate::server::audit::Change;
use crate::server::deadline::Deadline;
use crate::server::job_table::{Job, PENDING, RUNNING, UNKNOWN};
use crate::server::notify::Message;
use crate::server::services::Services;
use crate::server::workspace::{JobName, Workspace};

const INTERVAL: Duration = Duration::from_secs(2);
/// For a job that waits for approval, and after a failure to ask. Production logs each request.
const SLOW_INTERVAL: Duration = Duration::from_secs(15);
const ASK_TIME: Duration = Duration::from_secs(10);
/// Of each of a sandbox job's two streams.
const KEPT_BYTES: usize = 4000;

/// Runs for as long as the server does.
pub async fn watch(services: Arc<Services>) {
    let gateways = services.gateways.keys().map(|name| watch_part(&services, Some(name)));
    let all = join(watch_part(&services, None), join_all(gateways));
    services.stopping.run_until_cancelled(all).await;
}

/// The change that stores the job which a call has started in a workspace.
pub fn started(services: &Services, mut job: Job, facts: &Value) -> Change {
    job.status = facts.get("status").and_then(Value::as_str).map_or(RUNNING.into(), |status| one_line(status, 40));
    let output = kept_output(services, &job, facts);
    Arc::new(move |db| job.save(db, output.as_deref()))
}

/// Stores it at once, so that it is followed whatever becomes of its call. A repeat stays with the first call.
pub async fn started_on_production(services: &Services, job: Job, report: &JobReport) {
    let _alone = services.job_change.lock().await;
    if services.jobs.find_stored(&job.name).is_ok_and(|known| known.is_some()) {
        return;
    }
    let (job, facts) = (Job { status: report.status.to_string(), ..job }, json!(report));
    let stored = job.clone();
    if let Err(error) = services.store.write(move |db| stored.save(db, None)).await {
        tracing::warn!("the job {} is not stored, and will not be followed: {error:#}", job.name);
    }
    announce(services, &job, &facts);
}

/// Takes note of what a gateway has reported, to whoever has asked.
pub async fn seen_on(services: &Services, gateway: &str, report: &JobReport) {
    seen(services, Some(gateway), &json!(report)).await;
}

/// The same for a workspace. The report has the end of the output.
pub async fn seen_in(services: &Services, job: &JobName, report: &worker::JobReport) {
    seen(services, None, &facts_of(job, report)).await;
}

/// For a job that a call has found ended. What that call read may be only a part of the output.
pub async fn found_ended(services: &Services, job: &JobName, report: &worker::JobReport, deadline: Deadline) {
    if services.jobs.find_stored(&job.to_string()).is_ok_and(|known| known.is_some_and(|known| known.is_open())) {
        let peeked = services.runner.work(&job.workspace, &PeekJob { job: job.id, cursor: None }, deadline).await;
        seen_in(services, job, peeked.as_ref().map_or(report, |peeked| &peeked.report)).await;
    }
}

/// Ends a sandbox's jobs, and stores how each ended and what it printed last. Those go with the sandbox.
pub async fn before_deletion(services: &Services, sandbox: &Workspace, reason: worker::Reason) -> Result<()> {
    let open = services.jobs.all_open().unwrap_or_default().into_iter().filter(|job| job.gateway.is_none());
    let jobs: Vec<JobName> =
        open.filter_map(|job| JobName::parse(&job.name).ok()).filter(|job| job.workspace == *sandbox).collect();
    if jobs.is_empty() {
        return Ok(());
    }
    // A sandbox that is stopped refuses this, and has no job to end.
    let _ = services.runner.work(sandbox, &KillAll { reason, is_final: false }, Deadline::after(ASK_TIME)).await;
    ask_workspace(services, sandbox, &jobs).await
}

/// A gateway is believed only about its own jobs. `facts` is as a tool would return it.
async fn seen(services: &Services, gateway: Option<&str>, facts: &Value) {
    let (name, status) = (text(facts, "/job"), one_line(text(facts, "/status"), 40));
    let changed = || {
        let job = services.jobs.find_stored(name).ok()??;
        let is_news = job.gateway.as_deref() == gateway && job.is_open() && job.status != status;
        is_news.then(|| Job { status: status.clone(), ..job })
    };
    if changed().is_none() {
        return;
    }
    // Several may have seen the same change.
    let _alone = services.job_change.lock().await;
    let Some(job) = changed() else { return };
    let (stored, output) = (job.clone(), kept_output(services, &job, facts));
    let save = move |db: &_| stored.save(db, output.as_deref());
    let saved = if job.is_open() {
        services.store.write(save).await
    } else {
        let (call, ms) = (job.call, facts.get("elapsed_ms"));
        let detail = json!({ "job": name, "call": call, "ms": ms, "outcome": job_outcome(facts) });
        let save: Change = Arc::new(save);
        // Its workspace may be gone by the time that the trail has room, so the ending is kept in memory until then.
        if gateway.is_none() {
            return services.audit.note_once(name, &job.client, "job", detail, save).await;
        }
        services.audit.record_with(&job.client, "job", detail, Some(save)).await.map(drop)
    };
    match saved {
        Ok(()) => announce(services, &job, facts),
        Err(error) => tracing::warn!("the status of the job {name} is not stored yet: {error:#}"),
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
        let answer = gateway.job(&job.name).await;
        match answer.and_then(|answer| answer.parse::<JobReport>()) {
            Ok(report) => {
                // A deploy can turn out to repeat another, under whose name it is then reported.
                let status = report.status;
                seen_on(services, &gateway.name, &JobReport { job: job.name.clone(), ..report }).await;
                slow.extend((status != Status::Running).then_some(job.name));
            }
            Err(error) if error.kind == Kind::Invalid => lost(services, job.gateway.as_deref(), &job.name).await,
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
            _ => lost(services, job.gateway.as_deref(), &job.name).await,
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
    let (ids, deadline) = (jobs.iter().map(|job| job.id).collect(), Deadline::after(ASK_TIME));
    let endings = match services.runner.work(workspace, &Endings(ids), deadline).await {
        Err(error) if error.kind == Kind::NotFound => vec![None; jobs.len()],
        endings => endings?,
    };
    for (job, ending) in jobs.iter().zip(endings) {
        match ending {
            None => lost(services, None, &job.to_string()).await,
            Some(ending) if ending.status == worker::Status::Running => {}
            Some(_) => {
                let peek = PeekJob { job: job.id, cursor: None };
                seen_in(services, job, &services.runner.work(workspace, &peek, deadline).await?.report).await;
            }
        }
    }
    Ok(())
}

pub fn facts_of(job: &JobName, report: &worker::JobReport) -> Value {
    let worker::JobReport { ending, stdout, stderr, elapsed_ms, outcome, .. } = report;
    let (job, value) = (job.to_string(), outcome.as_ref().map(|outcome| &outcome.value));
    let more = json!({ "job": job, "stdout": stdout, "stderr": stderr, "value": value, "elapsed_ms": elapsed_ms });
    crate::base::json::with(json!(ending), more)
}

/// Those of a reply's facts that say how it went, and hold no output.
pub fn job_outcome(facts: &Value) -> Map<String, Value> {
    let names = ["job", "status", "exit_code", "reason", "signal", "revision", "live_revision", "commit"];
    let fact = |name: &str| Some((name.to_owned(), facts.get(name)?.clone()));
    names.into_iter().filter_map(fact).filter(|(_, value)| !value.is_null() && value.to_string().len() < 200).collect()
}

async fn lost(services: &Services, gateway: Option<&str>, name: &str) {
    seen(services, gateway, &json!({ "job": name, "status": UNKNOWN })).await;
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
    // A phone makes a link of whatever looks like one.
    let name = |pointer| Some(text(facts, pointer)).filter(|name| is_name(name, 64));
    let what = match (name("/action"), name("/project")) {
        (Some(action), Some(project)) => format!("The {action} of {project}"),
        (Some(action), None) => format!("The action {action}"),
        (None, _) => "A job".into(),
    };
    services.notifier.send(Message {
        title,
        text: format!("{what} on {} {happened}.", gateway.name),
        path: format!("/admin/approve/{}/{}", gateway.name, job.name),
    });
}

//! Sends a request to the gate, waits for its job, and makes the reply.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};

use crate::protocol::error::{Kind, Result};
use crate::protocol::gate::{self, JobReport, Request, is_job_id};
use crate::server::audit::job_facts::Facts;
use crate::server::call::context::Context;
use crate::server::call::extras::JobHandle;
use crate::server::call::reply::{Reply, Unfinished};
use crate::server::call::tool::{Effect, Invocation};
use crate::server::oauth::scope::Scope;
use crate::server::production::gateway::Gateway;
use crate::server::production::job_watch;
use crate::server::production::state::Production;

const MAX_WAIT: Duration = Duration::from_secs(40);
/// A long wait is made of short ones, so that it does not hold one of the few SSH channels.
const POLL: Duration = Duration::from_secs(5);

pub fn scope(effect: Effect) -> Scope {
    if effect == Effect::Reads { Scope::ProdRead } else { Scope::ProdWrite }
}

pub fn needs_user(gateway: &Gateway, effect: Effect) -> bool {
    effect == Effect::Deploys && !gateway.settings.unattended
}

pub fn invocation(gateway: &Arc<Gateway>, wait_seconds: Option<f64>, request: Request) -> Invocation {
    let gateway = gateway.clone();
    let is_stop = matches!(request, Request::Rollback { .. } | Request::Cancel { .. });
    Invocation::new(is_stop, move |context| async move { carry(&context, &gateway, &request, wait_seconds).await })
}

async fn carry(
    context: &Context<()>,
    gateway: &Gateway,
    request: &Request,
    wait_seconds: Option<f64>,
) -> Result<Reply> {
    let name = &gateway.name;
    let until = context.deadline.within(context.wait(wait_seconds).min(MAX_WAIT));
    let mut answer = gateway.send_for(&context.caller.client, request, context.deadline).await.map_err(|error| {
        match error.kind {
            Kind::OutcomeUnknown => {
                error.suffix(&format!("A job that had started runs on: {name}_status lists the recent ones."))
            }
            Kind::Unsent => error.suffix("Nothing was sent."),
            _ => error,
        }
    })?;

    // The gate may have been upgraded since it was last asked, so only a fresh catalogue is believed.
    if answer.failed
        && gateway.check_protocol().is_err()
        && let Err(mismatch) = gateway.refresh().await
    {
        answer.fields.insert("note".into(), mismatch.message.into());
    }
    let mut report = answer.parse::<JobReport>().ok();
    let repeated = report.as_ref().is_some_and(|report| report.repeated);
    if let Some(report) = &report
        && !matches!(request, Request::Job { .. } | Request::Cancel { .. })
        && is_job_id(&report.job)
        && let Some(job) = context.job(report.job.clone())
    {
        job_watch::started(&context.services, gateway, job, report).await;
    }
    // Only the user can end a wait for approval, so the call that sees one begin returns the link at once.
    let has_link = matches!(request, Request::Job { .. })
        && report.as_ref().is_some_and(|report| report.status == gate::Status::PendingApproval);
    let waits_on = |status| status == gate::Status::Running || (status == gate::Status::PendingApproval && has_link);
    while let Some(JobReport { job, status, .. }) = &report
        && waits_on(*status)
        && until.remaining() > Duration::from_millis(500)
        && !context.services.stopping.is_cancelled()
    {
        match gateway.follow(&context.caller.client, job, POLL.min(until.remaining()), context.deadline).await {
            Ok(later) => {
                report = later.parse().ok();
                answer = later;
            }
            Err(cause) => {
                let note = format!("This is the last status seen, and the outcome is unknown. Ask {name}_job. {cause}");
                answer.fields.insert("note".into(), note.into());
                break;
            }
        }
    }

    if let Some(report) = &report {
        job_watch::seen(&context.services, gateway, report).await;
    }
    // Any other reply may name revisions, as a status and a list of changes do.
    let facts = report.as_ref().map_or_else(|| answer.parse().unwrap_or_default(), Facts::of_gate_job);
    let unfinished = report.and_then(|report| unfinished(context, gateway, request, report)).map(Box::new);
    let failure = answer.failure();
    let mut fields = answer.fields;
    if repeated {
        fields.insert("repeated".into(), true.into());
    }
    if let Some(url) = unfinished.as_ref().and_then(|unfinished| unfinished.approval_url.as_deref()) {
        fields.insert("approval_url".into(), url.into());
    }
    // The challenge is for the approval page.
    fields.remove("approval");
    Ok(Reply { failure, unfinished, ..Reply::both(readable(&fields), fields.into()).with_facts(facts) })
}

fn unfinished(context: &Context<()>, gateway: &Gateway, request: &Request, report: JobReport) -> Option<Unfinished> {
    let JobReport { job, status, .. } = report;
    let is_pending = status == gate::Status::PendingApproval;
    if !(is_pending || status == gate::Status::Running) || !is_job_id(&job) {
        return None;
    }
    let public = if is_pending { context.services.store.public_url() } else { None };
    Some(Unfinished {
        approval_url: public.map(|public| format!("{}/admin/approve/{}/{job}", public.origin, gateway.name)),
        is_awaited: !matches!(request, Request::Job { .. }),
        job: handle(&gateway.name, &job),
    })
}

pub fn find_handle(production: &Production, id: &str) -> Option<JobHandle> {
    let (gateway, job) = id.strip_prefix("production:")?.split_once(':')?;
    production.gateways.contains_key(gateway).then(|| handle(gateway, job))
}

fn handle(gateway: &str, job: &str) -> JobHandle {
    JobHandle {
        id: format!("production:{gateway}:{job}"),
        name: job.into(),
        read_tool: format!("{gateway}_job"),
        cancel_tool: format!("{gateway}_cancel"),
        cancel_arguments: Map::new(),
        // Half a deploy is worse than a whole one.
        runs_to_its_end: true,
        running_note: format!("Job {job} is under way. {gateway}_job shows its state."),
        // Each poll starts a process on production.
        poll_ms: 5000,
    }
}

/// A line for each fact, and then any output as it is.
fn readable(object: &Map<String, Value>) -> String {
    let line = |(name, value): (&String, &Value)| match value {
        Value::String(text) => format!("{name}: {text}\n"),
        Value::Array(items) if items.iter().any(Value::is_object) => {
            items.iter().fold(format!("{name}:\n"), |text, item| format!("{text}  {item}\n"))
        }
        other => format!("{name}: {other}\n"),
    };
    let facts: String = object.iter().filter(|(name, _)| *name != "output").map(line).collect();
    match object.get("output").and_then(Value::as_str).filter(|output| !output.is_empty()) {
        Some(output) => format!("{facts}output:\n{output}"),
        None => facts,
    }
}

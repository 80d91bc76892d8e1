//! Takes a request to the gate, waits for its job, and makes the reply.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};

use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::gate::{self, JobReport, is_job_id};
use crate::server::gate_client::{Answer, Gateway, Request};
use crate::server::job_watch;
use crate::server::oauth::scope::Scope;
use crate::server::tools::context::Context;
use crate::server::tools::reply::{self, Reply, Unfinished};
use crate::server::tools::tool::{Effect, Invocation};

const MAX_WAIT: Duration = Duration::from_secs(40);
/// A long wait is made of short ones, so that it does not hold one of the few SSH channels.
const POLL: Duration = Duration::from_secs(5);

pub fn scope(effect: Effect) -> Scope {
    if effect == Effect::Reads { Scope::ProdRead } else { Scope::ProdWrite }
}

pub fn needs_user(gateway: &Gateway, effect: Effect) -> bool {
    effect == Effect::Deploys && !gateway.config.unattended
}

pub fn invocation(gateway: &Arc<Gateway>, wait_seconds: Option<f64>, request: Request) -> Invocation {
    let gateway = gateway.clone();
    Invocation::new(None, move |context| async move { carry(&context, &gateway, &request, wait_seconds).await })
}

async fn carry(context: &Context, gateway: &Gateway, request: &Request, wait_seconds: Option<f64>) -> Result<Reply> {
    let name = &gateway.name;
    let until = context.deadline.within(context.wait(wait_seconds).min(MAX_WAIT));
    let mut answer = gateway.send(request, context.deadline).await.map_err(|error| match error.kind {
        Kind::OutcomeUnknown => {
            error.suffix(&format!("A job that had started runs on: {name}_status lists the recent ones."))
        }
        _ => error,
    })?;

    // A client may have a list of tools from before the gate was seen.
    if let Some(feature) = request.feature()
        && answer.failed
        && gateway.refresh().await.is_ok()
        && !gateway.offers(feature)
    {
        return Err(Error::invalid(format!(
            "The gate on {name} is too old for this tool or one of its optional arguments. The owner can upgrade it."
        )));
    }

    let job_of = |answer: &Answer| answer.parse::<JobReport>().ok();
    let repeated = job_of(&answer).is_some_and(|job| job.repeated);
    let starts_job = !matches!(request, Request::Job { .. } | Request::Cancel { .. });
    if let Some(report) = job_of(&answer).filter(|report| starts_job && is_job_id(&report.job)) {
        context.started_on(name, &report).await;
    }
    // Only the user can end a wait for approval, so the call that sees one begin returns the link at once.
    let has_link = matches!(request, Request::Job { .. })
        && job_of(&answer).is_some_and(|job| job.status == gate::Status::PendingApproval);
    let waits_on = |status| status == gate::Status::Running || (status == gate::Status::PendingApproval && has_link);
    while let Some(job) = job_of(&answer).filter(|job| waits_on(job.status))
        && until.remaining() > Duration::from_millis(500)
        && !context.services.stopping.is_cancelled()
    {
        match gateway.follow(&job.job, POLL.min(until.remaining()), context.deadline).await {
            Ok(later) => answer = later,
            Err(cause) => {
                let note = format!("This is the last status seen, and the outcome is unknown. Ask {name}_job. {cause}");
                answer.fields.insert("note".into(), note.into());
                break;
            }
        }
    }

    if let Some(report) = job_of(&answer) {
        job_watch::seen_on(&context.services, name, &report).await;
    }
    let unfinished = job_of(&answer).and_then(|job| unfinished(context, gateway, request, job));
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
    Ok(Reply { failure, unfinished, ..Reply::both(readable(&fields), fields.into()) })
}

fn unfinished(context: &Context, gateway: &Gateway, request: &Request, report: JobReport) -> Option<Unfinished> {
    let JobReport { job, status, .. } = report;
    let is_pending = status == gate::Status::PendingApproval;
    if !(is_pending || status == gate::Status::Running) || !is_job_id(&job) {
        return None;
    }
    let public = context.services.store.public_url().filter(|_| is_pending);
    Some(Unfinished {
        approval_url: public.map(|public| format!("{}/admin/approve/{}/{job}", public.origin, gateway.name)),
        is_awaited: !matches!(request, Request::Job { .. }),
        job: reply::Job::Production { gateway: gateway.name.clone(), job },
    })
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

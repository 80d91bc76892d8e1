//! The `<gateway>_…` tools. They only carry requests: the gate decides.
//!
//! No schema names a project: clients cache the list for hours, and a new project must work at once.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::context::Context;
use super::params::{Audit, Param, Type};
use super::reply::{self, Reply, Unfinished};
use super::tool::{Effect, Entry, Invocation, non_empty, parse};
use super::{output_schema, schema};
use crate::base::json::unquoted;
use crate::base::text::{clip, is_name};
use crate::protocol::error::{Kind, Result};
use crate::protocol::gate::{self, ActionEntry, BuiltIn, JobReport, ParamEntry, is_job_id};
use crate::server::gate_client::{Answer, Gateway, Request};
use crate::server::oauth::scope::Scope;

const MAX_WAIT: Duration = Duration::from_secs(40);
/// A long wait is made of short ones, so that it does not hold one of the few SSH channels.
const POLL: Duration = Duration::from_secs(5);

/// As [`super::tool::Tool`], for one that each gateway has.
trait GateTool: DeserializeOwned + JsonSchema + 'static {
    const REQUEST: BuiltIn;
    const TITLE: &'static str;
    const EFFECT: Effect;
    const OUTPUT_SCHEMA: Option<fn() -> Value> = None;

    fn request(self) -> Request;

    /// How long to wait if the reply is a job. `None` is as long as a call can.
    fn wait_seconds(&self) -> Option<f64> {
        None
    }
}

/// Show the projects on production host {gateway}: state, live revision, deployable refs and recent jobs. Start here.
#[derive(Deserialize, JsonSchema)]
struct Status {
    /// Default: all
    #[serde(default)]
    project: String,
}

impl GateTool for Status {
    const REQUEST: BuiltIn = BuiltIn::Status;
    const TITLE: &str = "status";
    const EFFECT: Effect = Effect::Reads;

    fn request(self) -> Request {
        Request::Status { project: non_empty(self.project) }
    }
}

/// Read the end of a production project's log.
#[derive(Deserialize, JsonSchema)]
struct Logs {
    project: String,
    /// Default: 100
    #[schemars(range(min = 1, max = 5000))]
    lines: Option<u64>,
}

impl GateTool for Logs {
    const REQUEST: BuiltIn = BuiltIn::Logs;
    const TITLE: &str = "logs";
    const EFFECT: Effect = Effect::Reads;

    fn request(self) -> Request {
        Request::Logs { project: self.project, lines: self.lines }
    }
}

/// Read a file, or list a directory, in the part of a production project that its owner made readable.
#[derive(Deserialize, JsonSchema)]
struct ReadFile {
    project: String,
    /// Relative to that part; . lists it
    path: String,
    /// To read on
    byte_offset: Option<u64>,
}

impl GateTool for ReadFile {
    const REQUEST: BuiltIn = BuiltIn::ReadFile;
    const TITLE: &str = "read a file";
    const EFFECT: Effect = Effect::Reads;

    fn request(self) -> Request {
        Request::ReadFile { project: self.project, path: self.path, byte_offset: self.byte_offset }
    }
}

/// Wait for a production job, and get its status and output.
#[derive(Deserialize, JsonSchema)]
struct Job {
    job: String,
    /// 0 returns at once
    wait_seconds: Option<f64>,
}

impl GateTool for Job {
    const REQUEST: BuiltIn = BuiltIn::Job;
    const TITLE: &str = "follow a job";
    const EFFECT: Effect = Effect::Reads;
    const OUTPUT_SCHEMA: Option<fn() -> Value> = Some(output_schema::production_job);

    fn request(self) -> Request {
        Request::Job { job: self.job, wait_seconds: 0 }
    }

    fn wait_seconds(&self) -> Option<f64> {
        self.wait_seconds
    }
}

/// Deploy a project on production host {gateway}, which fetches it from the project's git repository: push first. A
/// failed deploy or health check rolls back. If the status is running, follow it with {gateway}_job. If it is
/// pending_approval, give the user approval_url.
#[derive(Deserialize, JsonSchema)]
struct Deploy {
    project: String,
    /// A branch or tag that the project allows. Default: its first
    #[serde(default, rename = "ref")]
    git_ref: String,
}

impl GateTool for Deploy {
    const REQUEST: BuiltIn = BuiltIn::Deploy;
    const TITLE: &str = "deploy";
    const EFFECT: Effect = Effect::Deploys;
    const OUTPUT_SCHEMA: Option<fn() -> Value> = Some(output_schema::production_job);

    fn request(self) -> Request {
        Request::Deploy { project: self.project, git_ref: non_empty(self.git_ref) }
    }
}

/// Restart a production project. Returns a job.
#[derive(Deserialize, JsonSchema)]
struct Restart {
    project: String,
}

impl GateTool for Restart {
    const REQUEST: BuiltIn = BuiltIn::Restart;
    const TITLE: &str = "restart";
    const EFFECT: Effect = Effect::Deploys;

    fn request(self) -> Request {
        Request::Restart { project: self.project }
    }
}

/// Put a production project back to the revision before the live one. Returns a job.
#[derive(Deserialize, JsonSchema)]
struct Rollback {
    project: String,
}

impl GateTool for Rollback {
    const REQUEST: BuiltIn = BuiltIn::Rollback;
    const TITLE: &str = "roll back";
    const EFFECT: Effect = Effect::Deploys;

    fn request(self) -> Request {
        Request::Rollback { project: self.project }
    }
}

pub fn standard(gateway: &Arc<Gateway>) -> Vec<Entry> {
    vec![
        entry::<Status>(gateway),
        entry::<Logs>(gateway),
        entry::<ReadFile>(gateway),
        entry::<Job>(gateway),
        entry::<Deploy>(gateway),
        entry::<Restart>(gateway),
        entry::<Rollback>(gateway),
    ]
}

fn entry<T: GateTool>(gateway: &Arc<Gateway>) -> Entry {
    let (description, params) = schema::describe::<T>(&[("gateway", gateway.name.clone())]);
    let bound = gateway.clone();
    let bind = move |arguments| {
        let tool: T = parse(arguments)?;
        Ok(invocation(&bound, tool.wait_seconds(), tool.request()))
    };
    Entry {
        name: format!("{}_{}", gateway.name, T::REQUEST.name()),
        title: format!("{}: {}", gateway.name, T::TITLE),
        description,
        params,
        effect: T::EFFECT,
        scope: scope(T::EFFECT),
        output_schema: T::OUTPUT_SCHEMA,
        always_loaded: false,
        needs_user: needs_user(gateway, T::EFFECT),
        bind: Box::new(bind),
    }
}

/// The owner's own actions.
pub struct Actions {
    pub tools: Vec<Entry>,
    /// The gate has just confirmed them.
    pub are_current: bool,
}

pub async fn actions(gateway: &Arc<Gateway>) -> Actions {
    let (catalogue, are_current) = gateway.catalogue().await;
    let tools = catalogue.actions.iter().filter(|action| is_usable(action)).map(|action| action_entry(gateway, action));
    Actions { tools: tools.collect(), are_current }
}

/// One name that a client cannot take would hide every tool. And an action named like one of the gate's own requests
/// would reach it under another scope.
fn is_usable(action: &ActionEntry) -> bool {
    is_name(&action.name, 32)
        && BuiltIn::parse(&action.name).is_none()
        && action.params.keys().all(|name| is_name(name, 32))
}

fn action_entry(gateway: &Arc<Gateway>, action: &ActionEntry) -> Entry {
    let effect = if action.read_only { Effect::Reads } else { Effect::Deploys };
    let (bound, name) = (gateway.clone(), action.name.clone());
    let bind = move |arguments: Map<String, Value>| {
        let params = arguments.into_iter().map(|(name, value)| (name, unquoted(value))).collect();
        Ok(invocation(&bound, None, Request::Action { name: name.clone(), params }))
    };
    Entry {
        name: format!("{}_action_{}", gateway.name, action.name),
        title: format!("{}: {}", gateway.name, action.name),
        description: clip(&action.description, 1000),
        params: action.params.iter().map(|(name, entry)| action_param(name, entry)).collect(),
        effect,
        scope: scope(effect),
        output_schema: None,
        always_loaded: false,
        needs_user: needs_user(gateway, effect),
        bind: Box::new(bind),
    }
}

fn action_param(name: &str, entry: &ParamEntry) -> Param {
    let kind = match (&entry.one_of, entry.min, entry.max) {
        (Some(choices), ..) => Type::Choice(choices.clone()),
        (_, Some(min), Some(max)) => Type::Integer(min, max),
        _ => Type::Text,
    };
    let pattern = entry.pattern.as_ref().map(|pattern| format!("Must match {pattern}"));
    let default = entry.default.as_ref().map(|default| format!("Default: {default}"));
    let sentences: Vec<String> = [entry.description.clone(), pattern, default].into_iter().flatten().collect();
    Param {
        name: name.into(),
        kind,
        description: clip(&sentences.join(". "), 500),
        required: entry.default.is_none(),
        zero_is_absent: false,
        audit: Audit::Value,
    }
}

fn scope(effect: Effect) -> Scope {
    if effect == Effect::Reads { Scope::ProdRead } else { Scope::ProdWrite }
}

fn needs_user(gateway: &Gateway, effect: Effect) -> bool {
    effect == Effect::Deploys && !gateway.config.unattended
}

fn invocation(gateway: &Arc<Gateway>, wait_seconds: Option<f64>, request: Request) -> Invocation {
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

    let job_of = |answer: &Answer| answer.parse::<JobReport>().ok();
    let repeated = job_of(&answer).is_some_and(|job| job.repeated);
    // Only the user can end a wait for approval, so the call that starts one returns the link at once.
    let waits_on = |status| match status {
        gate::Status::PendingApproval => matches!(request, Request::Job { .. }),
        status => status == gate::Status::Running,
    };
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

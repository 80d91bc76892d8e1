//! The tools that each gateway has.
//!
//! No schema names a project: clients cache the list for hours, and a new project must work at once.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::carry::{invocation, needs_user, scope};
use crate::protocol::gate::{BuiltIn, Feature};
use crate::server::gate_client::{Gateway, Request};
use crate::server::tools::tool::{Effect, Entry, non_empty, parse};
use crate::server::tools::{output_schema, schema};

const LOG_FILTERS: [&str; 5] = ["since", "until", "match", "context", "cursor"];

/// The counterpart of [`crate::server::tools::tool::Tool`], for a tool that exists once for each gateway.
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

/// Show production host {gateway}'s projects: state, live revision, deployable refs and recent jobs. Start here.
#[derive(Deserialize, JsonSchema)]
struct Status {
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

/// Read or search a production project's log, newest last. For a deploy's output, use {gateway}_job.
#[derive(Deserialize, JsonSchema)]
struct Logs {
    project: String,
    /// Lines, or matches. Default: 100
    #[schemars(range(min = 1, max = 5000))]
    lines: Option<u64>,
    /// 15m, 2h, or RFC 3339
    #[serde(default)]
    since: String,
    #[serde(default)]
    until: String,
    /// Regular expression
    #[serde(default, rename = "match")]
    pattern: String,
    /// Lines around each match
    #[schemars(range(max = 200))]
    context: Option<u64>,
    /// From the last reply, for older lines
    #[serde(default)]
    cursor: String,
}

impl GateTool for Logs {
    const REQUEST: BuiltIn = BuiltIn::Logs;
    const TITLE: &str = "logs";
    const EFFECT: Effect = Effect::Reads;

    fn request(self) -> Request {
        let context = self.context.filter(|&lines| lines > 0).map(|lines| lines.to_string()).unwrap_or_default();
        let values = [self.since, self.until, self.pattern, context, self.cursor];
        let filters =
            LOG_FILTERS.into_iter().zip(values).filter_map(|(name, value)| Some((name.into(), non_empty(value)?)));
        Request::Logs { project: self.project, lines: self.lines, filters: filters.collect() }
    }
}

/// Preview a deploy: the commits and files it would change, and the commits it would drop.
#[derive(Deserialize, JsonSchema)]
struct Changes {
    project: String,
    #[serde(default, rename = "ref")]
    git_ref: String,
}

impl GateTool for Changes {
    const REQUEST: BuiltIn = BuiltIn::Changes;
    const TITLE: &str = "changes";
    const EFFECT: Effect = Effect::Reads;

    fn request(self) -> Request {
        Request::Changes { project: self.project, git_ref: non_empty(self.git_ref) }
    }
}

/// Read a file or list a directory in a production project's readable part. For logs, use {gateway}_logs.
#[derive(Deserialize, JsonSchema)]
struct ReadFile {
    project: String,
    /// Relative to that part; . lists it
    path: String,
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

/// Wait for a production job and read its output, which read_job cannot.
#[derive(Deserialize, JsonSchema)]
struct Job {
    job: String,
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

/// Deploy a project to production host {gateway} from git: push first. A failure rolls back. If the status is running,
/// use {gateway}_job. If pending_approval, give the user approval_url.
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

/// Restart a production project as it is. For new code, use {gateway}_deploy.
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

/// Put a production project back one revision. For any other ref, use {gateway}_deploy.
#[derive(Deserialize, JsonSchema)]
struct Rollback {
    project: String,
    /// The live revision, to roll back twice in a row
    #[serde(default)]
    from: String,
}

impl GateTool for Rollback {
    const REQUEST: BuiltIn = BuiltIn::Rollback;
    const TITLE: &str = "roll back";
    const EFFECT: Effect = Effect::Deploys;

    fn request(self) -> Request {
        Request::Rollback { project: self.project, from: non_empty(self.from) }
    }
}

/// Withdraw a production job that awaits approval. To undo a deploy, use {gateway}_rollback.
#[derive(Deserialize, JsonSchema)]
struct Cancel {
    job: String,
}

impl GateTool for Cancel {
    const REQUEST: BuiltIn = BuiltIn::Cancel;
    const TITLE: &str = "cancel";
    const EFFECT: Effect = Effect::Withdraws;

    fn request(self) -> Request {
        Request::Cancel { job: self.job }
    }
}

pub fn standard(gateway: &Arc<Gateway>) -> Vec<Entry> {
    vec![
        entry::<Status>(gateway),
        entry::<Logs>(gateway),
        entry::<ReadFile>(gateway),
        entry::<Job>(gateway),
        entry::<Changes>(gateway),
        entry::<Deploy>(gateway),
        entry::<Restart>(gateway),
        entry::<Rollback>(gateway),
        entry::<Cancel>(gateway),
    ]
}

/// Adapts a tool to an older gate: drops the arguments that this gateway's gate lacks, or the whole tool. Other tools
/// are returned unchanged.
pub fn as_offered(gateway: &Arc<Gateway>, tool: Arc<Entry>) -> Option<Arc<Entry>> {
    let lacks = |request: BuiltIn, feature| tool.name == name(gateway, request) && !gateway.offers(feature);
    let without = |mut entry: Entry, names: &[&str]| {
        entry.params.retain(|param| !names.contains(&param.name.as_str()));
        entry
    };
    if lacks(BuiltIn::Changes, Feature::Changes) || lacks(BuiltIn::Cancel, Feature::Cancel) {
        None
    } else if lacks(BuiltIn::Logs, Feature::LogFilters) {
        let description = "Read the end of a production project's log.".into();
        Some(Entry { description, ..without(entry::<Logs>(gateway), &LOG_FILTERS) }.into())
    } else if lacks(BuiltIn::Rollback, Feature::RollbackFrom) {
        Some(without(entry::<Rollback>(gateway), &["from"]).into())
    } else {
        Some(tool)
    }
}

fn name(gateway: &Gateway, request: BuiltIn) -> String {
    format!("{}_{}", gateway.name, request.name())
}

fn entry<T: GateTool>(gateway: &Arc<Gateway>) -> Entry {
    let (description, params) = schema::describe::<T>(&[("gateway", gateway.name.clone())]);
    let bound = gateway.clone();
    let bind = move |arguments| {
        let tool: T = parse(arguments)?;
        Ok(invocation(&bound, tool.wait_seconds(), tool.request()))
    };
    Entry {
        name: name(gateway, T::REQUEST),
        title: format!("{}: {}", gateway.name, T::TITLE),
        description,
        params,
        effect: T::EFFECT,
        scope: scope(T::EFFECT),
        output_schema: T::OUTPUT_SCHEMA,
        inputs: &[],
        always_loaded: false,
        needs_user: needs_user(gateway, T::EFFECT),
        bind: Box::new(bind),
    }
}

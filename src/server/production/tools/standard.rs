//! The tools that each gateway has.
//!
//! No schema names a project: clients cache the list for hours, and a new project must work at once.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::carry::{invocation, needs_user, scope};
use crate::protocol::gate::request::{self, Cancel, Changes, Deploy, Logs, ReadFile, Restart, Rollback, Status};
use crate::protocol::gate::{Request, RequestKind, is_job_id};
use crate::server::audit::activity::Category;
use crate::server::call::description::Description;
use crate::server::call::params::Param;
use crate::server::call::schema;
use crate::server::call::tool::{Availability, Effect, Entry, parse};
use crate::server::production::gateway::Gateway;

/// A request that starts a job asks for its reply at once, so that the job's id is known should the connection drop.
const AT_ONCE: Option<u64> = Some(0);

/// The counterpart of [`crate::server::call::tool::Tool`], for a tool that exists once for each gateway.
trait GateTool: DeserializeOwned + JsonSchema + 'static {
    const REQUEST: RequestKind;
    const TITLE: &'static str;
    /// `{gateway}` stands for the gateway's name.
    const DESCRIPTION: &'static str;
    const EFFECT: Effect;
    const OUTPUT_SCHEMA: Option<fn() -> Value> = None;

    fn request(self) -> Request;

    /// The title of the call's entry on the activity page, without the gateway.
    fn title(&self) -> String;

    /// The job that it is about.
    fn job(&self) -> Option<&str> {
        None
    }

    /// How long to wait if the reply is a job. `None` is as long as a call can.
    fn wait_seconds(&self) -> Option<f64> {
        None
    }
}

impl GateTool for Status {
    const REQUEST: RequestKind = RequestKind::Status;
    const TITLE: &str = "status";
    const DESCRIPTION: &str =
        "Show production host {gateway}'s projects: state, live revision, deployable refs and recent jobs. Start here.";
    const EFFECT: Effect = Effect::Reads;

    fn request(self) -> Request {
        Request::Status(self)
    }

    fn title(&self) -> String {
        "Read the status".into()
    }
}

impl GateTool for Logs {
    const REQUEST: RequestKind = RequestKind::Logs;
    const TITLE: &str = "logs";
    const DESCRIPTION: &str =
        "Read or search a production project's log, newest last. For a deploy's output, use {gateway}_job.";
    const EFFECT: Effect = Effect::Reads;

    fn request(self) -> Request {
        Request::Logs(self)
    }

    fn title(&self) -> String {
        format!("Read the log of {}", self.project)
    }
}

impl GateTool for Changes {
    const REQUEST: RequestKind = RequestKind::Changes;
    const TITLE: &str = "changes";
    const DESCRIPTION: &str = "Preview a deploy: the commits and files it would change, and the commits it would drop.";
    const EFFECT: Effect = Effect::Reads;

    fn request(self) -> Request {
        Request::Changes(self)
    }

    fn title(&self) -> String {
        format!("Compared {} with what is live", self.project)
    }
}

impl GateTool for ReadFile {
    const REQUEST: RequestKind = RequestKind::ReadFile;
    const TITLE: &str = "read a file";
    const DESCRIPTION: &str =
        "Read a file or list a directory in a production project's readable part. For logs, use {gateway}_logs.";
    const EFFECT: Effect = Effect::Reads;

    fn request(self) -> Request {
        Request::ReadFile(self)
    }

    fn title(&self) -> String {
        format!("Read a file of {}", self.project)
    }
}

/// Unlike the gate's request, it can wait for longer than one request does.
#[derive(Deserialize, JsonSchema)]
struct Job {
    job: String,
    wait_seconds: Option<f64>,
}

impl GateTool for Job {
    const REQUEST: RequestKind = RequestKind::Job;
    const TITLE: &str = "follow a job";
    const DESCRIPTION: &str = "Wait for a production job and read its output, which read_job cannot.";
    const EFFECT: Effect = Effect::Reads;
    const OUTPUT_SCHEMA: Option<fn() -> Value> = Some(output_schema);

    fn request(self) -> Request {
        Request::Job(request::Job { job: self.job, wait_seconds: AT_ONCE })
    }

    fn title(&self) -> String {
        "Followed a job".into()
    }

    fn job(&self) -> Option<&str> {
        Some(&self.job)
    }

    fn wait_seconds(&self) -> Option<f64> {
        self.wait_seconds
    }
}

impl GateTool for Deploy {
    const REQUEST: RequestKind = RequestKind::Deploy;
    const TITLE: &str = "deploy";
    const DESCRIPTION: &str = "Deploy a project to production host {gateway} from git: push first. A failure rolls back. If the status is running, \
        use {gateway}_job. If pending_approval, give the user approval_url.";
    const EFFECT: Effect = Effect::Deploys;
    const OUTPUT_SCHEMA: Option<fn() -> Value> = Some(output_schema);

    fn request(self) -> Request {
        Request::Deploy(Self { wait_seconds: AT_ONCE, ..self })
    }

    fn title(&self) -> String {
        format!("Deploy of {}", self.project)
    }
}

impl GateTool for Restart {
    const REQUEST: RequestKind = RequestKind::Restart;
    const TITLE: &str = "restart";
    const DESCRIPTION: &str = "Restart a production project as it is. For new code, use {gateway}_deploy.";
    const EFFECT: Effect = Effect::Deploys;

    fn request(self) -> Request {
        Request::Restart(Self { wait_seconds: AT_ONCE, ..self })
    }

    fn title(&self) -> String {
        format!("Restart of {}", self.project)
    }
}

impl GateTool for Rollback {
    const REQUEST: RequestKind = RequestKind::Rollback;
    const TITLE: &str = "roll back";
    const DESCRIPTION: &str = "Put a production project back one revision. For any other ref, use {gateway}_deploy.";
    const EFFECT: Effect = Effect::Deploys;

    fn request(self) -> Request {
        Request::Rollback(Self { wait_seconds: AT_ONCE, ..self })
    }

    fn title(&self) -> String {
        format!("Rollback of {}", self.project)
    }
}

impl GateTool for Cancel {
    const REQUEST: RequestKind = RequestKind::Cancel;
    const TITLE: &str = "cancel";
    const DESCRIPTION: &str =
        "Withdraw a production job that awaits approval. To undo a deploy, use {gateway}_rollback.";
    const EFFECT: Effect = Effect::Withdraws;

    fn request(self) -> Request {
        Request::Cancel(self)
    }

    fn title(&self) -> String {
        "Withdrawal of a job".into()
    }

    fn job(&self) -> Option<&str> {
        Some(&self.job)
    }
}

/// A tool that each gateway has, without its type.
pub struct Standard {
    pub request: RequestKind,
    pub params: Vec<Param>,
    entry: fn(&Arc<Gateway>) -> Entry,
    /// Describes a call of it on the gateway of this name.
    pub describe: fn(&str, Map<String, Value>) -> Option<Description>,
}

/// The standard tools, in the order of the list.
pub fn all() -> [Standard; 9] {
    [
        standard::<Status>(),
        standard::<Logs>(),
        standard::<ReadFile>(),
        standard::<Job>(),
        standard::<Changes>(),
        standard::<Deploy>(),
        standard::<Restart>(),
        standard::<Rollback>(),
        standard::<Cancel>(),
    ]
}

pub fn entries(gateway: &Arc<Gateway>) -> [Entry; 9] {
    all().map(|tool| (tool.entry)(gateway))
}

fn standard<T: GateTool>() -> Standard {
    let (_, params) = schema::describe::<T>(&[]);
    Standard { request: T::REQUEST, params, entry: entry::<T>, describe: describe::<T> }
}

fn describe<T: GateTool>(gateway: &str, arguments: Map<String, Value>) -> Option<Description> {
    let tool: T = parse(arguments).ok()?;
    let category = match T::EFFECT {
        Effect::Reads => Category::Read,
        Effect::Deploys => Category::Deploy,
        _ => Category::Other,
    };
    let description = Description::titled(category, format!("{} on {gateway}", tool.title()));
    Some(description.earlier_job(tool.job().filter(|job| is_job_id(job)).map(Into::into)).listing_arguments_except(&[
        "project",
        "job",
        "wait_seconds",
        "cursor",
    ]))
}

/// Like the schema of a job in a workspace, this one names only the fields that a program goes by.
fn output_schema() -> Value {
    let text = json!({ "type": "string" });
    let properties = json!({ "job": text, "status": text, "output": text, "approval_url": text, "error": text });
    json!({ "type": "object", "properties": properties })
}

fn name(gateway: &Gateway, request: RequestKind) -> String {
    format!("{}_{}", gateway.name, request.name())
}

fn entry<T: GateTool>(gateway: &Arc<Gateway>) -> Entry {
    let (_, params) = schema::describe::<T>(&[]);
    let bound = gateway.clone();
    let optional: Vec<String> = params.iter().filter(|param| !param.required).map(|param| param.name.clone()).collect();
    let bind = move |mut arguments: Map<String, Value>| {
        // Models send an empty string for what they mean to leave out.
        arguments.retain(|name, value| value != "" || !optional.contains(name));
        let tool: T = parse(arguments)?;
        Ok(invocation(&bound, tool.wait_seconds(), tool.request()))
    };
    Entry {
        name: name(gateway, T::REQUEST),
        title: format!("{}: {}", gateway.name, T::TITLE),
        description: T::DESCRIPTION.replace("{gateway}", &gateway.name),
        params,
        effect: T::EFFECT,
        scope: scope(T::EFFECT),
        output_schema: T::OUTPUT_SCHEMA,
        inputs: &[],
        always_loaded: false,
        needs_user: needs_user(gateway, T::EFFECT),
        availability: Availability::Listed,
        bind: Box::new(bind),
        describe: |_| None,
    }
}

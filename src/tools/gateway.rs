//! The `<gateway>_…` tools. They only carry requests: the gate decides.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};
use tokio::time::Instant;

use super::params::Type::{Choice, Integer, Seconds, Text};
use super::params::{optional, required};
use super::{Action, Effect, Reply, Tool, wait_of};
use crate::app::App;
use crate::common::clip;
use crate::gate::request::is_job_id;
use crate::gateway::catalogue::{ActionEntry, ParamEntry};
use crate::gateway::{Answer, Gateway};
use crate::json::unquoted;

/// A long wait is made of short ones, so that it does not hold one of the few SSH channels.
const POLL: Duration = Duration::from_secs(5);

/// No schema names a project: clients cache the list for hours, and a new project must work at once.
pub fn standard(gateway: &str) -> [Tool; 7] {
    let project = || required("project", Text, "");
    let tool = |action: &str, title: &str, effect, description: &str, params| {
        let gate = Action::Gate { gateway: gateway.into(), action: action.into() };
        Tool::new(&format!("{gateway}_{action}"), &format!("{gateway}: {title}"), effect, gate, description, params)
    };
    let deploy = format!(
        "Deploy a project on production host {gateway}, which fetches it from the project's git repository: \
         push first. A failed deploy or health check rolls back. If the status is running, \
         follow it with {gateway}_job. If it is pending_approval, give the user approval_url."
    );
    [
        tool(
            "status",
            "status",
            Effect::Reads,
            &format!(
                "Show the projects on production host {gateway}: state, live revision, \
                 deployable refs and recent jobs. Start here."
            ),
            vec![optional("project", Text, "Default: all")],
        ),
        tool(
            "logs",
            "logs",
            Effect::Reads,
            "Read the end of a production project's log.",
            vec![project(), optional("lines", Integer(1, 5000), "Default: 100")],
        ),
        tool(
            "read_file",
            "read a file",
            Effect::Reads,
            "Read a file, or list a directory, in the part of a production project that its owner made readable.",
            vec![
                project(),
                required("path", Text, "Relative to that part; . lists it"),
                optional("byte_offset", Integer(0, i64::MAX), "To read on"),
            ],
        ),
        tool(
            "job",
            "follow a job",
            Effect::Reads,
            "Wait for a production job, and get its status and output.",
            vec![required("job", Text, ""), optional("wait_seconds", Seconds, "0 returns at once")],
        ),
        tool(
            "deploy",
            "deploy",
            Effect::Deploys,
            &deploy,
            vec![project(), optional("ref", Text, "A branch or tag that the project allows. Default: its first")],
        ),
        tool("restart", "restart", Effect::Deploys, "Restart a production project. Returns a job.", vec![project()]),
        tool(
            "rollback",
            "roll back",
            Effect::Deploys,
            "Put a production project back to the revision before the live one. Returns a job.",
            vec![project()],
        ),
    ]
}

/// The owner's own actions, and whether the gate has just confirmed them.
pub async fn actions(gateway: &Arc<Gateway>) -> (Vec<Tool>, bool) {
    let param = |(name, entry): (&String, &ParamEntry)| {
        let kind = match (&entry.one_of, entry.min.zip(entry.max)) {
            (Some(choices), _) => Choice(choices.clone()),
            (_, Some((min, max))) => Integer(min, max),
            _ => Text,
        };
        let pattern = entry.pattern.as_ref().map(|pattern| format!("Must match {pattern}"));
        let default = entry.default.as_ref().map(|default| format!("Default: {default}"));
        let description =
            [entry.description.clone(), pattern, default].into_iter().flatten().collect::<Vec<_>>().join(". ");
        (if entry.default.is_some() { optional } else { required })(name, kind, &clip(&description, 500))
    };
    let tool = |entry: &ActionEntry| {
        let name = format!("{}_action_{}", gateway.name, entry.name);
        let title = format!("{}: {}", gateway.name, entry.name);
        let effect = if entry.read_only { Effect::Reads } else { Effect::Deploys };
        let action = Action::Gate { gateway: gateway.name.clone(), action: entry.name.clone() };
        Tool::new(
            &name,
            &title,
            effect,
            action,
            &clip(&entry.description, 1000),
            entry.params.iter().map(param).collect(),
        )
    };
    let (catalogue, current) = gateway.catalogue().await;
    (catalogue.actions.iter().filter(|entry| entry.is_usable()).map(tool).collect(), current)
}

pub async fn act(app: &App, gateway: &str, action: &str, mut arguments: Map<String, Value>) -> Result<Reply, String> {
    let gateway = app.gateways.get(gateway).ok_or("That gateway is not configured.")?;
    let wait = wait_of(&app.config, arguments.remove("wait_seconds").and_then(|seconds| seconds.as_f64()));
    let deadline = Instant::now() + wait.min(Duration::from_secs(40));

    let mut params: Vec<(String, String)> =
        arguments.into_iter().map(|(name, value)| (name, unquoted(value))).collect();
    params.retain(|(name, value)| {
        !(value.is_empty() && matches!((action, name.as_str()), ("status", "project") | ("deploy", "ref")))
    });
    // The job's id comes back at once, so that it is known should the connection drop.
    if !matches!(action, "status" | "logs" | "read_file") {
        params.push(("wait_seconds".into(), "0".into()));
    }
    let mut answer = gateway.request(action, &params).await?;

    let repeated = answer.object.get("repeated").cloned();
    let waits_on = |answer: &Answer| answer.text("status") == "running" || (action == "job" && answer.is_pending());
    while waits_on(&answer) && Instant::now() + Duration::from_millis(500) < deadline && !app.stopping.is_cancelled() {
        match gateway.follow(answer.text("job"), POLL.min(deadline - Instant::now())).await {
            Ok(later) => answer = later,
            Err(cause) => {
                let note = format!(
                    "This is the last status seen, and the outcome is unknown. Ask {}_job. {cause}",
                    gateway.name
                );
                answer.object.insert("note".into(), note.into());
                break;
            }
        }
    }
    answer.object.extend(repeated.map(|repeated| ("repeated".to_owned(), repeated)));
    if let Some(url) = approval_url(app, gateway, &answer) {
        answer.object.insert("approval_url".into(), url.into());
    }
    // The challenge is for the approval page.
    answer.object.remove("approval");
    Ok(Reply { is_error: answer.failed, ..Reply::both(readable(&answer.object), answer.object.into()) })
}

fn approval_url(app: &App, gateway: &Gateway, answer: &Answer) -> Option<String> {
    let job = Some(answer.text("job")).filter(|job| answer.is_pending() && is_job_id(job))?;
    let origin = app.store.public_url()?.origin;
    Some(format!("{origin}/admin/approve/{}/{job}", gateway.name))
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

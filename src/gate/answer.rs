//! Acts on a checked request, and makes the reply.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::command::{Ending, Tail};
use super::config::{Action, Checked, Config, Project};
use super::jobs::{self, Decision};
use super::ledger::{Job, Open, Status};
use super::request::Request;
use super::step::Step;
use super::{Error, PROTOCOL, Reply, helper, passkey, refuse};
use crate::common::{base64url, timestamp};
use crate::json::{with, without_nulls};

const MAX_OUTPUT: usize = 24_000;
const MAX_JOB_OUTPUT: usize = 12_000;

pub fn answer(config: &Config, request: Request) -> Result<Reply, Error> {
    let done = |body| Ok(Reply { body, ok: true });
    match request {
        Request::Catalogue => done(catalogue(config)),
        Request::Status { project: Some(name) } => done(status(config, &name, true)?),
        Request::Status { project: None } => done(overview(config)),
        Request::Look { target, step } => look(config, &target, &step),
        Request::Change { target, change, wait } => {
            let (id, repeated) = jobs::submit(config, &target, change)?;
            let reply = follow(config, &id, wait, |status| status == Status::Running)?;
            Ok(Reply { body: with(reply.body, json!({ "repeated": repeated.then_some(true) })), ..reply })
        }
        Request::Job { id, wait } => follow(config, &id, wait, Status::is_open),
        Request::Passkey { id, decision, assertion } => {
            jobs::decide(config, &id, decision, |job| {
                assertion.verify(&config.approvers, &passkey::challenge(job, decision))
            })?;
            follow(config, &id, Duration::ZERO, Status::is_open)
        }
    }
}

fn catalogue(config: &Config) -> Value {
    let project = |(name, project): (_, &Checked<Project>)| {
        json!({
            "name": name,
            "actions": project.offers(),
            "refs": project.refs,
            "approval": project.approval,
        })
    };
    let action = |(name, action): (_, &Checked<Action>)| {
        let params = action.params.iter().map(|(name, param)| (name.to_string(), without_nulls(json!(param))));
        json!({
            "name": name,
            "description": action.description,
            "read_only": action.read_only,
            "approval": action.approval,
            "params": params.collect::<Value>(),
        })
    };
    json!({
        "protocol": PROTOCOL,
        "host": host(),
        "projects": config.projects.iter().map(project).collect::<Value>(),
        "actions": config.actions.iter().map(action).collect::<Value>(),
    })
}

/// The status of every project, asked side by side.
fn overview(config: &Config) -> Value {
    let brief = |name: &str| {
        status(config, name, false).unwrap_or_else(|error| json!({ "project": name, "error": format!("{error:#}") }))
    };
    let projects: Value = std::thread::scope(|threads| {
        let asked: Vec<_> = config.projects.keys().map(|name| threads.spawn(|| brief(name))).collect();
        asked.into_iter().filter_map(|thread| thread.join().ok()).collect()
    });
    let latest = |name: &str| Open::new(config, name).ok()?.ledger.jobs.last().map(summary);
    let recent: Value = config.actions.keys().filter_map(|name| latest(name)).collect();
    json!({ "host": host(), "projects": projects, "recent_actions": recent })
}

fn status(config: &Config, name: &str, in_full: bool) -> anyhow::Result<Value> {
    let ledger = Open::new(config, name)?.ledger;
    let project = config.project(name);
    let state = Step::Status.plan(config, name, "".as_ref()).map(|_| {
        let mut printed = Tail::new(if in_full { 8000 } else { 300 });
        let ending = helper::run(config, name, &Step::Status, None, &mut |bytes| printed.push(bytes));
        // A non-zero exit is how a status command says "not running". Its words are the better answer.
        match (printed.text().trim(), ending.failure()) {
            ("", Some(how)) => format!("the status command {how}"),
            (text, _) => text.to_owned(),
        }
    });
    let recent: Vec<Value> = ledger.jobs.iter().rev().take(if in_full { 10 } else { 1 }).map(summary).collect();
    Ok(json!({
        "project": name,
        "state": state,
        "live_revision": ledger.live,
        "actions": project.map(Project::offers),
        "refs": project.map(|project| &project.refs),
        "approval": project.map(|project| project.approval),
        "recent": recent,
    }))
}

fn look(config: &Config, target: &str, step: &Step) -> Result<Reply, Error> {
    let reads_file = matches!(step, Step::ReadFile { .. });
    // A page of a file comes as JSON, in which one byte can take six.
    let mut printed = Tail::new(if reads_file { 7 * MAX_OUTPUT } else { MAX_OUTPUT });
    let ending = helper::run(config, target, step, None, &mut |bytes| printed.push(bytes));
    let about = json!({ if config.project(target).is_some() { "project" } else { "action" }: target });
    let rest = match &ending {
        Ending::NotStarted(reason) if reads_file => return refuse(reason),
        Ending::Succeeded if reads_file => serde_json::from_str(&printed.text())?,
        _ => json!({ "error": ending.failure().map(|how| format!("The command {how}.")), "output": printed.text() }),
    };
    Ok(Reply { body: with(about, rest), ok: ending.failure().is_none() })
}

/// The job's state, once `waits_on` no longer holds for it or `wait` has passed.
fn follow(config: &Config, id: &str, wait: Duration, waits_on: fn(Status) -> bool) -> Result<Reply, Error> {
    let began = Instant::now();
    let (target, open, job) = loop {
        let (target, open, job) = jobs::find(config, id)?;
        if !waits_on(job.status) || began.elapsed() >= wait {
            break (target, open, job);
        }
        drop(open);
        std::thread::sleep(Duration::from_millis(50));
    };
    let mut output = Tail::new(MAX_JOB_OUTPUT);
    output.push(&std::fs::read(open.log(id)).unwrap_or_default());
    let pending = job.status == Status::PendingApproval;
    let approval = pending.then(|| {
        let passkeys: Vec<Value> = config
            .approvers
            .iter()
            .map(|approver| json!({ "origin": approver.origin, "credential": base64url(&approver.credential) }))
            .collect();
        let [approve, deny] = [Decision::Approve, Decision::Deny].map(|decision| passkey::challenge(&job, decision));
        json!({ "approve": approve, "deny": deny, "passkeys": passkeys })
    });
    let always =
        json!({ "job": job.id, "status": job.status, "revision": job.revision, "live_revision": open.ledger.live });
    let sometimes = json!({
        "host": host(),
        "project": config.project(target).map(|_| target),
        "subject": job.subject,
        "message": Some(&job.message).filter(|message| !message.is_empty()),
        "decided_by": job.decided_by,
        "expires": job.expires.filter(|_| pending).map(timestamp),
        "approval": approval,
        "output": output.text(),
    });
    Ok(Reply {
        body: with(with(always, summary(&job)), sometimes),
        ok: job.status.is_open() || job.status == Status::Succeeded,
    })
}

fn summary(job: &Job) -> Value {
    without_nulls(json!({
        "job": job.id,
        "action": job.action,
        "status": job.status,
        "ref": job.name,
        "revision": job.revision,
        "params": Some(&job.params).filter(|params| !params.is_empty()),
        "requested": timestamp(job.requested),
        "finished": job.finished.map(timestamp),
    }))
}

fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

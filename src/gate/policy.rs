//! Decides whether the configuration allows a request, and what the gate is then to do.
//!
//! No other code of the gate sees the caller's text. All that follows takes the checked values of a [`Task`].

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::config::{Config, Project};
use super::logs::{self, Cursor, MAX_CONTEXT, Query};
use super::passkey::Assertion;
use super::refs;
use super::step::Step;
use crate::base::encoding::from_base64url;
use crate::base::text::{list, one_line, wildcard};
use crate::base::time::{Time, now};
use crate::protocol::gate::request::{self, Decision};
use crate::protocol::gate::{Line, Params, Request, RequestKind, is_job_id};

const MAX_WAIT_SECONDS: u64 = 600;
/// How long a request that starts a job waits for it, unless it says otherwise.
const USUAL_WAIT_SECONDS: u64 = 30;
/// These requests can be made without `gate.`, unless one of the owner's actions has that name.
const SHORT_FORMS: [RequestKind; 2] = [RequestKind::Changes, RequestKind::Cancel];

/// What the gate does for a request that it has allowed.
#[derive(Debug)]
pub enum Task {
    Catalogue,
    Status {
        project: Option<String>,
    },
    /// Answered at once, and changes nothing.
    Inspect {
        target: String,
        step: Step,
    },
    Logs {
        target: String,
        query: Query,
    },
    Changes {
        target: String,
        refs: Vec<String>,
    },
    Change {
        target: String,
        change: Change,
        wait: Duration,
    },
    Job {
        id: String,
        wait: Duration,
    },
    Cancel {
        id: String,
    },
    Diff {
        id: String,
    },
    Check,
    Passkey {
        id: String,
        decision: Decision,
        assertion: Assertion,
    },
}

#[derive(Debug)]
pub enum Change {
    /// The full names that the request may mean. Each matches `refs`.
    Deploy {
        refs: Vec<String>,
    },
    Restart,
    Rollback {
        /// The revision that the caller takes to be live.
        from: Option<String>,
    },
    Action {
        params: BTreeMap<String, String>,
    },
}

/// The error is the reason for the refusal.
pub fn allow(config: &Config, line: &[u8]) -> Result<Task, String> {
    Ok(match read(config, line)? {
        Request::Catalogue => Task::Catalogue,
        Request::Status(request::Status { project }) => {
            if let Some(name) = &project {
                find_project(config, name)?;
            }
            Task::Status { project }
        }
        Request::Logs(logs) => {
            let project = project_for(config, RequestKind::Logs, &logs.project)?;
            Task::Logs { query: log_query(project, &logs)?, target: logs.project }
        }
        Request::Changes(request::Changes { project: target, git_ref }) => {
            let project = project_for(config, RequestKind::Changes, &target)?;
            Task::Changes { target, refs: deployable(project, git_ref)? }
        }
        Request::ReadFile(request::ReadFile { project: target, path, byte_offset }) => {
            project_for(config, RequestKind::ReadFile, &target)?;
            if path.starts_with('/') || path.split('/').any(|part| part == "..") || path.contains('\0') {
                return Err("The path must be relative to the project's readable directory, with no `..`.".into());
            }
            let offset = in_range("byte_offset", byte_offset.unwrap_or(0), 0..=i64::MAX as u64)?;
            Task::Inspect { target, step: Step::ReadFile { path, offset } }
        }
        Request::Deploy(request::Deploy { project: target, git_ref, wait_seconds }) => {
            let project = project_for(config, RequestKind::Deploy, &target)?;
            change(target, Change::Deploy { refs: deployable(project, git_ref)? }, wait_seconds)?
        }
        Request::Restart(request::Restart { project: target, wait_seconds }) => {
            project_for(config, RequestKind::Restart, &target)?;
            change(target, Change::Restart, wait_seconds)?
        }
        Request::Rollback(request::Rollback { project: target, from, wait_seconds }) => {
            project_for(config, RequestKind::Rollback, &target)?;
            change(target, Change::Rollback { from }, wait_seconds)?
        }
        Request::Job(request::Job { job, wait_seconds }) => {
            Task::Job { id: job_id(job)?, wait: wait(wait_seconds.unwrap_or(0))? }
        }
        Request::Cancel(request::Cancel { job }) => Task::Cancel { id: job_id(job)? },
        Request::Diff(request::Diff { job }) => Task::Diff { id: job_id(job)? },
        Request::Check(_) => Task::Check,
        Request::Health(request::Health { project: target }) => {
            if find_project(config, &target)?.health.is_none() {
                return Err(format!("The owner has not set up a health check for {target}."));
            }
            Task::Inspect { target, step: Step::Health { seconds: 10 } }
        }
        Request::Passkey(signed) => passkey(signed)?,
        Request::Action(action) => own_action(config, action)?,
    })
}

fn read(config: &Config, line: &[u8]) -> Result<Request, String> {
    let line = Line::parse(line)?;
    if line.word.is_empty() {
        return Ok(Request::Catalogue);
    }
    if config.action(line.word).is_some() {
        return Ok(Request::Action(request::Action { name: line.word.into(), params: line.params()?.0 }));
    }
    let short = SHORT_FORMS.into_iter().filter(|kind| config.action(kind.name()).is_none());
    let Some(kind) = RequestKind::parse(line.word).or(short.clone().find(|kind| kind.name() == line.word)) else {
        let own = config.actions.keys().map(|name| name.as_str());
        let known = RequestKind::RESERVED.into_iter().chain(short).map(|kind| kind.name()).chain(own);
        return Err(format!("`{}` is not an action. The actions are: {}.", one_line(line.word, 64), list(known)));
    };
    line.params()?.into_request(kind)
}

fn find_project<'a>(config: &'a Config, name: &str) -> Result<&'a Project, String> {
    config.project(name).ok_or_else(|| {
        format!(
            "`{}` is not a project. The projects are: {}.",
            one_line(name, 64),
            list(config.projects.keys().map(|name| name.as_str()))
        )
    })
}

/// Returns the project of this name, if the owner has set that kind of request up for it.
fn project_for<'a>(config: &'a Config, kind: RequestKind, name: &str) -> Result<&'a Project, String> {
    let project = find_project(config, name)?;
    if !project.offers().contains(&kind) {
        let offered = list(project.offered_names());
        return Err(format!("The owner has not set up {} for {name}. It offers: {offered}.", kind.name()));
    }
    Ok(project)
}

/// The full names of the refs that `name` may mean, of those that the project allows.
fn deployable(project: &Project, name: Option<String>) -> Result<Vec<String>, String> {
    let allowed = list(&project.refs);
    let default = || project.refs.first().filter(|first| !first.contains('*')).cloned();
    let name = name.or_else(default).ok_or_else(|| format!("`ref` is missing. This project deploys: {allowed}."))?;
    let shown = one_line(&name, 64);
    refs::check(&name, project.repository.is_some())
        .map_err(|fault| format!("The ref `{shown}` may not be deployed: {fault}."))?;
    let prefixes: &[&str] =
        if project.repository.is_some() && !name.starts_with("refs/") { &["refs/heads/", "refs/tags/"] } else { &[""] };
    let full_names = prefixes.iter().map(|prefix| format!("{prefix}{name}"));
    let refs: Vec<String> =
        full_names.filter(|full| project.refs.iter().any(|pattern| wildcard(pattern, full))).collect();
    if refs.is_empty() {
        Err(format!("The ref `{shown}` may not be deployed. This project deploys: {allowed}."))
    } else {
        Ok(refs)
    }
}

fn log_query(project: &Project, logs: &request::Logs) -> Result<Query, String> {
    let lines = in_range("lines", logs.lines.unwrap_or(100), 1..=5000)?;
    let since = time("since", logs.since.as_deref())?;
    let until = time("until", logs.until.as_deref())?;
    if since.zip(until).is_some_and(|(since, until)| since > until) {
        return Err("`since` is later than `until`. For an hour that ended an hour ago, give since=2h until=1h.".into());
    }
    let pattern = logs.pattern.as_deref().map(logs::parse_pattern).transpose()?;
    let context = in_range("context", logs.context.unwrap_or(0), 0..=MAX_CONTEXT)? as usize;
    let context = if pattern.is_some() { context } else { 0 };
    let cursor = match logs.cursor.as_deref().map(Cursor::parse) {
        None => None,
        Some(Some(cursor)) if matches!(cursor, Cursor::Journal { .. }) == project.reads_journal() => Some(cursor),
        Some(_) => return Err("`cursor` is not one that this log gave. Copy it from the last reply.".into()),
    };
    Ok(Query { lines, since, until, pattern, context, cursor })
}

fn own_action(
    config: &Config,
    request::Action { name: target, params: mut given }: request::Action,
) -> Result<Task, String> {
    let action = config.action(&target).ok_or("There is no such action.")?;
    let mut params = BTreeMap::new();
    for (name, param) in &action.params {
        let name = name.as_str();
        let value =
            given.remove(name).or_else(|| param.default_value()).ok_or_else(|| format!("`{name}` is missing."))?;
        let accepted = param.accept(&value).map_err(|expected| format!("`{name}` must be {expected}."))?;
        params.insert(name.to_owned(), accepted);
    }
    let wait_seconds = given.remove("wait_seconds").map(|text| text.parse().unwrap_or(u64::MAX));
    let wait = wait(wait_seconds.unwrap_or(USUAL_WAIT_SECONDS))?;
    if let Some(unknown) = given.keys().next() {
        let known: Vec<&str> = params.keys().map(String::as_str).chain(["wait_seconds"]).collect();
        return Err(Params::unknown(unknown, &target, &known));
    }
    Ok(if action.is_job() {
        Task::Change { target, change: Change::Action { params }, wait }
    } else {
        Task::Inspect { target, step: Step::Action { params } }
    })
}

fn passkey(signed: request::Passkey) -> Result<Task, String> {
    let bytes = |name, text| from_base64url(text).ok_or_else(|| format!("`{name}` must be base64url."));
    let assertion = Assertion {
        credential: bytes("credential", &signed.credential)?,
        authenticator_data: bytes("authenticator_data", &signed.authenticator_data)?,
        client_data: bytes("client_data", &signed.client_data)?,
        signature: bytes("signature", &signed.signature)?,
    };
    Ok(Task::Passkey { id: job_id(signed.job)?, decision: signed.decision, assertion })
}

fn change(target: String, change: Change, wait_seconds: Option<u64>) -> Result<Task, String> {
    Ok(Task::Change { target, change, wait: wait(wait_seconds.unwrap_or(USUAL_WAIT_SECONDS))? })
}

fn in_range(name: &str, number: u64, range: RangeInclusive<u64>) -> Result<u64, String> {
    if !range.contains(&number) {
        return Err(format!("`{name}` must be a whole number from {} to {}.", range.start(), range.end()));
    }
    Ok(number)
}

fn time(name: &str, text: Option<&str>) -> Result<Option<Time>, String> {
    let wrong =
        || format!("`{name}` must be a time ago, such as 15m or 2h, or like 2026-01-31T14:00:00Z, with its zone.");
    text.map(|text| logs::parse_time(text, now()).ok_or_else(wrong)).transpose()
}

fn wait(seconds: u64) -> Result<Duration, String> {
    in_range("wait_seconds", seconds, 0..=MAX_WAIT_SECONDS).map(Duration::from_secs)
}

fn job_id(id: String) -> Result<String, String> {
    if is_job_id(&id) { Ok(id) } else { Err("That is not a job's id. `status` lists the recent ones.".into()) }
}

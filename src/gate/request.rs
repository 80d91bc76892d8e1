//! Turns `ACTION [NAME=VALUE]...` into a request that is in the configuration, or refuses it.
//!
//! This is the only code that sees the caller's bytes. All that follows takes checked values.

use std::collections::BTreeMap;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::config::{Config, Project};
use super::logs::{self, Cursor, MAX_CONTEXT, Query};
use super::passkey::{Assertion, Decision};
use super::refs;
use super::step::Step;
use crate::base::encoding::from_base64url;
use crate::base::text::{list, one_line, wildcard};
use crate::base::time::{Time, now};
use crate::protocol::gate::{BuiltIn, is_job_id};

const MAX_LENGTH: usize = 8192;

#[derive(Debug)]
pub enum Request {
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

pub fn parse(config: &Config, line: &[u8]) -> Result<Request, String> {
    if line.len() > MAX_LENGTH {
        return Err(format!("The request is over {MAX_LENGTH} bytes."));
    }
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b" -_.,:/+@=%~#".contains(byte);
    if let Some(&byte) = line.iter().find(|byte| !is_plain(byte)) {
        return Err(format!(
            "This is not a shell, and `{}` has no meaning here. Write ACTION NAME=VALUE ..., \
             with values percent-encoded.",
            byte.escape_ascii()
        ));
    }
    let line = String::from_utf8_lossy(line);
    let mut words = line.split(' ').filter(|word| !word.is_empty());
    let Some(action) = words.next() else { return Ok(Request::Catalogue) };
    // These two can be asked for without `gate.`, unless one of the owner's actions has that name.
    let short =
        [BuiltIn::Changes, BuiltIn::Cancel].into_iter().filter(|request| config.action(request.name()).is_none());
    let built_in = BuiltIn::parse(action).or(short.clone().find(|request| request.name() == action));
    if built_in.is_none() && config.action(action).is_none() {
        let own = config.actions.keys().map(|name| name.as_str());
        let known = BuiltIn::RESERVED.into_iter().chain(short).map(|request| request.name()).chain(own);
        return Err(format!("`{}` is not an action. The actions are: {}.", one_line(action, 64), list(known)));
    }
    let mut params = Params::parse(words)?;
    let request = match built_in {
        Some(built_in) => built_in_request(config, built_in, &mut params)?,
        None => own_action(config, action, &mut params)?,
    };
    match params.given.keys().next() {
        Some(name) => {
            Err(format!("`{}` is not a parameter of {action}. It takes: {}.", one_line(name, 64), list(&params.known)))
        }
        None => Ok(request),
    }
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

fn built_in_request(config: &Config, request: BuiltIn, params: &mut Params) -> Result<Request, String> {
    Ok(match request {
        BuiltIn::Status => {
            let project = params.take("project");
            if let Some(name) = &project {
                find_project(config, name)?;
            }
            Request::Status { project }
        }
        BuiltIn::Logs => {
            let (target, project) = project_for(config, request, params)?;
            Request::Logs { target, query: log_query(project, params)? }
        }
        BuiltIn::Changes => {
            let (target, project) = project_for(config, request, params)?;
            Request::Changes { target, refs: deployable(project, params.take("ref"))? }
        }
        BuiltIn::ReadFile => {
            let (target, _) = project_for(config, request, params)?;
            let path = params.require("path")?;
            if path.starts_with('/') || path.split('/').any(|part| part == "..") || path.contains('\0') {
                return Err("The path must be relative to the project's readable directory, with no `..`.".into());
            }
            let offset = params.number("byte_offset", 0, i64::MAX as u64)?.unwrap_or(0);
            Request::Inspect { target, step: Step::ReadFile { path, offset } }
        }
        BuiltIn::Deploy => {
            let (target, project) = project_for(config, request, params)?;
            let refs = deployable(project, params.take("ref"))?;
            Request::Change { target, change: Change::Deploy { refs }, wait: params.wait(30)? }
        }
        BuiltIn::Restart => {
            let (target, _) = project_for(config, request, params)?;
            Request::Change { target, change: Change::Restart, wait: params.wait(30)? }
        }
        BuiltIn::Rollback => {
            let (target, _) = project_for(config, request, params)?;
            let from = params.take("from");
            Request::Change { target, change: Change::Rollback { from }, wait: params.wait(30)? }
        }
        BuiltIn::Job => Request::Job { id: params.job()?, wait: params.wait(0)? },
        BuiltIn::Cancel => Request::Cancel { id: params.job()? },
        BuiltIn::Diff => Request::Diff { id: params.job()? },
        BuiltIn::Check => Request::Check,
        BuiltIn::Health => {
            let target = params.require("project")?;
            if find_project(config, &target)?.health.is_none() {
                return Err(format!("The owner has not set up a health check for {target}."));
            }
            Request::Inspect { target, step: Step::Health { seconds: 10 } }
        }
        BuiltIn::Passkey => passkey(params)?,
    })
}

/// Returns the project that a request names, if the owner has set that request up for it.
fn project_for<'a>(config: &'a Config, request: BuiltIn, params: &mut Params) -> Result<(String, &'a Project), String> {
    let name = params.require("project")?;
    let project = find_project(config, &name)?;
    if !project.offers().contains(&request) {
        let offered = list(project.offered_names());
        return Err(format!("The owner has not set up {} for {name}. It offers: {offered}.", request.name()));
    }
    Ok((name, project))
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

fn log_query(project: &Project, params: &mut Params) -> Result<Query, String> {
    let lines = params.number("lines", 1, 5000)?.unwrap_or(100);
    let (since, until) = (params.time("since")?, params.time("until")?);
    if since.zip(until).is_some_and(|(since, until)| since > until) {
        return Err("`since` is later than `until`. For an hour that ended an hour ago, give since=2h until=1h.".into());
    }
    let pattern = params.take("match").as_deref().map(logs::parse_pattern).transpose()?;
    let context = params.number("context", 0, MAX_CONTEXT)?.unwrap_or(0) as usize;
    let context = if pattern.is_some() { context } else { 0 };
    let cursor = match params.take("cursor").map(|text| Cursor::parse(&text)) {
        None => None,
        Some(Some(cursor)) if matches!(cursor, Cursor::Journal { .. }) == project.reads_journal() => Some(cursor),
        Some(_) => return Err("`cursor` is not one that this log gave. Copy it from the last reply.".into()),
    };
    Ok(Query { lines, since, until, pattern, context, cursor })
}

fn own_action(config: &Config, name: &str, params: &mut Params) -> Result<Request, String> {
    let action = config.action(name).ok_or("There is no such action.")?;
    let mut values = BTreeMap::new();
    for (name, param) in &action.params {
        let value =
            params.take(name).or_else(|| param.default_value()).ok_or_else(|| format!("`{}` is missing.", **name))?;
        values.insert(
            name.to_string(),
            param.accept(&value).map_err(|expected| format!("`{}` must be {expected}.", **name))?,
        );
    }
    let target = name.to_owned();
    let wait = params.wait(30)?;
    Ok(if action.is_job() {
        Request::Change { target, change: Change::Action { params: values }, wait }
    } else {
        Request::Inspect { target, step: Step::Action { params: values } }
    })
}

fn passkey(params: &mut Params) -> Result<Request, String> {
    let id = params.job()?;
    let decision = match params.require("decision")?.as_str() {
        "approve" => Decision::Approve,
        "deny" => Decision::Deny,
        _ => return Err("`decision` must be approve or deny.".into()),
    };
    let mut bytes = |name| from_base64url(&params.require(name)?).ok_or_else(|| format!("`{name}` must be base64url."));
    let assertion = Assertion {
        credential: bytes("credential")?,
        authenticator_data: bytes("authenticator_data")?,
        client_data: bytes("client_data")?,
        signature: bytes("signature")?,
    };
    Ok(Request::Passkey { id, decision, assertion })
}

/// Whatever is left in `given` once the action has taken its own is unknown.
struct Params {
    given: BTreeMap<String, String>,
    known: Vec<String>,
}

impl Params {
    fn parse<'a>(words: impl Iterator<Item = &'a str>) -> Result<Self, String> {
        let mut given = BTreeMap::new();
        for word in words {
            let (name, value) =
                word.split_once('=').ok_or_else(|| format!("`{}` is not NAME=VALUE.", one_line(word, 64)))?;
            let well_formed = value
                .split('%')
                .skip(1)
                .all(|rest| rest.get(..2).is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit())));
            let value = percent_decode_str(value).decode_utf8();
            let (true, Ok(value)) = (well_formed, value) else {
                return Err(format!("The value of `{}` is not percent-encoded UTF-8.", one_line(name, 64)));
            };
            if given.insert(name.to_owned(), value.into_owned()).is_some() {
                return Err(format!("`{}` is given twice.", one_line(name, 64)));
            }
        }
        Ok(Self { given, known: Vec::new() })
    }

    fn take(&mut self, name: &str) -> Option<String> {
        self.known.push(name.to_owned());
        self.given.remove(name)
    }

    fn require(&mut self, name: &str) -> Result<String, String> {
        self.take(name).ok_or_else(|| format!("`{name}` is missing."))
    }

    fn number(&mut self, name: &str, min: u64, max: u64) -> Result<Option<u64>, String> {
        let Some(text) = self.take(name) else { return Ok(None) };
        match text.parse() {
            Ok(number) if (min..=max).contains(&number) => Ok(Some(number)),
            _ => Err(format!("`{name}` must be a whole number from {min} to {max}.")),
        }
    }

    fn time(&mut self, name: &str) -> Result<Option<Time>, String> {
        let wrong =
            || format!("`{name}` must be a time ago, such as 15m or 2h, or like 2026-01-31T14:00:00Z, with its zone.");
        self.take(name).map(|text| logs::parse_time(&text, now()).ok_or_else(wrong)).transpose()
    }

    fn wait(&mut self, default: u64) -> Result<Duration, String> {
        Ok(Duration::from_secs(self.number("wait_seconds", 0, 600)?.unwrap_or(default)))
    }

    fn job(&mut self) -> Result<String, String> {
        let id = self.require("job")?;
        if is_job_id(&id) { Ok(id) } else { Err("That is not a job's id. `status` lists the recent ones.".into()) }
    }
}

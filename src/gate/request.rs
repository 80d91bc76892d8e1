//! Turns `ACTION [NAME=VALUE]...` into a request that is on the list, or refuses it.
//!
//! This is the only code that sees the caller's bytes. All that follows takes checked values.

use std::collections::BTreeMap;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::config::{Action, Config, Project};
use super::jobs::Decision;
use super::passkey::Assertion;
use super::step::Step;
use crate::common::{from_base64url, is_name, list, one_line, wildcard};

pub const MAX_LENGTH: usize = 8192;
pub const BUILT_IN: [&str; 8] = ["status", "logs", "read_file", "job", "deploy", "restart", "rollback", "passkey"];

#[derive(Debug)]
pub enum Request {
    Catalogue,
    Status {
        project: Option<String>,
    },
    /// Answered at once, and changes nothing.
    Look {
        target: String,
        step: Step,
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
    Rollback,
    Action {
        params: BTreeMap<String, String>,
    },
}

pub fn parse(config: &Config, line: &[u8]) -> Result<Request, String> {
    if line.len() > MAX_LENGTH {
        return Err(format!("The request is over {MAX_LENGTH} bytes."));
    }
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b" -_.,:/+@=%~".contains(byte);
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
    if !BUILT_IN.contains(&action) && config.action(action).is_none() {
        let known = BUILT_IN.into_iter().chain(config.actions.keys().map(|name| name.as_str()));
        return Err(format!("`{}` is not an action. The actions are: {}.", one_line(action, 64), list(known)));
    }
    let mut params = Params::parse(words)?;
    let request = match (action, config.action(action)) {
        (_, Some(own)) => own_action(action, own, &mut params)?,
        ("status", _) => Request::Status {
            project: params.take("project").map(|name| find(config, &name).map(|_| name)).transpose()?,
        },
        ("job", _) => Request::Job { id: params.job()?, wait: params.wait(0)? },
        ("passkey", _) => passkey(&mut params)?,
        _ => on_project(config, action, &mut params)?,
    };
    match params.given.keys().next() {
        Some(name) => {
            Err(format!("`{}` is not a parameter of {action}. It takes: {}.", one_line(name, 64), list(&params.known)))
        }
        None => Ok(request),
    }
}

pub fn is_job_id(id: &str) -> bool {
    is_name(id, 64)
}

/// A subset of git's ref names that is also safe as an argument and as a file name's part.
pub fn is_ref(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && !part.ends_with('.')
            && !part.ends_with(".lock")
    };
    name.len() <= 200
        && !name.contains("..")
        && name.split('/').all(is_part)
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./+".contains(&byte))
}

fn find<'a>(config: &'a Config, name: &str) -> Result<&'a Project, String> {
    config.project(name).ok_or_else(|| {
        format!(
            "`{}` is not a project. The projects are: {}.",
            one_line(name, 64),
            list(config.projects.keys().map(|name| name.as_str()))
        )
    })
}

fn on_project(config: &Config, action: &str, params: &mut Params) -> Result<Request, String> {
    let target = params.require("project")?;
    let project = find(config, &target)?;
    if !project.offers().contains(&action) {
        return Err(format!("The owner has not set up {action} for {target}. It offers: {}.", list(project.offers())));
    }
    let change = match action {
        "logs" => {
            return Ok(Request::Look {
                target,
                step: Step::Logs { lines: params.number("lines", 1, 5000)?.unwrap_or(100) },
            });
        }
        "read_file" => {
            let path = params.require("path")?;
            if path.starts_with('/') || path.split('/').any(|part| part == "..") || path.contains('\0') {
                return Err("The path must be relative to the project's readable directory, with no `..`.".into());
            }
            let offset = params.number("byte_offset", 0, i64::MAX as u64)?.unwrap_or(0);
            return Ok(Request::Look { target, step: Step::ReadFile { path, offset } });
        }
        "deploy" => Change::Deploy { refs: deployable(project, params.take("ref"))? },
        "restart" => Change::Restart,
        _ => Change::Rollback,
    };
    Ok(Request::Change { target, change, wait: params.wait(30)? })
}

fn deployable(project: &Project, name: Option<String>) -> Result<Vec<String>, String> {
    let allowed = list(&project.refs);
    let default = || project.refs.first().filter(|first| !first.contains('*')).cloned();
    let name = name.or_else(default).ok_or_else(|| format!("`ref` is missing. This project deploys: {allowed}."))?;
    let prefixes: &[&str] =
        if project.repository.is_some() && !name.starts_with("refs/") { &["refs/heads/", "refs/tags/"] } else { &[""] };
    let full_names = prefixes.iter().map(|prefix| format!("{prefix}{name}"));
    let refs: Vec<String> =
        full_names.filter(|full| is_ref(&name) && project.refs.iter().any(|pattern| wildcard(pattern, full))).collect();
    if refs.is_empty() {
        Err(format!("The ref `{}` may not be deployed. This project deploys: {allowed}.", one_line(&name, 64)))
    } else {
        Ok(refs)
    }
}

fn own_action(name: &str, action: &Action, params: &mut Params) -> Result<Request, String> {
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
        Request::Look { target, step: Step::Action { params: values } }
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
            let value = percent_decode_str(value).decode_utf8().ok().filter(|_| well_formed);
            let value =
                value.ok_or_else(|| format!("The value of `{}` is not percent-encoded UTF-8.", one_line(name, 64)))?;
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
        let number = self.take(name).map(|text| text.parse().ok().filter(|number| (min..=max).contains(number)));
        number
            .map(|number| number.ok_or_else(|| format!("`{name}` must be a whole number from {min} to {max}.")))
            .transpose()
    }

    fn wait(&mut self, default: u64) -> Result<Duration, String> {
        Ok(Duration::from_secs(self.number("wait_seconds", 0, 600)?.unwrap_or(default)))
    }

    fn job(&mut self) -> Result<String, String> {
        Some(self.require("job")?)
            .filter(|id| is_job_id(id))
            .ok_or_else(|| "That is not a job's id. `status` lists the recent ones.".into())
    }
}

//! What the server asks a gate, as the line that the gate parses.

use std::collections::BTreeMap;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::protocol::gate::{BuiltIn, Feature};

/// A request that starts a job asks for its reply at once, so that the job's id is known should the connection drop.
pub enum Request {
    Catalogue,
    Status {
        project: Option<String>,
    },
    Logs {
        project: String,
        lines: Option<u64>,
        /// `since`, `match` and the like, which not every gate takes.
        filters: BTreeMap<String, String>,
    },
    Changes {
        project: String,
        git_ref: Option<String>,
    },
    ReadFile {
        project: String,
        path: String,
        byte_offset: Option<u64>,
    },
    Job {
        job: String,
        wait_seconds: u64,
    },
    Deploy {
        project: String,
        git_ref: Option<String>,
    },
    Restart {
        project: String,
    },
    Rollback {
        project: String,
        from: Option<String>,
    },
    Cancel {
        job: String,
    },
    Diff {
        job: String,
    },
    Check,
    Health {
        project: String,
    },
    /// `assertion` has the decision and the signature's parts, as the browser sent them.
    Passkey {
        job: String,
        assertion: BTreeMap<String, String>,
    },
    Action {
        name: String,
        params: BTreeMap<String, String>,
        /// It runs within the request, and not as a job.
        is_read: bool,
    },
}

struct Line(String);

impl Request {
    /// What a gate must offer to take it.
    pub fn feature(&self) -> Option<Feature> {
        match self {
            Self::Logs { filters, .. } if !filters.is_empty() => Some(Feature::LogFilters),
            Self::Rollback { from: Some(_), .. } => Some(Feature::RollbackFrom),
            Self::Changes { .. } => Some(Feature::Changes),
            Self::Cancel { .. } => Some(Feature::Cancel),
            _ => None,
        }
    }

    pub fn line(&self) -> String {
        let start = |request: BuiltIn| Line(request.word());
        let line = match self {
            Self::Catalogue => Line(String::new()),
            Self::Status { project } => start(BuiltIn::Status).maybe("project", project),
            Self::Logs { project, lines, filters } => {
                start(BuiltIn::Logs).with("project", project).maybe("lines", lines).all(filters)
            }
            Self::Changes { project, git_ref } => {
                start(BuiltIn::Changes).with("project", project).maybe("ref", git_ref)
            }
            Self::ReadFile { project, path, byte_offset } => {
                start(BuiltIn::ReadFile).with("project", project).with("path", path).maybe("byte_offset", byte_offset)
            }
            Self::Job { job, wait_seconds } => start(BuiltIn::Job).with("job", job).with("wait_seconds", wait_seconds),
            Self::Deploy { project, git_ref } => {
                start(BuiltIn::Deploy).with("project", project).maybe("ref", git_ref).at_once()
            }
            Self::Restart { project } => start(BuiltIn::Restart).with("project", project).at_once(),
            Self::Rollback { project, from } => {
                start(BuiltIn::Rollback).with("project", project).maybe("from", from).at_once()
            }
            Self::Cancel { job } => start(BuiltIn::Cancel).with("job", job),
            Self::Diff { job } => start(BuiltIn::Diff).with("job", job),
            Self::Check => start(BuiltIn::Check),
            Self::Health { project } => start(BuiltIn::Health).with("project", project),
            Self::Passkey { job, assertion } => start(BuiltIn::Passkey).with("job", job).all(assertion),
            Self::Action { name, params, .. } => Line(name.clone()).all(params).at_once(),
        };
        line.0
    }
}

impl Line {
    fn with(self, name: &str, value: &impl ToString) -> Self {
        Self(format!("{} {name}={}", self.0, utf8_percent_encode(&value.to_string(), NON_ALPHANUMERIC)))
    }

    fn maybe(self, name: &str, value: &Option<impl ToString>) -> Self {
        match value {
            Some(value) => self.with(name, value),
            None => self,
        }
    }

    fn all(self, params: &BTreeMap<String, String>) -> Self {
        params.iter().fold(self, |line, (name, value)| line.with(name, value))
    }

    fn at_once(self) -> Self {
        self.with("wait_seconds", &0)
    }
}

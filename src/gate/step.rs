//! One command of a project or an action, and the argv that the configuration gives it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::config::{Config, MAX_DIRECT_SECONDS};
use super::leftovers::Family;
use super::refs;
use super::template::Template;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Status,
    /// The owner's own command.
    Logs {
        lines: u64,
    },
    /// The unit's journal, newest first, between two Unix times.
    Journal {
        since: Option<u64>,
        until: Option<u64>,
    },
    ReadFile {
        path: String,
        offset: u64,
    },
    Deploy {
        revision: String,
    },
    Health {
        seconds: u64,
    },
    Restart,
    Action {
        params: BTreeMap<String, String>,
    },
    /// Ends what these have left running.
    Sweep {
        families: Vec<Family>,
    },
    /// Returns the project's secret values, which the gate masks in what other helpers print.
    Secrets,
    /// Tries what the helper's commands need, and runs none.
    Probe,
}

/// The command that a step runs.
pub struct Plan<'a> {
    pub argv: Vec<String>,
    pub env: &'a BTreeMap<String, String>,
    pub limit: Duration,
}

pub struct HelperAddress<'a> {
    pub name: String,
    /// Only a helper that is a systemd unit has a socket.
    pub socket: Option<&'a Path>,
}

impl Step {
    /// `None` if the configuration has no such command. Values are checked again, so that a unit which runs
    /// steps need not trust the gate's account.
    pub fn plan<'a>(&self, config: &'a Config, target: &str, source: &Path) -> Option<Plan<'a>> {
        if let Self::Action { params } = self {
            let action = config.action(target)?;
            let mut values = BTreeMap::new();
            for (name, param) in &action.params {
                values.insert(name.to_string(), param.accept(params.get(name.as_str())?).ok()?);
            }
            let seconds = action.timeout_seconds.map_or(if action.is_job() { 900 } else { 30 }, |seconds| seconds.0);
            let limit = Duration::from_secs(seconds as u64);
            return Some(Plan { argv: action.argv.fill(&values), env: &action.env, limit });
        }
        let project = config.project(target)?;
        let for_unit = |argv: &[&str]| Some(Template::of(&[argv, &[project.unit.as_ref()?]].concat()));
        let mut values = BTreeMap::new();
        let (template, seconds) = match self {
            Self::Status => (project.status.clone().or_else(|| for_unit(&["systemctl", "is-active"]))?, 10),
            Self::Logs { lines } => {
                values.insert("lines".into(), lines.to_string());
                (project.logs.clone()?, MAX_DIRECT_SECONDS)
            }
            Self::Journal { since, until } if project.logs.is_none() => {
                let times =
                    [since.map(|time| format!("--since=@{time}")), until.map(|time| format!("--until=@{time}"))];
                let mut argv =
                    vec!["journalctl", "--no-pager", "--quiet", "--all", "--reverse", "--output=short-iso-precise"];
                argv.extend(times.iter().flatten().map(String::as_str).chain(["--unit"]));
                (for_unit(&argv)?, MAX_DIRECT_SECONDS)
            }
            Self::Restart => {
                let default = || for_unit(&["systemctl", "--no-ask-password", "restart"]);
                (project.restart.clone().or_else(default)?, project.timeout_seconds.0)
            }
            Self::Deploy { revision } if refs::is_revision(revision) => {
                values.insert("revision".into(), revision.clone());
                values.insert("source".into(), source.to_string_lossy().into_owned());
                (project.deploy.clone()?, project.timeout_seconds.0)
            }
            Self::Health { seconds } => {
                (project.health.clone()?, project.health_timeout_seconds.0.min(*seconds as i64).max(1))
            }
            _ => return None,
        };
        Some(Plan { argv: template.fill(&values), env: &project.env, limit: Duration::from_secs(seconds as u64) })
    }

    /// The helper that may run this step.
    pub fn helper<'a>(&self, config: &'a Config, target: &str) -> HelperAddress<'a> {
        match (config.project(target), &config.journal_socket) {
            (Some(_), Some(socket)) if matches!(self, Self::Journal { .. }) => {
                HelperAddress { name: "journal".into(), socket: Some(socket) }
            }
            (Some(project), _) => {
                HelperAddress { name: format!("project:{target}"), socket: project.socket.as_deref() }
            }
            (None, _) => HelperAddress {
                name: format!("action:{target}"),
                socket: config.action(target).and_then(|action| action.socket.as_deref()),
            },
        }
    }
}

//! The gate's configuration: all that the gateway key can make happen.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Deserializer};

use super::passkey::Approver;
use super::refs;
use super::template::Template;
use crate::base::text::{is_name, list, without_credentials};
use crate::base::toml::{Bounded, read_toml};
use crate::protocol::gate::RequestKind;

pub const DEFAULT_FILE: &str = "/etc/mcp-sandbox/gate.toml";
/// The account that `setup` and the NixOS module make.
pub const ACCOUNT: &str = "mcp-gate";
/// A request that is answered at once must fit in one tool call.
pub const MAX_DIRECT_SECONDS: i64 = 40;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default = "default_state_dir")]
    pub state_dir: PathBuf,
    #[serde(default)]
    pub approvers: Vec<Approver>,
    #[serde(default = "seconds::<900>")]
    pub approval_timeout_seconds: Seconds,
    /// A project or action with neither `user` nor `socket` runs as the gate's own account, and gets no helper.
    #[serde(default)]
    pub allow_gate_account: bool,
    /// Runs the default `logs` of every project, as a user that may read the journal.
    pub journal_socket: Option<PathBuf>,
    #[serde(default)]
    pub projects: BTreeMap<Checked<String>, Checked<Project>>,
    #[serde(default)]
    pub actions: BTreeMap<Checked<String>, Checked<Action>>,
    #[serde(skip)]
    pub file: PathBuf,
    /// The projects and actions that name neither a user nor a socket, and get both from `setup`.
    #[serde(skip)]
    pub with_own_user: BTreeSet<String>,
}

type Seconds = Bounded<1, 86_400>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Project {
    pub unit: Option<String>,
    pub status: Option<Template>,
    pub logs: Option<Template>,
    pub restart: Option<Template>,
    pub repository: Option<String>,
    /// Has the token for an `https://` repository. Only the gate's account reads it.
    pub token_file: Option<PathBuf>,
    /// Goes with that token.
    pub username: Option<String>,
    #[serde(default)]
    pub refs: Vec<String>,
    /// The URLs that a submodule may be fetched from.
    #[serde(default)]
    pub submodules: Vec<String>,
    pub deploy: Option<Template>,
    /// The time limit for one run of `deploy` or `restart`.
    #[serde(default = "seconds::<900>")]
    pub timeout_seconds: Seconds,
    pub health: Option<Template>,
    #[serde(default = "seconds::<30>")]
    pub health_timeout_seconds: Seconds,
    pub readable: Option<PathBuf>,
    #[serde(default)]
    pub approval: bool,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Secret variables. Only the project's helper reads it.
    pub env_file: Option<PathBuf>,
    /// The fetch's environment variables, such as `GIT_SSH_COMMAND`.
    #[serde(default)]
    pub git_env: BTreeMap<String, String>,
    /// Leads to `mcp-sandbox-gate step`, running as the project's user.
    pub socket: Option<PathBuf>,
    /// The user that `setup` runs the project's helper as. With it, `socket` has a default.
    pub user: Option<User>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Action {
    pub description: String,
    pub argv: Template,
    #[serde(default)]
    pub read_only: bool,
    #[serde(default)]
    pub approval: bool,
    pub timeout_seconds: Option<Seconds>,
    #[serde(default)]
    pub params: BTreeMap<Checked<String>, Checked<Param>>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub socket: Option<PathBuf>,
    pub user: Option<User>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct User(pub String);

impl TryFrom<String> for User {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name == ACCOUNT {
            Err(format!("{ACCOUNT} is the gate's own account. Name a user for this alone"))
        } else if is_name(&name.replace(['.', '_'], "a"), 32) && !name.starts_with(|c: char| c.is_ascii_digit()) {
            Ok(Self(name))
        } else {
            Err(format!("`{name}` cannot be a user's name. Use up to 32 letters, digits, - and _"))
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Param {
    pub description: Option<String>,
    pub one_of: Option<Vec<String>>,
    pub min: Option<i64>,
    pub max: Option<i64>,
    pub pattern: Option<String>,
    pub default: Option<toml::Value>,
}

/// Checked as it is read, so that an error names its line.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Checked<T>(T);

pub trait Check {
    fn check(&self) -> Result<(), String>;
}

impl Config {
    pub fn load(file: &Path) -> anyhow::Result<Self> {
        // An error quotes its line, which may be a `repository` with a token.
        let mut config: Self = read_toml(file).map_err(|error| match error.downcast_ref::<std::io::Error>() {
            Some(_) => error,
            None => anyhow::Error::msg(without_credentials(&error.to_string())),
        })?;
        let file = std::path::absolute(file)?;
        for name in config.actions.keys() {
            let taken = RequestKind::parse(name).is_some() || config.projects.contains_key(name);
            anyhow::ensure!(
                !taken,
                "{}: actions.{} has the name of a project or a built-in action. Rename it.",
                file.display(),
                **name
            );
        }
        config.fill_in_sockets();
        Ok(Self { state_dir: file.parent().unwrap_or(&file).join(&config.state_dir), file, ..config })
    }

    /// Each project and action gets the socket that `setup` makes for it, unless it may run as the gate's account.
    fn fill_in_sockets(&mut self) {
        let mut fill = |kind: &str, name: &str, user: &Option<User>, socket: &mut Option<PathBuf>| {
            let is_unnamed = user.is_none() && socket.is_none();
            if is_unnamed && self.allow_gate_account {
                return false;
            }
            self.with_own_user.extend(is_unnamed.then(|| name.to_owned()));
            socket.get_or_insert(default_socket(&format!("{kind}:{name}")));
            is_unnamed || user.is_some()
        };
        for (Checked(name), Checked(project)) in &mut self.projects {
            if fill("project", name, &project.user, &mut project.socket) && project.reads_journal() {
                self.journal_socket.get_or_insert(default_socket("journal"));
            }
        }
        for (Checked(name), Checked(action)) in &mut self.actions {
            fill("action", name, &action.user, &mut action.socket);
        }
    }

    /// Says what to do about a project or action that `setup` has yet to give its helper.
    pub fn lacks_helper(&self, target: &str) -> Option<String> {
        let project_socket = self.project(target).and_then(|project| project.socket.as_ref());
        let socket = project_socket.or_else(|| self.action(target)?.socket.as_ref())?;
        (self.with_own_user.contains(target) && !socket.exists()).then(|| {
            format!(
                "{target} has no user of its own yet, and its commands may not run as the gate's account. \
                 The owner must run `mcp-sandbox-gate setup` on production or, without systemd, \
                 set `allow_gate_account` at the top of the gate's file"
            )
        })
    }

    /// Returns the state directory, which is created if it is missing. Other users may pass through it, to a commit
    /// that was unpacked for them, but not list it.
    pub fn ensure_state_dir(&self) -> anyhow::Result<&Path> {
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o711).create(&self.state_dir);
        made.with_context(|| format!("the gate's account needs the directory {}", self.state_dir.display()))?;
        Ok(&self.state_dir)
    }

    pub fn project(&self, name: &str) -> Option<&Project> {
        self.projects.get(name).map(Deref::deref)
    }

    pub fn has_repository(&self, name: &str) -> bool {
        self.project(name).is_some_and(|project| project.repository.is_some())
    }

    pub fn action(&self, name: &str) -> Option<&Action> {
        self.actions.get(name).map(Deref::deref)
    }

    /// Projects and actions alike: each has its own ledger of jobs.
    pub fn targets(&self) -> impl Iterator<Item = &str> {
        self.projects.keys().chain(self.actions.keys()).map(|name| name.as_str())
    }
}

impl Project {
    /// The requests that this project can answer.
    pub fn offers(&self) -> Vec<RequestKind> {
        let unit = self.unit.is_some();
        let deploy = self.deploy.is_some();
        let all = [
            (RequestKind::Status, true),
            (RequestKind::Logs, unit || self.logs.is_some()),
            (RequestKind::ReadFile, self.readable.is_some()),
            (RequestKind::Deploy, deploy),
            (RequestKind::Restart, unit || self.restart.is_some()),
            (RequestKind::Rollback, deploy),
            (RequestKind::Changes, self.repository.is_some()),
        ];
        all.into_iter().filter_map(|(request, offered)| offered.then_some(request)).collect()
    }

    pub fn reads_journal(&self) -> bool {
        self.unit.is_some() && self.logs.is_none()
    }

    /// The commands that the owner wrote, each with its key.
    pub fn commands(&self) -> impl Iterator<Item = (&'static str, &Template)> {
        let all = [
            ("status", &self.status),
            ("logs", &self.logs),
            ("restart", &self.restart),
            ("deploy", &self.deploy),
            ("health", &self.health),
        ];
        all.into_iter().filter_map(|(key, command)| Some((key, command.as_ref()?)))
    }

    pub fn offered_names(&self) -> Vec<String> {
        self.offers().into_iter().map(|request| request.name().to_owned()).collect()
    }
}

impl Check for Project {
    fn check(&self) -> Result<(), String> {
        let has_repository = self.repository.is_some();
        for (key, command) in self.commands() {
            let placeholders: &[&str] = match key {
                "logs" => &["lines"],
                "deploy" if has_repository => &["revision", "source"],
                "deploy" => &["revision"],
                _ => &[],
            };
            command.check(key, placeholders)?;
        }
        if self.deploy.is_some() == self.refs.is_empty() || (has_repository && self.deploy.is_none()) {
            return Err("`deploy` and `refs` go together, and `repository` needs both. \
                        `refs` says what may be deployed, such as [\"refs/heads/main\"]"
                .into());
        }
        if let Some(bad) = self.refs.iter().find(|pattern| {
            refs::check(&pattern.replace('*', "x"), has_repository).is_err()
                || pattern.starts_with("refs/") != has_repository
        }) {
            let form = if has_repository {
                "with a repository, write it in full, like refs/heads/main or refs/tags/v*"
            } else {
                "without a repository, write a plain pattern like v*"
            };
            return Err(format!("`{bad}` cannot be in `refs`: {form}"));
        }
        if self.unit.as_ref().is_some_and(|unit| {
            unit.starts_with('-') || unit.is_empty() || unit.contains(['*', '?', '[', '{', ' ', '/'])
        }) {
            return Err("`unit` must be the name of one systemd unit, such as app.service".into());
        }
        let is_location = |url: &String| url.starts_with('/') || url.contains(':');
        if self.readable.as_ref().is_some_and(|directory| directory.is_relative())
            || !self.repository.as_ref().is_none_or(is_location)
        {
            return Err("`readable` must be an absolute path, and `repository` one or a URL".into());
        }
        if self.env_file.iter().chain(&self.token_file).any(|file| file.is_relative()) {
            return Err("`env_file` and `token_file` must be absolute paths".into());
        }
        if self.repository.iter().chain(&self.submodules).any(|url| has_credentials(url)) {
            return Err("every project's user can read this file, so a URL in it cannot have a token or a password. \
                        Put the token in a file that only the gate's account can read, name that in `token_file`, \
                        and move any user's name to `username`"
                .into());
        }
        if self.token_file.is_some() && !self.repository.as_ref().is_some_and(|url| url.starts_with("http")) {
            return Err("`token_file` is for a `repository` with an https:// URL".into());
        }
        if !self.submodules.is_empty() && !has_repository {
            return Err("`submodules` needs a `repository`".into());
        }
        if !self.submodules.iter().all(is_location) {
            return Err("each of `submodules` must be a URL or an absolute path, such as \
                        https://git.example.com/me/*"
                .into());
        }
        Ok(())
    }
}

/// An SSH URL's user is no secret, but that of an HTTP one is often the token.
fn has_credentials(url: &str) -> bool {
    let Some((scheme, rest)) = url.split_once("://") else { return false };
    let login = rest.split('/').next().and_then(|authority| authority.rsplit_once('@'));
    login.is_some_and(|(login, _)| login.contains(':') || scheme.to_ascii_lowercase().starts_with("http"))
}

impl Action {
    /// Whether it runs as a job. Otherwise its request waits for its output.
    pub fn is_job(&self) -> bool {
        !self.read_only || self.approval
    }
}

impl Check for Action {
    fn check(&self) -> Result<(), String> {
        let names: Vec<&str> = self.params.keys().map(|name| name.as_str()).collect();
        self.argv.check("argv", &names)?;
        if let Some(name) =
            names.iter().find(|&&name| !self.argv.uses(name) || self.argv.program_uses(name) || name == "wait_seconds")
        {
            return Err(format!(
                "the parameter `{name}` must appear as {{{name}}} in `argv`, after the program, \
                 and cannot be named wait_seconds"
            ));
        }
        if !self.is_job() && self.timeout_seconds.is_some_and(|seconds| seconds.0 > MAX_DIRECT_SECONDS) {
            return Err(format!(
                "a read_only action is answered at once, so its timeout_seconds can be {MAX_DIRECT_SECONDS} at most"
            ));
        }
        Ok(())
    }
}

impl Param {
    /// The value as the command will get it, or what was expected.
    pub fn accept(&self, value: &str) -> Result<String, String> {
        if let Some(choices) = &self.one_of {
            let is_listed = choices.iter().any(|choice| choice == value);
            return if is_listed { Ok(value.into()) } else { Err(format!("one of: {}", list(choices))) };
        }
        if let (Some(min), Some(max)) = (self.min, self.max) {
            return match value.parse::<i64>() {
                Ok(number) if (min..=max).contains(&number) => Ok(number.to_string()),
                _ => Err(format!("a whole number from {min} to {max}")),
            };
        }
        let pattern = self.pattern.as_deref().unwrap_or_default();
        // However loose the pattern, a value is never an option and never climbs out of a directory.
        if let Some(control) = value.chars().find(|c| c.is_control()) {
            let found = match control {
                '\n' | '\r' => "a line break".into(),
                '\t' => "a tab".into(),
                other => format!("U+{:04X}", u32::from(other)),
            };
            return Err(format!("one line without control characters, and it has {found}"));
        }
        if value.starts_with('-') {
            return Err("text that does not start with -, which a program would take for an option".into());
        }
        if value.split('/').any(|part| part == "..") {
            return Err("text without .. as a part of a path".into());
        }
        if anchored(pattern).is_ok_and(|pattern| pattern.is_match(value)) {
            Ok(value.into())
        } else {
            Err(format!("text that matches {pattern}"))
        }
    }

    pub fn default_value(&self) -> Option<String> {
        self.default.as_ref().map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }
}

impl Check for Param {
    fn check(&self) -> Result<(), String> {
        match (&self.one_of, self.min, self.max, &self.pattern) {
            (Some(choices), None, None, None) if !choices.is_empty() => {}
            (None, Some(min), Some(max), None) if min <= max => {}
            (None, None, None, Some(pattern)) => {
                anchored(pattern).map_err(|error| error.to_string())?;
            }
            _ => return Err("a parameter needs exactly one of: one_of = [...], min with max, or pattern".into()),
        }
        if let Some(default) = self.default_value() {
            self.accept(&default).map_err(|expected| format!("the default must be {expected}"))?;
        }
        Ok(())
    }
}

impl Check for String {
    fn check(&self) -> Result<(), String> {
        if is_name(self, 32) {
            Ok(())
        } else {
            Err(format!("`{self}` cannot be a name. Use up to 32 letters, digits, - and _"))
        }
    }
}

/// The pattern is compiled alone first, so that one like `a)|(b` cannot break out of the anchors.
fn anchored(pattern: &str) -> Result<regex::Regex, regex::Error> {
    regex::Regex::new(pattern).and_then(|_| regex::Regex::new(&format!(r"\A(?:{pattern})\z")))
}

impl<'de, T: Deserialize<'de> + Check> Deserialize<'de> for Checked<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = T::deserialize(deserializer)?;
        value.check().map(|()| Self(value)).map_err(serde::de::Error::custom)
    }
}

impl<T> Deref for Checked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl std::borrow::Borrow<str> for Checked<String> {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// The name of a helper's socket unit and service unit. The NixOS module uses the same.
pub fn unit_name(serves: &str) -> String {
    format!("mcp-sandbox-gate-{}", serves.replace(':', "-"))
}

fn default_socket(serves: &str) -> PathBuf {
    format!("/run/{}.sock", unit_name(serves)).into()
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn default_state_dir() -> PathBuf {
    "/var/lib/mcp-sandbox-gate".into()
}

fn seconds<const N: i64>() -> Seconds {
    Bounded(N)
}

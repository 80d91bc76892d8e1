//! The gate's replies. A reader ignores the fields that it does not know.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::text::is_name;

/// What a job does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobKind {
    #[default]
    Deploy,
    Restart,
    Rollback,
    /// One of the owner's actions, by name.
    #[serde(untagged)]
    #[strum(transparent)]
    Action(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Status {
    #[default]
    PendingApproval,
    Denied,
    Expired,
    Running,
    Succeeded,
    Failed,
    RolledBack,
    RollbackFailed,
    Interrupted,
    /// One that a newer gate has written into a ledger.
    #[serde(other)]
    Unknown,
}

/// The message of a deploy or a rollback about which there is no more to say than that it has succeeded.
pub fn went_live(revision: &str) -> String {
    format!("{revision} is live.")
}

pub fn is_job_id(id: &str) -> bool {
    is_name(id, 64)
}

/// The part of the catalogue that every version of the protocol has.
#[cfg(feature = "server")]
#[derive(Deserialize)]
pub struct Version {
    pub protocol: u32,
}

/// The reply to an empty request. The server stores it, and one that an earlier release has stored lacks some fields.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Catalogue {
    pub protocol: u32,
    pub host: String,
    pub projects: Vec<ProjectEntry>,
    pub actions: Vec<ActionEntry>,
    /// The passkeys that may approve.
    pub passkeys: Vec<Passkey>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProjectEntry {
    pub name: String,
    pub actions: Vec<String>,
    pub refs: Vec<String>,
    pub approval: bool,
    /// The project takes `gate.health`.
    pub has_health_check: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ActionEntry {
    pub name: String,
    pub description: String,
    pub read_only: bool,
    pub approval: bool,
    pub params: BTreeMap<String, ParamEntry>,
}

#[derive(Serialize, Deserialize)]
pub struct ParamEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub one_of: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<serde_json::Value>,
}

/// The reply to `status` without a project.
#[derive(Serialize, Deserialize)]
pub struct Overview {
    pub host: String,
    pub projects: Vec<ProjectOverview>,
    pub recent_actions: Vec<JobSummary>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum ProjectOverview {
    Status(ProjectStatus),
    Failed { project: String, error: String },
}

/// The reply to `status` with a project.
#[derive(Serialize, Deserialize)]
pub struct ProjectStatus {
    pub project: String,
    pub state: Option<String>,
    pub live_revision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live_subject: Option<String>,
    pub actions: Vec<String>,
    pub refs: Vec<String>,
    pub approval: bool,
    /// Newest first.
    pub recent: Vec<JobSummary>,
}

#[derive(Serialize, Deserialize)]
pub struct JobSummary {
    pub job: String,
    pub action: JobKind,
    pub status: Status,
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    pub git_ref: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub params: BTreeMap<String, String>,
    pub requested: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decided_by: Option<String>,
}

/// The reply to `job`, to `passkey`, and to every request that starts a job.
#[derive(Serialize, Deserialize)]
pub struct JobReport {
    pub job: String,
    pub status: Status,
    pub revision: Option<String>,
    pub live_revision: Option<String>,
    pub action: JobKind,
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    pub git_ref: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub params: BTreeMap<String, String>,
    pub requested: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished: Option<String>,
    pub host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Expiry>,
    /// What the commit has that its deploy leaves out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decided_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval: Option<Approval>,
    pub output: String,
    /// The job is that of an earlier, equal request.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repeated: bool,
}

/// The challenge to sign for each decision, and the passkeys that may sign.
#[derive(Serialize, Deserialize)]
pub struct Approval {
    pub approve: String,
    pub deny: String,
    pub passkeys: Vec<Passkey>,
    /// How root on production starts the gate, as a line for a shell.
    pub command: String,
}

#[derive(Serialize, Deserialize)]
pub struct Passkey {
    pub origin: String,
    pub credential: String,
    pub label: String,
}

/// The reply to `logs`, to `read_file`, to `gate.health`, and to a read-only action.
#[derive(Serialize)]
pub struct Inspection {
    #[serde(flatten)]
    pub subject: Subject,
    #[serde(flatten)]
    pub output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Project(String),
    Action(String),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Output {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_byte_offset: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cut_short: Option<bool>,
    /// Leads to a log's older lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cursor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
}

/// The reply to `changes`. It has no file's content.
#[derive(Serialize)]
pub struct Changes {
    pub project: String,
    pub live_revision: Option<String>,
    pub revision: String,
    #[serde(rename = "ref")]
    pub git_ref: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// Newest first.
    pub commits: Vec<Commit>,
    /// The live commits that `revision` does not have.
    pub dropped: Vec<Commit>,
    pub files: Vec<ChangedFile>,
}

#[derive(Serialize, Deserialize)]
pub struct Commit {
    pub id: String,
    pub subject: String,
    pub author: String,
}

#[derive(Serialize, Deserialize)]
pub struct ChangedFile {
    pub path: String,
    /// `added`, `modified` or `deleted`. A file that has moved is two of them, so that its content is shown.
    pub status: String,
}

/// The reply to `gate.diff`: what a waiting job would change. It is for the owner's eyes, and no tool returns it.
#[derive(Serialize, Deserialize)]
pub struct Diff {
    pub revision: String,
    /// Each way in which `files` is incomplete or may mislead.
    pub warnings: Vec<String>,
    pub commits: Vec<Commit>,
    pub dropped: Vec<Commit>,
    pub files: Vec<FileDiff>,
}

#[derive(Serialize, Deserialize)]
pub struct FileDiff {
    #[serde(flatten)]
    pub file: ChangedFile,
    /// What `patch` does not show, or shows misleadingly.
    pub warnings: Vec<String>,
    /// Unified hunks, in which every character is visible.
    pub patch: String,
    /// The counts cover the file's whole change, however much of it `patch` has. A binary file has none.
    pub lines: Option<LineCounts>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LineCounts {
    pub added: u64,
    pub removed: u64,
}

/// Why a job that waited for approval can no longer get it.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expiry {
    Timeout,
    /// Another job has changed what is live.
    Superseded,
}

/// The reply to `gate.check`.
#[derive(Serialize, Deserialize)]
pub struct Checkup {
    pub findings: Vec<Finding>,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    /// The project or action.
    pub target: String,
    /// What was seen, and how to fix it.
    pub message: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    Fail,
    Warn,
}

impl Level {
    /// The level as `check` and `doctor` print it.
    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Fail => "FAIL",
            Self::Warn => "warn",
        }
    }
}

/// The reply to a request that was refused, or that the gate itself failed at.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Failure {
    pub error: String,
    /// The request is not allowed, or not possible now. Nothing ran.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub refused: bool,
}

//! Programs and notebook cells, which a sandbox's worker runs as jobs, and what comes of them.

use serde::{Deserialize, Serialize};

use super::error::Error;
use super::git::GitRoute;
use super::names::JobId;
use super::packages::Ecosystem;

/// Runs code as a job. Sent again with the same `job`, it reports on that job and starts nothing.
#[derive(Serialize, Deserialize)]
pub struct RunCode {
    pub job: JobId,
    pub label: String,
    pub language: Language,
    pub code: String,
    /// Added to the sandbox's list of packages before the code runs.
    pub packages: Vec<String>,
    /// Run the code as a cell of the language's session, and not as a program of its own.
    pub session: bool,
    /// Nothing else will run in this sandbox, so what was built for it can go.
    pub is_last: bool,
    /// Counted from the start of the code itself.
    pub timeout_ms: Option<u64>,
    pub wait_ms: u64,
    pub git: Option<GitRoute>,
}

/// Gives a new sandbox's project a `node_modules` of its own.
#[derive(Serialize, Deserialize)]
pub struct InstallProject {
    pub job: JobId,
    pub packages: Vec<String>,
    pub wait_ms: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    JavaScript,
    TypeScript,
    Python,
}

/// What a task has produced beside its output. It is stored in the job's record.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub stage: Stage,
    /// Why the job failed before or outside the code itself. Its standard error has the same message.
    pub failure: Option<Error>,
    pub install_log: String,
    /// The value of the code's last expression.
    pub value: Option<String>,
    pub made: Made,
    /// This cell has started its session's process, which is a job of its own.
    pub began_session: bool,
    /// Set in the job of a session's process: the cell that started it.
    pub first_cell: Option<JobId>,
    pub notes: Vec<String>,
}

/// How far a task has got.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Starting,
    /// Waiting for this earlier cell of the session to end.
    Queued(JobId),
    Installing,
    Running {
        since: FileTime,
    },
}

/// A time on the coarse clock with which the kernel stamps files.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Hash, Serialize, Deserialize)]
pub struct FileTime {
    pub seconds: i64,
    pub nanoseconds: i64,
}

/// The files that code has written.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Made {
    /// Each path, relative to the workspace, with its size.
    pub files: Vec<(String, u64)>,
    /// `files` was cut short, or the search for files was.
    pub has_more: bool,
    /// The paths of the images that the code displayed.
    pub charts: Vec<String>,
}

impl Language {
    pub fn ecosystem(self) -> Ecosystem {
        if self == Self::Python { Ecosystem::Python } else { Ecosystem::Node }
    }
}

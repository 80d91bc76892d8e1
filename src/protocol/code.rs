//! Programs and notebook cells, which a sandbox's worker runs as jobs, and what comes of them.

use serde::{Deserialize, Serialize};

use super::error::Error;
use super::git::GitRoute;
use super::names::JobId;
use super::packages::Ecosystem;

/// Sent again with the same id, it reads the job and starts nothing.
#[derive(Serialize, Deserialize)]
pub struct RunCode {
    pub job: JobId,
    pub label: String,
    pub language: Language,
    pub code: String,
    /// They are added to the sandbox's list.
    pub packages: Vec<String>,
    /// It is a cell of the language's session, and not a program of its own.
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

/// It is stored in the job's record.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub stage: Stage,
    /// Why the job did not get to its work. Its standard error has the same words.
    pub failure: Option<Error>,
    pub install_log: String,
    /// Of the last expression.
    pub value: Option<String>,
    pub made: Made,
    /// This cell has started its session's process, which is a job of its own.
    pub began_session: bool,
    /// Of that job: the cell.
    pub first_cell: Option<JobId>,
    pub notes: Vec<String>,
}

/// How far it has got.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Starting,
    /// Behind this cell.
    Queued(JobId),
    Installing,
    Running {
        since: FileTime,
    },
}

/// On the clock of the file system.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Hash, Serialize, Deserialize)]
pub struct FileTime {
    pub seconds: i64,
    pub nanoseconds: i64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Made {
    /// Below the workspace, each with its size.
    pub files: Vec<(String, u64)>,
    /// There are others, or may be.
    pub has_more: bool,
    /// The files of the images that it showed.
    pub charts: Vec<String>,
}

impl Language {
    pub fn ecosystem(self) -> Ecosystem {
        if self == Self::Python { Ecosystem::Python } else { Ecosystem::Node }
    }
}

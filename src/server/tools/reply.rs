//! What a tool returns.

use std::fmt;

use serde_json::Value;

use crate::base::text::clip;
use crate::protocol::error::{Error, Hint, Kind};
use crate::protocol::worker::{Block, Content};
use crate::server::job_watch::job_outcome;
use crate::server::workspace::JobName;

pub struct Reply {
    pub content: Content,
    pub structured: Option<Value>,
    /// Set if the call failed.
    pub failure: Option<Kind>,
    /// Set if the reply is about a job that has not ended.
    pub unfinished: Option<Unfinished>,
}

pub struct Unfinished {
    pub job: Job,
    /// The call started it and wanted its result, so a client that can should go on waiting.
    pub is_awaited: bool,
    pub approval_url: Option<String>,
}

#[derive(Clone)]
pub enum Job {
    Command(JobName),
    Production { gateway: String, job: String },
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Command(job) => job.fmt(f),
            Self::Production { job, .. } => job.fmt(f),
        }
    }
}

impl Reply {
    /// Some clients show the model only the text, and some only the structure. Each has the whole result.
    pub fn both(text: String, structured: Value) -> Self {
        Self { structured: Some(structured), ..vec![Block::Text(text)].into() }
    }

    /// The first block's.
    pub fn text(&self) -> &str {
        if let Some(Block::Text(text)) = self.content.first() { text } else { "" }
    }

    /// What the audit trail keeps of a reply.
    pub fn outcome(&self) -> Value {
        let mut outcome = self.structured.as_ref().map(job_outcome).unwrap_or_default();
        outcome.insert("ok".into(), self.failure.is_none().into());
        // Only its first line: the rest may quote a file.
        if self.failure.is_some() {
            outcome.insert("error".into(), clip(self.text().lines().next().unwrap_or_default(), 300).into());
        }
        outcome.into()
    }
}

impl From<Content> for Reply {
    fn from(content: Content) -> Self {
        Self { content, structured: None, failure: None, unfinished: None }
    }
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        let error = match error.hint {
            Some(hint) => error.suffix(advice(hint)),
            None => error,
        };
        Self { failure: Some(error.kind), ..vec![Block::Text(error.message)].into() }
    }
}

pub fn advice(hint: Hint) -> &'static str {
    match hint {
        Hint::RunCommand => "Use run_command.",
        Hint::ReadFile => "Use read_file.",
        Hint::WriteFile => "To replace the whole file, use write_file.",
        Hint::ListDirectory => "list_directory shows what is there.",
        Hint::ListJobs => "Call read_job without a job to list them.",
        Hint::StopJob => "Stop a job with control_job.",
        Hint::FewerTasks => "read_job lists the jobs, and control_job stops one.",
        Hint::JustStarted => "If not, send it again in a second.",
        Hint::CreateSandbox => "Make a new one with sandbox_create.",
        Hint::DeleteSandbox => "To remove a sandbox and its files, call sandbox_stop with delete=true.",
        Hint::MoreNetwork => "sandbox_update can give it network=public, or network=domains with that name in domains.",
        Hint::LargerSize => "sandbox_update can give the sandbox a larger size.",
        Hint::FreeDisk => {
            "Its files are kept. Delete files or snapshots, which it still can, or give it a larger size with sandbox_update."
        }
        Hint::DeleteSnapshot => "To remove a snapshot, call sandbox_snapshot with delete=true.",
    }
}

//! Why a request has no result.

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

/// What programs print when the kernel refuses them a process or a thread.
pub const NO_MORE_TASKS: &str = "Resource temporarily unavailable";

/// Code branches on the kind. The message is for the agent or the owner to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, derive_more::Display)]
#[display("{message}")]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    pub hint: Option<Hint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    NotFound,
    /// The request cannot work as it is.
    Invalid,
    /// A limit has been reached. Without a time, waiting does not help: something has to be removed.
    Limit {
        retry_after_seconds: Option<i64>,
    },
    /// Something that it needs is down or stopped.
    Unavailable,
    /// Another host could not be reached, so it has not got the request.
    Unsent,
    /// The other side went away or fell silent, before or after it acted.
    OutcomeUnknown,
    Internal,
}

/// What would help. The server's tool layer puts it into words, since only it knows the tools' names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hint {
    RunCommand,
    ReadFile,
    WriteFile,
    ListDirectory,
    ListJobs,
    StopJob,
    /// No process could be started. The workspace that has too many may be another one.
    FewerTasks,
    /// A new worker cannot tell whether the request is a repeat. It takes it once [`super::worker::RESENT`] has passed.
    JustStarted,
    CreateSandbox,
    DeleteSandbox,
    MoreNetwork,
    AddPeer,
    LargerSize,
    FreeDisk,
    DeleteSnapshot,
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None }
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(Kind::NotFound, message)
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message)
    }

    pub fn limit(message: impl Into<String>) -> Self {
        Self::new(Kind::Limit { retry_after_seconds: None }, message)
    }

    /// A limit that passes by itself. The message gets the time added.
    pub fn retry_after(seconds: i64, message: impl AsRef<str>) -> Self {
        let message = format!("{} Try again in {seconds} s.", message.as_ref());
        Self::new(Kind::Limit { retry_after_seconds: Some(seconds) }, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Kind::Unavailable, message)
    }

    pub fn outcome_unknown(message: impl Into<String>) -> Self {
        Self::new(Kind::OutcomeUnknown, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(Kind::Internal, message)
    }

    pub fn hint(self, hint: Hint) -> Self {
        Self { hint: Some(hint), ..self }
    }

    /// Puts a sentence in front of the message.
    pub fn prefix(self, sentence: &str) -> Self {
        Self { message: format!("{sentence} {}", self.message), ..self }
    }

    /// Puts a sentence after the message.
    pub fn suffix(self, sentence: &str) -> Self {
        Self { message: format!("{} {sentence}", self.message), ..self }
    }
}

impl std::error::Error for Error {}

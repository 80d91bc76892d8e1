//! Where a call acts, as clients name it.

use std::fmt;

use crate::base::text::one_line;
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::names::{JobId, SandboxName};
use crate::protocol::runner::{Destination, SandboxRef};

/// Where a call runs. There is no default, so that nothing ends up on the host by omission.
#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::Display)]
pub enum Workspace {
    #[display("the host workspace")]
    Host,
    #[display("the sandbox {_0}")]
    Sandbox(SandboxName),
}

/// `ID` on the host, and `SANDBOX.ID` in a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JobName {
    pub workspace: Workspace,
    pub id: JobId,
}

impl Workspace {
    /// Reads the argument `sandbox` of a tool that documents the host as its default.
    pub fn sandbox_or_host(name: &str) -> Result<Self> {
        if name.is_empty() { Ok(Self::Host) } else { SandboxName::parse(name).map(Self::Sandbox) }
    }

    pub fn sandbox(&self) -> Option<&SandboxName> {
        match self {
            Self::Host => None,
            Self::Sandbox(name) => Some(name),
        }
    }

    /// The workspace's name on the owner's pages.
    pub fn label(&self) -> String {
        self.sandbox().map_or("host workspace".into(), ToString::to_string)
    }

    pub fn job(&self, id: JobId) -> JobName {
        JobName { workspace: self.clone(), id }
    }
}

impl JobName {
    pub fn parse(text: &str) -> Result<Self> {
        let (workspace, id) = match text.trim().split_once('.') {
            Some((sandbox, id)) => (SandboxName::parse(sandbox).ok().map(Workspace::Sandbox), id),
            None => (Some(Workspace::Host), text.trim()),
        };
        match (workspace, JobId::parse(id)) {
            (Some(workspace), Some(id)) => Ok(Self { workspace, id }),
            _ => Err(Error::not_found(format!("There is no job `{}`.", one_line(text, 80))).hint(Hint::ListJobs)),
        }
    }
}

impl From<&Workspace> for Destination {
    fn from(workspace: &Workspace) -> Self {
        match workspace {
            Workspace::Host => Self::Host,
            Workspace::Sandbox(name) => Self::Sandbox(SandboxRef::Name(name.clone())),
        }
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.workspace {
            Workspace::Host => write!(f, "{}", self.id),
            Workspace::Sandbox(name) => write!(f, "{name}.{}", self.id),
        }
    }
}

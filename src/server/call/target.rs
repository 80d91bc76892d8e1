//! Where a call acts. The scope that it needs follows from that.

use crate::protocol::names::SandboxName;
use crate::server::names::{JobName, Workspace};
use crate::server::oauth::scope::Scope;

pub trait Target: Send + 'static {
    fn workspaces(&self) -> Vec<Workspace>;

    /// The job that it is about.
    fn job(&self) -> Option<&JobName> {
        None
    }

    /// What a caller needs to act there. The scope `host` includes `sandbox`, so one scope covers any workspaces.
    fn scope(&self) -> Option<Scope> {
        let workspaces = self.workspaces();
        if workspaces.contains(&Workspace::Host) {
            Some(Scope::Host)
        } else {
            workspaces.first().map(|_| Scope::Sandbox)
        }
    }
}

/// The target of a tool that touches no existing workspace.
impl Target for () {
    fn workspaces(&self) -> Vec<Workspace> {
        Vec::new()
    }
}

impl Target for SandboxName {
    fn workspaces(&self) -> Vec<Workspace> {
        vec![Workspace::Sandbox(self.clone())]
    }
}

impl Target for Workspace {
    fn workspaces(&self) -> Vec<Workspace> {
        vec![self.clone()]
    }
}

impl Target for [Workspace; 2] {
    fn workspaces(&self) -> Vec<Workspace> {
        self.to_vec()
    }
}

impl Target for JobName {
    fn workspaces(&self) -> Vec<Workspace> {
        vec![self.workspace.clone()]
    }

    fn job(&self) -> Option<&JobName> {
        Some(self)
    }
}

impl<T: Target> Target for Option<T> {
    fn workspaces(&self) -> Vec<Workspace> {
        self.as_ref().map(T::workspaces).unwrap_or_default()
    }

    fn job(&self) -> Option<&JobName> {
        self.as_ref()?.job()
    }
}

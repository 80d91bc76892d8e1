//! What a sandbox is for. All else that sets the runner's own sandboxes apart follows from this.

use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;

#[derive(Clone, PartialEq)]
pub enum Role {
    /// A client has made it. Only such a sandbox has a record, is listed, and can be deleted.
    Client(SandboxName),
    /// The sandbox that fetches packages. It may write their cache, and reach the registries wherever they are, but
    /// nothing else of the runner's.
    Installer,
    /// The host workspace, which never stops for being idle. It gets all of the owner's variables, and has the owner's
    /// choice of network. Unless it is a pod, it also has the owner's directory in place of a volume, the limits of the whole
    /// runner, and the right to make namespaces.
    Host,
}

impl Role {
    /// The name of its directory, and of its pod. No client's sandbox can start with a dot.
    pub fn name(&self) -> &str {
        match self {
            Self::Client(name) => name.as_str(),
            Self::Installer => ".installer",
            Self::Host => ".host",
        }
    }

    /// What the log and messages call it.
    pub fn label(&self) -> String {
        match self {
            Self::Client(name) => format!("sandbox {name}"),
            Self::Installer => "installer".into(),
            Self::Host => "host workspace".into(),
        }
    }

    /// The name by which clients know it.
    pub fn client_name(&self) -> Result<&SandboxName> {
        match self {
            Self::Client(name) => Ok(name),
            Self::Installer | Self::Host => Err(Error::internal("That is one of the runner's own sandboxes.")),
        }
    }
}

//! Where a sandbox's worker runs and its files are kept. The lifecycle knows a backend by these traits alone.

pub mod bubblewrap;
#[cfg(test)]
pub mod fake;
pub mod kubernetes;
pub mod process;

use std::io;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::base::time::Time;
use crate::protocol::error::Result;
use crate::protocol::names::{SandboxId, SnapshotName};
use crate::protocol::runner::{Disk, Limits, Settings, SnapshotInfo, Spec, Usage};
use crate::runner::helper::Measured;

#[async_trait]
pub trait Backend: Send + Sync {
    /// Refuses a specification that it does not support, before anything is made.
    fn check(&self, spec: &Spec) -> Result<()>;

    /// The names of the limits that it cannot enforce for the sandbox whose record is in this directory.
    fn unenforced_limits(&self, directory: &Path) -> Vec<String>;

    /// While a sandbox cannot start, as for lack of its image: how far that is.
    fn progress(&self, _: &SandboxId, _: &Spec) -> Option<String> {
        None
    }

    /// Whether images, snapshots and forks are copies here, which take time and space.
    async fn copies_files(&self) -> bool;

    /// `directory` is the one in which the runner keeps the sandbox's record.
    fn volume(&self, id: &SandboxId, directory: &Path) -> Box<dyn Volume>;

    /// The sandbox's volume has been prepared. If it has an instance that is left running, this connects to that.
    async fn start(&self, launch: Launch<'_>) -> io::Result<Started>;

    /// Whether the sandbox with this directory has an instance that outlives its connection, and the runner too.
    fn is_left_running(&self, _: &Path) -> bool {
        false
    }

    /// Ends such an instance, or a start that is under way. After a failure, the backend goes on trying.
    async fn end(&self, _: &SandboxId, _: &Path) -> Result<()> {
        Ok(())
    }
}

/// A sandbox's files and their snapshots, without its record and its jobs' output.
///
/// The sandbox is stopped for each call that saves, restores or reclaims its files, and for a fork of them as they are.
/// A crash in any call leaves the state before it or after it.
#[async_trait]
pub trait Volume: Send + Sync {
    /// Makes it, or makes an existing one ready for a start.
    async fn prepare(&self, spec: &Spec) -> Result<()>;

    /// It may be called again after a crash, or for a volume that was never made.
    async fn delete(&self) -> io::Result<()>;

    /// The oldest first.
    fn snapshots(&self) -> Result<Vec<SnapshotInfo>>;

    async fn save_snapshot(&self, name: &SnapshotName, now: Time) -> Result<()>;

    async fn restore_snapshot(&self, name: &SnapshotName) -> Result<()>;

    async fn delete_snapshot(&self, name: &SnapshotName) -> Result<()>;

    /// Gives the new sandbox, whose record is in `directory`, these files for good.
    async fn fork(&self, snapshot: Option<&SnapshotName>, id: &SandboxId, directory: &Path) -> Result<()>;

    /// For a volume that is elsewhere than on the runner's disk, and so is never measured: what is known of it.
    fn remote_disk(&self) -> Option<Disk> {
        None
    }

    /// With its snapshots and its jobs' output.
    async fn measure(&self) -> Result<Measured>;

    /// Frees the space of hidden files that no other sandbox needs.
    async fn reclaim(&self) -> Result<()>;

    /// Whether a write past this limit would fail.
    fn has_hard_limit(&self, limit_mb: u64) -> bool;
}

/// One run of a worker, with all that it has started.
#[async_trait]
pub trait Instance: Send + Sync {
    fn usage(&self) -> Usage;

    /// Raises its limits while it runs. If that fails, it is stopped, and its next start has them.
    fn grow(&self, _: Limits) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Wakes a worker that one of its jobs may have suspended.
    fn resume(&self) {}

    /// Called once, after the worker's pipes have been closed. Returns what it printed, when all of it has gone.
    /// One that is left running does nothing here.
    async fn stop(&self) -> String;
}

pub struct Launch<'a> {
    pub id: &'a SandboxId,
    pub name: &'a str,
    pub directory: &'a Path,
    pub spec: &'a Spec,
    pub settings: &'a Settings,
    /// It may write the cache of packages.
    pub is_installer: bool,
    /// It is the host workspace.
    pub is_host: bool,
    /// It is being created, and no call waits for that.
    pub can_wait: bool,
}

/// An instance, and the two pipes to its worker.
pub struct Started {
    pub instance: Arc<dyn Instance>,
    pub reader: Box<dyn AsyncRead + Send + Unpin>,
    pub writer: Box<dyn AsyncWrite + Send + Unpin>,
}

//! Where a sandbox's worker runs and its files are kept. The lifecycle knows a backend by these traits alone.
//!
//! To add a backend, implement them in a module beside this one, construct it in `runner::main`, and choose it in
//! `Shared::backend_for`. `bubblewrap` is the example to follow.
//!
//! The worker's command is `mcp-sandbox worker /workspace --proxy 127.0.0.1:3128`. Jobs, files, links and egress all
//! travel over its pipes. It kills its jobs when they close, unless it has `--listen`. The tools expect it to have:
//!
//! - The variables, user and files of `machine`, and no network but loopback, so that nothing can bypass the runner.
//! - `/workspace`, `/home/agent` and `/tmp` from the volume, since they must outlast a stop.
//! - A working directory that outlasts a stop too. It holds the jobs' records and output, which also keep a resent
//!   command from running twice.
//! - The package cache at `/packages`, if it is the installer. Any other sandbox gets only the cache's `shared`
//!   directory, read-only, and the symlink `/node_modules`.
//! - `/template`, read-only, if the spec names a directory. That is copied into a new sandbox.

pub mod bubblewrap;
#[cfg(test)]
pub mod fake;
pub mod kubernetes;
pub mod process;
pub mod state_file;
pub mod unconfined;

use std::io;
use std::path::Path;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::base::time::Time;
use crate::protocol::error::Error;
use crate::protocol::error::Result;
use crate::protocol::image::{Image, ImageId, ImportImage};
use crate::protocol::names::{SandboxId, SnapshotName};
use crate::protocol::runner::SandboxSettings;
use crate::protocol::runner::{Limits, Settings, SnapshotInfo, Spec, Usage};
use crate::protocol::stream::Stream;
use crate::runner::helper::Measured;
use crate::runner::machine::Exit;
use crate::runner::role::Role;

#[async_trait]
pub trait Backend: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Refuses a specification that it does not support, before anything is made.
    fn check(&self, spec: &Spec) -> Result<()>;

    /// The names of the limits on memory, CPU and tasks that it cannot enforce.
    fn unenforced_limits(&self) -> Vec<String>;

    fn shortfalls(&self) -> Shortfalls {
        Shortfalls::default()
    }

    /// What a sandbox is waiting for, such as its image, while it cannot start.
    fn progress(&self, _: &SandboxId, _: &Spec) -> Option<String> {
        None
    }

    /// Whether the sandbox with this directory is one of its own, for when its record does not say.
    fn has_marked(&self, _: &Path) -> bool {
        false
    }

    /// Whether each sandbox gets its own copy of its image, which takes time and space.
    async fn copies_images(&self) -> bool {
        false
    }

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

    /// Finishes what a crash has left undone in its storage. It is called once, when the sandboxes have been loaded.
    fn recover(&self) {}

    /// What it stores although no sandbox can use it.
    async fn orphans(&self) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }

    /// The stored image of this name. A backend that pulls images by itself stores none, and needs none of the next methods.
    fn find_image(&self, _name: &str, _now: Time) -> Option<Image> {
        None
    }

    /// Stores an image, whose layers follow on the stream.
    async fn import_image(&self, _: ImportImage, _: &SandboxSettings, stream: Stream) {
        stream.refuse(Error::invalid("Images are not stored here."));
    }

    fn cancel_imports(&self) {}

    /// Removes the images that no sandbox has used for a while.
    fn tidy_images(&self, _in_use: &dyn Fn() -> Vec<ImageId>, _: &SandboxSettings, _now: Time) {}
}

/// A sandbox's files and their snapshots, without its record and its jobs' output.
///
/// The sandbox is stopped for each call that saves, restores or reclaims its files, and for a fork of them as they are.
/// A crash in any call leaves the state before it or after it.
#[async_trait]
pub trait Volume: Send + Sync {
    /// Makes it ready for a start. `may_be_new` is false if the sandbox is known to have had files already.
    async fn prepare(&self, spec: &Spec, may_be_new: bool) -> Result<()>;

    /// Deletes the files. This may be called again after a crash, or for a volume that was never made.
    async fn delete(&self) -> io::Result<()>;

    /// Why the files of a stopped sandbox cannot be used, if that is plain without starting it.
    fn problem(&self) -> Option<String> {
        None
    }

    /// `limit_mb` is the owner's limit for the sandbox's size.
    fn describe(&self, limit_mb: Option<u64>) -> Result<VolumeInfo>;

    async fn save_snapshot(&self, name: &SnapshotName, now: Time) -> Result<Duplication>;

    async fn restore_snapshot(&self, name: &SnapshotName) -> Result<Duplication>;

    async fn delete_snapshot(&self, name: &SnapshotName) -> Result<()>;

    /// Gives the new sandbox, whose record is in `directory`, its own version of these files.
    async fn fork(&self, snapshot: Option<&SnapshotName>, id: &SandboxId, directory: &Path) -> Result<Duplication>;

    /// Returns the space that it takes, with its snapshots and its jobs' output.
    async fn measure(&self) -> Result<Measured>;

    /// Frees the space of hidden files that no other sandbox needs.
    async fn reclaim(&self) -> Result<()>;
}

/// One run of a worker, with all that it has started.
#[async_trait]
pub trait Instance: Send + Sync {
    fn usage(&self) -> Usage;

    fn exit(&self) -> Exit {
        Exit::Proxy
    }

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

/// The differences between backends that the lifecycle has to allow for.
#[derive(Clone, Copy)]
pub struct Capabilities {
    /// An instance goes on running when its connection or the runner ends.
    pub outlives_runner: bool,
    /// Instances and volumes are on the runner's host, so the runner measures them and enforces their limits.
    pub is_local: bool,
    /// An instance can take another size without a restart.
    pub can_resize: bool,
    /// A snapshot shares nothing with its sandbox, which may therefore be used while the snapshot is forked.
    pub has_independent_snapshots: bool,
    /// How long a borrowed worker stays for a further request. A slow start makes it worth keeping for longer.
    pub borrow_seconds: Time,
}

impl Capabilities {
    /// The capabilities of a backend whose workers are the runner's own child processes.
    pub const LOCAL: Self = Self {
        outlives_runner: false,
        is_local: true,
        can_resize: true,
        has_independent_snapshots: false,
        borrow_seconds: 2,
    };
}

/// What this host cannot give a workspace, each with its reason.
#[derive(Default)]
pub struct Shortfalls {
    pub one_user: Option<String>,
    pub proxy_only: Option<String>,
}

#[derive(Default)]
pub struct VolumeInfo {
    /// The oldest first.
    pub snapshots: Vec<SnapshotInfo>,
    /// The size past which a write fails, if there is one.
    pub hard_limit_mb: Option<u64>,
}

/// How a snapshot, a restore or a fork got its files.
#[derive(Clone, Copy, PartialEq)]
pub enum Duplication {
    /// Through an overlay or a clone.
    Shared,
    /// One by one, which takes time and space.
    Copied,
}

pub struct Launch<'a> {
    pub id: &'a SandboxId,
    pub role: &'a Role,
    pub directory: &'a Path,
    pub spec: &'a Spec,
    pub settings: &'a Settings,
    /// The sandbox is being created, and no call waits for that.
    pub can_wait: bool,
}

/// An instance, and the two pipes to its worker.
pub struct Started {
    pub instance: Arc<dyn Instance>,
    pub reader: Box<dyn AsyncRead + Send + Unpin>,
    pub writer: Box<dyn AsyncWrite + Send + Unpin>,
}

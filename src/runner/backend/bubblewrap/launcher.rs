//! A process that is put into a sandbox's cgroup first, and then becomes its bubblewrap.
//!
//! The kernel takes some 10 ms to move a process. So one launcher is kept ready for the next sandbox.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use command_fds::CommandFdExt;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::Mutex;

use super::cgroup::{Cgroup, Cgroups};
use super::command::{BubblewrapCommand, numbered};
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::runner::backend::Instance;
use crate::runner::backend::process::{Pipes, Process};

/// Room for as many descriptors as one message can carry.
const SPACE: usize = rustix::cmsg_space!(ScmRights(253));
/// The sandbox that has taken the last one gets to start first.
const REFILL_DELAY: Duration = Duration::from_millis(30);

pub struct Launchers {
    cgroups: Cgroups,
    spare: Mutex<Option<Launcher>>,
}

pub struct Launcher {
    pub process: Process,
    pub pipes: Pipes,
    pub cgroup: Cgroup,
}

impl Launchers {
    pub fn new(cgroups: Cgroups) -> Arc<Self> {
        Arc::new(Self { cgroups, spare: Mutex::default() })
    }

    pub async fn take(self: &Arc<Self>) -> io::Result<Launcher> {
        let spare = self.spare.lock().await.take();
        tokio::spawn(self.clone().refill());
        match spare {
            Some(spare) if spare.process.is_alive() => return Ok(spare),
            Some(dead) => dead.discard().await,
            None => {}
        }
        self.start().await
    }

    async fn refill(self: Arc<Self>) {
        tokio::time::sleep(REFILL_DELAY).await;
        let mut spare = self.spare.lock().await;
        if spare.is_none() {
            // The next sandbox tries again, and reports a failure.
            *spare = self.start().await.ok();
        }
    }

    async fn start(&self) -> io::Result<Launcher> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("launcher").args(["runner", "launch"]).env_clear();
        let (process, pipes) = Process::spawn(command)?;
        let launcher = Launcher { process, pipes, cgroup: self.cgroups.child(&hex(&random::<8>())) };
        let cgroup = launcher.cgroup.clone();
        let pid = launcher.process.pid;
        if let Err(error) = tokio::task::spawn_blocking(move || cgroup.enter(pid)).await? {
            launcher.discard().await;
            return Err(io::Error::other(format!("it cannot be put into a cgroup: {error}")));
        }
        Ok(launcher)
    }
}

impl Launcher {
    /// Sends the length of the command line with its descriptors, and then the line.
    pub async fn launch(&mut self, command: BubblewrapCommand) -> io::Result<()> {
        let (line, descriptors) = command.into_parts();
        let line = serde_json::to_vec(&line)?;
        let socket = &mut self.pipes.0;
        let descriptors: Vec<BorrowedFd> = descriptors.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !control.push(SendAncillaryMessage::ScmRights(&descriptors)) {
            return Err(io::Error::other("it needs too many files of settings"));
        }
        sendmsg(&*socket, &[IoSlice::new(&line.len().to_ne_bytes())], &mut control, SendFlags::NOSIGNAL)?;
        socket.write_all(&line).await
    }

    pub async fn discard(self) {
        drop(self.pipes);
        self.process.stop().await;
        self.cgroup.remove_when_empty().await;
    }
}

/// `mcp-sandbox runner launch`. It reads nothing past the command line, since what follows is for the worker.
pub fn launch() -> anyhow::Result<()> {
    // While it waits, the runner's user must not be able to attach to it.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let mut socket = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut length = 0usize.to_ne_bytes();
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    if recvmsg(&socket, &mut [IoSliceMut::new(&mut length)], &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
        return Ok(());
    }
    let descriptors: Vec<OwnedFd> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    let mut line = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut line)?;
    let line: Vec<OsString> = serde_json::from_slice(&line)?;
    let (program, arguments) = line.split_first().context("the command line is empty")?;
    Err(std::process::Command::new(program).args(arguments).fd_mappings(numbered(descriptors))?.exec().into())
}

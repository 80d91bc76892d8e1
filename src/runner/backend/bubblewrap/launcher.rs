//! The runner's end of a launcher: a process that gets a workspace's cgroup and namespaces, and then becomes its bubblewrap.
//!
//! The kernel takes some 10 ms to move a process. So a launcher is kept ready for the next sandbox.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::sync::Mutex;

use super::cgroup::{Cgroup, Cgroups};
use super::command::BubblewrapCommand;
use super::launch::{DESCRIPTOR_SPACE, Namespaces, Order, Prepared};
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::runner::backend::Instance;
use crate::runner::backend::process::{Pipes, Process};
use crate::runner::user_range::UserRange;

/// The sandbox that has taken the last one gets to start first.
const REFILL_DELAY: Duration = Duration::from_millis(30);
/// The kernel may have to load modules first.
const PREPARE_TIME: Duration = Duration::from_secs(20);

pub struct Launchers {
    cgroups: Cgroups,
    users: UserRange,
    spare_with_network: Mutex<Option<Launcher>>,
    spare_with_users: Mutex<Option<Launcher>>,
}

pub struct Launcher {
    pub process: Process,
    pub pipes: Pipes,
    pub cgroup: Cgroup,
    pub namespaces: Namespaces,
    /// Why no connection will be diverted to its worker, if so.
    pub proxy_only: Option<String>,
}

impl Launchers {
    pub fn new(cgroups: Cgroups, users: UserRange) -> Arc<Self> {
        Arc::new(Self { cgroups, users, spare_with_network: Mutex::default(), spare_with_users: Mutex::default() })
    }

    /// Takes the one that is ready, and has another started.
    pub async fn take(self: &Arc<Self>, wanted: Namespaces) -> io::Result<Launcher> {
        let spare = self.spare(wanted).lock().await.take();
        tokio::spawn(self.clone().refill(wanted));
        match spare {
            Some(spare) if spare.process.is_alive() => return Ok(spare),
            Some(dead) => dead.discard().await,
            None => {}
        }
        self.start(wanted, &self.cgroups).await
    }

    /// Starts one that stays in the runner's cgroup, and keeps none ready.
    pub async fn unlimited(&self, wanted: Namespaces) -> io::Result<Launcher> {
        self.start(wanted, &Cgroups::default()).await
    }

    /// Where only bubblewrap may make namespaces, as under Ubuntu's AppArmor, the launcher has none.
    async fn start(&self, wanted: Namespaces, cgroups: &Cgroups) -> io::Result<Launcher> {
        match self.start_with(wanted, cgroups).await {
            Err(error) if wanted == Namespaces::Network && error.kind() == io::ErrorKind::Unsupported => Ok(Launcher {
                proxy_only: Some(error.to_string()),
                ..self.start_with(Namespaces::None, cgroups).await?
            }),
            started => started,
        }
    }

    fn spare(&self, wanted: Namespaces) -> &Mutex<Option<Launcher>> {
        if wanted.has_users() { &self.spare_with_users } else { &self.spare_with_network }
    }

    async fn refill(self: Arc<Self>, wanted: Namespaces) {
        tokio::time::sleep(REFILL_DELAY).await;
        let mut spare = self.spare(wanted).lock().await;
        if spare.is_none() {
            // The next sandbox tries again, and reports a failure.
            *spare = self.start(wanted, &self.cgroups).await.ok();
        }
    }

    async fn start_with(&self, namespaces: Namespaces, cgroups: &Cgroups) -> io::Result<Launcher> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("launcher").args(["runner", "launch"]).env_clear();
        let (process, pipes) = Process::spawn(command)?;
        let cgroup = cgroups.child(&hex(&random::<8>()));
        let mut launcher = Launcher { process, pipes, cgroup: cgroup.clone(), namespaces, proxy_only: None };
        let pid = launcher.process.pid;
        let (entered, prepared) = tokio::join!(
            tokio::task::spawn_blocking(move || cgroup.enter(pid)),
            tokio::time::timeout(PREPARE_TIME, launcher.prepare(&self.users)),
        );
        let entered = entered?.map_err(|error| io::Error::other(format!("it cannot be put into a cgroup: {error}")));
        match prepared.unwrap_or_else(|late| Err(late.into())).and(entered) {
            Ok(()) => Ok(launcher),
            Err(error) => {
                launcher.discard().await;
                Err(error)
            }
        }
    }
}

impl Launcher {
    /// `max_tasks` is for all of its users together.
    pub async fn launch(&mut self, command: BubblewrapCommand, max_tasks: Option<u64>) -> io::Result<()> {
        let (line, descriptors) = command.into_parts();
        self.send(&Order { line, max_tasks }, descriptors.iter().map(AsFd::as_fd).collect()).await
    }

    pub async fn discard(self) {
        drop(self.pipes);
        self.process.stop().await;
        self.cgroup.remove_when_empty().await;
    }

    /// Has it enter its namespaces. If the host does not allow them, the error is `Unsupported`.
    async fn prepare(&mut self, users: &UserRange) -> io::Result<()> {
        let namespaces = self.namespaces;
        let range = users.namespace().filter(|_| namespaces.has_users());
        self.send(&namespaces, range.iter().map(AsFd::as_fd).collect()).await?;
        // Nothing follows this line until it is launched.
        let mut line = Vec::new();
        while !line.ends_with(b"\n") {
            if self.pipes.0.read_buf(&mut line).await? == 0 {
                return Err(io::Error::other(format!("its launcher has ended. {}", self.process.stop().await)));
            }
        }
        match serde_json::from_slice(&line)? {
            Prepared::Ready { proxy_only } => self.proxy_only = proxy_only,
            Prepared::Failed(why) => return Err(io::Error::new(io::ErrorKind::Unsupported, why)),
        }
        Ok(())
    }

    /// Sends the length of a message with its descriptors, and then the message.
    async fn send(&mut self, message: &impl Serialize, descriptors: Vec<BorrowedFd<'_>>) -> io::Result<()> {
        let message = serde_json::to_vec(message)?;
        let socket = &mut self.pipes.0;
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !control.push(SendAncillaryMessage::ScmRights(&descriptors)) {
            return Err(io::Error::other("it needs too many files of settings"));
        }
        sendmsg(&*socket, &[IoSlice::new(&message.len().to_ne_bytes())], &mut control, SendFlags::NOSIGNAL)?;
        socket.write_all(&message).await
    }
}

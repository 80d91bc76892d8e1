//! `mcp-sandbox runner launch`: enters the namespaces that bubblewrap cannot make, waits, and becomes bubblewrap.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;

use anyhow::Context;
use command_fds::{CommandFdExt, FdMapping};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{DumpableBehavior, Resource, Rlimit, getgid, getuid, set_dumpable_behavior, setrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::command::{FIRST_SOCKET, numbered};
use super::network::{self, Diversion};
use crate::runner::user_range;

/// Room for as many descriptors as one message can carry.
pub const DESCRIPTOR_SPACE: usize = rustix::cmsg_space!(ScmRights(253));

/// The first message.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Namespaces {
    None,
    Network,
    /// The namespace of the range of users comes with the message.
    NetworkAndUsers,
}

impl Namespaces {
    pub fn has_users(self) -> bool {
        self == Self::NetworkAndUsers
    }
}

/// The reply to that, in one line.
#[derive(Serialize, Deserialize)]
pub enum Prepared {
    Ready { proxy_only: Option<String> },
    Failed(String),
}

/// The second message, which comes with the command's descriptors. What follows it is for the worker.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub line: Vec<OsString>,
    pub max_tasks: Option<u64>,
}

pub fn launch() -> anyhow::Result<()> {
    let mut socket = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Some((namespaces, range)) = receive(&mut socket)? else { return Ok(()) };
    let (diversion, prepared) = match prepare(namespaces, range) {
        Ok(Some(Err(error))) => (None, Prepared::Ready { proxy_only: Some(format!("{error:#}")) }),
        Ok(diversion) => (diversion.transpose()?, Prepared::Ready { proxy_only: None }),
        Err(error) => (None, Prepared::Failed(format!("{error:#}"))),
    };
    // While it waits, the runner's user must not be able to attach to it.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    socket.write_all(format!("{}\n", serde_json::to_string(&prepared)?).as_bytes())?;

    let Some((Order { line, max_tasks }, descriptors)) = receive(&mut socket)? else { return Ok(()) };
    if namespaces.has_users() {
        confine_users(max_tasks)?;
    }
    let (sockets, _netlink) = diversion.map(|Diversion { sockets, _netlink }| (sockets, _netlink)).unzip();
    let sockets = sockets.into_iter().flatten().zip(FIRST_SOCKET..);
    let mut mappings = numbered(descriptors);
    mappings.extend(sockets.map(|(parent_fd, child_fd)| FdMapping { parent_fd, child_fd }));
    let (program, arguments) = line.split_first().context("the command line is empty")?;
    Err(std::process::Command::new(program).args(arguments).fd_mappings(mappings)?.exec().into())
}

/// A workspace can do without the diversion, so that has an outcome of its own.
fn prepare(namespaces: Namespaces, range: Vec<OwnedFd>) -> anyhow::Result<Option<anyhow::Result<Diversion>>> {
    match (namespaces, range.first()) {
        (Namespaces::None, _) => return Ok(None),
        (_, Some(range)) => user_range::enter(range).context("its users' namespace cannot be entered")?,
        (_, None) => user_range::enter_single(getuid().as_raw(), getgid().as_raw())
            .context("the host lets only bubblewrap make a user namespace")?,
    }
    network::enter()?;
    let diversion = network::divert();
    if !range.is_empty() {
        user_range::enter_child()?;
    }
    Ok(Some(diversion))
}

/// Does for a namespace with several users what bubblewrap does for its own.
fn confine_users(max_tasks: Option<u64>) -> anyhow::Result<()> {
    if let Some(tasks) = max_tasks {
        // A resource limit is for each user. The one under which a namespace was made is for all of its users together.
        setrlimit(Resource::Nproc, Rlimit { current: Some(tasks), maximum: Some(tasks) })?;
        user_range::enter_child()?;
    }
    std::fs::write("/proc/sys/user/max_user_namespaces", "0").context("further namespaces cannot be forbidden")
}

/// `None` if the runner has no more use for this process.
fn receive<T: DeserializeOwned>(socket: &mut File) -> anyhow::Result<Option<(T, Vec<OwnedFd>)>> {
    let mut length = 0usize.to_ne_bytes();
    let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    if recvmsg(&*socket, &mut [IoSliceMut::new(&mut length)], &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
        return Ok(None);
    }
    let descriptors: Vec<OwnedFd> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    let mut message = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut message)?;
    Ok(Some((serde_json::from_slice(&message)?, descriptors)))
}

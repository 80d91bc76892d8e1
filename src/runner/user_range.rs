//! The users of an image. Root is the runner's own user, and all others are ids that nothing else on the host has.
//!
//! Mapping those takes privilege, or the set-uid programs `newuidmap` and `newgidmap`. So it is done once, as the runner
//! starts, for a user namespace that its user owns. From then on, the runner's children can enter that, and be root of
//! all these ids.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::User;
use rustix::process::{getgid, getuid};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, capabilities, move_into_link_name_space};

use crate::base::remove_tree::remove_tree;
use crate::base::text::one_line;

/// The ids beside root's. They include 65,534, which is `nobody`.
pub const COUNT: u32 = 65_535;
/// The first id if the runner may choose. systemd's list of ranges gives this one to nothing.
const DEFAULT_FIRST: u32 = 0x7000_0000;

/// The namespace, or why there is none.
#[derive(Clone)]
pub struct UserRange(Result<Arc<File>, String>);

impl UserRange {
    /// The caller has these ids, or is root and is about to take them.
    pub fn make(uid: u32, gid: u32) -> Self {
        Self(map_range(uid, gid).map(Arc::new).map_err(|error| one_line(&format!("{error:#}"), 400)))
    }

    pub fn none(reason: &str) -> Self {
        Self(Err(reason.into()))
    }

    pub fn namespace(&self) -> Option<&File> {
        self.0.as_deref().ok()
    }

    /// Why images have only root, if so.
    pub fn problem(&self) -> Option<String> {
        self.0.clone().err()
    }

    /// Removes a tree in which any of the users may have files.
    pub fn remove_tree(&self, path: &Path) -> io::Result<()> {
        match (remove_tree(path), self.namespace()) {
            (Err(error), Some(namespace)) if error.kind() == io::ErrorKind::PermissionDenied => {
                let removed = own_program("remove").arg(path).stdin(namespace.try_clone()?).output()?;
                let printed = one_line(String::from_utf8_lossy(&removed.stderr).trim(), 400);
                if removed.status.success() { Ok(()) } else { Err(io::Error::other(printed)) }
            }
            (removed, _) => removed,
        }
    }
}

/// Makes this process root of a namespace. It must have only one thread.
pub fn enter(namespace: impl AsFd) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?)
}

/// Moves this process, which is root of a range, into a new namespace with the same users. The kernel counts tasks and
/// namespaces for each.
pub fn enter_child() -> anyhow::Result<()> {
    let all = format!("0 0 1\n1 1 {COUNT}\n");
    Ok(enter(new_namespace(own_program("hold"), |pid| write_maps(pid, &all, &all))?)?)
}

/// Moves this process into a new namespace that has only its own user, under these ids.
pub fn enter_single(uid: u32, gid: u32) -> io::Result<()> {
    let (users, groups) = (format!("{uid} {} 1", getuid().as_raw()), format!("{gid} {} 1", getgid().as_raw()));
    unshare(CloneFlags::CLONE_NEWUSER)?;
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", users)?;
    std::fs::write("/proc/self/gid_map", groups)
}

/// `mcp-sandbox runner hold`: makes a namespace, says so, and stays in it until its input ends.
pub fn hold() -> anyhow::Result<()> {
    unshare(CloneFlags::CLONE_NEWUSER).context("no user namespace can be made")?;
    io::stdout().write_all(b"\n")?;
    Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}

/// `mcp-sandbox runner remove PATH`, with the namespace as its input.
pub fn remove(arguments: &[OsString]) -> anyhow::Result<()> {
    enter(io::stdin())?;
    Ok(arguments.iter().try_for_each(|path| remove_tree(path.as_ref()))?)
}

/// `mcp-sandbox runner as-root COMMAND`: runs a command that can read, copy and remove the files of all sandboxes.
pub fn as_root(line: &[OsString]) -> anyhow::Result<()> {
    let (program, arguments) = line.split_first().context("name a command, as in: runner as-root tar -c DIRECTORY")?;
    if !getuid().is_root() {
        match UserRange::make(getuid().as_raw(), getgid().as_raw()).namespace() {
            Some(namespace) => enter(namespace)?,
            None => enter_single(0, 0)?,
        }
    }
    Err(Command::new(program).args(arguments).exec()).with_context(|| format!("cannot run {}", program.display()))
}

fn map_range(uid: u32, gid: u32) -> anyhow::Result<File> {
    let name = User::from_uid(uid.into()).ok().flatten().map_or(uid.to_string(), |user| user.name);
    let is_privileged = capabilities(None)?.effective.contains(CapabilitySet::SETUID | CapabilitySet::SETGID);
    let map = |file: &str, own: u32| {
        let listed = listed_range(&std::fs::read_to_string(file).unwrap_or_default(), &name, uid);
        let first = listed.or(is_privileged.then_some(DEFAULT_FIRST)).with_context(|| {
            format!("{file} gives {name} no range of {COUNT} ids. Add a line such as {name}:100000:65536")
        })?;
        anyhow::Ok(format!("0 {own} 1\n1 {first} {COUNT}\n"))
    };
    let (users, groups) = (map("/etc/subuid", uid)?, map("/etc/subgid", gid)?);
    let mut holder = own_program("hold");
    holder.uid(uid).gid(gid);
    new_namespace(holder, |pid| {
        if is_privileged {
            return write_maps(pid, &users, &groups);
        }
        have_map_written("newuidmap", pid, &users).and_then(|()| have_map_written("newgidmap", pid, &groups))
    })
}

/// The first id of the user's first range that is large enough, in the format of `subuid(5)`.
fn listed_range(text: &str, name: &str, uid: u32) -> Option<u32> {
    text.lines().find_map(|line| {
        let [user, first, count] = line.trim().split(':').collect::<Vec<_>>().try_into().ok()?;
        let is_own = user == name || user.parse() == Ok(uid);
        (is_own && count.parse::<u32>().ok()? >= COUNT).then(|| first.parse().ok())?
    })
}

/// Only a process outside a namespace can give it several users. So a child makes it, and `map` gets that child's id.
fn new_namespace(mut holder: Command, map: impl FnOnce(u32) -> anyhow::Result<()>) -> anyhow::Result<File> {
    let mut child = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let is_made = child.stdout.take().is_some_and(|mut output| output.read_exact(&mut [0]).is_ok());
    let pid = child.id();
    let opened = is_made.then(|| map(pid).and_then(|()| Ok(File::open(format!("/proc/{pid}/ns/user"))?)));
    let printed = child.wait_with_output()?.stderr;
    opened.unwrap_or_else(|| Err(anyhow!("{}", String::from_utf8_lossy(&printed).trim())))
}

fn write_maps(pid: u32, users: &str, groups: &str) -> anyhow::Result<()> {
    let write = |name: &str, map| std::fs::write(format!("/proc/{pid}/{name}"), map);
    write("uid_map", users).and_then(|()| write("gid_map", groups)).context("the ids cannot be mapped")
}

fn have_map_written(program: &str, pid: u32, map: &str) -> anyhow::Result<()> {
    let output = Command::new(program).arg(pid.to_string()).args(map.split_whitespace()).output();
    let output = output.with_context(|| format!("install {program}, which Debian has in the package uidmap"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn own_program(step: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("mcp-sandbox").args(["runner", step]).env_clear();
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_found_by_name_or_by_id_if_it_is_large_enough() {
        let text = "# a comment\nother:100000:65536\nme:170000:1000\r\n me:200000:65536 \r\n7:300000:65536";
        let found = [("me", 1000), ("seven", 7), ("m", 8)].map(|(name, uid)| listed_range(text, name, uid));
        assert_eq!(found, [Some(200_000), Some(300_000), None]);
    }
}

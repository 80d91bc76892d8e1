//! Giving up root.

use std::path::Path;

use anyhow::Context;

/// Gives up root for good.
pub fn become_user(uid: u32, gid: u32) -> anyhow::Result<()> {
    use nix::unistd::{setgid, setgroups, setuid};
    setgroups(&[])
        .and_then(|()| setgid(gid.into()))
        .and_then(|()| setuid(uid.into()))
        .with_context(|| format!("cannot change to user {uid}"))
}

/// Gives up the capabilities that a unit has granted. The process must have only one thread.
#[cfg(feature = "server")]
pub fn drop_capabilities() -> std::io::Result<()> {
    use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
    let none = CapabilitySet::empty();
    Ok(set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?)
}

/// Root becomes the owner of `directory`, so that it leaves no file there that the owner cannot open.
pub fn become_owner_of(directory: &Path) -> anyhow::Result<()> {
    use std::os::unix::fs::MetadataExt;
    match std::fs::metadata(directory) {
        Ok(owner) if is_root() && owner.uid() != 0 => become_user(owner.uid(), owner.gid()),
        _ => Ok(()),
    }
}

/// Runs `work` as another user, on a thread that alone gives up root.
#[cfg(feature = "server")]
pub fn as_user<T: Send>(uid: u32, gid: u32, work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    use rustix::thread::{Gid, Uid, set_thread_gid, set_thread_groups, set_thread_uid};
    let unprivileged = || {
        set_thread_groups(&[])?;
        set_thread_gid(Gid::from_raw(gid))?;
        set_thread_uid(Uid::from_raw(uid))?;
        Ok(work())
    };
    std::thread::scope(|scope| scope.spawn(unprivileged).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

//! Lets an unprivileged bubblewrap reach directories that lie below one of root's own.

use std::io;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind_recursive, mount_change};

/// Mounts the working directory and the workspace under a `/tmp` that only this process and its
/// children see. Enters the first, and answers the new path of the second. Needs root.
pub fn make_reachable(workspace: &Path) -> io::Result<PathBuf> {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    // Opened first, since either may lie in the `/tmp` that is about to be covered.
    let sources = [("/tmp/data", std::fs::File::open(".")?), ("/tmp/workspace", std::fs::File::open(workspace)?)];
    mount("tmpfs", "/tmp", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
    for (target, source) in &sources {
        std::fs::create_dir(target)?;
        mount_bind_recursive(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(source)), *target)?;
    }
    std::env::set_current_dir("/tmp/data")?;
    Ok("/tmp/workspace".into())
}

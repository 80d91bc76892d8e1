//! Lets an unprivileged bubblewrap reach directories that lie below one of root's own.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind_recursive, mount_change};

/// This directory is covered for the runner alone, and no worker is shown the host's. So nothing that the owner names
/// is lost.
const COVERED: &str = "/dev/shm";

/// Mounts the working directory and the workspace where any user can reach them, in a mount namespace of this
/// process's own. Enters the first, and returns the new path of the second. Needs root.
pub fn make_reachable(workspace: &Path) -> io::Result<PathBuf> {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let [new_data, new_workspace] = ["data", "workspace"].map(|name| Path::new(COVERED).join(name));
    // Opened first, since either may lie in the directory that is about to be covered.
    let sources = [(&new_data, File::open(".")?), (&new_workspace, File::open(workspace)?)];
    mount("tmpfs", COVERED, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
    for (target, source) in sources {
        std::fs::create_dir(target)?;
        mount_bind_recursive(format!("/proc/self/fd/{}", source.as_raw_fd()), target)?;
    }
    std::env::set_current_dir(new_data)?;
    Ok(new_workspace)
}

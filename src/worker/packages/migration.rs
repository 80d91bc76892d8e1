//! Brings a sandbox's packages from format 1, which had no list, to where they are looked for now.

use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::interpreter::{files_in, home};

/// Moves the Python packages in `~/.packages`, once. They come after the listed ones, as the environment's `unlisted`.
pub fn move_unlisted(root: &Path) -> io::Result<()> {
    // The host workspace had no packages, so a directory of that name is the agent's own.
    if root != Path::new("/workspace") || std::env::home_dir().is_some_and(|home| home == root) {
        return Ok(());
    }
    let old = Path::new(&std::env::var_os("HOME").unwrap_or_default()).join(".packages");
    let new = home().join("python-unlisted");
    let is_package = |entry: &std::path::PathBuf| entry.extension().is_some_and(|ending| ending == "dist-info");
    if !files_in(&old).is_ok_and(|entries| entries.iter().any(is_package)) || new.exists() {
        return Ok(());
    }
    // The link comes first, so that a move which is broken off is made again.
    let link = home().join("python/unlisted");
    std::fs::create_dir_all(home().join("python"))?;
    if !link.is_symlink() {
        symlink(&new, link)?;
    }
    match std::fs::rename(&old, &new) {
        // A directory of a snapshot cannot be renamed, and a copy might not fit.
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => symlink(old, new),
        // The agent's own scripts may name the old place.
        moved => moved.and_then(|()| symlink(new, old)),
    }
}

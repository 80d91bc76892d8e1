//! Removes a tree that untrusted code has made.
//!
//! `std::fs::remove_dir_all` takes a descriptor and a stack frame for each level, so a deep tree makes it fail or
//! overflow the stack. It also stops at a read-only directory, such as those that Go leaves.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, chmod, fstat, openat, renameat, unlinkat};
use rustix::io::Errno;

use super::crypto::random;
use super::encoding::hex;

/// What lies deeper is moved to the top, and removed from there. Climbing back through `..` would need no limit, but
/// below a bind mount each such step takes time in proportion to the depth.
const MAX_DEPTH: usize = 32;

/// Follows no symbolic link, and holds few descriptors at any depth. A missing `root` is no error.
pub fn remove_tree(root: &Path) -> io::Result<()> {
    let top = match open(CWD, &CString::new(root.as_os_str().as_encoded_bytes())?) {
        Err(Errno::NOENT) => return Ok(()),
        Err(Errno::NOTDIR) => return std::fs::remove_file(root),
        opened => opened?,
    };
    while empty(&top, &top, 0)? {}
    std::fs::remove_dir(root)
}

/// Returns whether anything was moved to `top`.
fn empty(top: &OwnedFd, directory: &OwnedFd, depth: usize) -> io::Result<bool> {
    let mut has_moved = false;
    for name in remove_files(directory)? {
        // Moving a directory needs the right to write to it, as emptying it does.
        let subdirectory = open(directory, &name)?;
        if depth == MAX_DEPTH {
            renameat(directory, &name, top, hex(&random::<8>()))?;
            has_moved = true;
        } else {
            has_moved |= empty(top, &subdirectory, depth + 1)?;
            unlinkat(directory, &name, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(has_moved)
}

/// Opens a directory for reading, whatever its mode was.
fn open(parent: impl AsFd, name: &CStr) -> Result<OwnedFd, Errno> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let handle = openat(parent, name, flags | OFlags::PATH, Mode::empty())?;
    if !Mode::from_raw_mode(fstat(&handle)?.st_mode).contains(Mode::RWXU) {
        // By name, `chmod` would follow a link that has just taken the directory's place.
        chmod(format!("/proc/self/fd/{}", handle.as_raw_fd()), Mode::RWXU)?;
    }
    openat(&handle, c".", flags, Mode::empty())
}

/// Removes all that is not a directory, and returns the names of the rest.
fn remove_files(directory: &OwnedFd) -> io::Result<Vec<CString>> {
    let mut subdirectories = Vec::new();
    for entry in Dir::read_from(directory)? {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match unlinkat(directory, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(Errno::ISDIR) => subdirectories.push(name.to_owned()),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(subdirectories)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn locked_directories_go_and_what_links_lead_to_stays() {
        let top = tempfile::tempdir().unwrap();
        let tree = top.path().join("tree");
        let outside = top.path().join("outside");
        std::fs::create_dir_all(tree.join("a/b")).unwrap();
        let deep = tree.join("c/".repeat(3 * MAX_DEPTH));
        std::fs::create_dir_all(&deep).unwrap();
        deep.ancestors().take(3 * MAX_DEPTH).for_each(|directory| chmod(directory, Mode::RUSR | Mode::XUSR).unwrap());
        std::fs::create_dir_all(outside.join("kept")).unwrap();
        symlink(&outside, tree.join("a/b/link")).unwrap();
        symlink(&outside, top.path().join("link")).unwrap();
        chmod(tree.join("a/b"), Mode::RUSR | Mode::XUSR).unwrap();
        chmod(tree.join("a"), Mode::empty()).unwrap();
        for name in ["tree", "link", "missing"] {
            remove_tree(&top.path().join(name)).unwrap();
        }
        assert_eq!(top.path().read_dir().unwrap().count(), 1);
        assert!(outside.join("kept").exists());
    }
}

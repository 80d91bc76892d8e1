//! Private directories that last for one operation.
//!
//! Another process may share the state directory. So each directory is locked while it is in use, and one that nobody
//! has locked was left by a crash.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use super::process::file_error;
use crate::base::fs::create_private_directory;
use crate::protocol::error::Result;

/// A younger directory may be about to get its lock.
const MIN_AGE: Duration = Duration::from_secs(10);
const PREFIX: &str = "scratch-";

#[derive(Clone)]
pub struct Scratch(pub PathBuf);

/// Dropping it removes it.
pub struct ScratchDirectory {
    directory: TempDir,
    _lock: File,
}

impl Scratch {
    pub fn directory(&self) -> Result<ScratchDirectory> {
        self.remove_leftovers();
        let make = || {
            create_private_directory(&self.0)?;
            let private = PermissionsExt::from_mode(0o700);
            let directory = tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir_in(&self.0)?;
            let lock = File::open(directory.path())?;
            lock.try_lock()?;
            Ok(ScratchDirectory { directory, _lock: lock })
        };
        make().map_err(file_error)
    }

    pub fn remove_leftovers(&self) {
        for entry in std::fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let age = entry.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
            if age > Some(MIN_AGE)
                && entry.file_name().to_string_lossy().starts_with(PREFIX)
                && File::open(entry.path()).is_ok_and(|directory| directory.try_lock().is_ok())
                && let Err(error) = std::fs::remove_dir_all(entry.path())
            {
                tracing::warn!("cannot remove {}: {error}", entry.path().display());
            }
        }
    }
}

impl ScratchDirectory {
    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_crash_left_goes_with_the_next_operation_and_what_is_in_use_stays() {
        let top = tempfile::tempdir().unwrap();
        let scratch = Scratch(top.path().into());
        let in_use = scratch.directory().unwrap();
        let left = top.path().join("scratch-left");
        std::fs::create_dir(&left).unwrap();
        for path in [in_use.path(), &left] {
            File::open(path).unwrap().set_modified(std::time::SystemTime::now() - Duration::from_secs(60)).unwrap();
        }
        scratch.directory().unwrap();
        assert_eq!((in_use.path().exists(), left.exists()), (true, false));
    }
}

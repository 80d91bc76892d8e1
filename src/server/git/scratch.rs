//! Private directories that last for one operation.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use tempfile::TempDir;

use super::process::file_error;
use crate::base::fs::create_private_directory;
use crate::protocol::error::Result;

/// Longer than any operation. Another process may share the state directory, so age is all that tells a leftover.
const MAX_AGE: Duration = Duration::from_secs(3 * 3600);
const PREFIX: &str = "scratch-";

#[derive(Clone)]
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn directory(&self) -> Result<TempDir> {
        self.remove_leftovers();
        create_private_directory(&self.0).map_err(file_error)?;
        tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(&self.0)
            .map_err(file_error)
    }

    pub fn remove_leftovers(&self) {
        for entry in std::fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let age = entry.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
            if age > Some(MAX_AGE)
                && entry.file_name().to_string_lossy().starts_with(PREFIX)
                && let Err(error) = std::fs::remove_dir_all(entry.path())
            {
                tracing::warn!("cannot remove {}: {error}", entry.path().display());
            }
        }
    }
}

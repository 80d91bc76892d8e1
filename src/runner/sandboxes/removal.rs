//! Removes a deleted sandbox's volume and directory.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_blocking};

use crate::base::remove_tree::remove_tree;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxId;
use crate::runner::backend::{Backend, Volume};

/// Starts the name of a directory that is being removed. The sandbox's id follows.
pub const DELETED: &str = ".deleted-";
/// A huge tree is finished in the background.
const WAIT: Duration = Duration::from_secs(30);

/// It goes on if this is dropped, and logs a failure.
pub struct Removal(JoinHandle<io::Result<()>>);

impl Removal {
    /// The directory is renamed first. That frees the name, and tells a later runner to finish the removal.
    pub fn start(backend: &dyn Backend, id: &SandboxId, directory: &Path) -> Self {
        let mut doomed = directory.with_file_name(format!("{DELETED}{id}"));
        if let Err(error) = std::fs::rename(directory, &doomed) {
            tracing::warn!("{} cannot be renamed, and is removed in place: {error}", directory.display());
            doomed = directory.into();
        }
        let volume = backend.volume(id, &doomed);
        Self(tokio::spawn(async move {
            let removed = remove(&*volume, &doomed).await;
            if let Err(error) = &removed {
                tracing::warn!("{} cannot be removed: {error}", doomed.display());
                tokio::spawn(retry(volume, doomed));
            }
            removed
        }))
    }

    pub async fn finish(self) -> Result<()> {
        let Ok(Ok(Err(error))) = tokio::time::timeout(WAIT, self.0).await else { return Ok(()) };
        Err(Error::internal(format!(
            "The sandbox is deleted, but some of its files could not be removed: {}. \
             The runner tries again for an hour, and when it next starts.",
            error.to_string().trim_end_matches('.')
        )))
    }
}

async fn remove(volume: &dyn Volume, directory: &Path) -> io::Result<()> {
    volume.delete().await?;
    let directory = directory.to_owned();
    spawn_blocking(move || remove_tree(&directory)).await?
}

/// A cluster that was down may be back. A directory that could not be renamed may be another sandbox's by then.
async fn retry(volume: Box<dyn Volume>, directory: PathBuf) {
    let is_renamed = directory.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DELETED));
    for _ in 0..60 {
        tokio::time::sleep(Duration::from_secs(60)).await;
        if !is_renamed || remove(&*volume, &directory).await.is_ok() {
            return;
        }
    }
}

//! Removes a deleted sandbox's volume and directory.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_blocking};

use crate::base::remove_tree::remove_tree;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxId;
use crate::runner::backend::{Backend, Volume};

/// Starts the name of a directory that is being removed. The sandbox's id follows.
pub const DELETED: &str = ".deleted-";
/// How long a caller waits. The removal of a huge tree goes on in the background after that.
const WAIT: Duration = Duration::from_secs(30);
const RETRIES: u32 = 60;
const RETRY_DELAY: Duration = Duration::from_secs(60);

/// A removal of files, which goes on if this value is dropped, and logs a failure.
pub struct Removal(JoinHandle<io::Result<()>>);

impl Removal {
    /// The directory is renamed first. That frees the name, and tells a later runner to finish the removal.
    ///
    /// The `counter` rises only when the removal has ended, because it holds the sandbox's layers until then.
    pub fn start(backend: &dyn Backend, id: &SandboxId, directory: &Path, counter: Option<Arc<AtomicU64>>) -> Self {
        let mut doomed = directory.with_file_name(format!("{DELETED}{id}"));
        if let Err(error) = std::fs::rename(directory, &doomed) {
            tracing::warn!("{} cannot be renamed, and is removed in place: {error}", directory.display());
            doomed = directory.into();
        }
        let volume = backend.volume(id, &doomed);
        Self(tokio::spawn(async move {
            let removed = remove(&*volume, &doomed).await;
            if let Some(counter) = counter {
                counter.fetch_add(1, Relaxed);
            }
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

/// A cluster that was down may come back.
async fn retry(volume: Box<dyn Volume>, directory: PathBuf) {
    // A directory that could not be renamed may soon belong to a new sandbox of the same name.
    if !directory.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DELETED)) {
        return;
    }
    for _ in 0..RETRIES {
        tokio::time::sleep(RETRY_DELAY).await;
        if remove(&*volume, &directory).await.is_ok() {
            return;
        }
    }
}

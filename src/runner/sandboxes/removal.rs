//! Removes a deleted sandbox's volume and directory.

use std::io;
use std::path::Path;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_blocking};

use crate::base::remove_tree::remove_tree;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxId;
use crate::runner::backend::Backend;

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
            let shown = doomed.display().to_string();
            let removed = async {
                volume.delete().await?;
                spawn_blocking(move || remove_tree(&doomed)).await?
            };
            removed.await.inspect_err(|error| tracing::warn!("{shown} cannot be removed: {error}"))
        }))
    }

    pub async fn finish(self) -> Result<()> {
        let Ok(Ok(Err(error))) = tokio::time::timeout(WAIT, self.0).await else { return Ok(()) };
        Err(Error::internal(format!(
            "The sandbox is deleted, but some of its files could not be removed: {error}. \
             The runner tries again when it next starts."
        )))
    }
}

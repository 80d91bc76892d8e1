//! A bare copy of upstream's branches and tags. Only a fetch from upstream ever writes to it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use walkdir::{DirEntry, WalkDir};

use super::process::{Process, Programs, file_error};
use super::refs::Refs;
use super::upstream::Upstream;
use crate::base::fs::create_private_directory;
use crate::base::remove_tree::remove_tree;
use crate::protocol::error::{Error, Result};

/// The time limit for a fetch, and for the wait for another's.
const MAX_TIME: Duration = Duration::from_secs(3600);
const MAX_PACKS: usize = 20;
/// The lines of `ls-remote --symref`. Asking for each object's type makes git complain of one that is lost.
const FORMAT: &str =
    "--format=%(objectname)\t%(refname)\n%(objecttype)%(if)%(HEAD)%(then)\nref: %(refname)\tHEAD%(end)";

#[derive(Clone)]
pub struct Mirror {
    /// Whoever changes the mirror locks this directory's parent.
    pub directory: PathBuf,
    pub programs: Programs,
}

impl Mirror {
    pub fn git(&self) -> Process {
        self.programs.git(&self.directory)
    }

    /// Fetches from upstream if the mirror differs from it, and returns the refs.
    pub async fn refresh(&self, upstream: &Arc<Upstream>) -> Result<Refs> {
        let (wanted, present) = tokio::try_join!(upstream.list(), self.refs())?;
        if present.is_some_and(|present| present.is_copy_of(&wanted)) {
            return Ok(wanted);
        }
        let lock = self.lock().await?;
        let (mirror, upstream, (report, updated)) = (self.clone(), upstream.clone(), oneshot::channel());
        // It goes on if the caller leaves, or a large repository would never arrive for a tool's call.
        tokio::spawn(async move {
            let result = tokio::time::timeout(MAX_TIME, mirror.update(&upstream, &wanted, &lock)).await;
            mirror.remove_leftovers();
            // A caller that has left needs no result.
            let _ = report.send(result.unwrap_or_else(|_| Err(too_long())));
            if let Err(error) = mirror.repack_if_needed(&lock).await {
                tracing::warn!("{} cannot be repacked: {error}", mirror.directory.display());
                mirror.remove_leftovers();
            }
        });
        updated.await.map_err(|_| Error::internal("The server failed in mid-fetch."))?
    }

    /// Reads every pack, and returns whether one was damaged. A fetch cannot tell: git sends a pack's bytes on unread,
    /// and only the receiver complains.
    pub async fn remove_if_damaged(&self) -> Result<bool> {
        if self.packs().next().is_none() {
            return Ok(false);
        }
        let lock = self.lock().await?;
        let is_damaged =
            self.locked(&lock)?.args(["verify-pack", "--"]).args(self.packs()).finish().await?.code == Some(1);
        if is_damaged {
            remove_tree(&self.directory).map_err(file_error)?;
        }
        Ok(is_damaged)
    }

    /// The mirror's refs as they are, without asking upstream.
    pub async fn local_refs(&self) -> Result<Refs> {
        self.refs().await?.ok_or_else(|| Error::internal("The server's mirror cannot be read."))
    }

    /// `None` if the mirror is missing or damaged.
    async fn refs(&self) -> Result<Option<Refs>> {
        let listed = self.git().args(["for-each-ref", FORMAT]).finish().await?;
        let is_sound = listed.code == Some(0) && listed.messages.is_empty();
        is_sound.then(|| Refs::parse(&listed.stdout)).transpose()
    }

    async fn lock(&self) -> Result<File> {
        let parent = self.directory.parent().unwrap_or(&self.directory);
        let lock = create_private_directory(parent).and_then(|()| File::open(parent)).map_err(file_error)?;
        let locking = async {
            while lock.try_lock().is_err() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::time::timeout(MAX_TIME, locking).await.map_err(|_| too_long())?;
        Ok(lock)
    }

    /// A git that holds the lock too, so that it still has it if the server is killed.
    fn locked(&self, lock: &File) -> Result<Process> {
        Ok(self.git().stdin(lock.try_clone().map_err(file_error)?))
    }

    async fn update(&self, upstream: &Upstream, wanted: &Refs, lock: &File) -> Result<Refs> {
        self.remove_leftovers();
        let present = self.refs().await?;
        if present.is_none() {
            remove_tree(&self.directory).map_err(file_error)?;
            self.git().init().output().await?;
        }
        if present.unwrap_or_default().ids != wanted.ids {
            upstream.fetch(self.locked(lock)?).await?;
        }
        if let Some(head) = &wanted.head {
            self.git().args(["symbolic-ref", "HEAD", head]).output().await?;
        }
        Ok(Refs { head: wanted.head.clone(), ..self.local_refs().await? })
    }

    /// Each fetch adds a pack. Repacking drops what upstream no longer has.
    async fn repack_if_needed(&self, lock: &File) -> Result<()> {
        let sizes: Vec<u64> = self.packs().filter_map(|path| Some(path.metadata().ok()?.len())).collect();
        let largest = sizes.iter().copied().max().unwrap_or(0);
        if sizes.len() > MAX_PACKS || sizes.iter().sum::<u64>() > largest + largest / 2 + (1 << 20) {
            self.locked(lock)?.args(["gc", "--force", "--quiet", "--prune=now"]).output().await?;
        }
        Ok(())
    }

    fn packs(&self) -> impl Iterator<Item = PathBuf> + use<> {
        files_in(&self.directory.join("objects/pack")).filter(|path| has_extension(path, "pack"))
    }

    /// Removes what a git that was killed, or found the disk full, leaves behind. The caller has the lock.
    fn remove_leftovers(&self) {
        for path in files_in(&self.directory) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let is_partial = name.starts_with("tmp_") || name.starts_with(".tmp-") || has_extension(&path, "keep");
            let is_leftover = has_extension(&path, "lock")
                || path == self.directory.join("packed-refs.new")
                || (is_partial && path.starts_with(self.directory.join("objects")));
            if is_leftover && let Err(error) = std::fs::remove_file(&path) {
                tracing::warn!("cannot remove {}: {error}", path.display());
            }
        }
    }
}

fn too_long() -> Error {
    Error::unavailable("Fetching it from its host has taken over an hour. Try again later.")
}

fn files_in(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    WalkDir::new(directory).into_iter().flatten().filter(|entry| entry.file_type().is_file()).map(DirEntry::into_path)
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension == wanted)
}

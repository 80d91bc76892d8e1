//! The directories that commits are unpacked in. Some stay, so that `deploy` may link to `{source}`.

use std::io::{self, Read, Take};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::order::SourceOrder;
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::remove_tree::remove_tree;
use crate::base::text::{clip, is_name};
use crate::base::time::now_ms;
use crate::gate::command::Ending;
use crate::gate::disk;

/// How many unpacked commits stay, with the newest.
const KEPT: usize = 3;
/// Held back for a deploy or restart that finds the disk full.
const RESERVE: u64 = 16 << 20;
/// Beside the commit's files, for what the command writes.
const MARGIN: u64 = 1 << 20;
/// Ends the name of each directory that the ledger accounts for. Of any other, nobody knows whether it is in use.
const TRACKED: &str = "-t";

pub fn new_name() -> String {
    untracked_name() + TRACKED
}

/// Names sort by age, and cannot be guessed.
fn untracked_name() -> String {
    format!("{:014}-{}", now_ms(), hex(&random::<8>()))
}

pub struct Source<'a> {
    pub path: PathBuf,
    directory: &'a Path,
    order: Option<SourceOrder>,
    /// A directory was removed to make room, and something may have been serving from it.
    has_removed: bool,
}

impl<'a> Source<'a> {
    /// `None` if the order's name is not safe as a directory's.
    pub fn new(directory: &'a Path, order: Option<SourceOrder>) -> Option<Self> {
        let name = order.as_ref().map_or_else(untracked_name, |order| order.name.clone());
        let path = directory.join("sources").join(&name);
        is_name(&name, 64).then_some(Self { path, directory, order, has_removed: false })
    }

    /// Frees what the gate can, on a disk that is short of `bytes`.
    pub fn make_room(&mut self, bytes: u64) {
        if disk::free_bytes(self.directory) < bytes * 2 + MARGIN {
            disk::reserve_of(self.directory).release();
            for stale in self.others().iter().filter(|path| is_tracked(path)) {
                remove(stale);
                self.has_removed = true;
            }
        }
    }

    pub fn unpack(&mut self, mut archive: Take<impl Read>) -> Result<(), Ending> {
        self.make_room(archive.limit());
        self.receive(&mut archive).map_err(|error| {
            let lacks_space = disk::is_lack_of_space(&error) || disk::is_full(self.directory);
            self.remove_own();
            let cause = if lacks_space { self.full_disk() } else { clip(&error.to_string(), 400) };
            let how = format!("could not be started (unpacking the commit: {cause})");
            match (lacks_space && self.order.is_some(), self.has_removed) {
                (true, has_changed) => Ending::NoRoom { how, has_changed },
                (false, true) => Ending::Failed(how),
                (false, false) => Ending::NotStarted(how),
            }
        })
    }

    /// Removes the directories that the ended deploy command no longer needs. If it failed on a full disk, the returned
    /// ending says so.
    pub fn clear_up(&self, ending: Ending) -> Ending {
        let mut others = self.others();
        match ending {
            Ending::Succeeded => {
                let (tracked, untracked): (Vec<_>, Vec<_>) = others.into_iter().partition(|path| is_tracked(path));
                // The newest untracked ones stay as long as fewer than `KEPT` directories are in use.
                let in_use = 1 + self.order.as_ref().map_or(0, |order| order.keep.len());
                let old_untracked = untracked.iter().rev().skip(KEPT.saturating_sub(in_use));
                tracked.iter().chain(old_untracked).for_each(|path| remove(path));
                disk::refill_reserve(self.directory, RESERVE);
                Ending::Succeeded
            }
            Ending::NotStarted(how) => {
                self.remove_own();
                if self.has_removed { Ending::Failed(how) } else { Ending::NotStarted(how) }
            }
            Ending::Failed(how) if disk::is_full(self.directory) => {
                self.remove_own();
                let how = format!("{how}, and {}", self.full_disk());
                if self.order.is_some() { Ending::NoRoom { how, has_changed: true } } else { Ending::Failed(how) }
            }
            failed => {
                // A command that failed late may have linked to its directory.
                others.retain(|path| is_tracked(path));
                others.iter().rev().skip(KEPT - 1).for_each(|path| remove(path));
                failed
            }
        }
    }

    fn receive(&self, archive: &mut Take<impl Read>) -> io::Result<()> {
        if self.is_reused() {
            self.check_files(&mut *archive)?;
        } else {
            self.write_files(&mut *archive)?;
        }
        // An archive that is cut off between two files looks whole, so its length is checked too.
        io::copy(archive, &mut io::sink())?;
        if archive.limit() == 0 { Ok(()) } else { Err(io::Error::other("its archive was cut off")) }
    }

    fn write_files(&self, archive: impl Read) -> io::Result<()> {
        std::fs::DirBuilder::new().recursive(true).mode(0o711).create(self.directory.join("sources"))?;
        std::fs::create_dir(&self.path)?;
        tar::Archive::new(archive).unpack(&self.path)
    }

    /// The earlier run of `deploy` may have moved files away.
    fn check_files(&self, archive: impl Read) -> io::Result<()> {
        for entry in tar::Archive::new(archive).entries()? {
            if self.path.join(entry?.path()?).symlink_metadata().is_err() {
                return Err(io::Error::other("there is no room, and its earlier copy is no longer whole"));
            }
        }
        Ok(())
    }

    /// The directories that the order does not ask to keep, oldest first.
    fn others(&self) -> Vec<PathBuf> {
        let Some(SourceOrder { name, keep, .. }) = &self.order else { return Vec::new() };
        let entries = self.directory.join("sources").read_dir().into_iter().flatten().flatten();
        let is_kept = |path: &PathBuf| keep.iter().chain([name]).any(|kept| path.ends_with(kept));
        let mut others: Vec<PathBuf> = entries.map(|entry| entry.path()).filter(|path| !is_kept(path)).collect();
        others.sort();
        others
    }

    fn is_reused(&self) -> bool {
        self.order.as_ref().is_some_and(|order| order.is_reused)
    }

    fn remove_own(&self) {
        if !self.is_reused() {
            remove(&self.path);
        }
    }

    fn full_disk(&self) -> String {
        format!("the disk that holds {} is full", self.directory.display())
    }
}

fn is_tracked(path: &Path) -> bool {
    path.to_string_lossy().ends_with(TRACKED)
}

fn remove(source: &Path) {
    if let Err(error) = remove_tree(source) {
        eprintln!("mcp-sandbox-gate: {} cannot be removed: {error}", source.display());
    }
}

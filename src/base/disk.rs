//! The room on a disk, and a reserve of it. A disk that the agent has filled must still let it be freed.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate, statvfs};

/// The room on a file system, for an ordinary user.
#[derive(Clone, Copy)]
pub struct Space {
    /// The free space, in bytes.
    pub free: u64,
    #[cfg(feature = "server")]
    pub total: u64,
    /// How many more files it can have.
    pub free_inodes: u64,
}

/// Measures the file system that holds `path`.
pub fn space(path: &Path) -> io::Result<Space> {
    let disk = statvfs(path)?;
    Ok(Space {
        free: disk.f_bavail.saturating_mul(disk.f_frsize),
        #[cfg(feature = "server")]
        total: disk.f_blocks.saturating_mul(disk.f_frsize),
        // btrfs counts no inodes.
        free_inodes: if disk.f_files == 0 { u64::MAX } else { disk.f_favail },
    })
}

/// A file that only takes up space, so that it can make room on a full disk. When to fill it and when to give it up is
/// for its user to decide.
#[derive(Clone)]
pub struct Reserve(PathBuf);

impl Reserve {
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// Makes it at least this large. Where no space can be set aside, it still holds an inode.
    pub fn fill(&self, bytes: u64) -> io::Result<()> {
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.0)?;
        if let Err(error) = fallocate(file, FallocateFlags::empty(), 0, bytes) {
            // The next try may find room, so this is no warning.
            tracing::debug!("{} holds less than it should: {error}", self.0.display());
        }
        Ok(())
    }

    /// Gives all of it up, with its inode. Returns whether it was there.
    pub fn release(&self) -> bool {
        std::fs::remove_file(&self.0).is_ok()
    }
}

#[cfg(feature = "server")]
impl Reserve {
    /// Space is taken back in pieces of this size.
    const PIECE: u64 = 4096;

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// Gives up this much of it. Returns whether it had any left.
    pub fn shrink(&self, bytes: u64) -> bool {
        self.open().is_ok_and(|(file, held)| held > 0 && file.set_len(held.saturating_sub(bytes)).is_ok())
    }

    /// Takes as much of this back as the disk has room for.
    pub fn grow(&self, bytes: u64) {
        let Ok((file, held)) = self.open() else { return };
        for offset in (held..held + bytes).step_by(Self::PIECE as usize) {
            if fallocate(&file, FallocateFlags::empty(), offset, Self::PIECE).is_err() {
                return;
            }
        }
    }

    /// Returns the reserve's file and its size.
    fn open(&self) -> io::Result<(File, u64)> {
        let file = File::options().write(true).open(&self.0)?;
        let size = file.metadata()?.len();
        Ok((file, size))
    }
}

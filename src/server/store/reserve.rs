//! Disk that the server keeps for itself. The agent can fill the rest, and must still be able to
//! call the command that frees it.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};

use crate::base::fs::space;

const SIZE: u64 = 32 << 20;
/// Small, because a job that is still writing competes for whatever is given up.
const STEP: u64 = 256 << 10;

#[derive(Clone)]
pub struct Reserve(PathBuf);

impl Reserve {
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("reserve"))
    }

    /// Takes its space, or takes it back, if there is plenty.
    pub fn refill(&self) {
        let disk = self.0.parent().and_then(|directory| space(directory).ok());
        if disk.is_some_and(|disk| disk.free > 2 * SIZE)
            && let Ok(file) = File::options().mode(0o600).write(true).create(true).truncate(false).open(&self.0)
            && let Err(error) = fallocate(&file, FallocateFlags::empty(), 0, SIZE)
        {
            // The next tick tries again, so this is no warning.
            tracing::debug!("no disk is reserved: {error}");
        }
    }

    /// Runs `write`, and again after giving up some space, for as long as the disk is full.
    pub fn draw_on<T>(&self, mut write: impl FnMut() -> rusqlite::Result<T>) -> rusqlite::Result<T> {
        loop {
            match write() {
                Err(error) if error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull) && self.release() => {}
                result => return result,
            }
        }
    }

    fn release(&self) -> bool {
        let shrink = |file: File| {
            file.metadata().and_then(|held| file.set_len(held.len().saturating_sub(STEP)).map(|()| held.len() > 0))
        };
        File::options().write(true).open(&self.0).and_then(shrink).unwrap_or(false)
    }
}

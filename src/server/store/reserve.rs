//! The reserve for the database. The agent can fill the rest of the disk, and must still be able to call the command that
//! frees it.

use std::path::{Path, PathBuf};

use rusqlite::ErrorCode;

use crate::base::disk::{Reserve, space};

const SIZE: u64 = 32 << 20;
/// Small, because a job that is still writing competes for whatever is given up.
const STEP: u64 = 256 << 10;
/// The most for one write, with the checkpoint of a full log. If that is not enough,
/// a job is taking what is given up, and would take the rest too.
const MAX_DRAW: u64 = 6 << 20;

#[derive(Clone)]
pub struct DatabaseReserve {
    directory: PathBuf,
    file: Reserve,
}

impl DatabaseReserve {
    pub fn new(state_dir: &Path) -> Self {
        Self { directory: state_dir.into(), file: Reserve::at(state_dir.join("reserve")) }
    }

    /// Whether the disk has room for more than the server's own records.
    pub fn has_plenty(&self) -> bool {
        self.free().is_some_and(|free| free > 2 * SIZE)
    }

    pub fn is_disk_full(&self) -> bool {
        self.free().is_some_and(|free| free < MAX_DRAW)
    }

    /// Takes its space, or takes it back, if there is plenty.
    pub fn refill(&self) {
        if self.has_plenty()
            && let Err(error) = self.file.fill(SIZE)
        {
            // The next tick tries again, so this is no warning.
            tracing::debug!("no disk is reserved: {error}");
        }
    }

    /// Runs `write`, and again after giving up some space, for as long as the disk is full. `write` is told whether it
    /// is a repeat. What it has not needed is taken back at once, or the next job would take it.
    pub fn draw_on<T>(&self, mut write: impl FnMut(bool) -> rusqlite::Result<T>) -> rusqlite::Result<T> {
        let mut released = 0;
        let result = loop {
            match write(released > 0) {
                Err(error) if self.is_for_lack_of_space(&error) && released < MAX_DRAW && self.file.shrink(STEP) => {
                    released += STEP;
                }
                result => break result,
            }
        };
        if released > 0 {
            self.file.grow(released);
        }
        result
    }

    /// SQLite reports a failure to grow its shared memory as an error of I/O.
    fn is_for_lack_of_space(&self, error: &rusqlite::Error) -> bool {
        match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => true,
            Some(ErrorCode::SystemIoFailure) => self.free().is_some_and(|free| free < STEP),
            _ => false,
        }
    }

    fn free(&self) -> Option<u64> {
        Some(space(&self.directory).ok()?.free)
    }
}

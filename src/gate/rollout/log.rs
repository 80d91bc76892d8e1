//! A job's output. The lock on this file shows that the job still runs.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

/// A log that reaches this size is cut back to its last quarter.
const MAX_LOG: u64 = 1 << 20;
/// Taken at the start, so that a build which fills the disk can still say so.
const ROOM: u64 = 128 << 10;

pub struct Log(File);

impl Log {
    /// Standard input is the job's log, already locked.
    pub fn inherited() -> io::Result<Self> {
        let file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        // The disk is full already, or its file system cannot do this.
        let _ = fallocate(&file, FallocateFlags::KEEP_SIZE, 0, ROOM);
        Ok(Self(file))
    }

    pub fn write(&self, bytes: impl AsRef<[u8]>) {
        // A log that cannot be written is no reason to stop in mid-deploy.
        let _ = self.append(bytes.as_ref());
    }

    /// Gives back the room that was not used, and the lock.
    pub fn close(self) -> io::Result<()> {
        self.0.set_len(self.0.metadata()?.len())?;
        self.0.unlock()
    }

    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        let mut log = &self.0;
        let size = log.metadata()?.len();
        if size > MAX_LOG {
            let mut kept = vec![0; MAX_LOG as usize / 4];
            log.read_exact_at(&mut kept, size - MAX_LOG / 4)?;
            log.set_len(0)?;
            log.write_all(&kept)?;
        }
        log.write_all(bytes)
    }
}

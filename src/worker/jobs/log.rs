//! One output stream of a job, on disk and bounded.
//!
//! The file grows to `capacity`. From then on its first half stays, and its second half is a ring
//! that holds the newest bytes. Offsets always count from the first byte that the job printed.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

const CAPACITY: u64 = 32 << 20;
/// What a stream keeps when the disk, or the workspace's share of it, is full.
const MIN_CAPACITY: u64 = 64 << 10;

/// What must be remembered, beside the file, to read it again.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Extent {
    pub len: u64,
    capacity: u64,
    /// The ring holds nothing from before this offset.
    valid_from: u64,
}

impl Default for Extent {
    fn default() -> Self {
        Self { len: 0, capacity: CAPACITY, valid_from: 0 }
    }
}

pub struct Log {
    path: PathBuf,
    /// Open while the job prints. After a failed write, a file in memory that stays open.
    file: Option<File>,
    in_memory: bool,
    pub extent: Extent,
}

impl Log {
    pub fn new(path: PathBuf, extent: Extent) -> Self {
        Self { path, file: None, in_memory: false, extent }
    }

    /// The log of a job whose worker died. Where the ring had wrapped is not known, so only a file
    /// that never filled up is trusted whole.
    pub fn recover(path: PathBuf, recorded: Extent) -> Self {
        let len = path.metadata().map_or(0, |file| file.len());
        let valid_from = if len < recorded.capacity { 0 } else { len };
        Self::new(path, Extent { len, valid_from, ..recorded })
    }

    pub fn stored(&self) -> u64 {
        self.extent.len.min(self.extent.capacity)
    }

    pub fn capacity(&self) -> u64 {
        self.extent.capacity
    }

    pub fn stop_growing(&mut self) {
        self.extent.capacity = self.stored().max(MIN_CAPACITY);
    }

    /// Never fails: what cannot be stored is reported as dropped when it is read.
    pub fn append(&mut self, bytes: &[u8]) {
        let written = self.write(bytes).or_else(|_| {
            self.stop_growing();
            if self.extent.len < MIN_CAPACITY {
                self.move_to_memory()?;
            }
            self.write(bytes)
        });
        self.extent.len += bytes.len() as u64;
        if written.is_err() {
            self.extent.valid_from = self.extent.len;
        }
    }

    pub fn close(&mut self) {
        if !self.in_memory {
            self.file = None;
        }
    }

    pub fn remove(&self) {
        if self.extent.len > 0 {
            // A log that was kept in memory has no file.
            let _ = std::fs::remove_file(&self.path);
        }
    }

    /// The offsets that are no longer kept.
    pub fn dropped(&self) -> Range<u64> {
        let Extent { len, capacity, valid_from } = self.extent;
        let head = capacity / 2;
        head..len.saturating_sub(capacity - head).max(valid_from).max(head)
    }

    /// Reads a range that holds no dropped offset.
    pub fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
        if bytes.is_empty() {
            return Ok(bytes);
        }
        let file = self.file.as_ref().map_or_else(|| File::open(&self.path), File::try_clone)?;
        let mut offset = range.start;
        let mut rest = bytes.as_mut_slice();
        while !rest.is_empty() {
            let (position, room) = self.locate(offset);
            let (part, later) = rest.split_at_mut(rest.len().min(room));
            file.read_exact_at(part, position)?;
            offset += part.len() as u64;
            rest = later;
        }
        Ok(bytes)
    }

    fn write(&mut self, mut rest: &[u8]) -> io::Result<()> {
        let mut offset = self.extent.len;
        while !rest.is_empty() {
            let (position, room) = self.locate(offset);
            let (part, later) = rest.split_at(rest.len().min(room));
            let file = match &self.file {
                Some(file) => file,
                None => self
                    .file
                    .insert(File::options().read(true).write(true).create(true).truncate(false).open(&self.path)?),
            };
            file.write_all_at(part, position)?;
            offset += part.len() as u64;
            rest = later;
        }
        Ok(())
    }

    /// Where an offset lies in the file, and how many bytes follow it there before the ring wraps.
    fn locate(&self, offset: u64) -> (u64, usize) {
        let capacity = self.extent.capacity;
        let head = self.extent.capacity / 2;
        let position = if offset < head { offset } else { head + (offset - head) % (capacity - head) };
        (position, (capacity - position) as usize)
    }

    fn move_to_memory(&mut self) -> io::Result<()> {
        let memory = File::from(rustix::fs::memfd_create("output", rustix::fs::MemfdFlags::CLOEXEC)?);
        memory.write_all_at(&self.read(0..self.extent.len)?, 0)?;
        self.file = Some(memory);
        self.in_memory = true;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_kept_reads_back_wherever_the_ring_stands() {
        for seed in 0..40 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let directory = tempfile::tempdir().unwrap();
            // Every other log has nowhere to go, as on a full disk.
            let name = if seed % 2 == 0 { "log" } else { "missing/log" };
            let mut log = Log::new(directory.path().join(name), Extent::default());
            let mut printed = Vec::new();
            for _ in 0..60 {
                let chunk: Vec<u8> = (0..rng.usize(..9000)).map(|_| rng.u8(..)).collect();
                log.append(&chunk);
                printed.extend(chunk);
                if rng.u8(..10) == 0 {
                    log.stop_growing();
                }
                let len = printed.len() as u64;
                let dropped = log.dropped();
                for range in [0..dropped.start.min(len), dropped.end.min(len)..len] {
                    assert!(
                        log.read(range.clone()).unwrap() == printed[range.start as usize..range.end as usize],
                        "seed {seed}"
                    );
                }
                assert_eq!(log.stored() + (dropped.end - dropped.start), len, "seed {seed}");
            }
        }
    }
}

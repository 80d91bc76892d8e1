//! Keeps working on a full disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use crate::base::disk::{Reserve, space};

/// A disk with less free space than this counts as full.
const FULL: u64 = 128 << 10;
/// How much a file may grow between two calls of [`replace`] without needing free disk.
const SLACK: usize = 32 << 10;

/// The bytes that an ordinary user can still write. Without inodes, there are none.
pub fn free_bytes(directory: &Path) -> u64 {
    space(directory).map_or(u64::MAX, |disk| if disk.free_inodes < 4 { 0 } else { disk.free })
}

pub fn is_full(directory: &Path) -> bool {
    free_bytes(directory) < FULL
}

pub fn is_lack_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

pub fn reserve_of(directory: &Path) -> Reserve {
    Reserve::at(directory.join("reserve"))
}

/// Reserves `size` bytes, or less of a disk that is short of space.
pub fn refill_reserve(directory: &Path, size: u64) {
    // Without a reserve, a full disk only leaves less to free.
    let _ = reserve_of(directory).fill(size.min(free_bytes(directory) / 16));
}

/// Replaces a JSON file atomically, and needs no free disk unless the file system copies on write.
///
/// A spare file is overwritten in place, and the two swap names. Both are padded with spaces.
pub fn replace(path: &Path, json: &[u8]) -> io::Result<()> {
    let spare_path = path.with_extension("spare");
    let spare = open(&spare_path)?;
    let mut padded = json.to_vec();
    padded.resize(json.len().max(spare.metadata()?.len() as usize), b' ');
    spare.write_all_at(&padded, 0)?;
    // This version fits, so a lack of room for the next is no failure yet.
    let _ = pad(&spare, json.len() + SLACK);
    spare.sync_all()?;
    match renameat_with(CWD, &spare_path, CWD, path, RenameFlags::EXCHANGE) {
        // There is no earlier version, or the file system cannot swap.
        Err(Errno::NOENT | Errno::INVAL | Errno::NOSYS) => std::fs::rename(&spare_path, path)?,
        swapped => swapped?,
    }
    File::open(path.parent().unwrap_or(path))?.sync_all()?;
    // If the next version finds no room, its own write reports that.
    let _ = open(&spare_path).and_then(|next| pad(&next, json.len() + SLACK));
    Ok(())
}

fn pad(file: &File, size: usize) -> io::Result<()> {
    let length = file.metadata()?.len();
    file.write_all_at(&vec![b' '; size.saturating_sub(length as usize)], length)
}

fn open(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

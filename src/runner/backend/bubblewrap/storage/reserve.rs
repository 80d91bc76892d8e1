//! Space that is kept for when a disk or a quota is full.
//!
//! An overlay needs some blocks and inodes to be mounted. Without them it is read-only, and nothing can be deleted from it.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate, statvfs};

/// The name of its directory.
pub const RESERVE: &str = "reserve";
const FILES: u64 = 128;
const FILE_BYTES: u64 = 32 << 10;
/// The files that are given up at once.
const STEP: u64 = 16;

/// Gives up a part of the reserve if there is no other room, and takes all of it back if there is plenty. Says whether
/// there is room now.
pub fn balance(directory: &Path) -> io::Result<bool> {
    let files = (0..FILES).map(|number| directory.join(number.to_string()));
    if is_full(directory)? {
        let spare: Vec<_> = files.filter(|file| file.exists()).take(STEP as usize).collect();
        spare.iter().try_for_each(std::fs::remove_file)?;
        return Ok(!spare.is_empty());
    }
    // The first file is the first to go, and the last to come back.
    if !directory.join("0").exists() && has_room(directory, 2 * FILES)? {
        for file in files.rev() {
            let file = File::options().append(true).create(true).open(file)?;
            // Where no space can be set aside, the inode still is.
            let _ = fallocate(file, FallocateFlags::empty(), 0, FILE_BYTES);
        }
    }
    Ok(true)
}

pub fn is_full(directory: &Path) -> io::Result<bool> {
    Ok(!has_room(directory, STEP)?)
}

fn has_room(directory: &Path, files: u64) -> io::Result<bool> {
    let disk = statvfs(directory)?;
    // btrfs counts no inodes.
    Ok(disk.f_bavail * disk.f_frsize >= files * FILE_BYTES && (disk.f_files == 0 || disk.f_favail >= files))
}

//! Space that is kept for when a disk or a quota is full.
//!
//! An overlay needs some blocks and inodes to be mounted. Without them it is read-only, and nothing can be deleted from it.

use std::io;
use std::path::Path;

use crate::base::disk::{Reserve, space};

/// The name of its directory.
pub const RESERVE: &str = "reserve";
const FILES: u64 = 128;
const FILE_BYTES: u64 = 32 << 10;
/// The files that are given up at once.
const STEP: u64 = 16;

/// Gives up a part of the reserve if there is no other room, and takes all of it back if there is plenty. Says whether
/// there is room now.
pub fn balance(directory: &Path) -> io::Result<bool> {
    let file = |number: u64| Reserve::at(directory.join(number.to_string()));
    if is_full(directory)? {
        return Ok((0..FILES).filter(|&number| file(number).release()).take(STEP as usize).count() > 0);
    }
    // The first file is the first to go, and the last to come back.
    if !file(0).exists() && has_room(directory, 2 * FILES)? {
        (0..FILES).rev().try_for_each(|number| file(number).fill(FILE_BYTES))?;
    }
    Ok(true)
}

pub fn is_full(directory: &Path) -> io::Result<bool> {
    Ok(!has_room(directory, STEP)?)
}

fn has_room(directory: &Path, files: u64) -> io::Result<bool> {
    let disk = space(directory)?;
    Ok(disk.free >= files * FILE_BYTES && disk.free_inodes >= files)
}

//! Where the worker puts the files that its jobs' programs open: beside the jobs' records, if they can reach those.

use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::base::fs::reachable_directory;

pub fn path(name: &str) -> io::Result<PathBuf> {
    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
    if let Some(directory) = DIRECTORY.get() {
        return Ok(directory.join(name));
    }
    let directory = reachable_directory(".".as_ref())?;
    Ok(DIRECTORY.get_or_init(|| directory).join(name))
}

//! Reads the files in which the runner keeps its state.
//!
//! Where the host workspace has the runner's user, a job can put a FIFO or a huge file in the place of one. Neither may
//! block the runner or use up its memory.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::de::DeserializeOwned;

/// This file is in the directory of each sandbox whose creation was completed.
pub const RECORD: &str = "sandbox.json";

pub fn has_record(sandbox: &Path) -> bool {
    sandbox.join(RECORD).exists()
}

pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

pub fn read_json<T: DeserializeOwned>(path: &Path, max_bytes: u64) -> io::Result<T> {
    let mut bytes = Vec::new();
    open(path)?.take(max_bytes).read_to_end(&mut bytes)?;
    serde_json::from_slice(&bytes)
        .map_err(|error| io::Error::other(format!("{} is damaged, or from a newer release ({error})", path.display())))
}

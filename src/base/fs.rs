//! Private files and directories, and locks on directories.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// Replaces a private file so that a crash leaves the old content or the new, never a mix.
pub fn write_private(path: &Path, content: &[u8]) -> io::Result<()> {
    let directory = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(directory)?.sync_all()
}

/// Replaces a private file so that no reader sees a mix, without waiting for the disk.
#[cfg(feature = "server")]
pub fn replace_file(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    file.write_all(content)?;
    Ok(file.persist(path).map(drop)?)
}

/// Makes a directory, and any that is missing above it, for this user alone.
pub fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The absolute path of `directory`, for files that other programs open. A process that has given up root can be left
/// in a directory that it could not enter again. Then this is a new temporary one.
#[cfg(feature = "server")]
pub fn reachable_directory(directory: &Path) -> io::Result<std::path::PathBuf> {
    let absolute = std::path::absolute(directory)?;
    if absolute.is_dir() { Ok(absolute) } else { Ok(tempfile::tempdir()?.keep()) }
}

/// Locks a directory until the returned file is dropped. Blocks for up to `max_wait`, then fails with `TimedOut`.
pub fn lock_directory(path: &Path, max_wait: Duration) -> io::Result<File> {
    let directory = File::open(path)?;
    let began = Instant::now();
    while directory.try_lock().is_err() {
        if began.elapsed() > max_wait {
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(directory)
}

//! The temporary file of an atomic write. While it exists, a symlink among the jobs' records points to it, so that the
//! next worker can remove it if this one is killed.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use tempfile::{Builder, NamedTempFile};

const FILE_PREFIX: &str = ".write-";
const LINK_SUFFIX: &str = ".write";

pub struct Temporary {
    pub file: NamedTempFile,
    /// Declared last, so that it is removed after the file.
    _link: Option<NamedTempFile<()>>,
}

impl Temporary {
    pub fn create(directory: &Path, mode: u32) -> io::Result<Self> {
        let file =
            Builder::new().prefix(FILE_PREFIX).permissions(Permissions::from_mode(mode)).tempfile_in(directory)?;
        // The records may be on another disk. If that one is full, the write must still work. Without the link,
        // the only cost is a file that stays if the worker is killed during this write.
        let link = Builder::new().suffix(LINK_SUFFIX).make_in(".", |link| symlink(file.path(), link)).ok();
        Ok(Self { file, _link: link })
    }
}

/// Removes the temporary files of earlier workers. It must run before this worker's first write.
///
/// It goes on after an error, and returns the first. A file that cannot be removed keeps its link, for the next worker.
pub fn remove_unfinished_writes() -> io::Result<()> {
    let mut outcome = Ok(());
    let entries = std::fs::read_dir(".")?.flatten().map(|entry| entry.path());
    for link in entries.filter(|path| path.to_string_lossy().ends_with(LINK_SUFFIX)) {
        if let Ok(file) = link.read_link()
            && file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(FILE_PREFIX))
        {
            outcome = outcome.and(remove(&file).and_then(|()| remove(&link)));
        }
    }
    outcome
}

/// A missing file is no error: its write had been committed.
fn remove(path: &Path) -> io::Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(io::Error::new(error.kind(), format!("{}: {error}", path.display())))
        }
        _ => Ok(()),
    }
}

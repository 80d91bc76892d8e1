//! One mount of a volume, and the directory at its top.
//!
//! An overlay shows the owner and the mode of its upper directory. So a new one gets those of the directory below it.

use std::fs::{Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Ends the name of the directory that an overlay needs beside its upper one.
const WORK: &str = "work";
const USUAL_MODE: u32 = 0o755;

pub struct Part {
    pub target: &'static str,
    pub upper: PathBuf,
    /// The lowest first. Without any, it is no overlay.
    pub lower: Vec<PathBuf>,
}

impl Part {
    pub fn work(&self) -> PathBuf {
        self.upper.with_extension(WORK)
    }

    /// Makes the upper directory, or lets its owner in again: a job may have locked itself out. Returns the directory
    /// whose owner it has yet to be given, if there is one.
    pub fn make_upper(&self) -> io::Result<Option<&Path>> {
        let (mode, model) = match (self.upper.metadata(), self.below()) {
            (Ok(found), _) if !is_runners(&found) => return Ok(None),
            (Ok(found), _) => (found.mode(), None),
            (Err(_), Some((path, below))) => (below.mode(), (!is_runners(&below)).then_some(path)),
            (Err(_), None) => (USUAL_MODE, None),
        };
        std::fs::create_dir_all(&self.upper)?;
        std::fs::set_permissions(&self.upper, Permissions::from_mode(mode | 0o700))?;
        Ok(model)
    }

    /// Whether the upper directory adds nothing to those below it.
    pub fn is_unchanged(&self) -> bool {
        let found = match self.upper.metadata() {
            Ok(found) => found,
            Err(error) => return error.kind() == io::ErrorKind::NotFound,
        };
        let looks = |directory: &Metadata| (directory.uid(), directory.gid(), directory.mode() | 0o700);
        let is_alike = match self.below() {
            Some((_, below)) => looks(&found) == looks(&below),
            None => is_runners(&found) && found.mode() & 0o7777 == USUAL_MODE,
        };
        is_alike && self.upper.read_dir().is_ok_and(|mut entries| entries.next().is_none())
    }

    fn below(&self) -> Option<(&Path, Metadata)> {
        self.lower.last().and_then(|path| Some((path.as_path(), path.metadata().ok()?)))
    }
}

/// Whether it belongs to the runner's user and group, which in an image are root's.
pub fn is_runners(found: &Metadata) -> bool {
    (found.uid(), found.gid()) == (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw())
}

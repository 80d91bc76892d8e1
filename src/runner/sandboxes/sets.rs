//! `*-sets.json`: the sets in the cache of packages that a sandbox, or one of its snapshots, has links to.
//!
//! The cache keeps every set that such a file names.

use std::io;
use std::path::{Path, PathBuf};

use super::record::cannot_save;
use crate::base::fs::replace_file;
use crate::protocol::error::Result;
use crate::protocol::names::SnapshotName;
use crate::protocol::packages::{Ecosystem, SetId};
use crate::runner::backend::state_file::read_json;

const ENDING: &str = "-sets.json";

/// The newest set, and the one that the sandbox goes on using if its install fails.
type Pair = [Option<SetId>; 2];

pub struct Sets {
    directory: PathBuf,
    /// Starts the files' names.
    prefix: String,
}

impl Sets {
    pub fn of(sandbox: &Path, snapshot: Option<&SnapshotName>) -> Self {
        Self { directory: sandbox.into(), prefix: snapshot.map(|name| format!("{name}@")).unwrap_or_default() }
    }

    /// The sets of a sandbox and of all its snapshots.
    pub fn all_of(sandbox: &Path) -> Vec<SetId> {
        let entries = sandbox.read_dir().into_iter().flatten().flatten();
        let files = entries.filter(|entry| entry.file_name().to_string_lossy().ends_with(ENDING));
        files.filter_map(|entry| read(&entry.path())).flatten().flatten().collect()
    }

    pub fn save(&self, ecosystem: Ecosystem, sets: &Pair) -> Result<()> {
        let content = serde_json::to_vec(sets).map_err(io::Error::from);
        content.and_then(|content| replace_file(&self.file(ecosystem), &content)).map_err(cannot_save)
    }

    pub fn copy_to(&self, other: &Self) -> Result<()> {
        for ecosystem in Ecosystem::ALL {
            if let Some(sets) = read(&self.file(ecosystem)) {
                other.save(ecosystem, &sets)?;
            }
        }
        Ok(())
    }

    pub fn remove(&self) {
        for ecosystem in Ecosystem::ALL {
            // Most have none. One that stays only keeps a set until its sandbox is deleted.
            let _ = std::fs::remove_file(self.file(ecosystem));
        }
    }

    fn file(&self, ecosystem: Ecosystem) -> PathBuf {
        self.directory.join(format!("{}{}{ENDING}", self.prefix, ecosystem.name()))
    }
}

fn read(file: &Path) -> Option<Pair> {
    read_json(file, 1024).ok()
}

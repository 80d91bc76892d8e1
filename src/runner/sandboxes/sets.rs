//! `*-sets.json`: the sets in the cache of packages that a sandbox, or one of its snapshots, has links to. Those stay.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::record::{self, cannot_save};
use crate::base::fs::replace_file;
use crate::protocol::error::Result;
use crate::protocol::names::SnapshotName;
use crate::protocol::packages::{Ecosystem, SetId};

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

    /// With those of its snapshots.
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
        let mut found = Ecosystem::ALL.into_iter().filter_map(|kind| Some((kind, read(&self.file(kind))?)));
        found.try_for_each(|(kind, sets)| other.save(kind, &sets))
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
    serde_json::from_reader(record::open(file).ok()?.take(1024)).ok()
}

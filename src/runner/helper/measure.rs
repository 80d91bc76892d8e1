//! Adds up what a sandbox and its snapshots show, and removes from its layers what none of them does.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::PathBuf;

use rustix::fs::{AtFlags, Stat, unlinkat};
use serde::{Deserialize, Serialize};

use super::tree::{Level, MAX_DEPTH, is_whiteout};

/// An empty file takes no block, but a disk has only so many inodes.
const MIN_BYTES: u64 = 4096;

#[derive(Serialize, Deserialize)]
pub struct Measure {
    pub layers: Vec<PathBuf>,
    /// Each is a list of those layers, by their numbers, with the top one first.
    pub stacks: Vec<Vec<usize>>,
    /// The layers from which hidden files are removed. No overlay may have them mounted.
    pub prune: BTreeSet<usize>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Measured {
    pub bytes: u64,
    /// The size of the files that have been deleted or replaced in every stack, and are still in a layer below.
    pub hidden_bytes: u64,
    /// A tree goes on below the depth that is measured.
    pub is_too_deep: bool,
}

#[derive(Default)]
struct Tally {
    measured: Measured,
    /// The inodes with several names that have been counted.
    linked: HashSet<u64>,
}

impl Measured {
    /// Adds the files that are deleted but still open. They take space too, and only a worker can see them.
    pub fn add_deleted(&mut self, bytes: u64) {
        self.bytes = self.bytes.saturating_add(bytes.min(1 << 60));
    }
}

impl Measure {
    pub fn run(&self) -> io::Result<Measured> {
        let mut tally = Tally::default();
        self.walk(&Level::top(&self.layers)?, &self.stacks.iter().cloned().collect(), 0, &mut tally)?;
        Ok(tally.measured)
    }

    fn walk(&self, level: &Level, stacks: &BTreeSet<Vec<usize>>, depth: usize, tally: &mut Tally) -> io::Result<()> {
        if depth == MAX_DEPTH {
            tally.measured.is_too_deep |= !stacks.is_empty();
            return Ok(());
        }
        for (name, layers) in level.names()? {
            let found = level.find(&name, &layers)?;
            let mut needed = BTreeSet::new();
            let mut below = BTreeSet::new();
            for shown in stacks.iter().map(|stack| found.shown_by(stack)) {
                needed.extend(shown.directories.iter().copied().chain(shown.last));
                if !shown.directories.is_empty() {
                    below.insert(shown.directories);
                }
            }
            if found.has_directory() {
                self.walk(&found.below, &below, depth + 1, tally)?;
            }
            for (layer, stat) in &found.entries {
                let is_directory = found.below.directory(*layer).is_ok();
                if needed.contains(layer) {
                    tally.count(stat, is_directory);
                    continue;
                }
                let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                if !self.prune.contains(layer) || unlinkat(level.directory(*layer)?, &name, flags).is_err() {
                    tally.measured.hidden_bytes += bytes(stat);
                }
            }
        }
        Ok(())
    }
}

impl Tally {
    fn count(&mut self, stat: &Stat, is_directory: bool) {
        if is_directory || stat.st_nlink == 1 || self.linked.insert(stat.st_ino) {
            self.measured.bytes += bytes(stat);
        }
    }
}

fn bytes(stat: &Stat) -> u64 {
    if is_whiteout(stat) { 0 } else { MIN_BYTES.max(stat.st_blocks as u64 * 512) }
}

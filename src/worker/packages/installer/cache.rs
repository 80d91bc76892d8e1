//! The cache's directories, and what is removed from them.
//!
//! Each wheel is installed once, on its own, and a set consists of hard links to those installs. So a longer list costs
//! only its new wheels, and a package that overwrites another's files affects only the sets that have it. An npm set is
//! a whole `node_modules`.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use walkdir::WalkDir;

use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::remove_tree::remove_tree;
use crate::protocol::error::Result;
use crate::protocol::packages::{CACHE, SetId};
use crate::worker::packages::interpreter::files_in;
use crate::worker::packages::tree::{Scratch, cannot_store, on_disk};

/// A file for each set, with the time of its last use, and a line for each of its wheels.
const USED: &str = "used";
/// Each wheel, installed alone. A set has hard links to these.
const WHEELS: &str = "wheels";
const UNFINISHED: &str = "unfinished";
const TRASH: &str = "trash";
/// The cache of format 1, from which each sandbox had its own copy.
const OUTDATED: [&str; 2] = ["sets", "runs"];
/// How many of the most recently used sets are kept. An older one stays only while a sandbox uses it.
const MAX_SETS: usize = 40;
/// The limit, in bytes, on npm's and pip's own download caches.
const MAX_DOWNLOADS: u64 = 1 << 30;

/// Clears away what an earlier installer left.
pub fn open() -> io::Result<()> {
    for name in [USED, WHEELS, TRASH] {
        std::fs::create_dir_all(directory(name))?;
    }
    OUTDATED.into_iter().chain([UNFINISHED]).try_for_each(|name| discard(&directory(name)))
}

/// Returns whether the cache has the set, and if so records the time as its last use.
pub fn touch(set: &SetId) -> bool {
    set.directory().is_dir() && File::open(used(set)).and_then(|file| file.set_modified(SystemTime::now())).is_ok()
}

pub fn scratch() -> Result<Scratch> {
    Scratch::new(&directory(UNFINISHED), "")
}

pub fn wheel(key: &str) -> PathBuf {
    directory(WHEELS).join(key)
}

/// Gives each tree its name, once it is safe from a power cut. `wheels` are the keys of those in the set, each with its
/// tree if that is new.
pub async fn publish(set: &SetId, tree: &Path, wheels: Vec<(String, Option<PathBuf>)>) -> Result<()> {
    on_disk(|| Ok(rustix::fs::syncfs(File::open(CACHE)?)?)).await?;
    let keys: Vec<&str> = wheels.iter().map(|(key, _)| key.as_str()).collect();
    std::fs::write(used(set), keys.join("\n")).map_err(cannot_store)?;
    let new_wheels = wheels.iter().filter_map(|(key, tree)| Some((tree.as_deref()?, wheel(key))));
    let mut missing = new_wheels.chain([(tree, set.directory())]).filter(|(_, name)| !name.exists());
    missing.try_for_each(|(tree, name)| std::fs::rename(tree, name)).map_err(cannot_store)
}

/// Moves the oldest sets to the trash. It is synchronous, so that no fetch can come between the check and the move.
pub fn discard_sets(in_use: &[SetId]) -> io::Result<()> {
    let set_of = |file: &PathBuf| SetId::try_from(file.file_name()?.to_str()?.to_owned()).ok();
    let mut sets: Vec<SetId> = files_in(&directory(USED))?.iter().filter_map(set_of).collect();
    sets.sort_by_cached_key(|set| std::cmp::Reverse(used(set).metadata().and_then(|file| file.modified()).ok()));
    for set in sets.iter().skip(MAX_SETS).filter(|set| !in_use.contains(set)) {
        discard(&set.directory())?;
        std::fs::remove_file(used(set))?;
    }
    Ok(())
}

/// Discards the wheels that no set has, and the downloads if there are too many. No fetch may run meanwhile.
pub fn discard_parts() -> io::Result<()> {
    let lists = files_in(&directory(USED))?.into_iter().map(std::fs::read_to_string).collect::<io::Result<Vec<_>>>()?;
    let needed: HashSet<PathBuf> = lists.iter().flat_map(|list| list.lines()).map(wheel).collect();
    files_in(&directory(WHEELS))?
        .iter()
        .filter(|wheel| !needed.contains(*wheel))
        .try_for_each(|wheel| discard(wheel))?;

    let downloads = [".npm", ".cache"].map(|name| std::env::home_dir().unwrap_or_default().join(name));
    let entries = downloads.iter().flat_map(WalkDir::new);
    if entries.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum::<u64>() > MAX_DOWNLOADS {
        downloads.iter().try_for_each(|top| remove_tree(top))?;
    }
    Ok(())
}

pub fn empty_trash() -> io::Result<()> {
    files_in(&directory(TRASH))?.iter().try_for_each(|tree| remove_tree(tree))
}

fn discard(tree: &Path) -> io::Result<()> {
    if tree.exists() { std::fs::rename(tree, directory(TRASH).join(hex(&random::<8>()))) } else { Ok(()) }
}

fn used(set: &SetId) -> PathBuf {
    directory(USED).join(set.to_string())
}

fn directory(name: &str) -> PathBuf {
    Path::new(CACHE).join(name)
}

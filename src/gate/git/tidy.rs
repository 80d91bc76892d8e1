//! Garbage collection. It keeps every commit that may yet be deployed, even if a force-push has dropped it upstream.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::time::Duration;

use walkdir::WalkDir;

use super::lfs;
use super::manifest::{self, Manifest};
use super::repository::Repository;
use crate::gate::config::Config;
use crate::gate::disk;
use crate::gate::ledger::Ledger;

const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

pub fn tidy(config: &Config, project: &str, limit: Duration) -> anyhow::Result<()> {
    let repository = &Repository::open(config, project, limit)?;
    let _lock = match repository.lock(LOCK_TIMEOUT) {
        // The fetch that holds it is followed by a tidying of its own.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::TimedOut) =>
        {
            return Ok(());
        }
        lock => lock?,
    };
    // Under the lock, every fetch that has ended is in the ledger.
    let revisions = Ledger::read(config, project)?.revisions();
    let mut commits = revisions.clone();
    let mut objects = BTreeSet::new();
    for revision in &revisions {
        let manifest = Manifest::load(repository, revision)?;
        commits.extend(manifest.submodules.into_values());
        objects.extend(manifest.large_files.into_values());
    }
    remove_others(&repository.directory.join(manifest::DIRECTORY), &revisions)?;
    remove_others(&repository.directory.join(lfs::OBJECTS), &objects)?;

    let listing = repository.text(&["for-each-ref", "--format=%(refname) %(objectname)"])?;
    let refs: Vec<(&str, &str)> = listing.lines().filter_map(|line| line.split_once(' ')).collect();
    // The last fetch's ref stays, so that the next fetch transfers only what is new.
    let newest = refs.iter().rfind(|(name, _)| name.starts_with("refs/incoming/"));
    let is_kept = |name: &str| name.strip_prefix("refs/kept/").is_some_and(|commit| commits.contains(commit));
    let stale: Vec<_> = refs.iter().filter(|&other| Some(other) != newest && !is_kept(other.0)).collect();
    if stale.is_empty() {
        return Ok(());
    }
    let deletions: String = stale.iter().map(|(name, _)| format!("delete {name}\n")).collect();
    repository.start(&["update-ref", "--stdin"], deletions.into())?.finish()?;

    let tips: String = stale.iter().map(|(_, id)| format!("{id}\n")).collect();
    let lost = repository.start(&["rev-list", "--max-count=1", "--stdin", "--not", "--all"], tips.into())?.output()?;
    // Packing writes a second copy first, and must not be what fills production's disk.
    if disk::free_bytes(&repository.directory) < 2 * size(repository)? {
        return Ok(());
    }
    let options: &[&str] = if lost.is_empty() { &["-c", "gc.auto=1000", "gc", "--auto"] } else { &["gc"] };
    let packed = repository.text(&[&["-c", "gc.autoDetach=false"], options, &["--quiet", "--prune=now"]].concat());
    repository.remove_temporary_files()?;
    packed.map(drop)
}

fn size(repository: &Repository) -> anyhow::Result<u64> {
    let counts = repository.text(&["count-objects", "-v"])?;
    let kilobytes = |line: &str| line.strip_prefix("size")?.split_once(": ")?.1.parse::<u64>().ok();
    Ok(counts.lines().filter_map(kilobytes).sum::<u64>() << 10)
}

/// Removes each file below `directory` whose name is not in `kept`.
fn remove_others(directory: &Path, kept: &BTreeSet<String>) -> io::Result<()> {
    for entry in WalkDir::new(directory).into_iter().flatten() {
        if !entry.file_type().is_dir() && !kept.contains(&*entry.file_name().to_string_lossy()) {
            std::fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

//! Finds the files that code has written, and the images that it has shown.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::protocol::code::{FileTime, Made};
use crate::protocol::names::JobId;
use crate::worker::{files, packages};

const MAX_FILES: usize = 20;
const MAX_PATH: usize = 500;
const MAX_FOUND: usize = 10_000;
const MAX_SEARCH: Duration = Duration::from_secs(3);
/// How many charts a sandbox keeps, from all runs together.
const MAX_KEPT_CHARTS: usize = 200;
const SKIPPED: [&str; 2] = ["node_modules", "__pycache__"];

/// The workspace just before code runs.
pub struct Baseline {
    pub since: FileTime,
    /// File times move in ticks of milliseconds. These files were written earlier in the same tick.
    earlier: HashSet<Version>,
}

#[derive(PartialEq, Eq, Hash)]
struct Version {
    path: PathBuf,
    size: u64,
    changed: FileTime,
}

impl Baseline {
    pub async fn take(root: &Arc<Path>) -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let root = root.clone();
        let since = FileTime { seconds: now.tv_sec, nanoseconds: now.tv_nsec };
        let earlier = files::blocking(move || Ok(changed_since(&root, since).0)).await.unwrap_or_default();
        Self { since, earlier: earlier.into_iter().collect() }
    }

    pub fn at(since: FileTime) -> Self {
        Self { since, earlier: HashSet::new() }
    }

    pub async fn made(self, root: &Arc<Path>, job: JobId) -> Made {
        let root = root.clone();
        let made = files::blocking(move || Ok(self.compare(&root, job))).await;
        made.unwrap_or(Made { has_more: true, ..Made::default() })
    }

    fn compare(&self, root: &Path, job: JobId) -> Made {
        let (mut changed, is_complete) = changed_since(root, self.since);
        changed.retain(|version| !self.earlier.contains(version));
        changed.sort_by(|one, other| one.path.cmp(&other.path));
        let name = |path: &Path| {
            Some(path.strip_prefix(root).ok()?.to_str().filter(|name| name.len() <= MAX_PATH)?.to_owned())
        };
        let named = changed.iter().filter_map(|version| Some((name(&version.path)?, version.size)));
        let files: Vec<_> = named.take(MAX_FILES).collect();

        let prefix = charts_prefix(job);
        let numbered = (1..=MAX_FILES).map(|number| format!("{}{number}.png", prefix.display()));
        let charts: Vec<String> = numbered.take_while(|chart| Path::new(chart).exists()).collect();
        if !charts.is_empty()
            && let Some(directory) = prefix.parent()
        {
            remove_oldest(directory);
        }
        Made { has_more: !is_complete || changed.len() > files.len(), files, charts }
    }
}

pub fn charts_prefix(job: JobId) -> PathBuf {
    packages::home().join(format!("charts/{job}-"))
}

/// Returns the changed files, and whether the search was complete. Hidden files and those of packages are left out.
fn changed_since(root: &Path, since: FileTime) -> (Vec<Version>, bool) {
    let mut waiting = vec![root.to_owned()];
    let mut found = Vec::new();
    let began = Instant::now();
    while let Some(directory) = waiting.pop() {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            if began.elapsed() > MAX_SEARCH || found.len() == MAX_FOUND {
                return (found, false);
            }
            let name = entry.file_name();
            if name.as_encoded_bytes().starts_with(b".") || SKIPPED.iter().any(|skipped| name == *skipped) {
                continue;
            }
            let Ok(metadata) = entry.metadata() else { continue };
            let changed = FileTime { seconds: metadata.ctime(), nanoseconds: metadata.ctime_nsec() };
            if metadata.is_dir() {
                waiting.push(entry.path());
            } else if metadata.is_file() && changed >= since {
                found.push(Version { path: entry.path(), size: metadata.len(), changed });
            }
        }
    }
    (found, true)
}

fn remove_oldest(directory: &Path) {
    let mut charts: Vec<_> = directory.read_dir().into_iter().flatten().flatten().take(MAX_FOUND).collect();
    charts.sort_by_cached_key(|chart| std::cmp::Reverse(chart.metadata().and_then(|file| file.modified()).ok()));
    for chart in charts.iter().skip(MAX_KEPT_CHARTS) {
        // If this fails, the next run that shows a chart tries again.
        let _ = std::fs::remove_file(chart.path());
    }
}

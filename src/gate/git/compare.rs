//! The commits and files between what is live and another commit.
//!
//! Files are compared by mode and id, so no setting in the repository has a say.

use std::collections::BTreeSet;
use std::time::Duration;

use super::fetch::Fetcher;
use super::manifest::Manifest;
use super::repository::Repository;
use super::tree::{self, Entry, Files};
use super::visible::visible;
use crate::base::text::clip;
use crate::gate::config::Config;
use crate::gate::error::Error;
use crate::gate::ledger::Ledger;
use crate::protocol::gate::{ChangedFile, Changes, Commit};

const MAX_COMMITS: usize = 50;
const MAX_FILES: usize = 200;

pub struct Comparison {
    pub commits: Vec<Commit>,
    pub dropped: Vec<Commit>,
    pub changes: Vec<Change>,
    /// Each way in which the comparison is incomplete, or not against what is live.
    pub warnings: Vec<String>,
}

pub struct Change {
    pub path: Vec<u8>,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

impl Change {
    pub fn file(&self) -> ChangedFile {
        let status = match (&self.old, &self.new) {
            (None, _) => "added",
            (_, None) => "deleted",
            _ => "modified",
        };
        ChangedFile { path: clip(&visible(&self.path).0, 500), status: status.into() }
    }
}

/// Fetches a ref, and compares it with what is live once that fetch, which may be slow, has ended.
pub fn changes(config: &Config, project: &str, refs: &[String], limit: Duration) -> Result<Changes, Error> {
    let repository = Repository::open(config, project, limit)?;
    let fetcher = Fetcher::new(&repository).map_err(Error::Refused)?;
    let (fetched, manifest) = fetcher.resolve(refs, false).map_err(Error::Refused)?;
    let ledger = Ledger::read(config, project)?;
    let Comparison { commits, dropped, changes, mut warnings } =
        compare(&repository, &ledger, &fetched.commit, &manifest)?;
    if changes.len() > MAX_FILES {
        warnings.push(format!("Only {MAX_FILES} of the {} files are listed.", changes.len()));
    }
    if changes.len() > MAX_FILES || commits.len().max(dropped.len()) == MAX_COMMITS {
        warnings
            .push("In a clone, git log and git diff --stat between live_revision and revision show them all.".into());
    }
    Ok(Changes {
        project: project.into(),
        live_revision: ledger.live,
        revision: fetched.commit,
        git_ref: fetched.name,
        message: [warnings, fetched.notes].concat().join(" "),
        commits,
        dropped,
        files: changes.iter().take(MAX_FILES).map(Change::file).collect(),
    })
}

pub fn compare(
    repository: &Repository,
    ledger: &Ledger,
    commit: &str,
    manifest: &Manifest,
) -> anyhow::Result<Comparison> {
    let mut warnings = Vec::new();
    let base = ledger.live.as_ref().or(ledger.history.last()).filter(|base| repository.commit(base).is_some());
    match (base, &ledger.live) {
        (Some(_), Some(_)) => {}
        (Some(base), None) => {
            warnings.push(format!("What is live is not known. This compares with {base}, the last that was healthy."));
        }
        (None, _) => warnings.push("The gate has no live commit to compare with, so every file counts as new.".into()),
    }
    let mut log = |range: &str, what: &str| {
        let mut commits = repository.commits(range, MAX_COMMITS + 1)?;
        if commits.len() > MAX_COMMITS {
            commits.pop();
            let count = repository.text(&["rev-list", "--count", range, "--"])?;
            warnings.push(format!("Only the newest {MAX_COMMITS} of the {} {what} are listed.", count.trim()));
        }
        anyhow::Ok(commits)
    };
    let (commits, dropped, mut old) = match base {
        Some(base) => (
            log(&format!("{base}..{commit}"), "commits")?,
            log(&format!("{commit}..{base}"), "dropped commits")?,
            tree::list_all(repository, base, &Manifest::load(repository, base)?)?,
        ),
        None => (log(commit, "commits")?, Vec::new(), Files::new()),
    };
    let mut new = tree::list_all(repository, commit, manifest)?;
    let paths: BTreeSet<Vec<u8>> =
        old.keys().chain(new.keys()).filter(|&path| old.get(path) != new.get(path)).cloned().collect();
    let changes = paths.into_iter().map(|path| Change { old: old.remove(&path), new: new.remove(&path), path });
    Ok(Comparison { commits, dropped, changes: changes.collect(), warnings })
}

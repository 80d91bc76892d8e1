//! Makes one commit from whole files, for a client that does not run git itself.

use std::collections::BTreeMap;

use super::lfs::POINTER_START;
use super::process::{Process, file_error};
use super::quarantine::{Checked, Quarantine};
use super::read::TreeEntry;
use super::refs::{NO_ID, Refs, Update};
use crate::base::text::{list, one_line};
use crate::protocol::error::{Error, Result};

pub struct NewCommit<'a> {
    pub branch: &'a str,
    pub message: &'a str,
    /// Name and e-mail address.
    pub author: (String, String),
    pub changes: &'a [Change],
}

pub struct Change {
    pub path: String,
    /// `None` deletes the file.
    pub content: Option<Vec<u8>>,
    /// `None` keeps what the repository has.
    pub executable: Option<bool>,
    /// The commits whose changes to this file its writer has seen. Without any, the file is overwritten unchecked.
    pub seen: Vec<String>,
    /// The version that its writer last had. The inner `None` is a file that the writer deleted.
    pub seen_blob: Option<Option<String>>,
}

pub struct Commit {
    pub id: String,
    /// `None` if the branch has these contents already.
    pub push: Option<Checked>,
    /// The id of each change's content.
    pub blobs: Vec<Option<String>>,
    /// The files that were there, and were overwritten unchecked.
    pub replaced: Vec<String>,
}

impl Change {
    pub fn new(path: &str, content: Option<Vec<u8>>, executable: Option<bool>) -> Self {
        Self { path: path.into(), content, executable, seen: Vec::new(), seen_blob: None }
    }

    /// Whether git may hold this for a file that belongs to Git LFS.
    fn fits_lfs(&self) -> bool {
        self.content.as_ref().is_none_or(|content| content.is_empty() || content.starts_with(POINTER_START))
    }
}

impl Quarantine {
    /// A new branch starts from the default one.
    pub async fn commit(self, refs: &Refs, commit: NewCommit<'_>) -> Result<Commit> {
        let NewCommit { branch, message, author: (name, email), changes } = commit;
        let size: usize = changes.iter().filter_map(|change| change.content.as_ref()).map(Vec::len).sum();
        if size as u64 > self.repository.rules.max_push_bytes {
            return Err(self.repository.rules.push_too_large());
        }
        let tip = refs.branch(branch);
        let parent = tip.or_else(|| refs.branch(refs.default_branch()?));
        if parent.is_none() && !refs.ids.is_empty() {
            return Err(Error::invalid("The repository's default branch has no commit to start from."));
        }
        let existing = match parent {
            Some(parent) => self.repository.tree(&["-r", "-t", parent]).await?,
            None => BTreeMap::new(),
        };
        let blobs = self.store(changes).await?;
        let mut entries = String::new();
        let mut replaced = Vec::new();
        let mut would_undo = Vec::new();
        for (change, blob) in changes.iter().zip(&blobs) {
            let old = existing.get(&change.path);
            let old_blob = old.map(|old| old.id.clone());
            check_fits(change, changes, &existing)?;
            entries += &format!("{} {}\t{}\0", mode(change, old), blob.as_deref().unwrap_or(NO_ID), change.path);
            let keeps_mode = blob.is_none() || old.is_none_or(|old| old.mode == mode(change, Some(old)));
            let undoes_nothing = keeps_mode && (old_blob == *blob || change.seen_blob.as_ref() == Some(&old_blob));
            if undoes_nothing {
                continue;
            }
            if let Some(parent) = parent
                && !change.seen.is_empty()
            {
                would_undo.extend(self.unseen_change(parent, change).await?);
            } else if old.is_some() {
                replaced.push(change.path.clone());
            }
        }
        if !would_undo.is_empty() {
            return Err(Error::invalid(format!(
                "Nothing was committed, as that would undo newer changes to: {}. \
                 For paths, pull in cwd, or check out afresh. For files, read them again with read_github_file. \
                 Then put your change on top, and commit.",
                list(would_undo)
            )));
        }

        let git = || self.git().env("GIT_INDEX_FILE", self.file("index"));
        git().args(["read-tree", parent.unwrap_or("--empty")]).output().await?;
        let before = git().args(["write-tree"]).text().await?;
        let updated = git().args(["update-index", "-z", "--index-info"]).input(entries).finish().await?;
        // git leaves out a path that it will not store, and succeeds.
        if updated.code != Some(0) || !updated.messages.is_empty() {
            return Err(updated.local_error().prefix("Nothing was committed."));
        }
        check_lfs(git(), changes).await?;
        let tree = git().args(["write-tree"]).text().await?;
        if tree == before {
            let same = "These files are the same as on the default branch, so there is nothing to commit.";
            return Ok(Commit { id: tip.ok_or_else(|| Error::invalid(same))?.into(), push: None, blobs, replaced });
        }
        let make = git().setting("user.name", name).setting("user.email", email).args(["commit-tree", &tree]);
        let make = make.args(parent.into_iter().flat_map(|parent| ["-p", parent]));
        let id = make.input(format!("{}\n", message.trim_end())).text().await?;
        let update = Update { name: format!("refs/heads/{branch}"), old: tip.unwrap_or(NO_ID).into(), new: id.clone() };
        Ok(Commit { id, push: Some(self.check(refs, vec![update]).await?), blobs, replaced })
    }

    /// Writes each change's content as a blob, and returns their ids. A deletion has none.
    async fn store(&self, changes: &[Change]) -> Result<Vec<Option<String>>> {
        let mut files = Vec::new();
        for content in changes.iter().filter_map(|change| change.content.as_ref()) {
            let file = self.file(&files.len().to_string());
            tokio::fs::write(&file, content).await.map_err(file_error)?;
            files.push(file);
        }
        let git = self.git().setting("core.fsync", "none").args(["hash-object", "-w", "--no-filters", "--"]);
        let ids = git.args(files).text().await?;
        let mut ids = ids.lines().map(str::to_owned);
        Ok(changes.iter().map(|change| change.content.as_ref().and_then(|_| ids.next())).collect())
    }

    /// The file's name with the newest commit that has changed it, if its writer has not seen that one.
    async fn unseen_change(&self, parent: &str, Change { path, seen, .. }: &Change) -> Result<Option<String>> {
        let git = self.git().env("GIT_LITERAL_PATHSPECS", "1");
        let git =
            git.args(["log", "-1", "--format=%h by %an, \"%s\"", "--ignore-missing", parent, "--stdin", "--", path]);
        let found = git.input(seen.iter().map(|commit| format!("^{commit}\n")).collect::<String>()).text().await?;
        Ok((!found.is_empty()).then(|| format!("{path} ({})", one_line(&found, 200))))
    }
}

/// `git` has the new commit's index, and so its attributes.
async fn check_lfs(git: Process, changes: &[Change]) -> Result<()> {
    let paths: String =
        changes.iter().filter(|change| !change.fits_lfs()).flat_map(|change| [&change.path, "\0"]).collect();
    let filters = git.args(["check-attr", "--cached", "--stdin", "-z", "filter"]).input(paths).text().await?;
    for found in filters.split('\0').collect::<Vec<_>>().chunks(3) {
        if let [path, _, "lfs"] = found {
            return Err(lfs_refusal(path));
        }
    }
    Ok(())
}

pub fn lfs_refusal(path: &str) -> Error {
    Error::invalid(format!("{path} is a Git LFS file. Commit and push it with git in run_command."))
}

/// git would silently drop a file to make room for a directory, or the other way round.
fn check_fits(change: &Change, all: &[Change], existing: &BTreeMap<String, TreeEntry>) -> Result<()> {
    let Change { path, content, .. } = change;
    let old = existing.get(path);
    if old.is_some_and(|old| ["dir", "submodule"].contains(&old.kind())) {
        return Err(Error::invalid(format!("{path} is a directory or a submodule in the repository. Name the files.")));
    }
    if content.is_none() && old.is_none() && change.seen_blob != Some(None) {
        return Err(Error::invalid(format!(
            "{path} is neither in the workspace nor in the repository. Check paths and cwd."
        )));
    }
    let is_file = |above: &&str| match all.iter().find(|change| change.path == *above) {
        Some(change) => change.content.is_some(),
        None => existing.get(*above).is_some_and(|entry| entry.kind() != "dir"),
    };
    match path.match_indices('/').filter_map(|(end, _)| path.get(..end)).find(is_file) {
        Some(above) => Err(Error::invalid(format!("{path} cannot be written, as {above} is not a directory."))),
        None => Ok(()),
    }
}

fn mode(change: &Change, old: Option<&TreeEntry>) -> &'static str {
    match (&change.content, change.executable.unwrap_or(old.is_some_and(|old| old.mode == "100755"))) {
        (None, _) => "0",
        (Some(_), true) => "100755",
        (Some(_), false) => "100644",
    }
}

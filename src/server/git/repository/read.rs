//! Files and directories of a commit in the mirror.

use std::collections::BTreeMap;

use super::names::is_id;
use super::refs::Refs;
use super::repositories::Repository;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};

pub const MAX_FILE: usize = 10 << 20;

pub enum Entry {
    File {
        id: String,
        content: Vec<u8>,
    },
    /// A line for each of its entries: type, size and name.
    Directory(String),
    /// A submodule, a link that leads nowhere, or a file that is too large.
    Other,
}

pub(super) struct TreeEntry {
    pub mode: String,
    pub id: String,
    pub size: u64,
}

impl Repository {
    /// The commit that a branch, a tag or an id names. Without any, that of the default branch.
    pub async fn resolve(&self, refs: &Refs, name: Option<&str>) -> Result<String> {
        let Some(name) = name.or(refs.default_branch()) else {
            return Err(Error::not_found(format!("{} is empty, or has no default branch.", self.name)));
        };
        let is_hex = name.len() >= 7 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        let id = ["heads/", "tags/", ""].iter().find_map(|kind| refs.ids.get(&format!("refs/{kind}{name}")));
        let mut commit = String::new();
        if let Some(id) = id.map(String::as_str).or(is_hex.then_some(name)) {
            let found = self.mirror.git().args(["rev-parse", "--verify", &format!("{id}^{{commit}}")]).finish().await?;
            commit = String::from_utf8_lossy(&found.stdout).trim().into();
        }
        if is_id(&commit) { Ok(commit) } else { Err(self.no_such("branch, tag or commit", name)) }
    }

    /// Follows a link that stays in the repository.
    pub async fn read(&self, commit: &str, path: &str) -> Result<Entry> {
        let git = || self.mirror.git();
        let found = git().args(["cat-file", "--batch-check", "--follow-symlinks"]).input(format!("{commit}:{path}\n"));
        let found = found.text().await?;
        match found.split(' ').collect::<Vec<_>>().as_slice() {
            [id, "tree", _] if is_id(id) => {
                let entries = self.tree(&[id]).await?;
                Ok(Entry::Directory(entries.iter().map(|(name, entry)| entry.line(name)).collect()))
            }
            [id, "blob", size] if is_id(id) && size.parse().is_ok_and(|size: usize| size <= MAX_FILE) => {
                Ok(Entry::File { id: (*id).into(), content: git().args(["cat-file", "blob", id]).output().await? })
            }
            _ if self.tree(&[commit, "--", path]).await?.is_empty() => Err(self.no_such("path", path)),
            _ => Ok(Entry::Other),
        }
    }

    /// Picks the commits that upstream has, or had until lately.
    pub async fn known(&self, commits: &[String]) -> Result<Vec<String>> {
        let ids: String = commits.iter().filter(|commit| is_id(commit)).flat_map(|commit| [commit, "\n"]).collect();
        let found = self.mirror.git().args(["cat-file", "--batch-check=%(objectname) %(objecttype)"]).input(ids);
        Ok(found.text().await?.lines().filter_map(|line| line.strip_suffix(" commit")).map(Into::into).collect())
    }

    /// What `ls-tree` lists, by path.
    pub(super) async fn tree(&self, arguments: &[&str]) -> Result<BTreeMap<String, TreeEntry>> {
        let git = self.mirror.git().env("GIT_LITERAL_PATHSPECS", "1");
        let listing = git.args(["ls-tree", "-z", "--long"]).args(arguments).text().await?;
        let entry = |line: &str| {
            let (facts, path) = line.split_once('\t')?;
            let [mode, _, id, size] = facts.split_whitespace().collect::<Vec<_>>().try_into().ok()?;
            Some((path.into(), TreeEntry { mode: mode.into(), id: id.into(), size: size.parse().unwrap_or(0) }))
        };
        Ok(listing.split('\0').filter_map(entry).collect())
    }

    fn no_such(&self, kind: &str, name: &str) -> Error {
        Error::not_found(format!("{} has no such {kind}: {}.", self.name, one_line(name, 200)))
    }
}

impl TreeEntry {
    pub fn kind(&self) -> &'static str {
        match self.mode.as_str() {
            "040000" => "dir",
            "120000" => "symlink",
            "160000" => "submodule",
            _ => "file",
        }
    }

    fn line(&self, name: &str) -> String {
        format!("{}\t{}\t{}\n", self.kind(), self.size, one_line(name, 255))
    }
}

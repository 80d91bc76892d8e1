//! Finds a change to a CI workflow in any commit that upstream does not have yet.

use std::collections::BTreeSet;

use lazy_regex::regex;

use super::names::is_id;
use super::process::Process;
use super::refs::Refs;
use super::rules::Rules;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};

const EMPTY_TREE: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";
const MAX_LINKS: usize = 200;

pub struct Workflows<'a> {
    pub rules: Rules,
    /// Makes a git that sees the new commits.
    pub git: &'a (dyn Fn() -> Process + Sync),
}

impl Workflows<'_> {
    /// Each of `commits` is a line of `rev-list --parents`.
    pub async fn check(mut self, commits: &str, refs: &Refs) -> Result<()> {
        if self.rules.workflow_paths.is_empty() || commits.is_empty() {
            return Ok(());
        }
        self.guard_link_targets(commits, refs).await?;
        // One process finds the few commits that need a closer look.
        let all = self.diff(&["--stdin", "--root", "-m", "--no-patch"]).input(format!("{commits}\n")).text().await?;
        let suspects: BTreeSet<&str> = all.split(['\0', '\n']).collect();
        for line in commits.lines() {
            let mut ids = line.split(' ');
            let commit = ids.next().unwrap_or_default();
            let parents = ids.collect::<Vec<_>>();
            if suspects.contains(commit)
                && let Some(path) = self.own_change(commit, &parents).await?
            {
                return Err(Error::invalid(format!(
                    "Commit {commit} changes {}, which is a CI workflow. \
                     Take that change out of the commit itself, as a later revert does not help. \
                     If a rebase has copied it from upstream, undo the rebase, and merge instead. \
                     The owner can allow such changes with allow_workflows.",
                    one_line(&path, 200)
                )));
            }
        }
        Ok(())
    }

    /// A workflow that is a symbolic link is whatever that leads to. No new commit can change such a link, so they are
    /// looked for in the commits on which the new ones build, and in the default branch, into which they may be merged.
    async fn guard_link_targets(&mut self, commits: &str, refs: &Refs) -> Result<()> {
        let new: BTreeSet<&str> = commits.lines().filter_map(|line| line.split(' ').next()).collect();
        let mut bases: BTreeSet<&str> = commits.split_whitespace().filter(|id| !new.contains(id)).collect();
        bases.extend(refs.head.as_ref().and_then(|head| refs.ids.get(head)).map(String::as_str));
        let names: String = bases.iter().map(|base| format!("{base}^{{tree}}\n")).collect();
        let trees = (self.git)().args(["cat-file", "--batch-check=%(objectname)"]).input(names).text().await?;
        let pairs: String = trees.lines().map(|tree| format!("{EMPTY_TREE} {tree}\n")).collect();
        let mut followed = BTreeSet::new();
        loop {
            let listing = self.diff(&["--stdin"]).input(pairs.clone()).text().await?;
            let mut links = links_in(&listing);
            links.retain(|&(path, blob)| {
                self.rules.is_workflow(path) && followed.insert((path.to_owned(), blob.to_owned()))
            });
            if links.is_empty() {
                return Ok(());
            }
            if followed.len() > MAX_LINKS {
                return Err(Error::limit(format!(
                    "The CI workflows have over {MAX_LINKS} symbolic links, which is too many to check."
                )));
            }
            for (path, blob) in links {
                let target = (self.git)().args(["cat-file", "blob", blob]).text().await?;
                let reached =
                    through_link(&self.rules.workflow_paths, &path.to_ascii_lowercase(), &target.to_ascii_lowercase());
                self.rules.workflow_paths.extend(reached);
            }
        }
    }

    /// A workflow that the commit changes itself, and does not just merge in.
    async fn own_change(&self, commit: &str, parents: &[&str]) -> Result<Option<String>> {
        let mut changed = match parents {
            [] => self.changed(EMPTY_TREE, commit).await?,
            [ours, theirs] => self.changed_by_merge(commit, ours, theirs).await?,
            // One parent, or a merge of more than two. That cannot be made again to compare, so it may bring in no
            // workflow at all.
            _ => {
                let mut changed = BTreeSet::new();
                for parent in parents {
                    changed.append(&mut self.changed(parent, commit).await?);
                }
                changed
            }
        };
        Ok(changed.pop_first())
    }

    /// Each workflow must be as git itself would merge it, or the merge could quietly undo the owner's change. It must
    /// also be a parent's, or git could carry an edit into it across a rename.
    async fn changed_by_merge(&self, commit: &str, ours: &str, theirs: &str) -> Result<BTreeSet<String>> {
        let merge = (self.git)().args(["merge-tree", "--write-tree", "-z", "--name-only", "--no-messages"]);
        let merged = merge.args(["--allow-unrelated-histories", ours, theirs]).finish().await?;
        let printed = String::from_utf8_lossy(&merged.stdout);
        let mut fields = printed.split('\0').filter(|field| !field.is_empty());
        let tree = fields.next().filter(|tree| is_id(tree) && matches!(merged.code, Some(0 | 1)));
        let mut changed = self.changed(tree.ok_or_else(|| merged.local_error())?, commit).await?;
        // The other fields are the files in conflict.
        changed.extend(fields.filter(|path| self.rules.is_workflow(path)).map(String::from));
        changed.extend(&self.changed(ours, commit).await? & &self.changed(theirs, commit).await?);
        Ok(changed)
    }

    async fn changed(&self, from: &str, to: &str) -> Result<BTreeSet<String>> {
        let paths = self.diff(&["--name-only", from, to]).text().await?;
        Ok(paths.split('\0').filter(|path| !path.is_empty() && self.rules.is_workflow(path)).map(Into::into).collect())
    }

    fn diff(&self, options: &[&str]) -> Process {
        let tops = self.rules.workflow_paths.iter().filter_map(|path| path.split('/').next());
        let git = (self.git)().args(["diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none"]);
        git.args(options).args(["--"]).args(tops.map(|top| format!(":(icase,literal){top}")))
    }
}

/// The path and the blob of each symbolic link in the raw output of `diff-tree -z`.
fn links_in(listing: &str) -> Vec<(&str, &str)> {
    let links = regex!(r":000000 120000 0+ ([0-9a-f]+) A\x00([^\x00]*)").captures_iter(listing);
    links.filter_map(|link| Some((link.get(2)?.as_str(), link.get(1)?.as_str()))).collect()
}

/// Where the guarded paths that are at, above or below a link lead. One that leaves the repository leads nowhere.
fn through_link(guarded: &[String], link: &str, target: &str) -> Vec<String> {
    let resolve = |below: &str| {
        let mut parts: Vec<&str> = link.split('/').collect();
        parts.pop();
        for part in target.split('/').chain(below.split('/')) {
            match part {
                "" | "." => {}
                ".." => parts.truncate(parts.len().checked_sub(1)?),
                name => parts.push(name),
            }
        }
        Some(parts.join("/")).filter(|path| !path.is_empty() && !target.starts_with('/'))
    };
    let below_link = |path: &'_ String| {
        let is_within = format!("{link}/").starts_with(&format!("{path}/"));
        if is_within { resolve("") } else { resolve(path.strip_prefix(link)?.strip_prefix('/')?) }
    };
    guarded.iter().filter_map(below_link).collect()
}

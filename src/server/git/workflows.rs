//! Finds a change to a CI workflow in any commit that upstream does not have yet.

use std::collections::BTreeSet;

use super::process::Process;
use super::rules::Rules;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};

const EMPTY_TREE: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";

pub struct Workflows<'a> {
    pub rules: &'a Rules,
    /// Makes a git that sees the new commits.
    pub git: &'a (dyn Fn() -> Process + Sync),
}

impl Workflows<'_> {
    /// Each of `commits` is a line of `rev-list --parents`.
    pub async fn check(&self, commits: &str) -> Result<()> {
        if self.rules.workflow_paths.is_empty() || commits.is_empty() {
            return Ok(());
        }
        // One process finds the few commits that need a closer look.
        let all = self.diff(&["--stdin", "--root", "-m", "--no-patch"]).input(format!("{commits}\n")).text().await?;
        let suspects: BTreeSet<&str> = all.split(['\0', '\n']).collect();
        for line in commits.lines() {
            let mut ids = line.split(' ');
            let (commit, parents) = (ids.next().unwrap_or_default(), ids.collect::<Vec<_>>());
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

    /// A merge may take a file from one parent, if no other parent has changed it. Anything else is the merge's own
    /// change, such as one that quietly undoes the owner's.
    async fn own_change(&self, commit: &str, parents: &[&str]) -> Result<Option<String>> {
        if let [] | [_] = parents {
            return Ok(self.changed(parents.first().unwrap_or(&EMPTY_TREE), commit).await?.pop_first());
        }
        let bases = (self.git)().args(["merge-base", "--all", "--octopus"]).args(parents).finish().await?.stdout;
        let bases = String::from_utf8_lossy(&bases);
        let bases: Vec<&str> = if bases.is_empty() { vec![EMPTY_TREE] } else { bases.lines().collect() };
        let mut from_no_parent: Option<BTreeSet<String>> = None;
        for parent in parents {
            let not_taken = self.changed(parent, commit).await?;
            for base in &bases {
                if let Some(path) = self.changed(base, parent).await?.intersection(&not_taken).next() {
                    return Ok(Some(path.clone()));
                }
            }
            from_no_parent = Some(from_no_parent.map_or_else(|| not_taken.clone(), |so_far| &so_far & &not_taken));
        }
        Ok(from_no_parent.and_then(|mut paths| paths.pop_first()))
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

//! What the owner allows, as far as names and sizes decide it.

use std::collections::HashSet;

use super::names::check_branch;
use super::refs::{NO_ID, Update};
use crate::base::text::{list, one_line, wildcard};
use crate::protocol::error::{Error, Result};
use crate::server::git::settings::{GitRepository, WorkflowPath};

const MAX_UPDATES: usize = 100;

#[derive(Clone)]
pub struct Rules {
    name: String,
    pub write_branches: Vec<String>,
    /// The paths that a push may not change. Only their ASCII letters are in lower case, as git ignores the case of no
    /// others. It is empty with `allow_workflows`.
    pub workflow_paths: Vec<String>,
    pub max_push_bytes: u64,
}

impl Rules {
    pub fn of(name: &str, listed: &GitRepository) -> Self {
        let guarded = if listed.allow_workflows { &[] } else { listed.workflow_paths.as_slice() };
        Self {
            name: name.into(),
            write_branches: listed.write_branches.clone(),
            workflow_paths: guarded.iter().map(|WorkflowPath(path)| path.to_ascii_lowercase()).collect(),
            max_push_bytes: (listed.max_push_mb.0 as u64) << 20,
        }
    }

    pub fn check_is_writable(&self) -> Result<()> {
        if self.write_branches.is_empty() {
            return Err(Error::invalid(format!("{} is read-only. The owner can list write_branches.", self.name)));
        }
        Ok(())
    }

    pub fn check_branch(&self, branch: &str) -> Result<()> {
        check_branch(branch)?;
        self.check_is_writable()?;
        if !self.allows(branch) {
            return Err(Error::invalid(format!(
                "{branch} cannot be written. The owner lets only these branches of {} be written: {}. Use one of those.",
                self.name,
                list(&self.write_branches)
            )));
        }
        Ok(())
    }

    pub fn allows(&self, branch: &str) -> bool {
        self.write_branches.iter().any(|pattern| wildcard(pattern, branch))
    }

    pub fn check_ref(&self, name: &str) -> Result<()> {
        match name.strip_prefix("refs/heads/") {
            Some(branch) => self.check_branch(branch),
            None => Err(Error::invalid(format!(
                "{} is not a branch. Tags and other refs cannot be pushed: leave it out, and ask the owner to make it.",
                one_line(name, 200)
            ))),
        }
    }

    pub fn check_updates(&self, updates: &[Update]) -> Result<()> {
        let mut names = HashSet::new();
        for Update { name, new, .. } in updates {
            self.check_ref(name)?;
            if new == NO_ID {
                return Err(Error::invalid(format!("{name} cannot be deleted. Leave it, or ask the owner.")));
            }
            if !names.insert(name) {
                return Err(Error::invalid(format!("{name} is in the push twice.")));
            }
        }
        if updates.len() > MAX_UPDATES {
            return Err(Error::limit(format!("A push can have {MAX_UPDATES} branches. Push fewer at a time.")));
        }
        Ok(())
    }

    /// A workflow runs with the repository's secrets. A file or link in place of a directory above one counts too.
    pub fn is_workflow(&self, path: &str) -> bool {
        let path = format!("{}/", path.to_ascii_lowercase());
        let mut guarded = self.workflow_paths.iter().map(|guarded| format!("{guarded}/"));
        guarded.any(|guarded| path.starts_with(&guarded) || guarded.starts_with(&path))
    }

    pub fn push_too_large(&self) -> Error {
        self.too_large("The push", "Push fewer commits or files at a time")
    }

    pub fn file_too_large(&self, file: &str) -> Error {
        self.too_large(file, "Take it out of every commit that has it")
    }

    fn too_large(&self, what: &str, advice: &str) -> Error {
        let limit = self.max_push_bytes >> 20;
        let name = &self.name;
        Error::limit(format!(
            "{what} is over {limit} MiB, which is the limit for {name}. \
             {advice}, or ask the owner to raise max_push_mb."
        ))
    }
}

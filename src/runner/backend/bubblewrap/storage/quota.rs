//! Hard limits on disk, by the file system's project quotas.
//!
//! Only root can set a project's limit, so it does that once, for a range of projects for each size. The runner gives
//! each sandbox one that holds no file. From its user namespace, a sandbox cannot change that.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::statvfs;
use serde::{Deserialize, Serialize};

use super::reserve::{self, RESERVE};
use super::stack::read_json;
use crate::base::crypto::random;
use crate::base::disk::space;
use crate::base::fs::write_private;
use crate::base::remove_tree::remove_tree;
use crate::runner::backend::process::usable_directory;

/// Root's list of the ranges, at the top of the file system that `nix/module/storage.nix` makes.
const RANGES: &str = "../../quotas.json";
/// This file is in a sandbox's directory. Its reserve is there too, and belongs to its project.
const FILE: &str = "project.json";
const ATTEMPTS: usize = 50;

#[derive(Clone, Copy, Deserialize)]
struct Range {
    first: u32,
    count: u32,
}

#[derive(Serialize, Deserialize)]
struct Project {
    size: String,
    id: u32,
}

/// The quota of one sandbox.
pub struct Quota {
    directory: PathBuf,
    size: String,
    range: Range,
}

impl Quota {
    /// `None` unless `root` is a link into that file system, and root has set limits for this size.
    pub fn of(root: &Path, sandbox: &Path, size: &str) -> io::Result<Option<Self>> {
        if !root.is_symlink() {
            return Ok(None);
        }
        let ranges: BTreeMap<String, Range> = read_json(&root.join(RANGES))?.unwrap_or_default();
        Ok(ranges.get(size).map(|&range| Self { directory: sandbox.into(), size: size.into(), range }))
    }

    /// Whether the file system holds this sandbox to that limit. In a project, it reports the limit as its own size.
    pub fn is_enforced(sandbox: &Path, limit_mb: u64) -> bool {
        space(&sandbox.join(RESERVE)).is_ok_and(|project| project.total == limit_mb << 20)
    }

    /// `None` if it has none yet, or one for another size.
    pub fn project(&self) -> io::Result<Option<u32>> {
        let project: Option<Project> = read_json(&self.directory.join(FILE))?;
        Ok(project.filter(|project| project.size == self.size).map(|project| project.id))
    }

    /// The output of a sandbox's jobs gets a project of its own, so that a sandbox at its limit can still run a
    /// command.
    pub async fn assign(&self) -> io::Result<u32> {
        let reserve = self.directory.join(RESERVE);
        let jobs = self.directory.join("jobs");
        remove_tree(&reserve)?;
        let id = self.claim(&reserve).await?;
        self.claim(&jobs).await?;
        write_private(&self.directory.join(FILE), &serde_json::to_vec(&Project { size: self.size.clone(), id })?)?;
        Ok(id)
    }

    pub fn is_nearly_full(&self) -> bool {
        space(&self.directory.join(RESERVE)).is_ok_and(|project| project.free < project.total / 10)
    }

    /// Says whether the project has room for a start.
    pub fn make_room(&self) -> io::Result<bool> {
        reserve::balance(&self.directory.join(RESERVE))
    }

    /// Puts the directory into a random project that has no other file, and returns that.
    async fn claim(&self, directory: &Path) -> io::Result<u32> {
        usable_directory(directory, 0o755)?;
        let mut failure = io::Error::other("every project of its size is taken. Delete sandboxes");
        for _ in 0..ATTEMPTS {
            let id = self.range.first + u32::from_be_bytes(random()) % self.range.count.max(1);
            // It fails for a project that is full.
            if let Err(error) = set_project(id, &[directory.into()]).await {
                failure = error;
                continue;
            }
            let project = statvfs(directory)?;
            if project.f_files - project.f_ffree == 1 {
                return Ok(id);
            }
        }
        Err(failure)
    }
}

/// What is made in these directories from now on counts against the project.
pub async fn set_project(id: u32, directories: &[PathBuf]) -> io::Result<()> {
    let mut chattr = tokio::process::Command::new("chattr");
    let output = chattr.args(["-p", &id.to_string(), "+P"]).args(directories).output().await;
    let failed = |cause: &str| io::Error::other(format!("its disk limit cannot be set with chattr: {}", cause.trim()));
    match output {
        Ok(output) if output.status.success() => Ok(()),
        Ok(output) => Err(failed(&String::from_utf8_lossy(&output.stderr))),
        Err(error) => Err(failed(&error.to_string())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_of_format_2_opens() {
        let stored = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-2/project.json"));
        let sandbox = tempfile::tempdir().unwrap();
        std::fs::write(sandbox.path().join("project.json"), stored).unwrap();
        let quota =
            Quota { directory: sandbox.path().into(), size: "small".into(), range: Range { first: 0, count: 0 } };
        assert_eq!(quota.project().unwrap(), Some(10_007));
    }
}

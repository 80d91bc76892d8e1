//! What a deploy adds to a commit's own files. It is settled at the fetch, so that going back needs no network.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::repository::Repository;
use crate::base::fs::write_private;

pub const DIRECTORY: &str = "manifests";

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The commit at each path, which ends in `/`. A submodule sorts after the one that holds it.
    pub submodules: BTreeMap<String, String>,
    /// The id of the Git LFS object at each path.
    pub large_files: BTreeMap<String, String>,
}

impl Manifest {
    pub fn load(repository: &Repository, commit: &str) -> anyhow::Result<Self> {
        match std::fs::read(path(repository, commit)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            bytes => Ok(serde_json::from_slice(&bytes?)?),
        }
    }

    pub fn save(&self, repository: &Repository, commit: &str) -> anyhow::Result<()> {
        if Self::load(repository, commit).is_ok_and(|saved| saved == *self) {
            return Ok(());
        }
        std::fs::create_dir_all(repository.directory.join(DIRECTORY))?;
        Ok(write_private(&path(repository, commit), &serde_json::to_vec(self)?)?)
    }

    /// The commit and then its submodules, each with the start of its files' paths.
    pub fn parts<'a>(&'a self, commit: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let submodules = self.submodules.iter().map(|(prefix, commit)| (prefix.as_str(), commit.as_str()));
        [("", commit)].into_iter().chain(submodules)
    }
}

fn path(repository: &Repository, commit: &str) -> PathBuf {
    repository.directory.join(DIRECTORY).join(commit)
}

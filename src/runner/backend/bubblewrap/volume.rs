//! A sandbox's files, as three directories beside its record.
//!
//! The runner makes and removes them, and never opens a file inside: it would follow the sandbox's links.

use std::io;
use std::path::{Path, PathBuf};

use async_trait::async_trait;

use crate::base::remove_tree::remove_tree;
use crate::runner::backend::Volume;
use crate::runner::backend::process::usable_directory;

pub struct Directories {
    pub workspace: PathBuf,
    pub home: PathBuf,
    pub tmp: PathBuf,
}

impl Directories {
    pub fn of(sandbox: &Path) -> Self {
        Self { workspace: sandbox.join("workspace"), home: sandbox.join("home"), tmp: sandbox.join("tmp") }
    }

    fn all(&self) -> [PathBuf; 3] {
        [self.workspace.clone(), self.home.clone(), self.tmp.clone()]
    }
}

#[async_trait]
impl Volume for Directories {
    async fn prepare(&self) -> io::Result<()> {
        self.all().iter().try_for_each(|directory| usable_directory(directory, 0o755))
    }

    async fn delete(&self) -> io::Result<()> {
        let all = self.all();
        tokio::task::spawn_blocking(move || all.iter().try_for_each(|directory| remove_tree(directory))).await?
    }
}

//! Merges trees of packages by copying or linking, and the temporary directories in which that happens.

use std::io;
use std::path::{Path, PathBuf};

use crate::base::remove_tree::remove_tree;
use crate::protocol::error::{Error, Result};
use crate::worker::files;

/// A directory that is removed when this is dropped, unless it has been kept.
pub struct Scratch(Option<PathBuf>);

impl Scratch {
    pub fn new(parent: &Path, prefix: &str) -> Result<Self> {
        std::fs::create_dir_all(parent).map_err(cannot_store)?;
        Ok(Self(Some(tempfile::Builder::new().prefix(prefix).tempdir_in(parent).map_err(cannot_store)?.keep())))
    }

    pub fn path(&self) -> &Path {
        self.0.as_deref().unwrap_or("".as_ref())
    }

    pub fn keep(mut self) -> PathBuf {
        self.0.take().unwrap_or_default()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(path) = self.0.take() {
            // If this fails, the directory goes with the next change of the list, or the installer's next start.
            tokio::task::spawn_blocking(move || remove_tree(&path));
        }
    }
}

pub async fn copy(from: PathBuf, to: PathBuf) -> Result<()> {
    on_disk(move || merge(&from, &to, |from, to| std::fs::copy(from, to).map(drop))).await
}

/// Copies a tree with hard links, which is only for trees that no sandbox can write.
pub async fn link(from: PathBuf, to: PathBuf) -> Result<()> {
    on_disk(move || merge(&from, &to, |from, to| std::fs::hard_link(from, to))).await
}

pub async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    files::blocking(|| work().map_err(cannot_store)).await
}

/// The error's kind is not `Invalid`, which would blame the packages.
pub fn cannot_store(error: io::Error) -> Error {
    Error::unavailable(format!("The packages cannot be stored: {error}."))
}

/// Adds the tree `from` to `to`. A file that `to` has already is kept.
fn merge(from: &Path, to: &Path, add_file: fn(&Path, &Path) -> io::Result<()>) -> io::Result<()> {
    let mut waiting = vec![(from.to_owned(), to.to_owned())];
    while let Some((from, to)) = waiting.pop() {
        if to.is_symlink() {
            return Err(io::Error::other(format!("{} is a link", to.display())));
        }
        std::fs::create_dir_all(&to)?;
        for entry in from.read_dir()? {
            let entry = entry?;
            let kind = entry.file_type()?;
            let from = entry.path();
            let to = to.join(entry.file_name());
            if kind.is_dir() {
                waiting.push((from, to));
            } else if to.symlink_metadata().is_ok() {
                continue;
            } else if kind.is_symlink() {
                std::os::unix::fs::symlink(from.read_link()?, to)?;
            } else {
                add_file(&from, &to)?;
            }
        }
    }
    Ok(())
}

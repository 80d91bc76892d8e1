//! Finds out which layers are needed, and removes those that may go.
//!
//! A layer is removed only if it is an image's or has been [freed](super::freed), and no stack or hold has it.
//! Each upper layer has a copy of its stack, which counts while the sandbox's directory has been moved away.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::layers::{Layers, names};
use super::stack::{LayerId, Stack};
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;

/// Starts the name of a layer that is being removed.
const TRASH: &str = ".trash-";

impl Layers {
    /// The layers that are held, or are in the stack of any sandbox but this one.
    pub fn used_by_others(&self, sandbox: &Path) -> io::Result<BTreeSet<LayerId>> {
        let held = self.held.lock();
        let mut used = self.in_stacks(&self.stored()?, Some(sandbox))?;
        used.extend(held.iter().cloned());
        Ok(used)
    }

    /// Whether a copy of this sandbox's directory, or the sandbox of which it is a copy, has the layer too.
    pub fn is_in_another_stack(&self, sandbox: &Path, layer: &LayerId) -> io::Result<bool> {
        let others = self.directories()?.into_iter().filter(|other| other != sandbox);
        // A sandbox whose stack cannot be read does not start, and so writes to no layer.
        let mut stacks = others.filter_map(|other| Stack::read(&other).ok().flatten());
        Ok(stacks.any(|stack| stack.all_layers().any(|id| id == layer)))
    }

    /// The directories that belong to no sandbox, and the layers that are kept although no stack has them. The paths
    /// are below the runner's directory, which may be mounted elsewhere for the runner than for its owner.
    pub async fn orphans(self: &Arc<Self>) -> Result<Vec<PathBuf>> {
        let layers = self.clone();
        let find = move || {
            let held = layers.held.lock();
            let directories = layers.directories()?;
            let stacks: Vec<Stack> = directories.iter().filter_map(|other| Stack::read(other).ok().flatten()).collect();
            let strays = layers.strays(&layers.stored()?, stacks.iter().flat_map(Stack::all_layers).chain(&*held));
            let is_sandbox =
                |path: &Path| SandboxName::parse(&path.file_name().unwrap_or_default().to_string_lossy()).is_ok();
            let others = directories.into_iter().filter(|path| !is_sandbox(path));
            io::Result::Ok(others.chain(strays.iter().map(|id| layers.path(id))).collect())
        };
        let found = spawn_blocking(find).await.unwrap_or_else(|panic| Err(panic.into()));
        found.map_err(|error| Error::unavailable(format!("The sandboxes' directory cannot be read: {error}.")))
    }

    /// Removes the freed layers and the images to which nothing refers any more.
    pub async fn collect(self: &Arc<Self>) {
        if let Err(error) = self.try_collect(None).await {
            tracing::warn!("layers that no sandbox needs stay for now: {error}");
        }
    }

    /// `deleted` is a sandbox's directory that has lost its stack on purpose.
    pub async fn try_collect(self: &Arc<Self>, deleted: Option<PathBuf>) -> io::Result<()> {
        let layers = self.clone();
        spawn_blocking(move || layers.discard_unused(deleted.as_deref()).and_then(|()| layers.empty_trash())).await?
    }

    pub fn collect_later(self: &Arc<Self>) {
        let layers = self.clone();
        tokio::spawn(async move { layers.collect().await });
    }

    fn stored(&self) -> io::Result<Vec<LayerId>> {
        Ok(names(&self.directory())?.into_iter().filter_map(|name| LayerId::try_from(name).ok()).collect())
    }

    /// The stored layers that are no image's, have not been freed, and are not among `known`.
    fn strays<'a>(&self, stored: &[LayerId], known: impl Iterator<Item = &'a LayerId>) -> Vec<LayerId> {
        let mut accounted_for = self.freed.all();
        accounted_for.extend(known.cloned());
        stored.iter().filter(|id| !id.is_image() && !accounted_for.contains(id)).cloned().collect()
    }

    /// The layers of all sandboxes but one, and of the sandboxes whose directories have been moved away.
    ///
    /// Fails if any stack is unreadable or lost: it might have any layer.
    fn in_stacks(&self, stored: &[LayerId], except: Option<&Path>) -> io::Result<BTreeSet<LayerId>> {
        let mut used = BTreeSet::new();
        for sandbox in self.directories()?.into_iter().filter(|sandbox| Some(sandbox.as_path()) != except) {
            used.extend(Stack::read_unless_lost(&sandbox)?.iter().flat_map(Stack::all_layers).cloned());
        }
        let own = except.and_then(|sandbox| Stack::read(sandbox).ok().flatten());
        for stray in self.strays(stored, own.iter().flat_map(Stack::all_layers).chain(&used)) {
            // Most layers have no copy, and one that a crash has cut short is no better than none.
            let moved_away = Stack::read(&self.path(&stray)).ok().flatten();
            used.extend(moved_away.iter().flat_map(Stack::all_layers).cloned());
        }
        Ok(used)
    }

    fn discard_unused(&self, deleted: Option<&Path>) -> io::Result<()> {
        let held = self.held.lock();
        let stored = self.stored()?;
        let mut candidates = self.freed.all();
        candidates.extend(stored.iter().filter(|id| id.is_image()).cloned());
        candidates.retain(|id| !held.contains(id));
        if candidates.is_empty() {
            return Ok(());
        }
        let used = self.in_stacks(&stored, deleted)?;
        for id in &candidates {
            if !used.contains(id) {
                self.discard(id)?;
            }
            // A layer that another sandbox has is freed again when that one lets it go.
            self.freed.remove(id)?;
        }
        Ok(())
    }

    fn discard(&self, id: &LayerId) -> io::Result<()> {
        let trash = self.directory().join(format!("{TRASH}{}", LayerId::random().as_str()));
        // A new name may need a block, and the disk may have none.
        std::fs::rename(self.path(id), trash).or_else(|_| self.users.remove_tree(&self.path(id)))
    }

    fn empty_trash(&self) -> io::Result<()> {
        let _removing = self.removing.lock();
        let trash = names(&self.directory())?.into_iter().filter(|name| name.starts_with(TRASH));
        // One that cannot be removed does not keep the others.
        trash.map(|name| self.users.remove_tree(&self.directory().join(name))).fold(Ok(()), io::Result::and)
    }
}

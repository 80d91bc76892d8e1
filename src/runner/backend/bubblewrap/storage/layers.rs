//! The layers of all sandboxes and images: where they are, how new ones are made, and how a stack of them is saved.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::freed::Freed;
use super::helper::{self, Helper};
use super::reserve::{self, RESERVE};
use super::stack::{self, LayerId, Stack};
use crate::base::disk::space;
use crate::base::fs::write_private;
use crate::base::remove_tree::remove_tree;
use crate::protocol::error::{Error, Result};
use crate::runner::backend::bubblewrap::command::BubblewrapCommand;
use crate::runner::helper::{Flatten, OVERLAY, Order};
use crate::runner::settings::SharedSettings;
use crate::runner::user_range::UserRange;

/// Beside the sandboxes, so that a directory can be moved from one to the other.
const DIRECTORY: &str = ".layers";
/// Each lookup of a file may have to ask all of them.
const MAX_DEPTH: usize = 32;
/// A mount's options must fit a page. This much is for the paths of its lower layers.
const MAX_PATH_BYTES: usize = 3200;

pub struct Layers {
    /// Has a directory for each sandbox.
    pub root: PathBuf,
    /// Whose files a layer can have.
    pub users: UserRange,
    settings: SharedSettings,
    /// One entry for each [`Hold`]. This stays locked while all stacks are read, so no layer slips between the two.
    pub(super) held: Mutex<Vec<LayerId>>,
    pub(super) freed: Freed,
    /// Held while the trash is emptied.
    pub(super) removing: Mutex<()>,
    has_overlays: AtomicBool,
}

/// Keeps a layer until it is dropped.
pub struct Hold {
    pub id: LayerId,
    layers: Arc<Layers>,
}

impl Layers {
    pub fn new(root: PathBuf, users: UserRange, settings: SharedSettings) -> Arc<Self> {
        let directory = root.join(DIRECTORY);
        // If the directory cannot be read, its layers are kept.
        let names = names(&directory).unwrap_or_default();
        Arc::new(Self {
            root,
            users,
            settings,
            held: Mutex::default(),
            freed: Freed::new(directory, &names),
            removing: Mutex::default(),
            has_overlays: AtomicBool::default(),
        })
    }

    pub fn directory(&self) -> PathBuf {
        self.root.join(DIRECTORY)
    }

    pub fn path(&self, id: &LayerId) -> PathBuf {
        self.root.join(Self::below_root(id))
    }

    pub fn below_root(id: &LayerId) -> PathBuf {
        Path::new(DIRECTORY).join(id.as_str())
    }

    /// The command of a helper for the files of all users in `directory`.
    pub fn helper(&self, directory: &Path) -> Result<BubblewrapCommand> {
        Helper::command(directory, self.users.namespace())
    }

    pub fn hold(self: &Arc<Self>, id: LayerId) -> Hold {
        self.held.lock().push(id.clone());
        Hold { id, layers: self.clone() }
    }

    /// Names a new layer, which is removed again unless it gets into a stack.
    pub fn new_layer(self: &Arc<Self>) -> Hold {
        let hold = self.hold(LayerId::random());
        self.freed.add(&hold.id);
        hold
    }

    /// Frees the layers of a sandbox that is being deleted. Its layers go once its stack has, unless another sandbox
    /// has them.
    pub fn free(self: &Arc<Self>, stack: &Stack) -> Vec<Hold> {
        let holds: Vec<Hold> = stack.all_layers().map(|id| self.hold(id.clone())).collect();
        holds.iter().for_each(|hold| self.freed.add(&hold.id));
        holds
    }

    /// Bytes that must stay free.
    pub fn floor(&self) -> u64 {
        let settings = self.settings.get().unwrap_or_default();
        settings.sandboxes.floor(space(&self.root).map_or(0, |disk| disk.total))
    }

    /// How many lower layers one overlay may have.
    pub fn max_depth(&self) -> usize {
        let longest = self.directory().canonicalize().map_or(0, |path| path.as_os_str().len()) + 40;
        (MAX_PATH_BYTES / longest).clamp(2, MAX_DEPTH)
    }

    /// Returns when the change would survive a power cut.
    pub async fn save(self: &Arc<Self>, sandbox: &Path, stack: &Stack) -> io::Result<()> {
        let layers = self.clone();
        let path = sandbox.join(stack::FILE);
        let content = serde_json::to_vec(stack)?;
        // Until then, either stack may be the one that counts.
        let old = Stack::read(sandbox)?;
        let old: BTreeSet<LayerId> = old.iter().flat_map(Stack::all_layers).cloned().collect();
        let new: BTreeSet<LayerId> = stack.all_layers().cloned().collect();
        let holds: Vec<Hold> = old.union(&new).map(|id| self.hold(id.clone())).collect();
        let upper = stack.upper.clone();
        let write = move || {
            let _holds = holds;
            layers.make_room()?;
            old.difference(&new).for_each(|id| layers.freed.add(id));
            write_private(&path, &content)?;
            layers.keep_copy(&upper, &content);
            new.iter().try_for_each(|id| layers.freed.remove(id))
        };
        spawn_blocking(write).await?
    }

    /// Makes the missing copies, for stacks that were restored from a backup or saved by a release that made none.
    pub fn copy_stacks(&self) {
        for sandbox in self.directories().unwrap_or_default() {
            if let Ok(Some(stack)) = Stack::read(&sandbox)
                && !self.path(&stack.upper).join(stack::FILE).exists()
            {
                self.keep_copy(&stack.upper, serde_json::json!(stack).to_string().as_bytes());
            }
        }
    }

    fn keep_copy(&self, upper: &LayerId, stack: &[u8]) {
        let layer = self.path(upper);
        if let Err(error) =
            std::fs::create_dir_all(&layer).and_then(|()| std::fs::write(layer.join(stack::FILE), stack))
        {
            tracing::warn!("the layer {} has no copy of its stack: {error}", upper.as_str());
        }
    }

    /// Frees enough of a full disk to save a stack or mount an overlay, so that files can be deleted.
    pub fn make_room(&self) -> io::Result<()> {
        std::fs::create_dir_all(self.directory().join(RESERVE))?;
        reserve::balance(&self.directory().join(RESERVE)).map(drop)
    }

    /// Finds out by mounting an overlay. A failure is not remembered, since its cause may pass.
    pub async fn has_overlays(self: &Arc<Self>) -> io::Result<bool> {
        if self.has_overlays.load(Relaxed) {
            return Ok(true);
        }
        let scratch = self.new_layer();
        let top = self.path(&scratch.id);
        for directory in ["lower/outer/inner", "upper", "work"] {
            std::fs::create_dir_all(top.join(directory))?;
        }
        let mut command = self.helper(&top).map_err(io::Error::other)?;
        command.overlay(&[top.join("lower")], &top.join("upper"), &top.join("work"), OVERLAY);
        let (helper, _) = Helper::start(command, &Order::TryOverlay("outer".into())).await.map_err(io::Error::other)?;
        let tried = helper.result::<()>().await;
        let is_full = reserve::is_full(&top)?;
        remove_tree(&top)?;
        self.freed.remove(&scratch.id)?;
        if let Err(error) = &tried {
            if is_full {
                return Err(io::ErrorKind::StorageFull.into());
            }
            tracing::info!("there are no overlays on this host, so images and snapshots are copied: {error}");
        }
        self.has_overlays.store(tried.is_ok(), Relaxed);
        Ok(tried.is_ok())
    }

    /// Makes one layer of these, which have the lowest first. With `links`, it costs little, must stay read-only, and
    /// leaves out an image, on which it then lies.
    pub async fn flatten(self: &Arc<Self>, layers: &[LayerId], parts: &[&str], links: bool) -> Result<Hold> {
        let new = self.new_layer();
        std::fs::create_dir_all(self.path(&new.id)).map_err(cannot_store)?;
        let order = Order::Flatten(Flatten {
            layers: layers.iter().rev().map(|layer| layer.as_str().into()).collect(),
            parts: parts.iter().map(ToString::to_string).collect(),
            target: new.id.as_str().into(),
            links,
            has_base: links && layers.first().is_some_and(LayerId::is_image),
            floor: self.floor(),
        });
        if let Err(error) = helper::run::<()>(self.helper(&self.directory())?, &order).await {
            drop(new);
            self.collect().await;
            return Err(error);
        }
        Ok(new)
    }

    /// Each directory that may have a stack. That includes one that the owner has renamed or copied.
    pub(super) fn directories(&self) -> io::Result<Vec<PathBuf>> {
        let names = names(&self.root)?.into_iter().filter(|name| !name.starts_with('.') && name != "lost+found");
        Ok(names.map(|name| self.root.join(name)).collect())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut held = self.layers.held.lock();
        if let Some(index) = held.iter().position(|id| *id == self.id) {
            held.swap_remove(index);
        }
    }
}

pub fn cannot_store(error: io::Error) -> Error {
    Error::unavailable(format!("The sandbox's files cannot be used: {error}."))
}

/// A directory that is missing has none.
pub(super) fn names(directory: &Path) -> io::Result<Vec<String>> {
    match directory.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect(),
    }
}

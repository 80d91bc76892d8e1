//! The layers of all sandboxes and images. A layer is kept while a stack, an image's name or a [`Hold`] refers to it.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tokio::task::spawn_blocking;

use super::helper::{self, Helper};
use super::reserve::{self, RESERVE};
use super::stack::{self, LayerId, Stack};
use crate::base::fs::{space, write_private};
use crate::base::remove_tree::remove_tree;
use crate::base::sync::lock;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;
use crate::runner::helper::{Flatten, OVERLAY, Order};
use crate::runner::settings::SharedSettings;

/// Beside the sandboxes, so that a directory can be moved from one to the other.
const DIRECTORY: &str = ".layers";
/// Starts the name of a layer that is being removed.
const TRASH: &str = ".trash-";
/// Each lookup of a file may have to ask all of them.
const MAX_DEPTH: usize = 32;
/// A mount's options must fit a page. This much is for the paths of its lower layers.
const MAX_PATH_BYTES: usize = 3200;

pub struct Layers {
    /// Has a directory for each sandbox.
    pub root: PathBuf,
    settings: SharedSettings,
    /// One entry for each [`Hold`]. This stays locked while all stacks are read, so no layer slips between the two.
    held: Mutex<Vec<LayerId>>,
    /// Held while the trash is emptied.
    removing: Mutex<()>,
    has_overlays: AtomicBool,
}

/// Keeps a layer until it is dropped.
pub struct Hold {
    pub id: LayerId,
    layers: Arc<Layers>,
}

impl Layers {
    pub fn new(root: PathBuf, settings: SharedSettings) -> Arc<Self> {
        let (held, removing, has_overlays) = Default::default();
        Arc::new(Self { root, settings, held, removing, has_overlays })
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

    pub fn hold(self: &Arc<Self>, id: LayerId) -> Hold {
        lock(&self.held).push(id.clone());
        Hold { id, layers: self.clone() }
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
        let (layers, path, content) = (self.clone(), sandbox.join(stack::FILE), serde_json::to_vec(stack)?);
        // Until then, either stack may be the one that counts.
        let old = Stack::read(sandbox)?;
        let both: BTreeSet<&LayerId> = old.iter().chain([stack]).flat_map(Stack::all_layers).collect();
        let holds: Vec<Hold> = both.into_iter().map(|id| self.hold(id.clone())).collect();
        let write = move || {
            let _holds = holds;
            layers.make_room()?;
            write_private(&path, &content)
        };
        spawn_blocking(write).await?
    }

    /// On a full disk, frees enough to save a stack or mount an overlay, so that files can be deleted.
    pub fn make_room(&self) -> io::Result<()> {
        std::fs::create_dir_all(self.directory().join(RESERVE))?;
        reserve::balance(&self.directory().join(RESERVE)).map(drop)
    }

    /// Finds out by mounting an overlay. A failure is not remembered, since its cause may pass.
    pub async fn has_overlays(self: &Arc<Self>) -> io::Result<bool> {
        if self.has_overlays.load(Relaxed) {
            return Ok(true);
        }
        let scratch = self.hold(LayerId::random());
        let top = self.path(&scratch.id);
        for directory in ["lower/outer/inner", "upper", "work"] {
            std::fs::create_dir_all(top.join(directory))?;
        }
        let mut command = Helper::command(&top).map_err(io::Error::other)?;
        command.overlay(&[top.join("lower")], &top.join("upper"), &top.join("work"), OVERLAY);
        let (helper, _) = Helper::start(command, &Order::TryOverlay("outer".into())).await.map_err(io::Error::other)?;
        let tried = helper.result::<()>().await;
        let is_full = reserve::is_full(&top)?;
        remove_tree(&top)?;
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
        let new = self.hold(LayerId::random());
        let order = Order::Flatten(Flatten {
            layers: layers.iter().rev().map(|layer| layer.as_str().into()).collect(),
            parts: parts.iter().map(ToString::to_string).collect(),
            target: new.id.as_str().into(),
            links,
            has_base: links && layers.first().is_some_and(LayerId::is_image),
            floor: self.floor(),
        });
        if let Err(error) = helper::run::<()>(Helper::command(&self.directory())?, &order).await {
            drop(new);
            self.collect().await;
            return Err(error);
        }
        Ok(new)
    }

    /// The layers that are held, or are in the stack of any sandbox but this one.
    pub fn used_by_others(&self, sandbox: &Path) -> io::Result<BTreeSet<LayerId>> {
        self.used(&lock(&self.held), Some(sandbox))
    }

    /// Removes the layers to which nothing refers any more.
    pub async fn collect(self: &Arc<Self>) {
        let layers = self.clone();
        let removed = spawn_blocking(move || layers.discard_unused().and_then(|()| layers.empty_trash())).await;
        if let Err(error) = removed.unwrap_or_else(|panic| Err(panic.into())) {
            tracing::warn!("layers that no sandbox needs stay for now: {error}");
        }
    }

    pub fn collect_later(self: &Arc<Self>) {
        let layers = self.clone();
        tokio::spawn(async move { layers.collect().await });
    }

    /// Fails if any stack cannot be read: it might have any layer.
    fn used(&self, held: &[LayerId], except: Option<&Path>) -> io::Result<BTreeSet<LayerId>> {
        let mut used: BTreeSet<LayerId> = held.iter().cloned().collect();
        for name in names(&self.root)?.into_iter().filter(|name| SandboxName::parse(name).is_ok()) {
            let sandbox = self.root.join(name);
            if Some(sandbox.as_path()) != except {
                used.extend(Stack::read(&sandbox)?.iter().flat_map(Stack::all_layers).cloned());
            }
        }
        Ok(used)
    }

    fn discard_unused(&self) -> io::Result<()> {
        let held = lock(&self.held);
        let (all, used) = (names(&self.directory())?, self.used(&held, None)?);
        for id in all.into_iter().filter_map(|name| LayerId::try_from(name).ok()).filter(|id| !used.contains(id)) {
            let trash = self.directory().join(format!("{TRASH}{}", LayerId::random().as_str()));
            match std::fs::rename(self.path(&id), trash) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                moved => moved?,
            }
        }
        Ok(())
    }

    fn empty_trash(&self) -> io::Result<()> {
        let _removing = lock(&self.removing);
        let trash = names(&self.directory())?.into_iter().filter(|name| name.starts_with(TRASH));
        // One that cannot be removed does not keep the others.
        trash.map(|name| remove_tree(&self.directory().join(name))).fold(Ok(()), io::Result::and)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut held = lock(&self.layers.held);
        if let Some(index) = held.iter().position(|id| *id == self.id) {
            held.swap_remove(index);
        }
    }
}

pub fn cannot_store(error: io::Error) -> Error {
    Error::unavailable(format!("The sandbox's files cannot be stored: {error}."))
}

/// A directory that is missing has none.
fn names(directory: &Path) -> io::Result<Vec<String>> {
    match directory.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect(),
    }
}

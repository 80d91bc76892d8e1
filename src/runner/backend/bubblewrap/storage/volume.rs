//! One sandbox's files, and its snapshots.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::task::spawn_blocking;

use super::helper;
use super::layers::{Hold, Layers, cannot_store};
use super::part::{Part, is_runners};
use super::quota::{self, Quota};
use super::reserve::RESERVE;
use super::stack::{self, LayerId, Saved, Stack};
use crate::base::disk::space;
use crate::base::fs::lock_directory;
use crate::base::time::Time;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::{SandboxId, SnapshotName};
use crate::protocol::runner::{SnapshotInfo, Spec};
use crate::runner::backend::process::usable_directory;
use crate::runner::backend::{Duplication, Volume, VolumeInfo};
use crate::runner::helper::{Measure, Measured, Order};
use crate::runner::machine::SANDBOX_HOME;

/// The directories of a layer, and where a sandbox has each.
const PLAIN: [(&str, &str); 3] = [("tmp", "/tmp"), ("workspace", "/workspace"), ("home", SANDBOX_HOME)];
const ON_IMAGE: [(&str, &str); 2] = [("root", "/"), ("workspace", "/workspace")];
const ALL_PARTS: [&str; 4] = ["root", "tmp", "workspace", "home"];
const EXIT_TIME: Duration = Duration::from_secs(20);

pub struct LocalVolume {
    pub layers: Arc<Layers>,
    /// The sandbox's own. Until it needs layers, it has its files there.
    pub directory: PathBuf,
}

impl LocalVolume {
    /// The volume's parts, in the order in which they are mounted.
    pub fn parts(&self, spec: &Spec) -> io::Result<Vec<Part>> {
        let (upper, lower) = match self.open()? {
            Some(stack) => {
                self.check_stored(&stack.lower)?;
                (self.layers.path(&stack.upper), stack.lower.iter().map(|id| self.layers.path(id)).collect())
            }
            None => (self.directory.clone(), Vec::new()),
        };
        let parts = if spec.image.is_some() { &ON_IMAGE[..] } else { &PLAIN };
        Ok(parts.iter().map(|&(name, target)| part(name, target, &upper, &lower)).collect())
    }

    /// Whether the file system holds a sandbox of this size to its limit.
    pub fn has_quota(&self, spec: &Spec) -> io::Result<bool> {
        Ok(Quota::of(&self.layers.root, &self.directory, &spec.size)?.is_some())
    }

    /// Reads the stack, and finishes the move of the plain directories into their layer.
    fn open(&self) -> io::Result<Option<Stack>> {
        let Some(mut stack) = Stack::read_unless_lost(&self.directory)? else { return Ok(None) };
        if let Some(first) = stack.first.take().map(|id| self.layers.path(&id)) {
            let has_to_move = |name: &&str| self.directory.join(name).exists() && !first.join(name).exists();
            for name in PLAIN.into_iter().map(|(name, _)| name).filter(has_to_move) {
                std::fs::create_dir_all(&first)?;
                // Moving a directory needs the right to write to it.
                usable_directory(&self.directory.join(name), 0o755)?;
                std::fs::rename(self.directory.join(name), first.join(name))?;
            }
        }
        Ok(Some(stack))
    }

    /// The stack to change, once no process has its layers mounted. A plain sandbox gets one, which is not saved yet.
    async fn for_change(&self) -> io::Result<Stack> {
        self.wait_for_exit().await?;
        Ok(self.open()?.unwrap_or_else(|| {
            let stack = Stack::on(Vec::new());
            Stack { first: Some(stack.upper.clone()), ..stack }
        }))
    }

    /// A worker holds a lock on its jobs' directory. After a crash of the runner, the last one may still be dying, and the
    /// kernel would let its upper layer be mounted twice.
    async fn wait_for_exit(&self) -> io::Result<()> {
        let jobs = self.directory.join("jobs");
        if jobs.metadata().is_ok_and(|found| !is_runners(&found)) {
            self.copy_owner(&self.directory, &jobs).await.map_err(io::Error::other)?;
        }
        usable_directory(&jobs, 0o755)?;
        let locked = spawn_blocking(move || lock_directory(&jobs, EXIT_TIME).map(drop)).await?;
        locked.map_err(|error| io::Error::other(format!("its earlier processes have not ended ({error})")))
    }

    async fn copy_owner(&self, from: &Path, to: &Path) -> Result<()> {
        let below_root = |path: &Path| path.strip_prefix(&self.layers.root).unwrap_or(path).to_owned();
        let order = Order::CopyOwner { from: below_root(from), to: below_root(to) };
        helper::run(self.layers.helper(&self.layers.root)?, &order).await
    }

    /// Makes the directories that the parts are mounted from. Only their owner can put them into a project.
    async fn make_parts(&self, parts: &[Part], project: Option<u32>) -> Result<()> {
        let mut directories = Vec::new();
        let mut to_give_away = Vec::new();
        for part in parts {
            if !part.lower.is_empty() {
                usable_directory(&part.work(), 0o755).map_err(cannot_store)?;
                directories.push(part.work());
            }
            to_give_away.extend(part.make_upper().map_err(cannot_store)?.map(|model| (model, &part.upper)));
            if part.upper.metadata().is_ok_and(|found| is_runners(&found)) {
                directories.push(part.upper.clone());
            }
        }
        if let Some(project) = project.filter(|_| !directories.is_empty()) {
            quota::set_project(project, &directories).await.map_err(cannot_store)?;
        }
        for (model, upper) in to_give_away {
            self.copy_owner(model, upper).await?;
        }
        Ok(())
    }

    async fn save(&self, stack: &mut Stack) -> io::Result<()> {
        self.layers.save(&self.directory, stack).await?;
        if stack.first.take().is_some() {
            self.open()?;
            // The move is done. If the file went on asking for it, a layer that was lost would be made again, empty.
            self.layers.save(&self.directory, stack).await?;
        }
        Ok(())
    }

    fn layers_of(&self, stack: &Stack, name: &SnapshotName) -> Result<Vec<LayerId>> {
        let saved = stack.snapshots.iter().find(|saved| saved.name == *name);
        let saved = saved.ok_or_else(|| Error::not_found(format!("There is no snapshot {name}.")))?;
        self.check_stored(&saved.layers)
            .map_err(|error| Error::internal(format!("The snapshot cannot be used: {error}.")))?;
        Ok(saved.layers.clone())
    }

    fn check_stored(&self, layers: &[LayerId]) -> io::Result<()> {
        match layers.iter().map(|id| self.layers.path(id)).find(|layer| !layer.exists()) {
            Some(missing) => Err(io::Error::other(format!(
                "its layer {} is missing. The owner can restore it from a backup, or the sandbox can be deleted",
                missing.display()
            ))),
            None => Ok(()),
        }
    }

    /// Makes the upper layer a lower one, unless it is empty. If there are then too many, they are merged into a new
    /// one. The caller must keep the returned hold on that until it has saved the stack.
    async fn freeze(&self, stack: &mut Stack) -> Result<Option<Hold>> {
        let upper = if stack.first.is_some() { self.directory.clone() } else { self.layers.path(&stack.upper) };
        let lower: Vec<PathBuf> = stack.lower.iter().map(|id| self.layers.path(id)).collect();
        if !ALL_PARTS.into_iter().all(|name| part(name, "", &upper, &lower).is_unchanged()) {
            stack.lower.push(std::mem::replace(&mut stack.upper, LayerId::random()));
        }
        if stack.lower.len() <= self.layers.max_depth() {
            return Ok(None);
        }
        let flat = self.layers.flatten(&stack.lower, &ALL_PARTS, true).await?;
        stack.lower.retain(LayerId::is_image);
        stack.lower.push(flat.id.clone());
        Ok(Some(flat))
    }

    /// An owner who copies a sandbox's directory gets two stacks with one upper layer. Like a fork, each then keeps
    /// that as a lower layer, and writes to a new one.
    async fn part_from_copies(&self, stack: &mut Stack) -> Result<()> {
        if !self.layers.is_in_another_stack(&self.directory, &stack.upper).map_err(cannot_store)? {
            return Ok(());
        }
        let _flat = self.freeze(stack).await?;
        stack.upper = LayerId::random();
        self.save(stack).await.map_err(cannot_store)
    }

    async fn copy(&self, layers: &[LayerId]) -> Result<Hold> {
        self.layers.flatten(layers, &ALL_PARTS, false).await
    }

    /// Saves a stack that shows these layers, and can be written to.
    async fn save_on(&self, mut stack: Stack, layers: Vec<LayerId>) -> Result<Duplication> {
        if self.layers.has_overlays().await.map_err(cannot_store)? {
            stack.lower = layers;
            stack.upper = LayerId::random();
            self.save(&mut stack).await.map_err(cannot_store)?;
            return Ok(Duplication::Shared);
        }
        let copy = self.copy(&layers).await?;
        stack.lower = Vec::new();
        stack.upper = copy.id.clone();
        self.save(&mut stack).await.map_err(cannot_store)?;
        Ok(Duplication::Copied)
    }

    /// What the sandbox has written so far stays in the project that it is in.
    async fn change_project(&self, quota: &Quota) -> Result<u32> {
        let mut stack = self.for_change().await.map_err(cannot_store)?;
        let before = stack.upper.clone();
        let _flat = self.freeze(&mut stack).await?;
        if stack.upper != before {
            self.save(&mut stack).await.map_err(cannot_store)?;
        }
        quota.assign().await.map_err(cannot_store)
    }

    /// Has the helper add up its files. If it `prunes`, hidden files are also removed from the layers that no other
    /// uses.
    async fn walk(&self, prunes: bool) -> Result<Measured> {
        let own = PathBuf::from(self.directory.file_name().unwrap_or_default());
        let mut measure = Measure { layers: vec![own], stacks: vec![vec![0]], prune: BTreeSet::new() };
        if let Some(stack) = Stack::read(&self.directory).map_err(cannot_store)? {
            // An image is stored once for all, and counts against none.
            let ids: BTreeSet<&LayerId> = stack.all_layers().filter(|id| !id.is_image()).collect();
            let number = |wanted: &LayerId| Some(1 + ids.iter().position(|id| *id == wanted)?);
            measure.layers.extend(ids.iter().copied().map(Layers::below_root));
            for layers in stack.snapshots.iter().map(|saved| &saved.layers).chain([&stack.current()]) {
                measure.stacks.push(layers.iter().rev().filter_map(number).collect());
            }
            if prunes {
                let layers = self.layers.clone();
                let directory = self.directory.clone();
                let shared = spawn_blocking(move || layers.used_by_others(&directory)).await;
                let shared = shared.unwrap_or_else(|panic| Err(panic.into())).map_err(cannot_store)?;
                measure.prune = ids.iter().filter(|id| !shared.contains(id)).filter_map(|id| number(id)).collect();
            }
        }
        helper::run(self.layers.helper(&self.layers.root)?, &Order::Measure(measure)).await
    }
}

#[async_trait]
impl Volume for LocalVolume {
    async fn prepare(&self, spec: &Spec, _may_be_new: bool) -> Result<()> {
        match (self.open().map_err(cannot_store)?, &spec.image) {
            (None, None) => {}
            (None, Some(image)) => {
                let image = LayerId::of_image(&image.id);
                if !self.layers.path(&image).exists() {
                    return Err(Error::unavailable("Its image is not stored. Create the sandbox again."));
                }
                self.save_on(Stack::on(Vec::new()), vec![image]).await?;
            }
            (Some(mut stack), _) => {
                self.wait_for_exit().await.map_err(cannot_store)?;
                self.layers.make_room().map_err(cannot_store)?;
                self.part_from_copies(&mut stack).await?;
                // On a full disk, no overlay can be tried, and one may still be mounted.
                if !stack.lower.is_empty() && !self.layers.has_overlays().await.unwrap_or(true) {
                    self.save_on(stack.clone(), stack.current()).await?;
                    self.layers.collect_later();
                }
            }
        }

        let quota = Quota::of(&self.layers.root, &self.directory, &spec.size).map_err(cannot_store)?;
        let mut project = None;
        if let Some(quota) = &quota {
            project = quota.project().map_err(cannot_store)?;
            if quota.is_nearly_full()
                && self.directory.join(stack::FILE).exists()
                && let Err(error) = self.reclaim().await
            {
                tracing::warn!("a sandbox that is nearly full keeps the space of its deleted files: {error}");
            }
            // In a new project it can delete files again, and the soft limit keeps it from growing.
            let is_overlay = self.parts(spec).map_err(cannot_store)?.iter().any(|part| !part.lower.is_empty());
            if project.is_none() || (!quota.make_room().map_err(cannot_store)? && is_overlay) {
                project = Some(self.change_project(quota).await?);
                quota.make_room().map_err(cannot_store)?;
            }
        }
        self.make_parts(&self.parts(spec).map_err(cannot_store)?, project).await
    }

    async fn delete(&self) -> io::Result<()> {
        let directory = self.directory.clone();
        let has_layers = self.directory.join(stack::FILE).exists();
        // The layers of a stack that cannot be read are not known, and so are kept.
        let holds = Stack::read(&directory).ok().flatten().map(|stack| self.layers.free(&stack));
        let mut names = PLAIN.map(|(name, _)| name).into_iter().chain(["jobs", stack::FILE]);
        let users = self.layers.users.clone();
        spawn_blocking(move || names.try_for_each(|name| users.remove_tree(&directory.join(name)))).await??;
        drop(holds);
        if has_layers {
            self.layers.try_collect(Some(self.directory.clone())).await?;
        }
        Ok(())
    }

    fn problem(&self) -> Option<String> {
        let check = |Stack { mut lower, first, .. }| {
            // That one is made when the sandbox next starts.
            lower.retain(|id| Some(id) != first.as_ref());
            self.check_stored(&lower)
        };
        let checked = Stack::read_unless_lost(&self.directory).and_then(|stack| stack.map_or(Ok(()), check));
        checked.err().map(|error| error.to_string())
    }

    fn describe(&self, limit_mb: Option<u64>) -> Result<VolumeInfo> {
        let saved = Stack::read(&self.directory).map_err(cannot_store)?.into_iter().flat_map(|stack| stack.snapshots);
        Ok(VolumeInfo {
            snapshots: saved.map(|Saved { name, created, .. }| SnapshotInfo { name, created }).collect(),
            hard_limit_mb: limit_mb.filter(|&limit_mb| Quota::is_enforced(&self.directory, limit_mb)),
        })
    }

    async fn save_snapshot(&self, name: &SnapshotName, now: Time) -> Result<Duplication> {
        let mut stack = self.for_change().await.map_err(cannot_store)?;
        let has_overlays = self.layers.has_overlays().await.map_err(cannot_store)?;
        let (new, layers) = if has_overlays {
            (self.freeze(&mut stack).await?, stack.lower.clone())
        } else {
            self.save(&mut stack).await.map_err(cannot_store)?;
            let copy = self.copy(&stack.current()).await?;
            let layers = vec![copy.id.clone()];
            (Some(copy), layers)
        };
        stack.snapshots.push(Saved { name: name.clone(), created: now, layers });
        self.save(&mut stack).await.map_err(cannot_store)?;
        if new.is_some() {
            self.layers.collect_later();
        }
        Ok(if has_overlays { Duplication::Shared } else { Duplication::Copied })
    }

    async fn restore_snapshot(&self, name: &SnapshotName) -> Result<Duplication> {
        let stack = self.for_change().await.map_err(cannot_store)?;
        let layers = self.layers_of(&stack, name)?;
        self.layers.make_room().map_err(cannot_store)?;
        let duplication = self.save_on(stack, layers).await?;
        // Under a hard limit, the next start may need the room.
        if space(&self.directory.join(RESERVE)).is_ok() {
            self.layers.collect().await;
        } else {
            self.layers.collect_later();
        }
        Ok(duplication)
    }

    async fn delete_snapshot(&self, name: &SnapshotName) -> Result<()> {
        let Some(mut stack) = self.open().map_err(cannot_store)? else { return Ok(()) };
        stack.snapshots.retain(|saved| saved.name != *name);
        self.save(&mut stack).await.map_err(cannot_store)?;
        self.layers.collect_later();
        Ok(())
    }

    async fn fork(&self, snapshot: Option<&SnapshotName>, _: &SandboxId, directory: &Path) -> Result<Duplication> {
        let layers = match snapshot {
            Some(name) => self.layers_of(&self.open().map_err(cannot_store)?.unwrap_or(Stack::on(Vec::new())), name)?,
            None => {
                let mut stack = self.for_change().await.map_err(cannot_store)?;
                let before = stack.current();
                let has_overlays = self.layers.has_overlays().await.map_err(cannot_store)?;
                let _flat = if has_overlays { self.freeze(&mut stack).await? } else { None };
                if stack.current() != before || stack.first.is_some() {
                    self.save(&mut stack).await.map_err(cannot_store)?;
                }
                if has_overlays { stack.lower } else { before }
            }
        };
        Self { layers: self.layers.clone(), directory: directory.into() }.save_on(Stack::on(Vec::new()), layers).await
    }

    async fn measure(&self) -> Result<Measured> {
        let reserve = self.directory.join(RESERVE).read_dir().into_iter().flatten().flatten();
        let reserved: u64 = reserve.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum();
        let measured = self.walk(false).await?;
        Ok(Measured { bytes: measured.bytes.saturating_sub(reserved), ..measured })
    }

    async fn reclaim(&self) -> Result<()> {
        self.wait_for_exit().await.map_err(cannot_store)?;
        self.walk(true).await.map(drop)
    }
}

/// The part that these layers have under one name.
fn part(name: &str, target: &'static str, upper: &Path, lower: &[PathBuf]) -> Part {
    let lower = lower.iter().map(|layer| layer.join(name)).filter(|directory| directory.exists());
    Part { target, upper: upper.join(name), lower: lower.collect() }
}

//! `pod.json`: the claims that hold a sandbox's files and each of its snapshots.
//!
//! A claim is noted before it is made, and takes its place by one write. So none that holds files is ever a guess.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::waits::Waits;
use crate::base::fs::write_private;
use crate::base::time::Time;
use crate::protocol::cluster::{ClaimId, CopyClaim, PodFacts, RemoveClaims};
use crate::protocol::error::{Error, Result};
use crate::protocol::names::{SandboxId, SnapshotName};
use crate::protocol::runner::{Disk, SnapshotInfo, Spec};
use crate::runner::backend::Volume;
use crate::runner::helper::Measured;

const FILE: &str = "pod.json";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claims {
    pub current: ClaimId,
    /// No worker has used it, and it may not exist yet.
    pub is_new: bool,
    pub facts: PodFacts,
    snapshots: Vec<(SnapshotInfo, ClaimId)>,
    /// Those that are half made, or that have been replaced.
    unused: Vec<ClaimId>,
}

#[derive(Clone)]
pub struct PodVolume {
    pub waits: Waits,
    pub cluster: Cluster,
    pub copies: Arc<AtomicBool>,
    pub id: SandboxId,
    pub directory: PathBuf,
}

pub fn has_claims(directory: &Path) -> bool {
    directory.join(FILE).exists()
}

impl Claims {
    fn new() -> Self {
        let (current, facts) = (ClaimId::random(), PodFacts::default());
        Self { current, is_new: true, facts, snapshots: Vec::new(), unused: Vec::new() }
    }

    pub fn read(directory: &Path) -> Result<Self> {
        // A job of the host workspace can put a FIFO here.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(directory.join(FILE));
        let read = file.and_then(|file| Ok(serde_json::from_reader(io::BufReader::new(file.take(1 << 20)))?));
        read.map_err(|error| Error::internal(format!("Its {FILE} cannot be read: {error}. Its claims are kept.")))
    }

    pub fn save(&self, directory: &Path) -> Result<()> {
        let save = || write_private(&directory.join(FILE), &serde_json::to_vec(self)?);
        let saved = std::fs::create_dir_all(directory).and_then(|()| save());
        saved.map_err(|error| Error::internal(format!("Its {FILE} cannot be saved: {error}")))
    }

    fn of_snapshot(&self, name: &SnapshotName) -> Result<ClaimId> {
        let found = self.snapshots.iter().find(|(snapshot, _)| snapshot.name == *name);
        found.map(|(_, claim)| claim.clone()).ok_or_else(|| Error::not_found(format!("There is no snapshot {name}.")))
    }
}

impl PodVolume {
    /// Makes a claim with the files of `from`, and has `place` put it into the record.
    async fn copy(&self, from: ClaimId, jobs: Option<ClaimId>, place: impl FnOnce(&mut Claims, ClaimId)) -> Result<()> {
        let (mut claims, to) = (Claims::read(&self.directory)?, ClaimId::random());
        claims.unused.push(to.clone());
        claims.save(&self.directory)?;
        let name = self.directory.file_name().unwrap_or_default().to_string_lossy().into();
        let copy = CopyClaim { sandbox: self.id.clone(), name, from, to: to.clone(), jobs };
        let copied = self.waits.run(&self.id, "copying files", self.cluster.ask(&copy)).await.flatten();
        self.waits.end(&self.id);
        if let Ok(was_copied) = copied {
            self.copies.store(was_copied, Relaxed);
            claims.unused.pop();
            place(&mut claims, to);
            claims.save(&self.directory)?;
        }
        self.remove_unused(claims).await;
        copied.map(drop)
    }

    /// What stays is tried again at the next start or change.
    async fn remove_unused(&self, mut claims: Claims) {
        while let Some(claim) = claims.unused.pop() {
            let removed = self.cluster.ask(&RemoveClaims { sandbox: self.id.clone(), claim: Some(claim) }).await;
            if let Err(error) = removed.and_then(|()| claims.save(&self.directory)) {
                return tracing::warn!("an unused claim of {} stays for now: {error}", self.directory.display());
            }
        }
    }
}

#[async_trait]
impl Volume for PodVolume {
    async fn prepare(&self, _: &Spec) -> Result<()> {
        if !has_claims(&self.directory) {
            return Claims::new().save(&self.directory);
        }
        self.remove_unused(Claims::read(&self.directory)?).await;
        Ok(())
    }

    async fn delete(&self) -> io::Result<()> {
        self.cluster.ask(&RemoveClaims { sandbox: self.id.clone(), claim: None }).await.map_err(io::Error::other)
    }

    fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        Ok(Claims::read(&self.directory)?.snapshots.into_iter().map(|(snapshot, _)| snapshot).collect())
    }

    async fn save_snapshot(&self, name: &SnapshotName, now: Time) -> Result<()> {
        let snapshot = SnapshotInfo { name: name.clone(), created: now };
        let current = Claims::read(&self.directory)?.current;
        self.copy(current, None, |claims, made| claims.snapshots.push((snapshot, made))).await
    }

    async fn restore_snapshot(&self, name: &SnapshotName) -> Result<()> {
        let claims = Claims::read(&self.directory)?;
        let replace = |claims: &mut Claims, made| claims.unused.push(std::mem::replace(&mut claims.current, made));
        self.copy(claims.of_snapshot(name)?, Some(claims.current), replace).await
    }

    async fn delete_snapshot(&self, name: &SnapshotName) -> Result<()> {
        let mut claims = Claims::read(&self.directory)?;
        claims.unused.push(claims.of_snapshot(name)?);
        claims.snapshots.retain(|(snapshot, _)| snapshot.name != *name);
        claims.save(&self.directory)?;
        self.remove_unused(claims).await;
        Ok(())
    }

    async fn fork(&self, snapshot: Option<&SnapshotName>, id: &SandboxId, directory: &Path) -> Result<()> {
        let source = Claims::read(&self.directory)?;
        let from = snapshot.map_or(Ok(source.current.clone()), |name| source.of_snapshot(name))?;
        Claims { facts: source.facts, ..Claims::new() }.save(directory)?;
        let fork = Self { id: id.clone(), directory: directory.into(), ..self.clone() };
        fork.copy(from, None, |claims, made| (claims.current, claims.is_new) = (made, false)).await
    }

    fn remote_disk(&self) -> Option<Disk> {
        let limit_mb = Claims::read(&self.directory).ok().and_then(|claims| claims.facts.disk_mb);
        Some(Disk { limit_mb, is_hard: limit_mb.is_some(), ..Disk::default() })
    }

    async fn measure(&self) -> Result<Measured> {
        Err(Error::invalid("A claim is not measured."))
    }

    async fn reclaim(&self) -> Result<()> {
        Ok(())
    }

    fn has_hard_limit(&self, limit_mb: u64) -> bool {
        self.remote_disk().and_then(|disk| disk.limit_mb).is_some_and(|size| size <= limit_mb)
    }
}

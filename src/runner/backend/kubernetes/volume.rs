//! `pod.json`: the claims that hold a sandbox's files and each of its snapshots.
//!
//! A new claim is recorded as unused before it is made, and is put to use by one atomic write. So after a crash, the
//! file still says which claims can be deleted.

use std::io;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::waits::Waits;
use crate::base::fs::write_private;
use crate::base::time::Time;
use crate::protocol::cluster::{ClaimId, CopyClaim, PodFacts, RemoveClaims};
use crate::protocol::error::{Error, Result};
use crate::protocol::names::{SandboxId, SnapshotName};
use crate::protocol::runner::{SnapshotInfo, Spec};
use crate::runner::backend::{Duplication, Volume, VolumeInfo, state_file};
use crate::runner::helper::Measured;

const FILE: &str = "pod.json";
const MAX_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claims {
    pub current: ClaimId,
    /// No worker has used it, and it may not exist yet.
    pub is_new: bool,
    pub facts: PodFacts,
    snapshots: Vec<(SnapshotInfo, ClaimId)>,
    /// The claims that are half made, or that have been replaced.
    unused: Vec<ClaimId>,
}

#[derive(Clone)]
pub struct PodVolume {
    pub waits: Waits,
    pub cluster: Cluster,
    pub id: SandboxId,
    pub directory: PathBuf,
}

pub fn has_claims(directory: &Path) -> bool {
    directory.join(FILE).exists()
}

impl Claims {
    fn new() -> Self {
        let current = ClaimId::random();
        let facts = PodFacts::default();
        Self { current, is_new: true, facts, snapshots: Vec::new(), unused: Vec::new() }
    }

    pub fn read(directory: &Path) -> Result<Self> {
        let read = state_file::read_json(&directory.join(FILE), MAX_BYTES);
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
    /// Makes a claim with the files of `from` and the jobs of `jobs`. `place` gives it its place in `pod.json`.
    async fn copy(
        &self,
        from: ClaimId,
        jobs: Option<ClaimId>,
        place: impl FnOnce(&mut Claims, ClaimId),
    ) -> Result<Duplication> {
        let mut claims = Claims::read(&self.directory)?;
        let to = ClaimId::random();
        claims.unused.push(to.clone());
        claims.save(&self.directory)?;
        let name = self.directory.file_name().unwrap_or_default().to_string_lossy().into();
        let copy = CopyClaim { sandbox: self.id.clone(), name, from, to: to.clone(), jobs };
        let was_copied = self.waits.run(&self.id, "copying files", self.cluster.ask(&copy)).await.flatten();
        self.waits.end(&self.id);
        if was_copied.is_ok() {
            claims.unused.pop();
            place(&mut claims, to);
            claims.save(&self.directory)?;
        }
        self.remove_unused(claims).await;
        Ok(if was_copied? { Duplication::Copied } else { Duplication::Shared })
    }

    /// A claim that cannot be removed is tried again at the next start or change.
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
    async fn prepare(&self, _: &Spec, may_be_new: bool) -> Result<()> {
        if may_be_new && !has_claims(&self.directory) {
            return Claims::new().save(&self.directory);
        }
        self.remove_unused(Claims::read(&self.directory)?).await;
        Ok(())
    }

    async fn delete(&self) -> io::Result<()> {
        self.cluster.ask(&RemoveClaims { sandbox: self.id.clone(), claim: None }).await.map_err(io::Error::other)
    }

    fn describe(&self, _: Option<u64>) -> Result<VolumeInfo> {
        let Claims { snapshots, facts, .. } = Claims::read(&self.directory)?;
        let snapshots = snapshots.into_iter().map(|(snapshot, _)| snapshot).collect();
        Ok(VolumeInfo { snapshots, hard_limit_mb: facts.disk_mb })
    }

    async fn save_snapshot(&self, name: &SnapshotName, now: Time) -> Result<Duplication> {
        let snapshot = SnapshotInfo { name: name.clone(), created: now };
        let current = Claims::read(&self.directory)?.current;
        self.copy(current, None, |claims, made| claims.snapshots.push((snapshot, made))).await
    }

    async fn restore_snapshot(&self, name: &SnapshotName) -> Result<Duplication> {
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

    async fn fork(&self, snapshot: Option<&SnapshotName>, id: &SandboxId, directory: &Path) -> Result<Duplication> {
        let source = Claims::read(&self.directory)?;
        let from = match snapshot {
            Some(name) => source.of_snapshot(name)?,
            None => source.current,
        };
        Claims { facts: source.facts, ..Claims::new() }.save(directory)?;
        let fork = Self { id: id.clone(), directory: directory.into(), ..self.clone() };
        fork.copy(from, None, |claims, made| (claims.current, claims.is_new) = (made, false)).await
    }

    async fn measure(&self) -> Result<Measured> {
        Err(Error::invalid("A claim is not measured."))
    }

    async fn reclaim(&self) -> Result<()> {
        Ok(())
    }
}

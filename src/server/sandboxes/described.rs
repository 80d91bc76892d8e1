//! A sandbox as replies show it. `doctor` reads the same types back.

use std::ops::Not;

use serde::{Deserialize, Serialize};

use super::deletion::deletes_at;
use super::state::Sandboxes;
use crate::base::text::list;
use crate::base::time::timestamp;
use crate::protocol::names::{SandboxName, SnapshotName};
use crate::protocol::runner::{Disk, Network, NotCreated, SandboxInfo, State};

/// A broken sandbox has no settings.
#[derive(Default, Serialize, Deserialize)]
pub struct Described {
    pub name: String,
    state: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    network: Option<Network>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    domains: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    auto_stop_minutes: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    template: Option<String>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub pod: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    digest: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    repositories: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    peers: Vec<SandboxName>,
    /// While it starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    uptime_seconds: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    disk_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_mb: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_limit: Option<DiskLimit>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    snapshots: Vec<DescribedSnapshot>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deletes_at: Option<String>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub host_disk_full: bool,
    running_jobs: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unenforced_limits: Vec<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiskLimit {
    Hard,
    Soft,
}

#[derive(Serialize, Deserialize)]
struct DescribedSnapshot {
    name: SnapshotName,
    created: String,
}

/// A page of `sandbox_list`.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub sandboxes: Vec<Described>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cursor: Option<SandboxName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub not_created: Vec<NotCreated>,
}

/// What a snapshot, a restore or a fork has done beside that.
#[derive(Serialize, Deserialize)]
pub struct Consequences {
    pub ended_jobs: Vec<String>,
    /// The files were copied, and not shared.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub copied: bool,
}

impl Described {
    pub fn of(sandboxes: &Sandboxes, info: &SandboxInfo) -> Self {
        let Disk { bytes, limit_mb, is_hard, is_below_floor } = info.disk;
        let snapshots = info
            .snapshots
            .iter()
            .map(|saved| DescribedSnapshot { name: saved.name.clone(), created: timestamp(saved.created) });
        let mut described = Self {
            name: info.name.to_string(),
            state: info.state.name().into(),
            disk_bytes: bytes,
            disk_mb: limit_mb,
            disk_limit: limit_mb.map(|_| if is_hard { DiskLimit::Hard } else { DiskLimit::Soft }),
            snapshots: snapshots.collect(),
            deletes_at: deletes_at(sandboxes, info).map(timestamp),
            host_disk_full: is_below_floor,
            running_jobs: info.running_jobs,
            unenforced_limits: info.unenforced.clone(),
            ..Self::default()
        };
        if let Some(spec) = &info.spec {
            described.size = Some(spec.size.clone());
            described.network = Some(spec.network);
            described.domains = spec.domains.clone();
            described.auto_stop_minutes = Some(spec.idle_seconds / 60);
            described.template = spec.template.clone();
            described.pod = spec.pod.is_some();
            described.image = spec.image_name().cloned();
            described.digest = spec.image.as_ref().map(|image| image.digest.clone());
            described.repositories = spec.repositories.clone();
            described.peers = spec.peers.clone();
        }
        match &info.state {
            State::Stopped => {}
            State::Starting { progress } => described.progress = Some(progress.clone()),
            State::Running { uptime_seconds, usage } => {
                described.uptime_seconds = Some(*uptime_seconds);
                described.memory_bytes = usage.memory_bytes;
                described.cpu_seconds = usage.cpu_seconds;
            }
            State::Broken { problem } => described.problem = Some(problem.clone()),
        }
        described
    }
}

/// A sentence that names the limits which do not hold for this sandbox, if there are any.
pub fn unenforced(info: &SandboxInfo) -> Option<String> {
    let place = if info.is_pod() { "The cluster" } else { "This host" };
    (!info.unenforced.is_empty()).then(|| format!("{place} cannot enforce the limits on {}.", list(&info.unenforced)))
}

/// A sentence for a sandbox that has somewhere to connect to, and only the proxy for that.
pub fn proxy_only(info: &SandboxInfo) -> Option<String> {
    let connects = info.spec.as_ref().is_some_and(|spec| spec.network != Network::None || !spec.peers.is_empty());
    (connects && info.is_proxy_only).then(|| "Only programs that use the HTTP proxy in $http_proxy can connect.".into())
}

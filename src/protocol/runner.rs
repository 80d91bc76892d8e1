//! What a runner can be asked, and what it answers.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::error::Hint;
use super::image::{FindImage, Image, ImportImage};
use super::names::{JobId, SandboxId, SandboxName, SnapshotName};
use super::request::requests;
use super::rights::Rights;
use super::worker::{Access, Reason, TaskCount};
use crate::base::time::Monotonic;

/// A runner outlives an upgrade of the server. Within one version, a request can be added, and so can a field that is
/// left out while it has its default. `nix/module/agent.nix` reads this line, to restart a runner of another version.
pub const VERSION: u32 = 9;

requests! {
    /// The first message on a stream that the server opens.
    RunnerRequest {
        Hello(_) -> Welcome { repeatable: true }
        Configure(_) -> Configured { repeatable: true }
        OnBehalf(_) -> () { repeatable: false }
        Forward(_) -> () { repeatable: false }
        Create(_) -> Changed { repeatable: false }
        Commit(_) -> SandboxInfo { repeatable: false }
        NotCreated(_) -> () { repeatable: true }
        Describe(_) -> SandboxInfo { repeatable: true }
        List(_) -> Vec<SandboxInfo> { repeatable: true }
        Survey(_) -> Surveyed { repeatable: true }
        Update(_) -> Updated { repeatable: true }
        Snapshot(_) -> Changed { repeatable: false }
        Notices(_) -> Vec<Notice> { repeatable: false }
        Stop(_) -> () { repeatable: true }
        StopAll(_) -> () { repeatable: true }
        Delete(_) -> () { repeatable: false }
        Expire(_) -> bool { repeatable: false }
        Orphans(_) -> Vec<PathBuf> { repeatable: true }
        Busiest(_) -> Option<Tasks> { repeatable: true }
        FindImage(_) -> Option<Image> { repeatable: true }
        ImportImage(_) -> bool { repeatable: true }
    }
}

/// Changes nothing, so it also serves as a ping.
#[derive(Serialize, Deserialize)]
pub struct Hello;

#[derive(Clone, Serialize, Deserialize)]
pub struct Welcome {
    pub version: u32,
    pub workspace: PathBuf,
    /// The host workspace runs under bubblewrap.
    pub isolated: bool,
    /// The runner runs the host workspace in the cluster.
    pub has_host_pod: bool,
    /// The runner's program file.
    pub program: PathBuf,
    /// The host workspace's worker was started before the settings changed.
    pub outdated: bool,
    /// A server has configured it as its owner, and is still connected.
    pub has_owner: bool,
    /// Why images have only root, if so.
    pub one_user: Option<String>,
    /// Why the workspace that was last started on this host has only the proxy, if so.
    pub proxy_only: Option<String>,
}

/// The next message is a request for a token that has only these rights. Without this, a request has them all.
#[derive(Serialize, Deserialize)]
pub struct OnBehalf(pub Rights);

/// A runner starts no worker until it has settings.
#[derive(Serialize, Deserialize)]
pub struct Configure {
    pub settings: Settings,
    /// The owner replaces the settings, and stays the only one that can until its connection ends. Anyone else's
    /// apply only if there are none yet.
    pub as_owner: bool,
    /// This server accepts the streams that start with [`Opening::Git`]. Of several that do, the owner gets them.
    pub serves_git: bool,
}

/// The first message on a stream that the runner opens.
#[derive(Serialize, Deserialize)]
pub enum Opening {
    /// An HTTP connection from git follows.
    Git(GitOrigin),
    /// A request of [`super::cluster`] follows. It goes to a server whose settings have `has_cluster`.
    Cluster,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum GitOrigin {
    Host,
    Sandbox { name: SandboxName, repositories: Vec<String> },
}

#[derive(Serialize, Deserialize)]
pub struct Configured {
    pub applied: bool,
    /// The paths of `read_only` that the runner's user is not allowed to reach.
    pub unreachable: Vec<PathBuf>,
}

/// The next message is a worker's request, which the runner passes on unread. The reply is the worker's.
#[derive(Serialize, Deserialize)]
pub struct Forward {
    pub to: Destination,
    pub access: Access,
    /// When its call came in. The runner starts nothing for a call that came before the last [`StopAll`].
    pub began: Monotonic,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Destination {
    Host,
    Sandbox(SandboxRef),
}

#[derive(Clone, Serialize, Deserialize)]
pub enum SandboxRef {
    /// Whichever sandbox has this name now.
    Name(SandboxName),
    Id(SandboxId),
}

/// Starts a sandbox, which can be filled by its id. It is deleted again unless [`Commit`] follows on the same stream, so
/// a server that dies leaves nothing half made. The stream's last reply comes once either has happened. One whose image
/// is not stored yet is started by the first request after that.
#[derive(Serialize, Deserialize)]
pub struct Create {
    pub name: SandboxName,
    pub spec: Spec,
    pub from: Option<Source>,
}

/// What a fork gets its files from.
#[derive(Serialize, Deserialize)]
pub struct Source {
    pub sandbox: SandboxId,
    /// `None` stands for the source's files as they are now.
    pub snapshot: Option<SnapshotName>,
}

#[derive(Serialize, Deserialize)]
pub struct Commit;

/// A creation has failed after its caller's reply. Whoever next asks for that sandbox is told why.
#[derive(Clone, Serialize, Deserialize)]
pub struct NotCreated {
    pub name: SandboxName,
    pub reason: String,
    /// What the sandbox would have needed. Only the runner reads it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub needs: Option<Rights>,
}

#[derive(Serialize, Deserialize)]
pub struct Describe(pub SandboxName);

#[derive(Serialize, Deserialize)]
pub struct List;

/// Lists as [`List`] does, but first measures the disk use of the sandboxes that may have changed.
#[derive(Serialize, Deserialize)]
pub struct Survey;

#[derive(Serialize, Deserialize)]
pub struct Surveyed {
    pub sandboxes: Vec<SandboxInfo>,
    pub not_created: Vec<NotCreated>,
}

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub sandbox: SandboxRef,
    pub name: SnapshotName,
    pub action: SnapshotAction,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum SnapshotAction {
    Save,
    Restore,
    Delete,
}

/// The jobs that had to end for a change, each with its command.
pub type Ended = Vec<(JobId, String)>;

/// A sandbox after its creation, or after a [`Snapshot`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Changed {
    pub info: SandboxInfo,
    /// What the change has ended. For a fork, that was in the source.
    pub ended: Ended,
    /// The sandbox's files had to be copied, since this host has no overlays, or the cluster no cloning.
    pub was_copied: bool,
}

/// Changes what is given, and keeps the rest. The owner's settings have been applied already.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    pub sandbox: SandboxRef,
    /// The new network access, with its domains.
    pub network: Option<(Network, Vec<String>)>,
    pub size: Option<(String, Limits)>,
    pub idle_seconds: Option<i64>,
    pub repositories: Option<Vec<String>>,
    pub peers: Option<Vec<SandboxName>>,
    /// What it needs from now on, beside all that it has needed.
    pub needs: Rights,
}

#[derive(Serialize, Deserialize)]
pub struct Updated {
    pub info: SandboxInfo,
    /// The sandbox was stopped, since it could not get its new size while it ran, or now needs another right.
    pub was_stopped: bool,
}

/// What a workspace has run into between two times. A limit on tasks is told of once, whenever it was reached.
#[derive(Serialize, Deserialize)]
pub struct Notices {
    pub workspace: Destination,
    pub from_ms: i64,
    pub to_ms: i64,
    /// Its worker has seen packets that had no way out. That is explained, unless there is another notice.
    pub has_lost_packets: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    /// What it could not reach, if that is what happened.
    pub refused: Option<Refused>,
    pub text: String,
    pub hint: Option<Hint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refused {
    pub host: String,
    /// A lookup has none.
    pub port: Option<u16>,
}

/// Ends a sandbox's processes, and keeps its files.
#[derive(Serialize, Deserialize)]
pub struct Stop {
    pub sandbox: SandboxRef,
    pub reason: Reason,
}

/// The owner's Pause: ends every job and transfer, stops every sandbox, and deletes those that are not committed.
#[derive(Serialize, Deserialize)]
pub struct StopAll;

#[derive(Serialize, Deserialize)]
pub struct Delete(pub SandboxRef);

/// Deletes a sandbox if it is stopped, and has not been used since `last_use`. The reply says whether it was deleted.
#[derive(Serialize, Deserialize)]
pub struct Expire {
    pub sandbox: SandboxId,
    pub last_use: i64,
}

/// Asks for the stored directories that belong to no sandbox. The runner keeps them, since they may hold a user's files.
#[derive(Serialize, Deserialize)]
pub struct Orphans;

/// Asks which workspace has the most processes and threads.
#[derive(Serialize, Deserialize)]
pub struct Busiest;

#[derive(Serialize, Deserialize)]
pub struct Tasks {
    /// `None` is the host workspace.
    pub sandbox: Option<SandboxName>,
    pub used: TaskCount,
}

/// The part of the owner's configuration that shapes workers. It holds none of the server's secrets.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The server's own `PATH`, of which a worker gets the entries that it can see.
    pub path: String,
    /// The server's own variables that name a file of certificates. A worker gets those that it can see.
    pub certificate_files: BTreeMap<String, String>,
    /// The owner's variables, which win over all others.
    pub env: BTreeMap<String, String>,
    /// Shown read-only beside the system's directories.
    pub read_only: Vec<PathBuf>,
    /// The server has repositories, and so offers the scope `git`.
    pub offers_git: bool,
    pub host: HostSettings,
    pub sandboxes: SandboxSettings,
}

/// The part of the host workspace's specification that the owner chooses.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostSettings {
    /// It has no network namespace, so no policy applies.
    pub shares_network: bool,
    pub network: Network,
    pub domains: Vec<String>,
    /// Its package registries, each as `host:port`. It may reach them wherever they are.
    pub registries: Vec<String>,
    pub needs: Rights,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SandboxSettings {
    pub max: usize,
    pub network: Network,
    pub domains: Vec<String>,
    pub private_hosts: Vec<String>,
    pub allow_documentation_addresses: bool,
    /// The package registries, each as `host:port`. The installer may reach them wherever they are.
    pub registries: Vec<String>,
    /// The disk limit of each size. A size that is not here has no limit.
    pub disk_mb: BTreeMap<String, u64>,
    /// If this is not set, the floor of free space goes by the disk's size.
    pub min_free_mb: Option<u64>,
    /// Unpacked.
    pub max_image_mb: u64,
    pub unused_image_seconds: i64,
    pub has_cluster: bool,
}

/// What a sandbox is, with the owner's settings already applied. An unknown field is refused: it may ask for a
/// protection that this runner would not give.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub size: String,
    pub limits: Limits,
    pub network: Network,
    pub domains: Vec<String>,
    pub template: Option<String>,
    /// Shown read-only at `/template`.
    pub template_dir: Option<PathBuf>,
    /// Goes in front of `PATH`.
    pub path: Vec<String>,
    pub idle_seconds: i64,
    /// Made for one run of code. It is listed only while a job runs, and goes a day after its last use.
    pub throwaway: bool,
    /// The client that made a throw-away sandbox. Only that client's later ones can displace it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created_by: Option<String>,
    /// The listed repositories that its jobs may use, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub repositories: Vec<String>,
    /// The sandboxes whose ports it may reach.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<SandboxName>,
    /// What a token must have to see it. This only ever grows.
    #[serde(default)]
    pub needs: Rights,
    /// A sandbox without an image has the host's system.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
    /// A sandbox that has this runs in the cluster, which pulls its image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodSpec>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PodSpec {
    /// `None` stands for the owner's default image at each start.
    pub image: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub memory_mb: u64,
    pub cpus: f64,
    pub tasks: u64,
}

/// The variants go from least access to most. The checks against the owner's setting go by this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    #[default]
    None,
    Domains,
    Public,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SandboxInfo {
    pub id: SandboxId,
    pub name: SandboxName,
    /// A broken sandbox has none.
    pub spec: Option<Spec>,
    pub state: State,
    pub running_jobs: usize,
    pub last_use: i64,
    /// The limits that this host cannot enforce.
    pub unenforced: Vec<String>,
    /// It runs, and only programs that use its proxy can connect.
    pub is_proxy_only: bool,
    pub disk: Disk,
    /// The oldest first.
    pub snapshots: Vec<SnapshotInfo>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Disk {
    /// When it was last measured.
    pub bytes: Option<u64>,
    pub limit_mb: Option<u64>,
    /// The file system refuses a write past the limit. Otherwise, the sandbox is stopped soon after one.
    pub is_hard: bool,
    /// Free space is below the minimum, so sandboxes that write are stopped.
    pub is_below_floor: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotInfo {
    pub name: SnapshotName,
    pub created: i64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum State {
    Stopped,
    Starting { progress: String },
    Running { uptime_seconds: i64, usage: Usage },
    Broken { problem: String },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub memory_bytes: Option<u64>,
    pub cpu_seconds: Option<f64>,
    /// How often a fork has been refused.
    pub task_limit_hits: u64,
}

impl Spec {
    pub fn image_name(&self) -> Option<&String> {
        self.image.as_ref().map(|image| &image.name).or_else(|| self.pod.as_ref()?.image.as_ref())
    }

    /// Whether it may reach all that `other` may.
    pub fn has_network_of(&self, other: &Self) -> bool {
        self.network > other.network
            || (self.network == other.network && other.domains.iter().all(|domain| self.domains.contains(domain)))
    }
}

impl Settings {
    /// Whether a token with these rights may use a workspace that needs those. Where no client can be granted `git`,
    /// `host` is the most that one can have.
    pub fn admits(&self, rights: Rights, needs: Rights) -> bool {
        rights.covers(needs) || (rights.host && !self.offers_git)
    }
}

impl SandboxSettings {
    /// Bytes that sandboxes and images must leave free, of a disk of this size.
    pub fn floor(&self, disk_bytes: u64) -> u64 {
        self.min_free_mb.map_or((disk_bytes / 20).min(2 << 30), |mb| mb << 20)
    }
}

impl Update {
    pub fn apply(&self, old: &Spec) -> Spec {
        let old = old.clone();
        let (network, domains) = self.network.clone().unwrap_or((old.network, old.domains));
        let (size, limits) = self.size.clone().unwrap_or((old.size, old.limits));
        let idle_seconds = self.idle_seconds.unwrap_or(old.idle_seconds);
        let repositories = self.repositories.clone().unwrap_or(old.repositories);
        let peers = self.peers.clone().unwrap_or(old.peers);
        let needs = old.needs.union(self.needs);
        Spec { network, domains, size, limits, idle_seconds, repositories, peers, needs, ..old }
    }

    /// Changes nothing yet.
    pub fn of(sandbox: SandboxRef) -> Self {
        let needs = Rights::default();
        Self { sandbox, network: None, size: None, idle_seconds: None, repositories: None, peers: None, needs }
    }
}

impl Refused {
    /// Whether that is the workspace's own loopback.
    pub fn is_local(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl SandboxInfo {
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    pub fn is_pod(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.pod.is_some())
    }

    pub fn is_throwaway(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.throwaway)
    }
}

impl State {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Stopped => "stopped",
            Self::Starting { .. } => "starting",
            Self::Running { .. } => "running",
            Self::Broken { .. } => "broken",
        }
    }
}

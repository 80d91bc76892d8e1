//! What a runner can be asked, and what it answers.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The server fills `W` with a [`super::work::Work`]. The runner passes it on unread.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request<W> {
    /// Opens every connection. Answers a [`Welcome`].
    Hello {
        version: u32,
        settings: Settings,
    },
    /// Answers whatever the host workspace's worker answers.
    Host(W),
    /// The same for a sandbox. With `wake`, this counts as a use, and starts it if it is stopped.
    Sandbox {
        name: String,
        wake: bool,
        work: W,
    },
    /// Answers a [`SandboxInfo`].
    Create {
        name: String,
        spec: Spec,
    },
    Stop {
        name: String,
        delete: bool,
    },
    /// Answers a list of [`SandboxInfo`].
    List,
    /// Answers the refusals and limits that a sandbox has run into since this was last asked.
    Notices(String),
}

/// The part of the owner's configuration that shapes workers. It holds no secret.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// A worker's whole environment, but for `HOME`.
    pub env: BTreeMap<String, String>,
    /// Shown read-only beside the system's directories.
    pub read_only: Vec<PathBuf>,
    pub sandboxes: SandboxSettings,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SandboxSettings {
    pub max: usize,
    pub max_age_seconds: i64,
    pub network: Network,
    pub domains: Vec<String>,
    pub private_hosts: Vec<String>,
    /// As `host:port`. The installer may reach them wherever they are.
    pub registries: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Welcome {
    pub workspace: PathBuf,
    /// The host workspace is a bubblewrap view.
    pub view: bool,
    /// The runner's program file.
    pub program: PathBuf,
    /// The host workspace's worker was started with other settings.
    pub outdated: bool,
}

/// What a sandbox is, with the owner's settings already applied. It is stored as `sandbox.json`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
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
    /// Made for one `run_code`. It is listed only while a job runs, and goes a day after its last use.
    pub throwaway: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub memory_mb: u64,
    pub cpus: f64,
    pub tasks: u64,
}

/// From least access to most. The checks against the owner's setting go by this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    #[default]
    None,
    Domains,
    Public,
}

#[derive(Serialize, Deserialize)]
pub struct SandboxInfo {
    pub name: String,
    pub spec: Spec,
    /// `None` while it is stopped.
    pub uptime_seconds: Option<i64>,
    pub memory_bytes: Option<u64>,
    pub cpu_seconds: Option<f64>,
    pub running_jobs: usize,
    /// The limits that this host cannot enforce.
    pub unenforced: Vec<String>,
}

/// The sandbox that fetches packages. It alone can write the cache, and it runs none of their code.
pub const INSTALLER: &str = ".installer";

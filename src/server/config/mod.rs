//! The server's configuration. Unknown keys are errors, and secrets appear only as file names.

mod git;
mod git_url;
pub mod image_name;
mod kubernetes;
mod sandboxes;
mod size;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::Deserialize;

use crate::base::json::unquoted;
use crate::base::privilege::is_root;
use crate::base::system::search_path;
use crate::base::toml::{Bounded, read_toml};
use crate::server::ssh::{HostKey, Key, Login};

pub use git::{GitRepository, WorkflowPath};
pub use git_url::GitUrl;
pub use image_name::ImageName;
#[cfg(feature = "kubernetes")]
pub use kubernetes::Kubernetes;
pub use sandboxes::{Sandboxes, Template};
pub use size::Size;
#[cfg(any(test, feature = "fuzz"))]
pub use values::RepositoryName;
pub use values::{Address, Domain, GatewayName, Listen, Origin, PublicUrl, is_loopback};

/// In the state directory.
pub const DATABASE_FILE: &str = "state.db";
/// Read when no `--config` is given. The NixOS module puts its file here.
const DEFAULT_FILE: &str = "/etc/mcp-sandbox/config.toml";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub public_url: Option<PublicUrl>,
    pub listen: Listen,
    pub state_dir: Option<PathBuf>,
    pub workspace: Option<PathBuf>,
    pub admin_password_file: Option<PathBuf>,
    /// A runner that systemd starts. Without one, the server starts its own.
    pub runner_socket: Option<PathBuf>,
    /// Web pages that may call `/mcp`, beside the built-in ones.
    pub allowed_origins: Vec<Origin>,
    /// Each preview gets a name below it.
    pub preview_domain: Option<Domain>,
    pub agent: Agent,
    pub sandboxes: Sandboxes,
    pub oauth: OAuth,
    pub limits: Limits,
    pub audit: Audit,
    pub notify: Notify,
    pub gateways: BTreeMap<GatewayName, Gateway>,
    pub git: git::Git,
    pub github: git::GitHub,
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// Only a flag turns this off, so that it is never off unseen.
    #[serde(skip)]
    pub isolation: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub user: Option<String>,
    pub env: BTreeMap<String, String>,
    pub read_only: Vec<PathBuf>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OAuth {
    pub access_token_seconds: Bounded<1, 86_400>,
    pub refresh_token_days: Bounded<1, 3650>,
    pub refresh_grace_seconds: Bounded<0, 600>,
    /// Hosts whose client documents are fetched from a fixed address, public or not.
    pub document_hosts: BTreeMap<String, SocketAddr>,
}

impl Default for OAuth {
    fn default() -> Self {
        // claude.ai's bursts of parallel refreshes have been seen to last 76 s.
        Self {
            access_token_seconds: Bounded(3600),
            refresh_token_days: Bounded(90),
            refresh_grace_seconds: Bounded(120),
            document_hosts: BTreeMap::new(),
        }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub calls_per_minute: u32,
    pub sandboxes_per_hour: u32,
    pub run_minutes_per_day: f64,
    pub max_wait_seconds: Bounded<1, 45>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            calls_per_minute: 1200,
            sandboxes_per_hour: 1200,
            run_minutes_per_day: 20.0 * 1440.0,
            max_wait_seconds: Bounded(45),
        }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Audit {
    pub keep_records: Bounded<100, 1_000_000_000>,
}

impl Default for Audit {
    fn default() -> Self {
        Self { keep_records: Bounded(1_000_000) }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Notify {
    pub url_file: Option<PathBuf>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gateway {
    pub address: Address,
    #[serde(default = "gate_user")]
    pub user: String,
    pub host_key: HostKey,
    pub key_file: Option<PathBuf>,
    /// Clients are not told to ask their user before each change to production.
    #[serde(default)]
    pub unattended: bool,
}

impl Gateway {
    pub fn login(&self) -> Login<'_> {
        Login { host: &self.address.host, port: self.address.port, user: &self.user, host_key: &self.host_key }
    }
}

fn gate_user() -> String {
    "mcp-gate".into()
}

impl Config {
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let Some(file) = file.or(Some(Path::new(DEFAULT_FILE)).filter(|file| file.exists())) else {
            return Ok(Self { isolation: true, ..Self::default() });
        };
        let mut config = Self { isolation: true, ..read_toml(file)? };
        let file = std::path::absolute(file)?;
        for path in config.paths_mut() {
            anyhow::ensure!(
                !path.as_os_str().is_empty(),
                "{}: a key that names a file or a directory is \"\". Give it a path, or remove it.",
                file.display()
            );
            *path = match (path.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => file.parent().unwrap_or(&file).join(&path),
            };
        }
        anyhow::ensure!(
            !config.agent.read_only.iter().any(|path| path == Path::new("/tmp")),
            "{}: agent.read_only cannot be /tmp, since each workspace has its own. Name a directory below it.",
            file.display()
        );
        config.check_cluster().with_context(|| file.display().to_string())?;
        config.repositories().with_context(|| file.display().to_string())?;
        config.file = Some(file);
        Ok(config)
    }

    /// Every file or directory that the configuration names.
    fn paths_mut(&mut self) -> Vec<&mut PathBuf> {
        let mut optional = vec![
            &mut self.state_dir,
            &mut self.workspace,
            &mut self.admin_password_file,
            &mut self.runner_socket,
            &mut self.notify.url_file,
        ];
        optional.extend(self.gateways.values_mut().map(|gateway| &mut gateway.key_file));
        optional.extend(self.git.repos.values_mut().flat_map(|listed| [&mut listed.token_file, &mut listed.key_file]));
        optional.extend(self.sandboxes.templates.values_mut().map(|template| &mut template.directory));
        optional.extend(self.sandboxes.registries.values_mut().map(|registry| &mut registry.auth_file));
        optional.extend(self.sandboxes.kubernetes.iter_mut().map(|cluster| &mut cluster.kubeconfig_file));
        let mut paths: Vec<&mut PathBuf> = optional.into_iter().flatten().collect();
        paths.extend(&mut self.agent.read_only);
        paths.extend(self.github.repos.values_mut().map(|repository| &mut repository.token_file));
        paths
    }

    fn check_cluster(&self) -> anyhow::Result<()> {
        let Some(cluster) = &self.sandboxes.kubernetes else { return Ok(()) };
        anyhow::ensure!(
            cfg!(feature = "kubernetes"),
            "this build has no Kubernetes. Remove sandboxes.kubernetes, or build with --features kubernetes."
        );
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        anyhow::ensure!(
            (1..64).contains(&cluster.namespace.len()) && cluster.namespace.chars().all(is_plain),
            "sandboxes.kubernetes.namespace takes up to 63 small letters, digits and -."
        );
        anyhow::ensure!(
            cluster.host_workspace.is_none() || self.runner_socket.is_none(),
            "sandboxes.kubernetes.host_workspace is for a server that starts its own runner. Remove it or runner_socket."
        );
        for size in Size::ALL {
            let (limits, _) = self.sandboxes.sizes.of(size);
            anyhow::ensure!(
                limits.memory_mb > 0 && limits.cpus >= 0.001,
                "a pod needs limits, so sandboxes.sizes.{} cannot have 0 for memory_mb or cpus.",
                unquoted(size)
            );
        }
        Ok(())
    }

    /// Its size, if the host workspace is a pod.
    pub fn host_pod(&self) -> Option<Size> {
        self.sandboxes.kubernetes.as_ref()?.host_workspace
    }

    /// The repositories of `git.repos` and of `github.repos`, by name.
    pub fn repositories(&self) -> anyhow::Result<BTreeMap<String, GitRepository>> {
        git::repositories(&self.git, &self.github)
    }

    pub fn has_repositories(&self) -> bool {
        !self.git.repos.is_empty() || !self.github.repos.is_empty()
    }

    /// The configured one, or else that of the address on which the server listens.
    pub fn public_url_at(&self, address: SocketAddr) -> anyhow::Result<PublicUrl> {
        self.public_url.clone().map_or_else(|| PublicUrl::local(address), Ok).map_err(anyhow::Error::msg)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(|| default_directory("XDG_STATE_HOME", ".local/state", "mcp-sandbox"))
    }

    pub fn workspace(&self) -> PathBuf {
        self.workspace
            .clone()
            .unwrap_or_else(|| default_directory("XDG_DATA_HOME", ".local/share", "mcp-sandbox-workspace"))
    }

    /// The server's own `PATH`, without any entry that leads into the workspace. The agent could put a program there.
    pub fn trusted_path(&self) -> String {
        let workspace = self.workspace();
        let real = workspace.canonicalize().unwrap_or_else(|_| workspace.clone());
        let is_trusted =
            |entry: &Path| entry.is_absolute() && !entry.starts_with(&workspace) && !entry.starts_with(&real);
        search_path(&std::env::var("PATH").unwrap_or_default(), is_trusted)
    }

    pub fn key_file(&self, gateway: Option<&Gateway>) -> PathBuf {
        gateway.and_then(|gateway| gateway.key_file.clone()).unwrap_or_else(|| self.state_dir().join("gateway_key"))
    }

    /// The gateway's `key_file`, or else the key in the state directory, which is made on first use.
    pub fn key(&self, gateway: Option<&Gateway>) -> anyhow::Result<Key> {
        match gateway.and_then(|gateway| gateway.key_file.as_deref()) {
            Some(file) => Key::read(file),
            None => Key::read_or_generate(&self.key_file(None)),
        }
    }

    /// Files that the agent must not read.
    pub fn secrets(&self) -> Vec<PathBuf> {
        let keys = self.gateways.values().map(|gateway| self.key_file(Some(gateway)));
        keys.chain([self.state_dir().join(DATABASE_FILE)])
            .chain(self.admin_password_file.clone())
            .chain(self.notify.url_file.clone())
            .chain(self.sandboxes.kubernetes.iter().flat_map(|cluster| cluster.secrets()))
            .chain(self.sandboxes.registries.values().filter_map(|registry| registry.auth_file.clone()))
            .chain(self.github.repos.values().map(|repository| repository.token_file.clone()))
            .chain(self.git.repos.values().flat_map(|listed| listed.token_file.iter().chain(&listed.key_file).cloned()))
            .collect()
    }

    /// Files that the agent must not change.
    pub fn trusted_files(&self) -> Vec<PathBuf> {
        self.file.iter().cloned().chain(std::env::current_exe()).collect()
    }
}

fn default_directory(variable: &str, below_home: &str, name: &str) -> PathBuf {
    let own = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let usual = if is_root() { None } else { std::env::home_dir().map(|home| home.join(below_home)) };
    own.or(usual).unwrap_or("/var/lib".into()).join(name)
}

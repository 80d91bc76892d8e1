//! The owner's settings for sandboxes, and what the host says about its package registries.

pub mod image_name;
pub mod kubernetes;
pub mod size;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use url::Url;

use crate::base::text::without_credentials;
use crate::base::toml::{Bounded, read_text};
use crate::protocol::runner::{Limits, Network, SandboxSettings};
use crate::server::workspaces::settings::{self as workspaces, AgentNetwork, Setup, host_and_port};
use image_name::{ImageName, ImagePattern, RegistryName};
use kubernetes::Kubernetes;
use size::Size;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub sandboxes: SandboxesTable,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxesTable {
    pub max: Bounded<0, 1000>,
    /// At 0, no named sandbox is deleted for its age.
    pub max_age_days: Bounded<0, 3650>,
    pub auto_stop_minutes: Bounded<1, 1440>,
    pub browser_idle_seconds: Bounded<1, 86_400>,
    /// The most that a sandbox may ask for.
    pub network: Network,
    /// The domains that a sandbox may ask for, with `network = "domains"`.
    pub domains: Vec<String>,
    #[serde(default, deserialize_with = "private_hosts")]
    pub private_hosts: Vec<String>,
    /// Whether the IPv4 ranges that are set aside for documentation count as public.
    pub allow_documentation_addresses: bool,
    pub npm_registry: Option<RegistryUrl>,
    pub pip_index: Option<RegistryUrl>,
    pub sizes: Sizes,
    pub min_free_mb: Option<Megabytes>,
    pub images: Vec<ImagePattern>,
    pub registries: BTreeMap<RegistryName, Registry>,
    pub max_image_mb: Bounded<1, 1_000_000>,
    pub image_check_seconds: Bounded<0, 86_400>,
    pub unused_image_seconds: Bounded<1, 315_360_000>,
    pub templates: BTreeMap<String, Template>,
    /// If this is set, new sandboxes are pods.
    pub kubernetes: Option<Kubernetes>,
}

/// The URL of a package registry. It has no user or password, since every sandbox gets it.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Url")]
pub struct RegistryUrl(Url);

impl TryFrom<Url> for RegistryUrl {
    type Error = &'static str;

    fn try_from(url: Url) -> Result<Self, Self::Error> {
        if url.username().is_empty() && url.password().is_none() {
            return Ok(Self(url));
        }
        Err("every sandbox gets this URL, so it cannot have a user or a password. \
             Name a mirror that needs none, such as a proxy on this host that adds them")
    }
}

type Megabytes = Bounded<0, 1_000_000_000>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sizes {
    small: Overrides,
    medium: Overrides,
    large: Overrides,
}

/// What the owner has changed of one size.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Overrides {
    memory_mb: Option<u64>,
    cpus: Option<f64>,
    tasks: Option<u64>,
    disk_mb: Option<Megabytes>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    /// Has `user:password`.
    pub auth_file: Option<PathBuf>,
    /// Where else it may send a pull, as `host` or `host:port`, although that is a private address.
    #[serde(default, deserialize_with = "private_hosts")]
    pub private_hosts: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Template {
    /// Copied into each new sandbox.
    pub directory: Option<PathBuf>,
    pub path: Vec<String>,
    pub image: Option<ImageName>,
    /// Tells the agent how to start it.
    pub instructions: String,
}

impl Default for SandboxesTable {
    fn default() -> Self {
        Self {
            max: Bounded(100),
            max_age_days: Bounded(0),
            auto_stop_minutes: Bounded(60),
            browser_idle_seconds: Bounded(600),
            network: Network::Public,
            domains: Vec::new(),
            private_hosts: Vec::new(),
            allow_documentation_addresses: true,
            npm_registry: None,
            pip_index: None,
            sizes: Sizes::default(),
            min_free_mb: None,
            images: vec![ImagePattern::official()],
            registries: BTreeMap::new(),
            max_image_mb: Bounded(8192),
            image_check_seconds: Bounded(300),
            unused_image_seconds: Bounded(86_400),
            templates: BTreeMap::new(),
            kubernetes: None,
        }
    }
}

/// An entry that no program could name would silently allow nothing.
fn private_hosts<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let checked = |given: String| {
        let entry = given.trim().to_ascii_lowercase();
        let host =
            entry.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(&*entry, |(host, _)| host);
        let is_address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        let is_name = host.contains(|c: char| c.is_ascii_lowercase())
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        if is_name || is_address(host) || is_address(&entry) {
            return Ok(entry);
        }
        Err(D::Error::custom(format!(
            "`{}` cannot be in private_hosts. Write host or host:port, with no scheme, wildcard or range",
            without_credentials(&given)
        )))
    };
    Vec::deserialize(from)?.into_iter().map(checked).collect()
}

impl Settings {
    pub fn check_cluster(&self, workspaces: &workspaces::Settings) -> anyhow::Result<()> {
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
            cluster.host_workspace.is_none() || workspaces.runner_socket.is_none(),
            "sandboxes.kubernetes.host_workspace is for a server that starts its own runner. Remove it or runner_socket."
        );
        anyhow::ensure!(
            cluster.host_workspace.is_none() || workspaces.agent.network != Some(AgentNetwork::Host),
            "a host workspace in a pod cannot have the machine's network. Remove agent.network = \"host\"."
        );
        for size in Size::ALL {
            let limits = self.sandboxes.sizes.limits(size);
            anyhow::ensure!(
                limits.memory_mb > 0 && limits.cpus >= 0.001,
                "a pod needs limits, so sandboxes.sizes.{size} cannot have 0 for memory_mb or cpus."
            );
        }
        Ok(())
    }

    /// Tells the runner about sandboxes, and gives every workspace the package registries.
    pub fn add_to(&self, setup: &mut Setup) {
        let owner = &self.sandboxes;
        let registries = owner.package_registries();
        let disk_mb = Size::ALL.map(|size| (size.to_string(), owner.sizes.disk_mb(size)));
        setup.env.extend(registries.iter().map(|(name, url)| (name.to_string(), url.to_string())));
        setup.host_pod =
            owner.kubernetes.as_ref().and_then(|cluster| cluster.host_workspace).map(|size| size.to_string());
        setup.sandboxes = SandboxSettings {
            max: owner.max.0 as usize,
            network: owner.network,
            domains: owner.domains.clone(),
            private_hosts: owner.private_hosts.clone(),
            allow_documentation_addresses: owner.allow_documentation_addresses,
            registries: registries.iter().filter_map(|(_, url)| host_and_port(url)).collect(),
            disk_mb: disk_mb.into_iter().filter(|(_, mb)| *mb > 0).collect(),
            min_free_mb: owner.min_free_mb.map(|mb| mb.0 as u64),
            max_image_mb: owner.max_image_mb.0 as u64,
            unused_image_seconds: owner.unused_image_seconds.0,
            has_cluster: owner.kubernetes.is_some(),
        };
    }
}

impl Sizes {
    pub fn limits(&self, size: Size) -> Limits {
        // A dev server and a browser fit in `medium`.
        let usual = match size {
            Size::Small => Limits { memory_mb: 512, cpus: 1.0, tasks: 256 },
            Size::Medium => Limits { memory_mb: 2048, cpus: 2.0, tasks: 512 },
            Size::Large => Limits { memory_mb: 4096, cpus: 4.0, tasks: 1024 },
        };
        let overrides = self.overrides(size);
        Limits {
            memory_mb: overrides.memory_mb.unwrap_or(usual.memory_mb),
            cpus: overrides.cpus.unwrap_or(usual.cpus),
            tasks: overrides.tasks.unwrap_or(usual.tasks),
        }
    }

    /// The limit on disk, where 0 is none. `nix/module/storage.nix` has these defaults too.
    pub fn disk_mb(&self, size: Size) -> u64 {
        let usual = match size {
            Size::Small => 2048,
            Size::Medium => 8192,
            Size::Large => 20_480,
        };
        self.overrides(size).disk_mb.map_or(usual, |mb| mb.0 as u64)
    }

    fn overrides(&self, size: Size) -> &Overrides {
        match size {
            Size::Small => &self.small,
            Size::Medium => &self.medium,
            Size::Large => &self.large,
        }
    }
}

impl SandboxesTable {
    /// The variables that point npm and pip where the host's own would go. A password in the host's URL stays
    /// with the host. The registry does not change for that: a public one may have other packages of the same names.
    pub fn package_registries(&self) -> Vec<(&'static str, Url)> {
        let home = std::env::home_dir().unwrap_or_default();
        let npm = || host_setting("NPM_CONFIG_REGISTRY", "registry", &[&home.join(".npmrc"), "/etc/npmrc".as_ref()]);
        let pip = || {
            host_setting(
                "PIP_INDEX_URL",
                "index-url",
                &[&home.join(".config/pip/pip.conf"), &home.join(".pip/pip.conf"), "/etc/pip.conf".as_ref()],
            )
        };
        let named = |setting: &Option<RegistryUrl>| setting.clone().map(|RegistryUrl(url)| url);
        let found = [
            ("NPM_CONFIG_REGISTRY", named(&self.npm_registry).or_else(npm)),
            ("PIP_INDEX_URL", named(&self.pip_index).or_else(pip)),
        ];
        found.into_iter().filter_map(|(name, url)| Some((name, url?))).collect()
    }
}

fn host_setting(variable: &str, key: &str, files: &[&Path]) -> Option<Url> {
    let in_file = |file: &&Path| {
        let text = read_text(file).ok()?;
        let (_, value) = text
            .lines()
            .filter_map(|line| line.split_once('='))
            .find(|(name, _)| name.trim().replace('_', "-") == key)?;
        // The host workspace can read such a file itself, and so keeps its login. A sandbox inherits none.
        let is_public = file.starts_with("/etc") && file.metadata().is_ok_and(|file| file.mode() & 0o004 != 0);
        Some((value.to_owned(), is_public))
    };
    let in_variable = std::env::var(variable).or_else(|_| std::env::var(variable.to_lowercase())).ok();
    let (value, is_public) = in_variable.map(|value| (value, false)).or_else(|| files.iter().find_map(in_file))?;
    let value = value.trim().trim_matches(['"', '\'']);
    if is_public { value.parse().ok() } else { without_credentials(value).parse().ok() }
}

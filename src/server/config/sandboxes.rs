//! The owner's settings for sandboxes, and what the host says about its package registries.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use url::Url;

use super::image_name::{ImageName, ImagePattern, RegistryName};
use super::kubernetes::Kubernetes;
use super::size::Size;
use crate::base::text::without_credentials;
use crate::base::toml::{Bounded, read_text};
use crate::protocol::runner::{Limits, Network};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandboxes {
    pub max: Bounded<0, 1000>,
    /// At 0, no named sandbox is deleted for its age.
    pub max_age_days: Bounded<0, 3650>,
    pub auto_stop_minutes: Bounded<1, 1440>,
    pub browser_idle_seconds: Bounded<1, 86_400>,
    /// The most that a sandbox may ask for.
    pub network: Network,
    /// With `network = "domains"`, those that it may ask for.
    pub domains: Vec<String>,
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
    /// With it, new sandboxes are pods.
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

impl Default for Sandboxes {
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

impl Sizes {
    /// Its limits, and that on disk in megabytes, where 0 is none. `nix/module/storage.nix` has the latter's defaults
    /// too.
    pub fn of(&self, size: Size) -> (Limits, u64) {
        // A dev server and a browser fit in `medium`.
        let (overrides, memory_mb, cpus, tasks, disk_mb) = match size {
            Size::Small => (&self.small, 512, 1.0, 256, 2048),
            Size::Medium => (&self.medium, 2048, 2.0, 512, 8192),
            Size::Large => (&self.large, 4096, 4.0, 1024, 20_480),
        };
        let limits = Limits {
            memory_mb: overrides.memory_mb.unwrap_or(memory_mb),
            cpus: overrides.cpus.unwrap_or(cpus),
            tasks: overrides.tasks.unwrap_or(tasks),
        };
        (limits, overrides.disk_mb.map_or(disk_mb, |mb| mb.0 as u64))
    }
}

impl Sandboxes {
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

//! The core's settings. Unknown keys are errors, and secrets appear only as file names.

pub mod file;
pub mod ssh_keys;
pub mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::Deserialize;

use crate::base::privilege::is_root;
use crate::base::toml::Bounded;
use file::ConfigFile;
use values::{Listen, Origin, PublicUrl};

/// The database's name, in the state directory.
pub const DATABASE_FILE: &str = "state.db";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub public_url: Option<PublicUrl>,
    pub listen: Listen,
    pub state_dir: Option<PathBuf>,
    pub admin_password_file: Option<PathBuf>,
    /// Web pages that may call `/mcp`, beside the built-in ones.
    pub allowed_origins: Vec<Origin>,
    pub oauth: OAuth,
    pub limits: Limits,
    pub audit: Audit,
    pub notify: Notify,
    /// The file that it was read from.
    #[serde(skip)]
    pub file: Option<PathBuf>,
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

impl Config {
    pub fn read(file: &mut ConfigFile) -> anyhow::Result<Self> {
        let config = file.read(|config: &mut Self| {
            [&mut config.state_dir, &mut config.admin_password_file, &mut config.notify.url_file]
                .into_iter()
                .flatten()
                .collect()
        })?;
        Ok(Self { file: file.path().map(Into::into), ..config })
    }

    /// The configured public URL, or else that of the address on which the server listens.
    pub fn public_url_at(&self, address: SocketAddr) -> anyhow::Result<PublicUrl> {
        self.public_url.clone().map_or_else(|| PublicUrl::local(address), Ok).map_err(anyhow::Error::msg)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(|| default_directory("XDG_STATE_HOME", ".local/state", "mcp-sandbox"))
    }

    /// The core's files that the agent must not read.
    pub fn secrets(&self) -> Vec<PathBuf> {
        let named = self.admin_password_file.iter().chain(&self.notify.url_file).cloned();
        named.chain([self.state_dir().join(DATABASE_FILE)]).collect()
    }

    /// Files that the agent must not change.
    pub fn trusted_files(&self) -> Vec<PathBuf> {
        self.file.iter().cloned().chain(std::env::current_exe()).collect()
    }
}

pub fn default_directory(variable: &str, below_home: &str, name: &str) -> PathBuf {
    let own = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let usual = if is_root() { None } else { std::env::home_dir().map(|home| home.join(below_home)) };
    own.or(usual).unwrap_or("/var/lib".into()).join(name)
}

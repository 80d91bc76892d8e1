//! The owner's settings for production: `[gateways]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use url::Url;

use super::ssh::Login;
use crate::base::text::is_name;
use crate::server::config::Config;
use crate::server::config::ssh_keys::{HostKey, Key};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub gateways: BTreeMap<GatewayName, GatewayTable>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GatewayTable {
    pub address: Address,
    #[serde(default = "gate_user")]
    pub user: String,
    pub host_key: HostKey,
    pub key_file: Option<PathBuf>,
    /// Clients are not told to ask their user before each change to production.
    #[serde(default)]
    pub unattended: bool,
}

impl GatewayTable {
    pub fn login(&self) -> Login<'_> {
        Login { host: &self.address.host, port: self.address.port, user: &self.user, host_key: &self.host_key }
    }
}

fn gate_user() -> String {
    "mcp-gate".into()
}

/// Where the key is with which the server signs in to a gateway. Gateways without a `key_file` share one.
pub fn key_file(config: &Config, gateway: Option<&GatewayTable>) -> PathBuf {
    gateway.and_then(|gateway| gateway.key_file.clone()).unwrap_or_else(|| config.state_dir().join("gateway_key"))
}

/// Reads the key in [`key_file`]. The shared one is made on first use.
pub fn key(config: &Config, gateway: Option<&GatewayTable>) -> anyhow::Result<Key> {
    match gateway.and_then(|gateway| gateway.key_file.as_deref()) {
        Some(file) => Key::read(file),
        None => Key::read_or_generate(&key_file(config, None)),
    }
}

/// An SSH server: a host, and a port if it is not 22.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        let url =
            Url::parse(&format!("ssh://{text}")).ok().filter(|url| url.username().is_empty() && url.path().is_empty());
        let address = url.and_then(|url| {
            Some(Self { host: url.host_str()?.trim_matches(['[', ']']).to_owned(), port: url.port().unwrap_or(22) })
        });
        address.ok_or_else(|| {
            format!("`{text}` is not a host and port. Write it like prod.example.com:22; the account goes in `user`")
        })
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

/// A gateway's name starts the names of its tools, and one bad tool name makes claude.ai hide them all.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct GatewayName(pub String);

impl TryFrom<String> for GatewayName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        if !is_name(text, 24) {
            return Err(format!("`{text}` cannot start a tool's name. Use up to 24 letters, digits, - and _"));
        }
        if ["read", "control", "sandbox"].contains(&text) || text.split('_').skip(1).any(|word| word == "action") {
            return Err(format!(
                "a gateway named `{text}` would clash with other tools' names. Choose another, such as prod"
            ));
        }
        Ok(Self(text.to_owned()))
    }
}

//! What the runner is told of the configuration, and of the server's own environment.

use url::Url;

use crate::base::json::unquoted;
use crate::protocol::runner::{SandboxSettings, Settings};
use crate::server::config::{Config, Size};

/// What the host's own programs need to reach its registries.
const CERTIFICATE_VARIABLES: [&str; 4] = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE"];

pub fn settings_of(config: &Config) -> Settings {
    let owner = &config.sandboxes;
    let registries = owner.package_registries();
    let address = |url: &Url| Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?));
    let inherited = |name: &str| Some((name.to_owned(), std::env::var(name).ok()?));
    let disk_mb = Size::ALL.map(|size| (unquoted(size), owner.sizes.of(size).1));
    Settings {
        path: std::env::var("PATH").unwrap_or_default(),
        certificate_files: CERTIFICATE_VARIABLES.into_iter().filter_map(inherited).collect(),
        env: registries
            .iter()
            .map(|(name, url)| (name.to_string(), url.to_string()))
            .chain(config.agent.env.clone())
            .collect(),
        read_only: config.agent.read_only.clone(),
        sandboxes: SandboxSettings {
            max: owner.max.0 as usize,
            network: owner.network,
            domains: owner.domains.clone(),
            private_hosts: owner.private_hosts.clone(),
            allow_documentation_addresses: owner.allow_documentation_addresses,
            registries: registries.iter().filter_map(|(_, url)| address(url)).collect(),
            disk_mb: disk_mb.into_iter().filter(|(_, mb)| *mb > 0).collect(),
            min_free_mb: owner.min_free_mb.map(|mb| mb.0 as u64),
            max_image_mb: owner.max_image_mb.0 as u64,
            unused_image_seconds: owner.unused_image_seconds.0,
            has_cluster: owner.kubernetes.is_some(),
        },
    }
}

//! The owner's settings for the agent's workspaces, and what the runner is told.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use url::Url;

use crate::base::system::search_path;
use crate::base::text::{is_domain, one_line};
use crate::protocol::rights::Rights;
use crate::protocol::runner::{self, HostSettings, Network, SandboxSettings};
use crate::server::config::file::ConfigFile;
use crate::server::config::{Config, default_directory};

/// What the host's own programs need to reach its registries.
const CERTIFICATE_VARIABLES: [&str; 4] = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE"];

/// The variables of `agent.env` that name package registries.
const REGISTRY_VARIABLES: [&str; 6] =
    ["NPM_CONFIG_REGISTRY", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX", "GOPROXY"];

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub workspace: Option<PathBuf>,
    /// A runner that systemd starts. Without one, the server starts its own.
    pub runner_socket: Option<PathBuf>,
    pub agent: Agent,
    /// Only a flag sets this, so that isolation is never off unseen.
    #[serde(skip)]
    pub no_isolation: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub user: Option<String>,
    pub env: BTreeMap<String, String>,
    pub read_only: Vec<PathBuf>,
    pub network: Option<AgentNetwork>,
    /// What the host workspace may reach, with `network = "domains"`.
    pub domains: Vec<String>,
    /// The listed repositories that the host workspace has. Without this, it has all.
    pub repositories: Option<Vec<String>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentNetwork {
    None,
    Domains,
    Public,
    /// The machine's own, with no policy.
    Host,
}

/// All that starting and configuring a runner takes: the settings above, and what the features add to them.
#[derive(Default)]
pub struct Setup {
    pub settings: Settings,
    pub state_dir: PathBuf,
    /// Files that the agent must not read.
    pub secrets: Vec<PathBuf>,
    /// Files that the agent must not change.
    pub trusted_files: Vec<PathBuf>,
    /// Variables for every workspace. Those of `agent.env` win over them.
    pub env: BTreeMap<String, String>,
    pub sandboxes: SandboxSettings,
    /// The size of the host workspace, if that is a pod.
    pub host_pod: Option<String>,
    /// Jobs can reach git repositories through this server.
    pub serves_git: bool,
}

impl Settings {
    pub fn read(file: &mut ConfigFile) -> anyhow::Result<Self> {
        file.read(|settings: &mut Self| {
            let optional = [&mut settings.workspace, &mut settings.runner_socket];
            optional.into_iter().flatten().chain(&mut settings.agent.read_only).collect()
        })
    }

    pub fn check(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            !self.agent.read_only.iter().any(|path| path == Path::new("/tmp")),
            "agent.read_only cannot be /tmp, since each workspace has its own. Name a directory below it."
        );
        let Agent { network, domains, .. } = &self.agent;
        anyhow::ensure!(
            (*network == Some(AgentNetwork::Domains)) != domains.is_empty(),
            "agent.network = \"domains\" and agent.domains go together: set both, or remove agent.domains."
        );
        if let Some(invalid) = domains.iter().find(|domain| !is_domain(domain)) {
            anyhow::bail!(
                "`{}` in agent.domains is not a domain. Write it like example.com or *.example.com, with no scheme or port.",
                one_line(invalid, 100)
            );
        }
        Ok(())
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
}

impl Agent {
    /// Whether the host workspace has this listed repository.
    pub fn has_repository(&self, name: &str) -> bool {
        self.repositories.as_ref().is_none_or(|given| given.iter().any(|given| given == name))
    }
}

impl Setup {
    pub fn new(config: &Config, settings: Settings) -> Self {
        Self {
            settings,
            state_dir: config.state_dir(),
            secrets: config.secrets(),
            trusted_files: config.trusted_files(),
            ..Self::default()
        }
    }

    /// The runner's part of this, with what it needs of the server's own environment.
    pub fn for_runner(&self) -> runner::Settings {
        let agent = &self.settings.agent;
        let inherited = |name: &str| Some((name.to_owned(), std::env::var(name).ok()?));
        runner::Settings {
            path: std::env::var("PATH").unwrap_or_default(),
            certificate_files: CERTIFICATE_VARIABLES.into_iter().filter_map(inherited).collect(),
            env: self.env.clone().into_iter().chain(agent.env.clone()).collect(),
            read_only: agent.read_only.clone(),
            offers_git: self.serves_git,
            host: self.host_workspace(),
            sandboxes: self.sandboxes.clone(),
        }
    }

    pub fn admits_to_host(&self, rights: Rights) -> bool {
        rights.covers(self.host_needs())
    }

    /// What a token needs to use the host workspace.
    pub fn host_needs(&self) -> Rights {
        let has_repositories = self.settings.agent.repositories.as_ref().is_none_or(|given| !given.is_empty());
        Rights { host: true, git: self.serves_git && has_repositories }
    }

    pub fn host_workspace(&self) -> HostSettings {
        let agent = &self.settings.agent;
        let (network, domains) = match agent.network {
            None if self.host_pod.is_some() => (self.sandboxes.network, &self.sandboxes.domains),
            Some(AgentNetwork::None) => (Network::None, &agent.domains),
            Some(AgentNetwork::Domains) => (Network::Domains, &agent.domains),
            None | Some(AgentNetwork::Public | AgentNetwork::Host) => (Network::Public, &agent.domains),
        };
        let is_registry = |name: &str| REGISTRY_VARIABLES.contains(&name.to_uppercase().as_str());
        let urls =
            agent.env.iter().filter(|(name, _)| is_registry(name)).flat_map(|(_, urls)| urls.split([' ', ',', '|']));
        let registries = urls.filter_map(|url| host_and_port(&url.parse().ok()?));
        HostSettings {
            shares_network: agent.network == Some(AgentNetwork::Host),
            network,
            domains: domains.iter().map(|domain| domain.to_lowercase()).collect(),
            registries: registries.chain(self.sandboxes.registries.clone()).collect(),
            needs: self.host_needs(),
        }
    }
}

/// A server as `private_hosts` names it.
pub fn host_and_port(url: &Url) -> Option<String> {
    Some(format!("{}:{}", url.host_str()?.trim_matches(['[', ']']), url.port_or_known_default()?))
}

//! Checks, before the server takes calls, that the agent cannot reach what it must not.

use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};

use super::Workspaces;
use crate::common::list;
use crate::config::Config;
use crate::runner::view::SYSTEM;
use crate::wire::work::Work;

impl Workspaces {
    /// Asks a real worker to try the server's files.
    pub async fn check_isolation(&self) -> anyhow::Result<()> {
        self.connect().await?;
        let real = |paths: Vec<PathBuf>| paths.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let probe =
            Work::Probe { unreadable: real(self.config.secrets()), unchangeable: real(self.config.trusted_files()) };
        let probed = self.work::<Vec<PathBuf>>(&super::Place::Host, &probe).await;
        let reached = probed.map_err(|cause| match self.config.runner_socket {
            Some(_) => anyhow!(cause),
            None => anyhow!(
                "{cause}\nIsolation needs bubblewrap and unprivileged user namespaces. \
                 On Ubuntu 24.04 and later, give bwrap an AppArmor profile; in a container, allow namespaces. \
                 To run anyway, with the agent unconfined: --no-isolation"
            ),
        })?;
        if !reached.is_empty() {
            let reached = list(reached.iter().map(|path| path.to_string_lossy()));
            bail!(
                "the agent could read or change {reached}. Make each private to the server's user (chmod 600), \
                 or move it where the agent sees nothing, such as into {}.",
                self.config.state_dir().display()
            );
        }
        Ok(())
    }
}

/// Whoever can write to a directory can swap what is in it, whatever that file's own permissions.
pub fn check_workspace(config: &Config, workspace: &Path) -> anyhow::Result<()> {
    let cure = "Give the agent a directory of its own with --workspace.";
    if SYSTEM
        .iter()
        .chain(&["/tmp", "/var", "/home", "/root", "/run", "/proc", "/dev", "/sys"])
        .any(|system| Path::new(system).starts_with(workspace))
    {
        bail!("the workspace cannot be {}. {cure}", workspace.display());
    }
    let home = std::env::home_dir().map(|home| home.join(".profile"));
    let guarded = [config.secrets(), config.trusted_files(), home.into_iter().collect()].concat();
    for path in guarded.iter().filter(|_| config.isolation) {
        // Any step of the path may be a link, and may lie in the workspace.
        if path.ancestors().filter_map(|step| step.canonicalize().ok()).any(|step| step.starts_with(workspace)) {
            bail!(
                "the workspace {} holds {}, which the agent must not reach. {cure}",
                workspace.display(),
                path.display()
            );
        }
    }
    Ok(())
}

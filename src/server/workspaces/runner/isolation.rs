//! Checks, before the server takes calls, that the agent cannot reach what it must not, and can reach what it should.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{anyhow, bail, ensure};

use super::client::Runner;
use super::standalone::agent_user;
use crate::base::privilege::{as_user, is_root};
use crate::base::text::list;
use crate::protocol::runner::Destination;
use crate::protocol::worker::Probe;
use crate::server::limits::deadline::Deadline;
use crate::server::workspaces::settings::Setup;

/// Asks a real worker to try the server's files.
pub async fn check_isolation(runner: &Runner, setup: &Setup) -> anyhow::Result<()> {
    refuse_unreachable(&runner.session().await?.unreachable)?;
    let real = |paths: Vec<PathBuf>| paths.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let probe = Probe { unreadable: real(setup.secrets.clone()), unchangeable: real(setup.trusted_files.clone()) };
    let reached = runner.work(Destination::Host, &probe, Deadline::usual()).await?;
    if !reached.is_empty() {
        bail!(
            "the agent could read or change {}. Make each private to the server's user (chmod 600), \
             or move it where the agent sees nothing, such as into {}.",
            shown(&reached),
            setup.state_dir.display()
        );
    }
    Ok(())
}

/// Tries `agent.read_only` without a runner, where this process is or can become the agent's user.
pub fn check_read_only(setup: &Setup) -> anyhow::Result<()> {
    let unreachable = || {
        let mut paths = setup.settings.agent.read_only.clone();
        paths.retain(|path| path.metadata().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied));
        paths
    };
    if setup.settings.agent.read_only.is_empty() {
        Ok(())
    } else if is_root() {
        // `serve` runs as the state directory's owner, unless that is root.
        let (uid, gid) = match setup.state_dir.metadata() {
            Ok(owner) if owner.uid() != 0 && setup.settings.runner_socket.is_none() => (owner.uid(), owner.gid()),
            _ => agent_user(setup).map(|user| (user.uid.as_raw(), user.gid.as_raw()))?,
        };
        refuse_unreachable(
            &as_user(uid, gid, unreachable).map_err(|error| anyhow!("cannot act as the agent's user: {error}"))?,
        )
    } else if setup.settings.runner_socket.is_none() {
        refuse_unreachable(&unreachable())
    } else {
        Ok(())
    }
}

fn refuse_unreachable(paths: &[PathBuf]) -> anyhow::Result<()> {
    ensure!(
        paths.is_empty(),
        "agent.read_only names {}, which the agent's user cannot reach. \
         Let that user pass through each directory above it (chmod o+x), or move it.",
        shown(paths)
    );
    Ok(())
}

fn shown(paths: &[PathBuf]) -> String {
    list(paths.iter().map(|path| path.to_string_lossy()))
}

//! Standalone mode: the server starts the runner itself.
//!
//! The runner listens on a socket in the state directory, so that `serve` and `stdio` share it and
//! their jobs. It ends when the last of them has gone.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, bail, ensure};
use nix::unistd::User;
use rustix::process::{Pid, Signal, kill_process};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use crate::common::lock_directory;
use crate::config::Config;
use crate::privilege::is_root;
use crate::wire::runner::Welcome;

/// Wakes the runner when dropped, so that a stopped one sees that its server has gone.
pub struct Guard(pub Child);

impl Guard {
    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.0.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = kill_process(pid, signal);
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.signal(Signal::CONT);
    }
}

pub async fn connect(config: &Config) -> anyhow::Result<(UnixStream, Option<Guard>)> {
    let state = lock_directory(&config.state_dir()).await.context("another process holds the state directory")?;
    // A socket's path may have 107 bytes at most. This one is short wherever the directory is.
    let socket = format!("/proc/self/fd/{}/runner.sock", state.as_raw_fd());
    if let Ok(stream) = UnixStream::connect(&socket).await {
        return Ok((stream, None));
    }
    let _ = std::fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket).context("cannot make the runner's socket in the state directory")?;
    std::fs::set_permissions(&socket, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    let stream = UnixStream::connect(&socket).await?;
    Ok((stream, Some(Guard(start(config, listener)?))))
}

/// Refuses a runner that another process started for another workspace, or with less isolation.
pub fn check_is_ours(config: &Config, runner: &Welcome) -> anyhow::Result<()> {
    let other_workspace =
        config.workspace.as_ref().is_some_and(|ours| ours.canonicalize().ok().as_ref() != Some(&runner.workspace));
    if config.runner_socket.is_none() && (other_workspace || (config.isolation && !runner.view)) {
        let workspace = runner.workspace.display();
        let how = if runner.view { "" } else { " and --no-isolation" };
        bail!(
            "another mcp-sandbox uses this state directory, with the workspace {workspace}{how}. \
             Give both the same options, or use another --state-dir."
        );
    }
    Ok(())
}

fn start(config: &Config, listener: UnixListener) -> anyhow::Result<Child> {
    let data = config.state_dir().join("runner");
    let workspace = config.workspace();
    for directory in [&data, &workspace] {
        std::fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
    }
    let workspace = workspace.canonicalize()?;
    super::isolation::check_workspace(config, &workspace)?;

    let mut command = Command::new("/proc/self/exe");
    command.arg0("mcp-sandbox").arg("runner").arg("--data").arg(&data).arg("--workspace").arg(&workspace);
    command.args(config.isolation.then_some("--view"));
    if is_root() {
        let user = agent_user(config)?;
        hand_over(&workspace, &user)?;
        hand_over(&data, &user)?;
        command.args(["--ids".to_owned(), user.uid.to_string(), user.gid.to_string()]);
    }
    // In its own process group, the runner outlives a Ctrl-C long enough to end the jobs.
    command.env_clear().env("PATH", config.launcher_path()).process_group(0);
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).spawn().context("cannot start the runner")
}

fn agent_user(config: &Config) -> anyhow::Result<User> {
    let name = config.agent.user.as_deref().unwrap_or("nobody");
    let user =
        User::from_name(name)?.with_context(|| format!("there is no user {name}. Create it, or set agent.user."))?;
    ensure!(!user.uid.is_root(), "agent.user must not be root. Name an unprivileged user.");
    Ok(user)
}

/// Gives the agent's user a directory of root's. What is in it keeps its owner.
fn hand_over(directory: &Path, user: &User) -> anyhow::Result<()> {
    let owner = directory.metadata()?.uid();
    let name = &user.name;
    let shown = directory.display();
    if owner == 0 {
        chown(directory, Some(user.uid.into()), Some(user.gid.into()))?;
        if directory.read_dir()?.next().is_some() {
            tracing::warn!(
                "{shown} now belongs to {name}. To let the agent change the files in it too: chown -R {name} {shown}"
            );
        }
    } else if owner != user.uid.as_raw() {
        bail!(
            "{shown} belongs to user {owner}, but the agent runs as {name}. \
             Set agent.user, or run: chown -R {name} {shown}"
        );
    }
    Ok(())
}

//! Standalone mode: the server starts the runner itself.
//!
//! The runner listens on a socket in the state directory, so that `serve` and `stdio` share it and
//! their jobs. It ends when the last of them has gone.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::unistd::User;
use rustix::process::{Pid, Signal, kill_process};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::base::fs::lock_directory;
use crate::base::privilege::is_root;
use crate::base::system::SYSTEM_DIRECTORIES;
use crate::protocol::runner::Welcome;
use crate::server::workspaces::settings::Setup;

/// How long a runner whose last server has gone gets to end its jobs.
const EXIT_TIME: Duration = Duration::from_secs(3);

/// A runner that this process started.
pub struct OwnRunner {
    child: Mutex<Child>,
    data: PathBuf,
    workspace: PathBuf,
}

impl OwnRunner {
    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    /// A runner that gave up root cannot undo what it did as root, so another is run for that once it has ended.
    pub async fn wait_and_clean_up(&self) {
        let has_ended = timeout(EXIT_TIME, self.child.lock().await.wait()).await.is_ok();
        if has_ended
            && is_root()
            && let Err(error) = command(&self.data, &self.workspace).arg("--clean-up").status().await
        {
            tracing::warn!("cannot clean up after the runner: {error}");
        }
    }

    fn signal(&self, signal: Signal) {
        if let Some(pid) = self.child.try_lock().ok().and_then(|child| Pid::from_raw(child.id()? as i32))
            && let Err(error) = kill_process(pid, signal)
        {
            tracing::warn!("cannot signal the runner: {error}");
        }
    }
}

impl Drop for OwnRunner {
    /// Wakes a runner that is suspended, so that it sees that its server has gone.
    fn drop(&mut self) {
        self.signal(Signal::CONT);
    }
}

pub async fn connect(setup: &Setup) -> anyhow::Result<(UnixStream, Option<OwnRunner>)> {
    let state_dir = setup.state_dir.clone();
    let locking = tokio::task::spawn_blocking(move || lock_directory(&state_dir, Duration::from_secs(5)));
    let state = locking.await?.context("another process holds the state directory")?;
    // A socket's path may have 107 bytes at most. This one is short wherever the directory is.
    let socket = format!("/proc/self/fd/{}/runner.sock", state.as_raw_fd());
    if let Ok(stream) = UnixStream::connect(&socket).await {
        return Ok((stream, None));
    }
    // Either there is none, or the bind says what is wrong.
    let _ = std::fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket).context("cannot make the runner's socket in the state directory")?;
    std::fs::set_permissions(&socket, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    let stream = UnixStream::connect(&socket).await?;
    Ok((stream, Some(start(setup, listener)?)))
}

/// Refuses a runner that another process started for another workspace, or with less isolation.
pub fn check_is_ours(setup: &Setup, runner: &Welcome) -> anyhow::Result<()> {
    let other_workspace = setup
        .settings
        .workspace
        .as_ref()
        .is_some_and(|ours| ours.canonicalize().ok().as_ref() != Some(&runner.workspace));
    let is_unconfined = !runner.isolated && !runner.has_host_pod;
    if setup.settings.runner_socket.is_none() && (other_workspace || (!setup.settings.no_isolation && is_unconfined)) {
        let workspace = runner.workspace.display();
        let how = if is_unconfined { " and --no-isolation" } else { "" };
        bail!(
            "another mcp-sandbox uses this state directory, with the workspace {workspace}{how}. \
             Give both the same options, or use another --state-dir."
        );
    }
    ensure!(
        runner.has_host_pod == setup.host_pod.is_some(),
        "another mcp-sandbox uses this state directory, with another sandboxes.kubernetes.host_workspace. Stop it."
    );
    Ok(())
}

fn start(setup: &Setup, listener: UnixListener) -> anyhow::Result<OwnRunner> {
    let data = setup.state_dir.join("runner");
    let workspace = setup.settings.workspace();
    for directory in [&data, &workspace] {
        std::fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
    }
    let workspace = workspace.canonicalize()?;
    check_workspace(setup, &workspace)?;

    let mut command = command(&data, &workspace);
    command.args(setup.settings.no_isolation.then_some("--no-isolation"));
    command.args(setup.host_pod.as_ref().map(|size| format!("--host-pod={size}")));
    if is_root() {
        let user = agent_user(setup)?;
        hand_over(&workspace, &user)?;
        hand_over(&data, &user)?;
        command.args(["--ids".to_owned(), user.uid.to_string(), user.gid.to_string()]);
    }
    command.env("PATH", setup.settings.trusted_path());
    // In its own process group, the runner outlives a Ctrl-C long enough to end the jobs.
    let child = command.process_group(0).stdin(OwnedFd::from(listener)).spawn().context("cannot start the runner")?;
    Ok(OwnRunner { child: child.into(), data, workspace })
}

fn command(data: &Path, workspace: &Path) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("mcp-sandbox").arg("runner").arg("--data").arg(data).arg("--workspace").arg(workspace);
    command.env_clear().stdin(Stdio::null()).stdout(Stdio::null());
    command
}

/// Whoever can write to a directory can swap what is in it, whatever that file's own permissions.
fn check_workspace(setup: &Setup, workspace: &Path) -> anyhow::Result<()> {
    let advice = "Give the agent a directory of its own with --workspace.";
    if SYSTEM_DIRECTORIES
        .iter()
        .chain(&["/tmp", "/var", "/home", "/root", "/run", "/proc", "/dev", "/sys"])
        .any(|system| Path::new(system).starts_with(workspace))
    {
        bail!("the workspace cannot be {}. {advice}", workspace.display());
    }
    if setup.settings.no_isolation {
        return Ok(());
    }
    let home = std::env::home_dir().map(|home| home.join(".profile"));
    let guarded = [setup.secrets.clone(), setup.trusted_files.clone(), home.into_iter().collect()].concat();
    for path in &guarded {
        // Any step of the path may be a link, and may lie in the workspace.
        if path.ancestors().filter_map(|step| step.canonicalize().ok()).any(|step| step.starts_with(workspace)) {
            bail!(
                "the workspace {} holds {}, which the agent must not reach. {advice}",
                workspace.display(),
                path.display()
            );
        }
    }
    Ok(())
}

pub fn agent_user(setup: &Setup) -> anyhow::Result<User> {
    let name = setup.settings.agent.user.as_deref().unwrap_or("nobody");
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

//! The ways to start a worker. Each yields a command that speaks to it on standard input.

use std::io;
use std::path::{Path, PathBuf};

use tokio::process::Command;

use super::view::View;
use crate::wire::runner::Settings;

pub enum Launcher {
    /// An ordinary process of the runner's user.
    Direct,
    /// The system read-only, the workspace writable, and the host's network. `source` is the
    /// workspace as the runner sees it.
    View { source: PathBuf },
}

impl Launcher {
    pub fn command(&self, workspace: &Path, settings: &Settings) -> io::Result<Command> {
        let jobs = Path::new("host/jobs");
        let tmp = Path::new("host/tmp");
        super::usable_directory(jobs, 0o755)?;
        match self {
            Self::Direct => {
                let mut command = Command::new("/proc/self/exe");
                command.arg0("mcp-sandbox").arg("worker").arg(workspace).current_dir(jobs);
                command.env_clear().env("HOME", workspace).envs(&settings.env);
                Ok(command)
            }
            Self::View { source } => {
                super::usable_directory(tmp, 0o755)?;
                let mut view = View::new(settings, tmp, workspace)?;
                view.mount("--ro-bind-try", "/sys", "/sys");
                // Or a write beside such a workspace would seem to work, and be lost.
                let around =
                    workspace.parent().filter(|parent| parent.starts_with("/tmp") && *parent != Path::new("/tmp"));
                let around = around.filter(|around| !settings.read_only.iter().any(|path| path.starts_with(around)));
                view.args(around.iter().flat_map(|around| ["--tmpfs".as_ref(), *around]));
                view.mount("--bind", source, workspace);
                view.args(around.iter().flat_map(|around| ["--remount-ro".as_ref(), *around]));
                if !settings.env.contains_key("HOME") {
                    view.args(["--setenv".as_ref(), "HOME".as_ref(), workspace]);
                }
                view.worker(workspace, jobs)
            }
        }
    }
}

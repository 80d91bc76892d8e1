//! The host workspace under `--no-isolation`: a plain child of the runner, with no backend around it.

use std::io;
use std::path::Path;

use tokio::process::Command;

use super::process::{Process, usable_directory};
use super::{Launch, Started};
use crate::base::fs::{reachable_directory, replace_file};
use crate::runner::machine;

/// It gets no filter of system calls, which would also take sudo from it.
pub fn start(launch: &Launch<'_>, workspace: &Path) -> io::Result<Started> {
    let jobs = launch.directory.join("jobs");
    usable_directory(&jobs, 0o755)?;
    let files = reachable_directory(Path::new("."))?.join(launch.directory).join("etc");
    let env = machine::unconfined(launch.settings, workspace, &files);
    // A full disk must not stop the command that would clean it up.
    if let Err(error) = save(&files, &machine::git_files(&env, machine::Exit::Machine)) {
        tracing::warn!("the host workspace lacks git's defaults, which cannot be saved: {error}");
    }
    let mut command = Command::new("/proc/self/exe");
    command.arg0("mcp-sandbox").arg("worker").arg(workspace).current_dir(jobs).env_clear().envs(env);
    Process::spawn(command).map(|(process, pipes)| pipes.lead_to(process))
}

fn save(directory: &Path, files: &[(&str, String)]) -> io::Result<()> {
    usable_directory(directory, 0o755)?;
    files.iter().try_for_each(|(name, text)| replace_file(&directory.join(name), text.as_bytes()))
}

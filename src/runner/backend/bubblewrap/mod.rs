//! Sandboxes on this host: a worker under bubblewrap, in a cgroup, with its files in local directories.

mod cgroup;
mod command;
mod seccomp;
mod ssh_config;
mod volume;

use std::io;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use tokio::process::Command;

use super::process::{Process, usable_directory};
use super::{Backend, Instance, Launch, Started, Volume};
use crate::base::system::SYSTEM_DIRECTORIES;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxId;
use crate::protocol::packages::{CACHE, ENVIRONMENTS, NODE_MODULES, SETS};
use crate::protocol::runner::{Limits, Spec, Usage};
use crate::runner::machine::{self, HOSTNAME, PROXY, SANDBOX_HOME};
use cgroup::Cgroup;
pub use cgroup::Cgroups;
pub use command::{BubblewrapCommand, is_unusable};
use volume::Directories;

/// The cache of packages, in the runner's data directory.
const PACKAGES: &str = "packages";

pub struct Bubblewrap {
    cgroups: Cgroups,
    /// No sandbox may see it.
    host_workspace: PathBuf,
    /// Nor this, the runner's data directory, which has all the other sandboxes.
    data: PathBuf,
}

struct Confined {
    process: Process,
    cgroup: Cgroup,
}

impl Bubblewrap {
    pub fn new(cgroups: Cgroups, host_workspace: PathBuf, data: PathBuf) -> Self {
        cgroups.remove_empty();
        Self { cgroups, host_workspace, data }
    }

    /// What a sandbox sees: the system read-only, its own directories, and no network. bubblewrap reads `barrier` to
    /// its end before it forks.
    fn command(&self, launch: &Launch<'_>, cgroup: &Cgroup, barrier: io::PipeReader) -> io::Result<Command> {
        let Launch { spec, settings, is_installer, .. } = *launch;
        let volume = Directories::of(launch.directory);
        let env = machine::for_sandbox(settings, spec, &self.host_workspace, is_installer);
        let mut command = BubblewrapCommand::new(&volume.tmp, &env)?;
        command.args(["--unshare-net", "--unshare-uts", "--unshare-cgroup-try", "--disable-userns"]);
        command.args(["--hostname", HOSTNAME]);
        command.set_up_machine(&env, &machine::sandbox_files(&env), &machine::ssh_defaults(true))?;
        for (path, text) in machine::network_files() {
            command.replace_file(path.as_ref(), &text)?;
        }
        // The processors, and its own limits, by which runtimes size themselves. The rest of /sys tells of the host.
        command.mount("--ro-bind-try", "/sys/devices/system", "/sys/devices/system");
        for (group, target) in cgroup.mounts() {
            command.mount("--ro-bind-try", group, target);
        }
        // Files in memory count against the sandbox's limit, and no process can be killed to free them.
        command.shared_memory(spec.limits.memory_mb.saturating_mul(1 << 19).clamp(1 << 20, 1 << 50));

        // /nix/var has the Nix daemon's socket.
        let hidden = [self.host_workspace.as_path(), &self.data, Path::new("/nix/var")];
        let mut shown: Vec<&Path> = SYSTEM_DIRECTORIES.iter().map(Path::new).collect();
        for path in settings.read_only.iter().filter(|path| !hidden.iter().any(|hidden| path.starts_with(hidden))) {
            command.show("--ro-bind-try", path, path)?;
            shown.push(path);
        }
        for path in hidden.into_iter().filter(|hidden| shown.iter().any(|shown| hidden.starts_with(shown))) {
            // What the runner cannot reach, no sandbox can, and bubblewrap could not mount over it.
            if path.exists() {
                command.cover(path);
            }
        }

        command.mount("--bind", &volume.workspace, "/workspace");
        command.mount("--bind", &volume.home, SANDBOX_HOME);
        if is_installer {
            command.mount("--bind", PACKAGES, CACHE);
        } else {
            command.mount("--ro-bind", Path::new(PACKAGES).join(SETS), Path::new(CACHE).join(SETS));
        }
        // Node looks there last, so a project's own packages win.
        command.mount("--symlink", Path::new(SANDBOX_HOME).join(ENVIRONMENTS).join(NODE_MODULES), "/node_modules");
        if let Some(template) = &spec.template_dir {
            command.mount("--ro-bind-try", template, "/template");
        }
        command.pass("--seccomp", seccomp::filter()?);
        command.pass("--args", barrier);
        let mut command = command.worker("/workspace".as_ref(), &launch.directory.join("jobs"))?;
        command.args(["--proxy", PROXY]);
        Ok(command)
    }
}

#[async_trait]
impl Backend for Bubblewrap {
    fn check(&self, Spec { size, limits, .. }: &Spec) -> Result<()> {
        if (limits.memory_mb == 0 || limits.tasks == 0) && self.cgroups.unenforced().is_empty() {
            return Err(Error::invalid(format!(
                "Nothing can run in a {size} sandbox, which has no memory or no tasks. The owner can change sandboxes.sizes."
            )));
        }
        Ok(())
    }

    fn unenforced_limits(&self) -> Vec<String> {
        self.cgroups.unenforced()
    }

    fn volume(&self, _: &SandboxId, directory: &Path) -> Box<dyn Volume> {
        Box::new(Directories::of(directory))
    }

    async fn start(&self, launch: Launch<'_>) -> io::Result<Started> {
        usable_directory(&launch.directory.join("jobs"), 0o755)?;
        usable_directory(PACKAGES.as_ref(), 0o755)?;
        // Sandboxes can pass through it to a set of packages that they know, but cannot list it.
        usable_directory(&Path::new(PACKAGES).join(SETS), 0o311)?;
        let (barrier, hold) = io::pipe()?;
        let cgroup = self.cgroups.child(&format!("{}-{}", launch.name, launch.id));
        let (process, pipes) = Process::spawn(self.command(&launch, &cgroup, barrier)?)?;
        let confined = Confined { process, cgroup };
        if let Err(error) = confined.cgroup.confine(confined.process.pid, launch.spec.limits) {
            // It still waits at the barrier, and must never get past it without its limits.
            confined.stop().await;
            return Err(io::Error::other(format!("its limits cannot be set: {error}")));
        }
        drop(hold);
        Ok(pipes.lead_to(confined))
    }

    /// bubblewrap dies with its parent, so there is never one.
    async fn find(&self, _: &SandboxId) -> Option<Started> {
        None
    }
}

#[async_trait]
impl Instance for Confined {
    fn usage(&self) -> Usage {
        self.cgroup.usage()
    }

    fn grow(&self, limits: Limits) -> io::Result<()> {
        self.cgroup.limit(limits)
    }

    async fn stop(&self) -> String {
        let printed = self.process.stop().await;
        self.cgroup.remove_when_empty().await;
        printed
    }
}

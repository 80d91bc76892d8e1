//! Sandboxes on this host: a worker under bubblewrap, in a cgroup, with its files in local directories.

mod cgroup;
mod command;
mod launcher;
mod seccomp;
mod ssh_config;
mod storage;
pub mod task_budget;

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::OnceCell;

use super::process::{Process, usable_directory};
use super::{Backend, Capabilities, Instance, Launch, Started, Volume};
use crate::base::portable;
use crate::base::remove_tree::remove_tree;
use crate::base::system::SYSTEM_DIRECTORIES;
use crate::base::time::Time;
use crate::protocol::error::{Error, Result};
use crate::protocol::image::Image;
use crate::protocol::image::{ImageId, ImportImage};
use crate::protocol::names::SandboxId;
use crate::protocol::packages::{CACHE, SETS};
use crate::protocol::runner::SandboxSettings;
use crate::protocol::runner::{Limits, Spec, Usage};
use crate::protocol::stream::Stream;
use crate::runner::machine::{self, HOSTNAME, PROXY, SANDBOX_HOME, SETTINGS};
use crate::runner::role::Role;
use crate::runner::settings::SharedSettings;
use cgroup::Cgroup;
pub use cgroup::Cgroups;
pub use command::{BubblewrapCommand, is_unusable};
pub use launcher::launch;
use launcher::{Launcher, Launchers};
pub use storage::measure_directory;
use storage::{Images, Layers};
use storage::{LocalVolume, Part};

/// The cache of packages, in the runner's data directory.
const PACKAGES: &str = "packages";
/// The worker for images, also there. It is a copy, since the runner's user may be unable to reach the program's path.
const WORKER: &str = "worker";

pub struct Bubblewrap {
    cgroups: Cgroups,
    launchers: Arc<Launchers>,
    /// No sandbox may see it.
    host_workspace: PathBuf,
    /// The runner's data directory. It has all the other sandboxes, so no sandbox may see it either.
    data: PathBuf,
    layers: Arc<Layers>,
    images: Images,
    /// What starts the worker in an image.
    portable: OnceCell<Vec<String>>,
}

struct Confined {
    process: Process,
    cgroup: Cgroup,
}

impl Bubblewrap {
    /// `root` has a directory for each sandbox.
    pub fn new(
        cgroups: Cgroups,
        host_workspace: PathBuf,
        data: PathBuf,
        root: PathBuf,
        settings: SharedSettings,
    ) -> Self {
        cgroups.remove_empty();
        let layers = Layers::new(root, settings);
        Self {
            launchers: Launchers::new(cgroups.clone()),
            cgroups,
            host_workspace,
            data,
            images: Images::load(layers.clone()),
            layers,
            portable: OnceCell::new(),
        }
    }

    /// What a sandbox sees: a system, its own directories, and no network.
    async fn command(&self, launch: &Launch<'_>, cgroup: &Cgroup) -> io::Result<BubblewrapCommand> {
        let spec = launch.spec;
        let volume = self.local_volume(launch.directory);
        let parts = volume.parts(spec)?;
        let (mut command, program, for_jobs) = match &spec.image {
            None => (self.on_host_system(launch, &parts)?, None, Vec::new()),
            Some(image) => {
                let install = async || tokio::task::spawn_blocking(install_worker).await?;
                let program = self.portable.get_or_try_init(install).await?;
                let (command, for_jobs) = in_image(launch, image, &parts)?;
                (command, Some(program.as_slice()), for_jobs)
            }
        };
        command.args(["--unshare-net", "--unshare-uts", "--unshare-cgroup-try", "--disable-userns"]);
        command.args(["--hostname", HOSTNAME]);
        // The processors, and its own limits, by which runtimes size themselves. The rest of /sys tells of the host.
        command.mount("--ro-bind-try", "/sys/devices/system", "/sys/devices/system");
        for (group, target) in cgroup.mounts() {
            command.mount("--ro-bind-try", group, target);
        }
        // Files in memory count against the sandbox's limit, and no process can be killed to free them.
        command.shared_memory((spec.limits.memory_mb.saturating_mul(1 << 20) / 2).clamp(1 << 20, 1 << 50));
        if let Some(template) = &spec.template_dir {
            command.mount("--ro-bind-try", template, "/template");
        }
        command.pass("--add-seccomp-fd", seccomp::filter()?);
        let mut command = command.worker(program, "/workspace".as_ref(), &launch.directory.join("jobs"))?;
        command.args(["--proxy", PROXY]);
        if !volume.has_quota(spec)? {
            command.args(["--no-preallocation"]);
        }
        if !self.cgroups.has("memory") {
            command.args([format!("--max-memory-mb={}", spec.limits.memory_mb)]);
        }
        if !self.cgroups.has("pids") {
            command.args(task_budget::rlimit(spec.limits.tasks).map(|tasks| format!("--max-tasks={tasks}")));
        }
        command.args(for_jobs.iter().map(|variable| format!("--job-variable={variable}")));
        Ok(command)
    }

    fn on_host_system(&self, launch: &Launch<'_>, parts: &[Part]) -> io::Result<BubblewrapCommand> {
        let Launch { spec, settings, role, .. } = *launch;
        let is_installer = *role == Role::Installer;
        let (tmp, others) = parts.split_first().ok_or(io::ErrorKind::NotFound)?;
        let env = machine::for_sandbox(settings, spec, &self.host_workspace, is_installer);
        let mut command = BubblewrapCommand::new(&env)?;
        mount(&mut command, tmp);
        command.use_host_system(&tmp.upper)?;
        command.set_up_machine(&env, &machine::sandbox_files(&env), &machine::ssh_defaults(true))?;
        for (path, text) in machine::network_files() {
            command.replace_file(path.as_ref(), &text)?;
        }

        // /nix/var has the Nix daemon's socket. The sandboxes may lie outside the data directory, behind a link.
        let elsewhere = self.layers.root.read_link().ok();
        let hidden = [self.host_workspace.as_path(), &self.data, Path::new("/nix/var")];
        let hidden: Vec<&Path> = hidden.into_iter().chain(elsewhere.as_deref()).collect();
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

        for part in others {
            mount(&mut command, part);
        }
        if is_installer {
            command.mount("--bind", PACKAGES, CACHE);
        } else {
            command.mount("--ro-bind", Path::new(PACKAGES).join(SETS), Path::new(CACHE).join(SETS));
        }
        let (link, target) = machine::node_modules(SANDBOX_HOME);
        command.mount("--symlink", target, link);
        Ok(command)
    }

    fn local_volume(&self, directory: &Path) -> LocalVolume {
        LocalVolume { layers: self.layers.clone(), directory: directory.into() }
    }
}

/// Builds the command of a sandbox with an image, and the variables that only its jobs get.
///
/// The jobs can write anywhere in the root. So each mount point lies at the top, where they cannot move it, or on a
/// file system that is new at each start. The sandbox gets no cache of packages, since as root it could list that.
fn in_image(launch: &Launch<'_>, image: &Image, parts: &[Part]) -> io::Result<(BubblewrapCommand, Vec<String>)> {
    let Launch { spec, settings, .. } = *launch;
    let certificates = machine::certificates(settings);
    let (env, for_jobs) = machine::for_image(settings, spec, image, certificates.is_some());
    let mut command = BubblewrapCommand::new(&env)?;
    for part in parts {
        mount(&mut command, part);
    }
    command.args(["--proc", "/proc", "--dev", "/dev"]);
    command.cover("/sys".as_ref());
    let run_bytes = (spec.limits.memory_mb.saturating_mul(1 << 20) / 8).clamp(1 << 20, 64 << 20);
    command.args(["--size", &run_bytes.to_string(), "--tmpfs", "/run", "--perms", "1777", "--dir", "/run/lock"]);
    if spec.template_dir.is_some() {
        // It is a mount point even while the template's directory is missing.
        command.args(["--size", "4096", "--tmpfs", "/template"]);
    }
    command.mount("--ro-bind", WORKER, portable::DIRECTORY);
    command.add_settings(&machine::image_files())?;
    if let Some(file) = certificates {
        command.mount("--ro-bind", file, Path::new(SETTINGS).join(machine::CERTIFICATES));
    }
    command.become_root(&[]);
    command.pass("--add-seccomp-fd", seccomp::ignore_changes_of_owner()?);
    Ok((command, for_jobs))
}

/// Returns the command line that starts it in a sandbox.
fn install_worker() -> io::Result<Vec<String>> {
    remove_tree(WORKER.as_ref())?;
    std::fs::create_dir(WORKER)?;
    for (name, mut source) in portable::files()? {
        let mut target = File::options().write(true).create_new(true).mode(0o555).open(Path::new(WORKER).join(name))?;
        io::copy(&mut source, &mut target)?;
    }
    portable::command()
}

fn mount(command: &mut BubblewrapCommand, part: &Part) {
    if part.lower.is_empty() {
        command.mount("--bind", &part.upper, part.target);
    } else {
        command.overlay(&part.lower, &part.upper, &part.work(), part.target);
    }
}

#[async_trait]
impl Backend for Bubblewrap {
    fn capabilities(&self) -> Capabilities {
        Capabilities::LOCAL
    }

    fn check(&self, Spec { size, limits, .. }: &Spec) -> Result<()> {
        if limits.memory_mb == 0 || limits.tasks == 0 {
            return Err(Error::invalid(format!(
                "Nothing can run in a {size} sandbox, which has no memory or no tasks. The owner can change sandboxes.sizes."
            )));
        }
        Ok(())
    }

    fn unenforced_limits(&self) -> Vec<String> {
        let limits =
            [("cpu", self.cgroups.has("cpu")), ("tasks", self.cgroups.has("pids") || task_budget::is_enforceable())];
        limits.into_iter().filter(|(_, is_enforced)| !is_enforced).map(|(name, _)| name.into()).collect()
    }

    fn progress(&self, _: &SandboxId, spec: &Spec) -> Option<String> {
        self.images.progress(spec.image.as_ref()?)
    }

    async fn copies_images(&self) -> bool {
        self.layers.has_overlays().await.is_ok_and(|has_overlays| !has_overlays)
    }

    fn volume(&self, _: &SandboxId, directory: &Path) -> Box<dyn Volume> {
        Box::new(self.local_volume(directory))
    }

    async fn start(&self, launch: Launch<'_>) -> io::Result<Started> {
        usable_directory(&launch.directory.join("jobs"), 0o755)?;
        usable_directory(PACKAGES.as_ref(), 0o755)?;
        // Sandboxes can pass through it to a set of packages that they know, but cannot list it.
        usable_directory(&Path::new(PACKAGES).join(SETS), 0o311)?;
        let mut launcher = self.launchers.take().await?;
        let launched = async {
            let limited = launcher.cgroup.limit(launch.spec.limits);
            limited.map_err(|error| io::Error::other(format!("its limits cannot be set: {error}")))?;
            let command = self.command(&launch, &launcher.cgroup).await?;
            launcher.launch(command).await
        };
        if let Err(error) = launched.await {
            launcher.discard().await;
            return Err(error);
        }
        let Launcher { process, pipes, cgroup } = launcher;
        tracing::debug!("sandbox {} ({}) is process {}", launch.role.name(), launch.id, process.pid);
        Ok(pipes.lead_to(Confined { process, cgroup }))
    }

    fn recover(&self) {
        self.layers.copy_stacks();
        self.layers.collect_later();
    }

    async fn orphans(&self) -> Result<Vec<PathBuf>> {
        self.layers.orphans().await
    }

    fn find_image(&self, name: &str, now: Time) -> Option<Image> {
        self.images.find(name, now)
    }

    async fn import_image(&self, request: ImportImage, settings: &SandboxSettings, stream: Stream) {
        self.images.import(request, settings, stream).await;
    }

    fn cancel_imports(&self) {
        self.images.cancel_imports();
    }

    fn tidy_images(&self, in_use: &dyn Fn() -> Vec<ImageId>, settings: &SandboxSettings, now: Time) {
        self.images.tidy(in_use, settings, now);
    }
}

#[async_trait]
impl Instance for Confined {
    fn usage(&self) -> Usage {
        self.cgroup.usage()
    }

    fn grow(&self, limits: Limits) -> io::Result<()> {
        if !self.cgroup.can_grow() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        self.cgroup.limit(limits)
    }

    async fn stop(&self) -> String {
        let printed = self.process.stop().await;
        self.cgroup.remove_when_empty().await;
        printed
    }
}

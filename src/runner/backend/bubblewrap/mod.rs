//! Workspaces on this host: a worker under bubblewrap, in a cgroup, with its files in local directories.

mod cgroup;
mod command;
mod launch;
mod launcher;
mod netlink;
mod network;
mod seccomp;
mod ssh_config;
mod storage;
mod task_budget;
mod view;

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::process::{Process, usable_directory};
use super::{Backend, Capabilities, Instance, Launch, Shortfalls, Started, Volume};
use crate::base::portable;
use crate::base::remove_tree::remove_tree;
use crate::base::time::Time;
use crate::protocol::error::{Error, Result};
use crate::protocol::image::{Image, ImageId, ImportImage};
use crate::protocol::names::SandboxId;
use crate::protocol::packages::SETS;
use crate::protocol::runner::{Limits, SandboxSettings, Spec, Usage};
use crate::protocol::stream::Stream;
use crate::runner::machine::{Exit, HOSTNAME, PROXY};
use crate::runner::role::Role;
use crate::runner::settings::SharedSettings;
use crate::runner::user_range::UserRange;
use cgroup::Cgroup;
pub use cgroup::Cgroups;
use command::BubblewrapCommand;
pub use command::is_unusable;
use launch::Namespaces;
pub use launch::launch;
use launcher::{Launcher, Launchers};
pub use storage::measure_directory;
use storage::{Images, Layers, LocalVolume, Part};
pub use view::Places;
use view::{IMAGE_RUN, PACKAGES, WORKER};

pub struct Bubblewrap {
    cgroups: Cgroups,
    launchers: Arc<Launchers>,
    places: Places,
    layers: Arc<Layers>,
    images: Images,
    /// What starts the worker in an image.
    portable: OnceCell<Vec<String>>,
    /// Why the last workspace with a network of its own got only the proxy, if it did.
    proxy_only: Mutex<Option<String>>,
}

struct Confined {
    process: Process,
    cgroup: Cgroup,
    exit: Exit,
}

impl Bubblewrap {
    pub fn new(cgroups: Cgroups, users: UserRange, places: Places, settings: SharedSettings) -> Self {
        cgroups.remove_empty();
        let layers = Layers::new(places.sandboxes.clone(), users.clone(), settings);
        Self {
            launchers: Launchers::new(cgroups.clone(), users),
            cgroups,
            places,
            images: Images::load(layers.clone()),
            layers,
            portable: OnceCell::new(),
            proxy_only: Mutex::default(),
        }
    }

    /// Returns a launcher, and how the workspace's connections will leave.
    async fn launcher(&self, launch: &Launch<'_>) -> io::Result<(Launcher, Exit)> {
        let launcher = match launch.role {
            Role::Host if launch.settings.host.shares_network => {
                return Ok((self.launchers.unlimited(Namespaces::None).await?, Exit::Machine));
            }
            Role::Host => self.launchers.unlimited(Namespaces::Network).await?,
            _ if launch.spec.image.is_some() && self.layers.users.namespace().is_some() => {
                self.launchers.take(Namespaces::NetworkAndUsers).await?
            }
            _ => self.launchers.take(Namespaces::Network).await?,
        };
        self.proxy_only.lock().clone_from(&launcher.proxy_only);
        let exit = if launcher.proxy_only.is_some() { Exit::Proxy } else { Exit::Direct };
        Ok((launcher, exit))
    }

    /// Limits the launcher, and has it start the worker.
    async fn launch(&self, launch: &Launch<'_>, launcher: &mut Launcher, exit: Exit) -> io::Result<()> {
        let Launch { spec, role, directory, .. } = *launch;
        // The host workspace has the limits of the whole runner.
        let limits = (*role != Role::Host).then_some(spec.limits);
        let limited = limits.map_or(Ok(()), |limits| launcher.cgroup.limit(limits));
        limited.map_err(|error| io::Error::other(format!("its limits cannot be set: {error}")))?;
        let max_tasks = match limits {
            Some(_) if self.cgroups.has("pids") => None,
            _ => task_budget::rlimit(limits.map_or(u64::MAX, |limits| limits.tasks)).filter(|&tasks| tasks < u64::MAX),
        };
        let has_users = launcher.namespaces.has_users();

        let parts = self.parts(launch)?;
        let (mut command, program, for_jobs) = match &spec.image {
            None => (view::on_host_system(launch, &self.places, &parts, exit)?, None, Vec::new()),
            Some(image) => {
                let install = async || tokio::task::spawn_blocking(install_worker).await?;
                let program = self.portable.get_or_try_init(install).await?;
                let (command, for_jobs) = view::in_image(launch, image, &parts, exit, has_users)?;
                (command, Some(program.as_slice()), for_jobs)
            }
        };
        give_network(&mut command, launcher, exit);
        confine(&mut command, launcher, limits)?;
        if let Some(template) = &spec.template_dir {
            command.mount("--ro-bind-try", template, "/template");
        }

        let root = if *role == Role::Host { &self.places.workspace } else { Path::new("/workspace") };
        let mut command = command.worker(program, root, &directory.join("jobs"))?;
        command.args((exit != Exit::Machine).then(|| format!("--proxy={PROXY}")));
        command.args((exit == Exit::Direct).then_some("--intercept"));
        command.args(spec.image.as_ref().map(|_| format!("--image-run={IMAGE_RUN}")));
        command.args(has_users.then_some("--has-users"));
        command.args((!self.local_volume(directory).has_quota(spec)?).then_some("--no-preallocation"));
        let unlimited_memory = limits.filter(|_| !self.cgroups.has("memory"));
        command.args(unlimited_memory.map(|limits| format!("--max-memory-mb={}", limits.memory_mb)));
        command.args(max_tasks.map(|tasks| format!("--max-tasks={tasks}")));
        command.args(for_jobs.iter().map(|variable| format!("--job-variable={variable}")));
        launcher.launch(command, max_tasks).await
    }

    /// The host workspace has no volume, so its only part is `/tmp`.
    fn parts(&self, launch: &Launch<'_>) -> io::Result<Vec<Part>> {
        if *launch.role != Role::Host {
            return self.local_volume(launch.directory).parts(launch.spec);
        }
        let upper = launch.directory.join("tmp");
        usable_directory(&upper, 0o755)?;
        Ok(vec![Part { target: "/tmp", upper, lower: Vec::new() }])
    }

    fn local_volume(&self, directory: &Path) -> LocalVolume {
        LocalVolume { layers: self.layers.clone(), directory: directory.into() }
    }
}

fn give_network(command: &mut BubblewrapCommand, launcher: &Launcher, exit: Exit) {
    if exit == Exit::Machine {
        return;
    }
    command.args(["--unshare-uts", "--hostname", HOSTNAME]);
    command.args((launcher.namespaces == Namespaces::None).then_some("--unshare-net"));
    if exit == Exit::Direct {
        command.args(["--setenv", "LISTEN_FDS", "2"]);
    }
}

/// A workspace without `limits` of its own sees the whole machine's, and may make namespaces.
fn confine(command: &mut BubblewrapCommand, launcher: &Launcher, limits: Option<Limits>) -> io::Result<()> {
    command.pass("--add-seccomp-fd", seccomp::filter(limits.is_none())?);
    let Some(limits) = limits else {
        command.mount("--ro-bind-try", "/sys", "/sys");
        return Ok(());
    };
    let has_users = launcher.namespaces.has_users();
    command.args(["--unshare-cgroup-try", if has_users { "--assert-userns-disabled" } else { "--disable-userns" }]);
    // The processors, and its own limits, by which runtimes size themselves. The rest of /sys tells of the host.
    command.mount("--ro-bind-try", "/sys/devices/system", "/sys/devices/system");
    for (group, target) in launcher.cgroup.mounts() {
        command.mount("--ro-bind-try", group, target);
    }
    // Files in memory count against the sandbox's limit, and no process can be killed to free them.
    command.shared_memory((limits.memory_mb.saturating_mul(1 << 20) / 2).clamp(1 << 20, 1 << 50));
    Ok(())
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
        let (mut launcher, exit) = self.launcher(&launch).await?;
        if let Err(error) = self.launch(&launch, &mut launcher, exit).await {
            launcher.discard().await;
            return Err(error);
        }
        let Launcher { process, pipes, cgroup, .. } = launcher;
        tracing::debug!("{} ({}) is process {}", launch.role.label(), launch.id, process.pid);
        Ok(pipes.lead_to(Confined { process, cgroup, exit }))
    }

    fn shortfalls(&self) -> Shortfalls {
        Shortfalls { one_user: self.layers.users.problem(), proxy_only: self.proxy_only.lock().clone() }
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

    fn exit(&self) -> Exit {
        self.exit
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

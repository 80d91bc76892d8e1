//! The host workspace.

mod floor;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::process::Command;

use super::backend::Started;
use super::backend::bubblewrap::{self, BubblewrapCommand, task_budget};
use super::backend::process::{Process, usable_directory};
use super::git::GitServers;
use super::machine::{self, SETTINGS, Variables};
use super::outbound::{self, Routes};
use super::settings::SharedSettings;
use super::supervisor::{Lease, Supervisor};
use crate::base::fs::{reachable_directory, replace_file};
use crate::protocol::error::Result;
use crate::protocol::request::Request;
use crate::protocol::runner::Settings;
use crate::protocol::worker::{CountTasks, KillAll, Reason, TaskCount};
use floor::Place;
use parking_lot::Mutex;

const OWN: &str = "host";
const JOBS: &str = "host/jobs";
const TMP: &str = "host/tmp";
/// The files of settings, where no bubblewrap supplies them.
const ETC: &str = "host/etc";

pub struct Host {
    pub workspace: PathBuf,
    confinement: Confinement,
    places: Vec<Arc<Place>>,
    settings: SharedSettings,
    /// The settings with which the worker was last started.
    used_settings: Mutex<Arc<Settings>>,
    supervisor: Supervisor,
    git: GitServers,
}

/// What keeps the host workspace's jobs in bounds.
pub enum Confinement {
    /// `source` is the workspace as the runner sees it.
    Bubblewrap {
        source: PathBuf,
    },
    /// The runner's own systemd unit, which also gives it private temporary directories.
    Unit,
    None,
}

impl Host {
    pub fn new(workspace: PathBuf, confinement: Confinement, settings: SharedSettings, git: GitServers) -> Self {
        let writable: Vec<PathBuf> = match &confinement {
            Confinement::Bubblewrap { source } => vec![source.clone(), OWN.into()],
            Confinement::Unit => vec![workspace.clone(), OWN.into(), "/tmp".into(), "/var/tmp".into()],
            Confinement::None => vec![workspace.clone(), OWN.into()],
        };
        Self {
            workspace,
            confinement,
            places: writable.into_iter().map(|directory| Arc::new(Place::new(directory))).collect(),
            settings,
            used_settings: Mutex::default(),
            supervisor: Supervisor::default(),
            git,
        }
    }

    pub fn is_isolated(&self) -> bool {
        matches!(self.confinement, Confinement::Bubblewrap { .. })
    }

    /// Whether a worker that was started now would see something else than the running one does.
    pub fn is_outdated(&self) -> bool {
        let (Some(_), Ok(current)) = (self.supervisor.worker(), self.settings.get()) else { return false };
        let used = self.used_settings.lock();
        let environment = |settings| self.environment(settings, SETTINGS.as_ref());
        environment(&used) != environment(&current) || used.read_only != current.read_only
    }

    pub async fn lease(&self) -> Result<Lease> {
        match self.supervisor.worker() {
            Some(worker) => Ok(Lease { worker, _user: None }),
            None => Box::pin(self.start()).await,
        }
    }

    /// Kills every job, for the owner's Pause.
    pub async fn kill_jobs(&self) -> Result<()> {
        // If the worker has died, a new one ends the processes that it left.
        let request = KillAll { reason: Reason::Owner, is_final: false };
        self.lease().await?.worker.exchange(request.encode()?, false).await.map(drop)
    }

    /// Begins the measures that are due. Returns the most bytes that one of its disks has lost since the last call.
    pub fn watch_disk(&self) -> u64 {
        let (Some(worker), Ok(settings)) = (self.supervisor.worker(), self.settings.get()) else { return 0 };
        let mut lost = 0;
        for place in &self.places {
            lost = lost.max(place.look_at_disk(&settings.sandboxes));
            if place.claim_walk() {
                let place = place.clone();
                let worker = worker.clone();
                tokio::spawn(async move { place.check(&worker).await });
            }
        }
        lost
    }

    /// Starts no worker to find out.
    pub async fn tasks(&self) -> Option<TaskCount> {
        self.supervisor.worker()?.ask(&CountTasks).await.ok()
    }

    pub async fn shut_down(&self) {
        self.supervisor.control().await.stop(None).await;
    }

    async fn start(&self) -> Result<Lease> {
        let settings = self.settings.get()?;
        let mut control = self.supervisor.control().await;
        if let Some(worker) = self.supervisor.worker() {
            return Ok(Lease { worker, _user: None });
        }
        let started = control.start("the host workspace", async { self.launch(&settings) }).await;
        drop(control);
        match started {
            Ok(worker) => {
                tracing::info!("started the host workspace");
                *self.used_settings.lock() = settings;
                tokio::spawn(outbound::serve(worker.clone(), Routes { git: self.git.clone(), sandbox: None }));
                Ok(Lease { worker, _user: None })
            }
            Err(error) if self.is_isolated() && bubblewrap::is_unusable().await => Err(error.suffix(
                "\nIsolation needs bubblewrap and unprivileged user namespaces. \
                 On Ubuntu 24.04 and later, give bwrap an AppArmor profile; in a container, allow namespaces. \
                 To run anyway, with the agent unconfined: --no-isolation",
            )),
            Err(error) => Err(error),
        }
    }

    fn environment(&self, settings: &Settings, files: &Path) -> Variables {
        machine::for_host(settings, &self.workspace, files, self.is_isolated())
    }

    fn launch(&self, settings: &Settings) -> io::Result<Started> {
        usable_directory(Path::new(JOBS), 0o755)?;
        let mut command = match &self.confinement {
            Confinement::Unit | Confinement::None => {
                let files = reachable_directory(Path::new("."))?.join(ETC);
                let env = self.environment(settings, &files);
                // A full disk must not stop the command that would clean it up.
                if let Err(error) = save(&files, &machine::host_files(&env)) {
                    tracing::warn!("the host workspace lacks git's defaults, which cannot be saved: {error}");
                }
                let mut command = Command::new("/proc/self/exe");
                command.arg0("mcp-sandbox").arg("worker").arg(&self.workspace).current_dir(JOBS).env_clear().envs(env);
                command
            }
            // The system read-only, the workspace writable, and the host's network.
            Confinement::Bubblewrap { source } => {
                usable_directory(Path::new(TMP), 0o755)?;
                let env = self.environment(settings, SETTINGS.as_ref());
                let mut command = BubblewrapCommand::new(&env)?;
                command.mount("--bind", TMP, "/tmp");
                command.use_host_system(TMP.as_ref())?;
                command.set_up_machine(&env, &machine::host_files(&env), &machine::ssh_defaults(false))?;
                command.mount("--ro-bind-try", "/sys", "/sys");
                for path in &settings.read_only {
                    command.show("--ro-bind-try", path, path)?;
                }
                command.show("--bind", source, &self.workspace)?;
                command.worker(None, &self.workspace, JOBS.as_ref())?.into_command()?
            }
        };
        // The filter would also take sudo from an agent that the owner has left unconfined.
        if !matches!(self.confinement, Confinement::None) {
            command.arg("--no-preallocation");
        }
        if let Some(tasks) = task_budget::rlimit(u64::MAX).filter(|&tasks| self.is_isolated() && tasks < u64::MAX) {
            command.arg(format!("--max-tasks={tasks}"));
        }
        Process::spawn(command).map(|(process, pipes)| pipes.lead_to(process))
    }
}

fn save(directory: &Path, files: &[(&str, String)]) -> io::Result<()> {
    usable_directory(directory, 0o755)?;
    files.iter().try_for_each(|(name, text)| replace_file(&directory.join(name), text.as_bytes()))
}

//! One sandbox: when it starts, stops and is deleted. Each decision takes the time as an argument.
//!
//! | From | To | When |
//! |---|---|---|
//! | Stopped | Starting | A request needs it to run |
//! | Starting | Running | Its worker answers |
//! | Starting | Stopped | The start fails, and leaves no instance |
//! | Running | Starting | A request finds that its worker is lost |
//! | Running | Stopped | A stop, idleness, the disk or a snapshot ends it |
//! | Stopped | Borrowed | A request reads what is stored |
//! | Borrowed | Stopped | A few seconds pass without a request |
//! | Borrowed | Running | A request needs it to run. The same worker goes on |
//! | Stopped | Running | A new runner adopts the instance of an earlier one |
//! | Any | Deleted | See [`Cause`] |
//!
//! A new sandbox goes through the same phases, and is also pending until it is committed.
//!
//! Every change of phase is in this file, and the files beside it decide when one is due. A change holds the supervisor's
//! control, except an adoption, which comes before any request.

mod disk;
mod report;
mod rights;
mod snapshots;
mod sweep;
mod update;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::activity::Sample;
use super::disk_use::DiskUse;
use super::floor::Place;
use super::record;
use super::removal::Removal;
use super::shared::Shared;
use super::visitors::Visitors;
use crate::base::time::{self, Time};
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::git::GiveRepositories;
use crate::protocol::names::SandboxId;
use crate::protocol::runner::{Ended, Settings, Spec};
use crate::protocol::worker::{Access, Reason, WhenStopped};
use crate::runner::backend::{Backend, Capabilities, Launch, Started, Volume, VolumeInfo, unconfined};
use crate::runner::egress::{Egress, Traffic};
use crate::runner::meter::Meter;
use crate::runner::outbound::{self, Routes};
use crate::runner::role::Role;
use crate::runner::supervisor::{Control, Lease, Supervisor, Worker};
use crate::runner::users::Users;

/// The host workspace's jobs and `/tmp`, in the data directory. They stay there if the sandboxes get a disk of their own.
const HOST_DIRECTORY: &str = "host";
/// How long the repeat of a stop waits for a sandbox that is busy.
const BUSY_TIME: Duration = Duration::from_secs(1);

pub struct Sandbox {
    pub id: SandboxId,
    pub role: Role,
    /// When this runner made or found it. That orders the sandboxes which were last used in the same second.
    pub known_since: Instant,
    /// A broken sandbox has the cause of its fault in place of a spec.
    spec: std::result::Result<watch::Sender<Spec>, String>,
    pub backend: Arc<dyn Backend>,
    shared: Arc<Shared>,
    supervisor: Supervisor,
    status: Mutex<Status>,
    /// The requests under way that count as use.
    users: Users,
    /// The other requests under way, such as the console's. They keep a borrowed worker from stopping, but not an idle sandbox.
    watchers: Users,
    traffic: Arc<Traffic>,
    disk_use: DiskUse,
    /// The directories that it has in place of a volume.
    places: Vec<Arc<Place>>,
}

struct Status {
    phase: Phase,
    /// The sandbox is being created, and is deleted unless that is completed.
    pending: bool,
    last_use: Time,
    /// The last use as the record has it.
    saved_use: Time,
    /// When a stop last ended its processes.
    last_run_ended: Time,
    sample: Sample,
    reported_task_limit_hits: u64,
    visitors: Visitors,
    /// The settings with which its worker was last started.
    started_with: Arc<Settings>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Stopped,
    /// Stopped, with a worker that only serves what is stored.
    Borrowed,
    Starting,
    /// If its worker is lost, the next request starts another.
    Running {
        since: Time,
    },
    Deleted,
}

/// Why a sandbox is deleted.
#[derive(Clone, Copy)]
pub enum Cause {
    Requested,
    NotCommitted,
    /// The sandbox has passed the owner's `max_age_days`.
    Unused,
    OldThrowaway,
    TooManyThrowaways,
}

/// What a snapshot, a restore or a fork has cost.
#[derive(Default)]
pub struct Outcome {
    pub ended: Ended,
    pub was_copied: bool,
}

impl Sandbox {
    pub fn new(
        shared: &Arc<Shared>,
        id: SandboxId,
        role: Role,
        spec: std::result::Result<Spec, String>,
        last_use: Time,
    ) -> Self {
        let status = Status {
            phase: Phase::Stopped,
            pending: false,
            last_use,
            saved_use: last_use,
            last_run_ended: 0,
            sample: Sample::default(),
            reported_task_limit_hits: 0,
            visitors: Visitors::default(),
            started_with: Arc::default(),
        };
        let has_volume = role != Role::Host || shared.host.pod.is_some();
        let places = if has_volume { Vec::new() } else { vec![shared.host.source.clone(), HOST_DIRECTORY.into()] };
        Self {
            id,
            backend: match &spec {
                Ok(spec) => shared.backend_for(spec),
                Err(_) => shared.backend_of(&shared.root.join(role.name())),
            },
            role,
            known_since: Instant::now(),
            spec: spec.map(watch::Sender::new),
            shared: shared.clone(),
            supervisor: Supervisor::default(),
            status: Mutex::new(status),
            users: Users::default(),
            watchers: Users::default(),
            traffic: Arc::default(),
            disk_use: DiskUse::default(),
            places: places.into_iter().map(|directory| Arc::new(Place::new(directory))).collect(),
        }
    }

    pub fn pending(self) -> Self {
        self.status.lock().pending = true;
        self.disk_use.start_from(Meter::empty(self.shared.look_at_disk(), self.disk_limit()));
        self
    }

    pub fn is_pending(&self) -> bool {
        self.status.lock().pending
    }

    pub fn is_deleted(&self) -> bool {
        self.phase() == Phase::Deleted
    }

    pub fn is_throwaway(&self) -> bool {
        self.spec.as_ref().is_ok_and(|spec| spec.borrow().throwaway)
    }

    /// A broken sandbox has none.
    pub fn spec(&self) -> Option<Spec> {
        Some(self.spec.as_ref().ok()?.borrow().clone())
    }

    pub fn last_use(&self) -> Time {
        self.status.lock().last_use
    }

    /// What it is waiting for, while it cannot start.
    pub fn progress(&self) -> Option<String> {
        self.backend.progress(&self.id, &self.spec.as_ref().ok()?.borrow())
    }

    /// Whether it cannot start yet, for the reason that [`Self::progress`] gives.
    pub fn is_waiting(&self) -> bool {
        self.progress().is_some()
    }

    /// Whether it has an instance that runs, and no connection to that.
    pub fn is_cut_off(&self) -> bool {
        self.capabilities().outlives_runner && self.is_running() && self.supervisor.worker().is_none()
    }

    /// Returns a worker for one request, which is started if need be and if `access` allows it.
    pub async fn lease(&self, access: Access, now: Time) -> Result<Lease> {
        let spec = self.spec_unless_broken()?;
        let user = if access.is_use { self.users.enter() } else { self.watchers.enter() };
        let mut control = self.supervisor.control().await;
        let before = self.phase();
        let after = self.phase_to_serve(access, now)?;
        if access.is_use {
            self.status.lock().last_use = now;
        }
        let worker = match self.supervisor.worker() {
            Some(worker) => worker,
            None => {
                // A sandbox with a borrowed worker counts as stopped, even while that worker starts.
                self.set_phase(if after == Phase::Borrowed { Phase::Stopped } else { Phase::Starting });
                let started = Box::pin(self.start_worker(&mut control, spec, now)).await;
                started.inspect_err(|_| self.set_phase(self.phase_after_failed_start(before, now)))?
            }
        };
        if after != before && after != Phase::Borrowed {
            let why = if self.is_pending() { "it is new" } else { "a call needs it" };
            tracing::info!("started {}: {why}", self.role.label());
        }
        self.set_phase(after);
        Ok(Lease { worker, _user: Some(user) })
    }

    /// The phase in which the sandbox serves a request with this access.
    fn phase_to_serve(&self, access: Access, now: Time) -> Result<Phase> {
        match (self.phase(), access.when_stopped) {
            (Phase::Deleted, _) => Err(self.deleted()),
            (running @ Phase::Running { .. }, _) => Ok(running),
            (_, WhenStopped::Start) => Ok(Phase::Running { since: now }),
            (_, WhenStopped::Borrow) => Ok(Phase::Borrowed),
            (_, WhenStopped::Refuse) => Err(Error::unavailable(format!(
                "The sandbox {} is stopped, which ended its processes. Any command starts it again.",
                self.name()
            ))),
        }
    }

    /// An instance may be running although no connection to it could be made.
    fn phase_after_failed_start(&self, before: Phase, now: Time) -> Phase {
        if !self.backend.is_left_running(&self.directory()) {
            return Phase::Stopped;
        }
        match before {
            Phase::Running { .. } => before,
            _ => Phase::Running { since: now },
        }
    }

    /// Takes over an instance that an earlier runner started.
    pub fn adopt(&self, now: Time) {
        if self.spec.is_ok() && self.backend.is_left_running(&self.directory()) {
            tracing::info!("found sandbox {} still running", self.name());
            self.status.lock().last_use = now;
            self.set_phase(Phase::Running { since: now });
        }
    }

    /// Completes the creation. From here on, the sandbox outlasts a crash.
    pub async fn commit(&self) -> Result<()> {
        let _control = self.control_unless_deleted().await?;
        let directory = self.directory();
        save(move || record::commit(&directory)).await?;
        self.status.lock().pending = false;
        Ok(())
    }

    /// Stops the sandbox. There is no reason if the runner itself is ending.
    pub async fn stop(&self, reason: Option<Reason>) -> Result<()> {
        if reason.is_some() {
            self.cancel_slow_start().await;
        }
        let mut control = match reason {
            Some(Reason::Stopped) => self.supervisor.control().await,
            _ => self.supervisor.urgent_control().await,
        };
        self.stop_with(&mut control, reason).await
    }

    /// Repeats a stop that could not reach the cluster. It does nothing while the sandbox is busy.
    pub async fn finish_stop(&self) -> Result<()> {
        let Ok(_control) = tokio::time::timeout(BUSY_TIME, self.supervisor.control()).await else { return Ok(()) };
        if self.phase() == Phase::Stopped { self.backend.end(&self.id, &self.directory()).await } else { Ok(()) }
    }

    async fn control_unless_deleted(&self) -> Result<Control<'_>> {
        let control = self.supervisor.control().await;
        if self.is_deleted() {
            return Err(self.deleted());
        }
        Ok(control)
    }

    /// Such a start holds the control, which a stop or a deletion needs.
    async fn cancel_slow_start(&self) {
        if self.is_waiting() {
            // The stop that follows tries again, and reports a failure.
            let _ = self.backend.end(&self.id, &self.directory()).await;
        }
    }

    /// Returns once the name is free again. Await [`Removal::finish`] for its files.
    pub async fn delete(&self, cause: Cause) -> Result<Removal> {
        self.cancel_slow_start().await;
        self.delete_with(&mut self.supervisor.urgent_control().await, cause).await
    }

    /// Whether it is stopped, and no request is using it.
    pub fn is_at_rest(&self) -> bool {
        self.spec.is_ok()
            && !self.is_pending()
            && matches!(self.phase(), Phase::Stopped | Phase::Borrowed)
            && self.users.is_empty()
    }

    /// Deletes it only if it is at rest, and has not been used after `last_use`.
    pub async fn delete_if_unused(&self, last_use: Time, cause: Cause) -> Option<Removal> {
        let mut control = self.supervisor.control().await;
        if !self.is_at_rest() || self.last_use() > last_use {
            return None;
        }
        // It fails only for a sandbox that is deleted already, and that is not at rest.
        self.delete_with(&mut control, cause).await.ok()
    }

    /// Prepares the volume, and has the backend start an instance on it.
    async fn start_instance(&self, spec: &watch::Sender<Spec>) -> io::Result<Started> {
        let spec = &spec.borrow().clone();
        let settings = self.shared.settings.get().map_err(io::Error::other)?;
        if self.has_volume() {
            let may_be_new = !self.has_record();
            self.disk_use.while_moving(self.volume().prepare(spec, may_be_new)).await.map_err(io::Error::other)?;
        }
        self.status.lock().started_with = settings.clone();
        let launch = Launch {
            id: &self.id,
            role: &self.role,
            directory: &self.directory(),
            spec,
            settings: &settings,
            can_wait: self.is_pending() && !spec.throwaway,
        };
        if self.is_unconfined() {
            return unconfined::start(&launch, &self.shared.host.path);
        }
        self.backend.start(launch).await
    }

    /// Starts an instance, connects to its worker, and serves that worker's outgoing connections.
    async fn start_worker(
        &self,
        control: &mut Control<'_>,
        spec: &watch::Sender<Spec>,
        now: Time,
    ) -> Result<Arc<Worker>> {
        let worker = control.start(&self.role.label(), self.start_instance(spec)).await?;
        let repositories = spec.borrow().repositories.clone();
        if !repositories.is_empty()
            && let Err(error) = worker.ask(&GiveRepositories(repositories)).await
        {
            control.stop(None).await;
            return Err(error);
        }
        let mut status = self.status.lock();
        status.sample = Sample { time: now, network_bytes: self.traffic.bytes(), ..Sample::default() };
        status.reported_task_limit_hits = 0;
        // Otherwise this may be an earlier runner's instance, which has processes already.
        if !self.capabilities().outlives_runner {
            status.visitors = Visitors::none();
        }
        tokio::spawn(outbound::serve(worker.clone(), self.routes(spec.subscribe())));
        Ok(worker)
    }

    fn routes(&self, spec: watch::Receiver<Spec>) -> Routes {
        let Shared { settings, egress, git, installer, peers, .. } = &*self.shared;
        let (id, role) = (self.id.clone(), self.role.clone());
        let workspace = (id.clone(), role.clone(), spec.clone());
        let egress = Egress::new(workspace, settings.clone(), peers.get().cloned(), egress, self.traffic.clone());
        Routes { id, role, spec, egress, git: git.clone(), installer: installer.clone() }
    }

    async fn stop_with(&self, control: &mut Control<'_>, reason: Option<Reason>) -> Result<()> {
        let phase = self.phase();
        if phase == Phase::Deleted {
            return Ok(());
        }
        if let Some(reason @ (Reason::Idle | Reason::Stopped)) = reason {
            control.terminate_jobs(reason).await;
        }
        control.stop(reason).await;
        self.set_phase(Phase::Stopped);
        self.save_last_use();
        if !matches!(phase, Phase::Stopped | Phase::Borrowed) {
            self.status.lock().last_run_ended = time::now();
            let why = match reason {
                Some(Reason::Idle) => "it was idle",
                Some(Reason::Owner) => "the owner stopped it",
                Some(Reason::Disk) => "it took too much disk",
                Some(_) => "a client asked for that",
                None => "the runner is ending",
            };
            tracing::info!("stopped {}: {why}", self.role.label());
        }
        self.backend.end(&self.id, &self.directory()).await
    }

    /// Stops it where a failure cannot be reported to a caller.
    async fn stop_or_log(&self, control: &mut Control<'_>, reason: Reason) {
        if let Err(error) = self.stop_with(control, Some(reason)).await {
            tracing::warn!("sandbox {}: {error}", self.name());
        }
    }

    async fn delete_with(&self, control: &mut Control<'_>, cause: Cause) -> Result<Removal> {
        if self.is_deleted() {
            return Err(self.deleted());
        }
        control.stop(Some(Reason::Stopped)).await;
        self.set_phase(Phase::Deleted);
        let why = match cause {
            Cause::Requested => "that was asked for, and the audit trail says by whom",
            Cause::NotCommitted => "its creation was not completed",
            Cause::Unused => "it was not used for sandboxes.max_age_days",
            Cause::OldThrowaway => "it was a throw-away one, and not used for a day",
            Cause::TooManyThrowaways => "it was the oldest of its client's throw-away ones",
        };
        tracing::info!("deleted sandbox {}: {why}", self.name());
        let counter = (!self.is_throwaway()).then(|| self.shared.deletions.clone());
        Ok(Removal::start(&*self.backend, &self.id, &self.directory(), counter))
    }

    /// The installer and the host workspace never have one, and a new sandbox only once it is committed.
    fn has_record(&self) -> bool {
        matches!(self.role, Role::Client(_)) && !self.is_pending()
    }

    fn save_last_use(&self) {
        if !self.has_record() {
            return;
        }
        let mut status = self.status.lock();
        if status.phase != Phase::Deleted && status.saved_use != status.last_use {
            status.saved_use = status.last_use;
            if let Err(error) = record::save_last_use(&self.directory(), status.last_use) {
                tracing::warn!("the last use of sandbox {} cannot be saved: {error}", self.name());
            }
        }
    }

    fn spec_unless_broken(&self) -> Result<&watch::Sender<Spec>> {
        self.spec.as_ref().map_err(|problem| {
            let reason = format!(
                "The sandbox {} is broken: {problem}. Its files are kept, and the owner can rescue them.",
                self.name()
            );
            Error::unavailable(reason).hint(Hint::DeleteSandbox)
        })
    }

    pub fn directory(&self) -> PathBuf {
        if self.has_volume() { self.shared.root.join(self.name()) } else { HOST_DIRECTORY.into() }
    }

    /// Whether it goes around the backend.
    pub fn is_unconfined(&self) -> bool {
        !self.has_volume() && self.shared.host.is_unconfined
    }

    fn has_volume(&self) -> bool {
        self.places.is_empty()
    }

    pub fn name(&self) -> &str {
        self.role.name()
    }

    pub fn capabilities(&self) -> Capabilities {
        self.backend.capabilities()
    }

    fn volume_info(&self) -> Result<VolumeInfo> {
        self.volume().describe(self.disk_limit_mb())
    }

    fn volume(&self) -> Box<dyn Volume> {
        self.backend.volume(&self.id, &self.directory())
    }

    fn phase(&self) -> Phase {
        self.status.lock().phase
    }

    fn is_running(&self) -> bool {
        matches!(self.phase(), Phase::Running { .. })
    }

    fn set_phase(&self, phase: Phase) {
        self.status.lock().phase = phase;
    }

    fn deleted(&self) -> Error {
        Error::not_found(format!("The sandbox {} has been deleted.", self.name()))
    }
}

async fn save(write: impl FnOnce() -> io::Result<()> + Send + 'static) -> Result<()> {
    tokio::task::spawn_blocking(write).await.unwrap_or_else(|panic| Err(panic.into())).map_err(record::cannot_save)
}

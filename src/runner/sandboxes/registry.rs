//! Which sandboxes there are. A name leads to one at a time, and clean-up goes by the id.
//!
//! A new sandbox is tied to the stream that asked for it until the server commits it, so a server that dies leaves no
//! half-made sandbox.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::lifecycle::{Cause, Outcome, Sandbox};
use super::record::{self, cannot_save};
use super::removal::{DELETED, Removal};
use super::shared::Shared;
use crate::base::text::one_line;
use crate::base::time::{Time, now};
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::names::{SandboxId, SandboxName};
use crate::protocol::runner::{
    Changed, Create, Expire, Limits, Network, NotCreated, PodSpec, SandboxInfo, SandboxRef, Settings, Snapshot, Source,
    Spec, Tasks, Update, Updated,
};
use crate::protocol::worker::{Access, Reason};
use crate::runner::backend::kubernetes::Pods;
use crate::runner::egress::Peers;
use crate::runner::role::Role;

/// This limit is for each client.
const MAX_THROWAWAYS: usize = 200;
const MAX_NOT_CREATED: usize = 10;
/// After this long, a list shows the earlier measures of the rest.
const SURVEY_TIME: Duration = Duration::from_secs(3);

pub struct Registry {
    named: Mutex<BTreeMap<SandboxName, Arc<Sandbox>>>,
    installer: Arc<Sandbox>,
    pub host: Arc<Sandbox>,
    /// The recent creations that failed after their calls had returned, the latest last.
    not_created: Mutex<VecDeque<NotCreated>>,
    shared: Arc<Shared>,
}

impl Registry {
    /// Takes over what an earlier runner left. Nothing that a client was ever given is removed here.
    pub fn load(shared: Shared, now: Time) -> anyhow::Result<Self> {
        let shared = Arc::new(shared);
        let pod = shared.host.pod.as_ref().map(|_| PodSpec::default());
        let own =
            |role: Role, spec| Arc::new(Sandbox::new(&shared, SandboxId::from_name(role.name()), role, Ok(spec), now));
        let limits = Limits { memory_mb: 2048, cpus: 2.0, tasks: 512 };
        let spec = Spec { size: "small".into(), limits, idle_seconds: 900, pod, ..Spec::default() };
        // The rest of its specification comes with the settings.
        let host = own(Role::Host, Spec { size: shared.host.pod.clone().unwrap_or_default(), ..spec.clone() });
        let installer = own(Role::Installer, Spec { network: Network::Public, ..spec });
        let registry = Self { named: Mutex::default(), installer, host, not_created: Mutex::default(), shared };
        let mut entries = match std::fs::read_dir(&registry.shared.root) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(registry),
            entries => {
                entries.and_then(Iterator::collect::<io::Result<Vec<_>>>).context("cannot list the sandboxes")?
            }
        };
        // Of a sandbox and a copy of its directory, the original keeps the id.
        entries.sort_by_cached_key(|entry| entry.metadata().and_then(|found| found.created()).ok());
        for entry in entries {
            registry.load_one(&entry.file_name().to_string_lossy(), now);
        }
        for sandbox in registry.with_own() {
            sandbox.adopt(now);
        }
        Ok(registry)
    }

    fn load_one(&self, entry: &str, now: Time) {
        let directory = self.shared.root.join(entry);
        let remove = |id: &SandboxId| {
            Removal::start(&*self.shared.backend_of(&directory), id, &directory, Some(self.shared.deletions.clone()));
        };
        if let Some(Ok(id)) = entry.strip_prefix(DELETED).map(|id| SandboxId::try_from(id.to_owned())) {
            remove(&id);
            return;
        }
        let Ok(name) = SandboxName::parse(entry) else {
            // The installer's, or the backend's own.
            if !entry.starts_with('.') {
                tracing::warn!("{} is no sandbox, and is left alone", directory.display());
            }
            return;
        };
        // A crash can also fall between making the directory and writing the record.
        if std::fs::remove_dir(&directory).is_ok() {
            return;
        }
        if record::is_pending(&directory) {
            tracing::info!("deleted sandbox {name}: its creation was not completed");
            let id = record::pending_id(&directory).unwrap_or_else(SandboxId::random);
            remove(&id);
            return;
        }
        let (mut id, mut spec, last_use) = match record::read(&directory) {
            Ok(record) => (record.id, Ok(record.spec), record.last_use),
            Err(error) => {
                let problem = one_line(&format!("{error:#}"), 300);
                tracing::warn!("sandbox {name} is broken, and its files are kept: {problem}");
                (None, Err(problem), now)
            }
        };
        if rustix::fs::access(&directory, rustix::fs::Access::WRITE_OK) == Err(rustix::io::Errno::ACCESS) {
            let cure = "The owner must stop the server, and give its files to the agent's user with chown -R";
            spec = Err(format!("its directory cannot be written to. {cure}"));
        }
        // An owner may have copied a sandbox's directory, id and all.
        if let Some(original) = id.clone().and_then(|id| self.get(&SandboxRef::Id(id)).ok()) {
            id = None;
            if !original.capabilities().is_local {
                spec = Err(format!("its record is a copy of that of {}, and names the same claims", original.name()));
            }
        }
        let id = id.unwrap_or_else(|| SandboxId::from_name(entry));
        let sandbox = Sandbox::new(&self.shared, id, Role::Client(name.clone()), spec, last_use);
        self.named.lock().insert(name, Arc::new(sandbox));
    }

    /// From now on, its sandboxes can reach each other.
    pub fn connect_peers(&self, peers: Weak<dyn Peers>) {
        self.shared.peers.get_or_init(|| peers);
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.shared.settings.get().unwrap_or_default()
    }

    pub fn installer(&self) -> &Sandbox {
        &self.installer
    }

    pub fn get(&self, wanted: &SandboxRef) -> Result<Arc<Sandbox>> {
        let named = self.named.lock();
        match wanted {
            SandboxRef::Id(id) => {
                let found = named.values().find(|sandbox| sandbox.id == *id);
                found.cloned().ok_or_else(|| Error::not_found("The sandbox has been deleted meanwhile."))
            }
            SandboxRef::Name(name) => {
                named.get(name).cloned().ok_or_else(|| Error::not_found(format!("There is no sandbox `{name}`.")))
            }
        }
    }

    /// The runner's own are found too.
    pub fn with_id(&self, id: &SandboxId) -> Option<Arc<Sandbox>> {
        self.named.lock().values().chain([&self.installer, &self.host]).find(|sandbox| sandbox.id == *id).cloned()
    }

    /// A sandbox to work in. Until it is committed, only its creator can: what others put there could yet be deleted.
    pub fn ready(&self, wanted: &SandboxRef) -> Result<Arc<Sandbox>> {
        let sandbox = self.get(wanted)?;
        if matches!(wanted, SandboxRef::Name(_)) && sandbox.is_pending() {
            let progress = sandbox.progress().map(|progress| format!(", and is {progress}")).unwrap_or_default();
            let reason =
                format!("The sandbox {} is still being created{progress}. Try again in a moment.", sandbox.name());
            return Err(Error::unavailable(reason));
        }
        // With the host workspace in a pod, the server has not checked that this host isolates a workspace.
        if !self.host.capabilities().is_local && sandbox.capabilities().is_local {
            return Err(Error::unavailable(format!(
                "The sandbox {} is on the server's host, where nothing runs now. Its files are kept. \
                 To use it, the owner must remove sandboxes.kubernetes.host_workspace.",
                sandbox.name()
            )));
        }
        Ok(sandbox)
    }

    /// Either the sandbox waits for its commit afterwards, or nothing of it is left.
    pub async fn create(&self, Create { name, spec, from }: Create, now: Time) -> Result<Changed> {
        self.shared.backend_for(&spec).check(&spec)?;
        while spec.throwaway
            && let Some(oldest) = self.surplus_throwaway(spec.created_by.as_ref())?
        {
            // Its files go in the background. If a call has just used it, the next round finds another.
            oldest.delete_if_unused(oldest.last_use(), Cause::TooManyThrowaways).await;
            self.forget_deleted();
        }
        let sandbox = self.register(&name, spec.clone(), now)?;
        let started = async {
            let directory = self.shared.root.join(name.as_str());
            let file = record::write_pending(&directory, &sandbox.id, &spec).map_err(cannot_save)?;
            // The wait for the disk is hidden behind the start.
            let file = tokio::fs::File::from_std(file);
            let (synced, outcome) = tokio::join!(file.sync_all(), self.start_new(&sandbox, from.as_ref(), now));
            synced.map_err(cannot_save).and(outcome)
        };
        match started.await {
            Ok(Outcome { ended, was_copied }) => {
                let was_copied = was_copied || (spec.image.is_some() && sandbox.backend.copies_images().await);
                Ok(Changed { info: sandbox.info(name, 0, now), ended, was_copied })
            }
            Err(error) => {
                self.discard(&SandboxRef::Id(sandbox.id.clone()), Cause::NotCommitted).await;
                Err(error)
            }
        }
    }

    /// Gives a fork its files, and makes the first start.
    async fn start_new(&self, new: &Sandbox, from: Option<&Source>, now: Time) -> Result<Outcome> {
        let outcome = match from {
            Some(Source { sandbox, snapshot }) => {
                let source = self.get(&SandboxRef::Id(sandbox.clone()))?.role.client_name()?.clone();
                Box::pin(self.ready(&SandboxRef::Name(source))?.fork(snapshot.as_ref(), new, now)).await?
            }
            // Its image has yet to be pulled, so a later request starts it.
            None if new.is_waiting() => return Ok(Outcome::default()),
            None => Outcome::default(),
        };
        new.lease(Access::USE, now).await?;
        Ok(outcome)
    }

    pub fn not_created(&self) -> Vec<NotCreated> {
        self.not_created.lock().iter().cloned().collect()
    }

    pub fn remember(&self, failed: NotCreated) {
        let mut all = self.not_created.lock();
        all.retain(|other| other.name != failed.name);
        if all.len() == MAX_NOT_CREATED {
            all.pop_front();
        }
        all.push_back(failed);
    }

    pub async fn snapshot(&self, Snapshot { sandbox, name, action }: &Snapshot, now: Time) -> Result<Changed> {
        let sandbox = self.ready(sandbox)?;
        let Outcome { ended, was_copied } = sandbox.snapshot(name, *action, now).await?;
        Ok(Changed { info: self.describe(sandbox.role.client_name()?.clone(), now).await?, ended, was_copied })
    }

    pub async fn commit(&self, sandbox: &SandboxRef, now: Time) -> Result<SandboxInfo> {
        let sandbox = self.get(sandbox)?;
        sandbox.commit().await?;
        Ok(sandbox.info(sandbox.role.client_name()?.clone(), 0, now))
    }

    pub async fn describe(&self, name: SandboxName, now: Time) -> Result<SandboxInfo> {
        let sandbox = self.get(&SandboxRef::Name(name.clone()))?;
        Ok(sandbox.info(name, sandbox.running_jobs().await, now))
    }

    pub async fn update(&self, update: &Update, now: Time) -> Result<Updated> {
        let sandbox = self.ready(&update.sandbox)?;
        let was_stopped = sandbox.update(update, now).await?;
        Ok(Updated { info: self.describe(sandbox.role.client_name()?.clone(), now).await?, was_stopped })
    }

    pub async fn list(&self, now: Time) -> Vec<SandboxInfo> {
        let all = self.all();
        let running_jobs = join_all(all.iter().map(|(_, sandbox)| sandbox.running_jobs())).await;
        all.into_iter().zip(running_jobs).map(|((name, sandbox), jobs)| sandbox.info(name, jobs, now)).collect()
    }

    /// Like [`Self::list`], but first measures the sandboxes whose files may have changed.
    pub async fn survey(&self, now: Time) -> Vec<SandboxInfo> {
        self.shared.look_at_disk();
        let listed = self.all().into_iter().filter(|(_, sandbox)| !sandbox.is_throwaway() && !sandbox.is_pending());
        let checks = listed.map(|(_, sandbox)| tokio::spawn(async move { sandbox.check_disk().await }));
        // A measurement that is late goes on in its own task.
        let _ = tokio::time::timeout(SURVEY_TIME, join_all(checks)).await;
        self.list(now).await
    }

    /// Begins the measures that are due. Returns the bytes that a disk has lost since it was last looked at, at most.
    pub fn watch_disk(&self) -> u64 {
        let all = self.all();
        let by_host = self.host.watch_places();
        if all.is_empty() || self.shared.settings.get().is_err() {
            return by_host;
        }
        let before = self.shared.disk().written;
        let lost = self.shared.look_at_disk().written - before;
        for (_, sandbox) in all.into_iter().filter(|(_, sandbox)| sandbox.is_measure_due()) {
            tokio::spawn(async move { sandbox.check_disk().await });
        }
        lost.max(by_host)
    }

    pub async fn stop(&self, sandbox: &SandboxRef, reason: Reason) -> Result<()> {
        self.get(sandbox)?.stop(Some(reason)).await
    }

    pub async fn delete(&self, sandbox: &SandboxRef, cause: Cause) -> Result<()> {
        let removal = self.get(sandbox)?.delete(cause).await?;
        self.forget_deleted();
        removal.finish().await
    }

    /// Returns whether the sandbox was still unused, and so has been deleted.
    pub async fn expire(&self, Expire { sandbox, last_use }: Expire) -> Result<bool> {
        let removal = self.get(&SandboxRef::Id(sandbox))?.delete_if_unused(last_use, Cause::Unused).await;
        self.forget_deleted();
        Ok(removal.is_some())
    }

    /// The processes and threads of each workspace that runs on this host, and is wanted.
    pub async fn tasks(&self, is_wanted: impl Fn(&Sandbox) -> bool) -> Vec<Tasks> {
        let named = self.all().into_iter().filter(|(_, sandbox)| is_wanted(sandbox));
        let all = named.map(|(name, sandbox)| (Some(name), sandbox)).chain([(None, self.host.clone())]);
        let local = all.filter(|(_, sandbox)| sandbox.capabilities().is_local);
        let counts =
            local.map(|(name, sandbox)| async move { Some(Tasks { sandbox: name, used: sandbox.tasks().await? }) });
        join_all(counts).await.into_iter().flatten().collect()
    }

    /// Deletes a sandbox where nobody waits to hear how that went.
    pub async fn discard(&self, sandbox: &SandboxRef, cause: Cause) {
        // It has gone already, or the removal has logged what it left.
        let _ = self.delete(sandbox, cause).await;
    }

    /// Stops every sandbox, for the owner's Pause. A sandbox that is being created would be started again by its
    /// creator, so it goes.
    pub async fn stop_all(&self) -> Result<()> {
        let all = self.with_own();
        let stops = all.iter().map(|sandbox| async move {
            // Without namespaces, a worker that has died leaves its processes, and only a new one can end them.
            if sandbox.is_unconfined() {
                sandbox.lease(Access::USE, now()).await?;
            }
            if sandbox.is_pending() {
                self.discard(&SandboxRef::Id(sandbox.id.clone()), Cause::NotCommitted).await;
            }
            sandbox.stop(Some(Reason::Owner)).await
        });
        join_all(stops).await.into_iter().collect()
    }

    /// Stops the sandboxes that would not outlive the runner anyway.
    pub async fn shut_down(&self) {
        let mut all = self.with_own();
        all.retain(|sandbox| !sandbox.capabilities().outlives_runner);
        join_all(all.iter().map(|sandbox| sandbox.stop(None))).await;
    }

    /// Stops the idle sandboxes, and deletes the old throw-away ones. Returns the removals that it has begun.
    pub async fn sweep(&self, now: Time) -> Vec<Removal> {
        let all = self.all();
        let sweeps = all.iter().map(|(_, sandbox)| async move {
            let removal = sandbox.sweep(now).await?;
            self.forget_deleted();
            Some(removal)
        });
        let (removals, _) = tokio::join!(join_all(sweeps), self.installer.sweep(now));
        removals.into_iter().flatten().collect()
    }

    /// Claims the name, and makes the sandbox's directory.
    fn register(&self, name: &SandboxName, spec: Spec, now: Time) -> Result<Arc<Sandbox>> {
        let max = self.shared.settings.get()?.sandboxes.max;
        let taken = || {
            let reason = format!("There is a sandbox named {name} already. Use it, or choose another name.");
            Error::invalid(reason).hint(Hint::DeleteSandbox)
        };
        let mut named = self.named.lock();
        if named.contains_key(name) {
            return Err(taken());
        }
        if !spec.throwaway && named.values().filter(|other| !other.is_throwaway()).count() >= max {
            return Err(
                Error::limit(format!("There are {max} sandboxes, which is the limit.")).hint(Hint::DeleteSandbox)
            );
        }
        std::fs::create_dir_all(&self.shared.root).map_err(cannot_save)?;
        match std::fs::create_dir(self.shared.root.join(name.as_str())) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Err(taken()),
            made => made.map_err(cannot_save)?,
        }
        let sandbox = Arc::new(
            Sandbox::new(&self.shared, SandboxId::random(), Role::Client(name.clone()), Ok(spec), now).pending(),
        );
        named.insert(name.clone(), sandbox.clone());
        self.not_created.lock().retain(|failed| failed.name != *name);
        Ok(sandbox)
    }

    /// The sandbox that has to go before this client gets another throw-away one.
    fn surplus_throwaway(&self, client: Option<&String>) -> Result<Option<Arc<Sandbox>>> {
        let named = self.named.lock();
        let is_clients = |spec: Spec| spec.created_by.as_ref() == client;
        let throwaways = named.values().filter(|sandbox| sandbox.is_throwaway());
        let own: Vec<_> = throwaways.filter(|sandbox| sandbox.spec().is_some_and(is_clients)).collect();
        if own.len() < MAX_THROWAWAYS {
            return Ok(None);
        }
        let at_rest = own.into_iter().filter(|sandbox| sandbox.is_at_rest());
        match at_rest.min_by_key(|sandbox| (sandbox.last_use(), sandbox.known_since)) {
            Some(oldest) => Ok(Some(oldest.clone())),
            None => {
                let reason = format!("This client has {MAX_THROWAWAYS} throw-away sandboxes that still run.");
                Err(Error::limit(reason).hint(Hint::DeleteSandbox))
            }
        }
    }

    fn forget_deleted(&self) {
        self.named.lock().retain(|_, sandbox| !sandbox.is_deleted());
    }

    pub fn all(&self) -> Vec<(SandboxName, Arc<Sandbox>)> {
        self.named.lock().clone().into_iter().collect()
    }

    /// All sandboxes, and the runner's own: the installer and the host workspace.
    pub fn with_own(&self) -> Vec<Arc<Sandbox>> {
        self.named.lock().values().chain([&self.installer, &self.host]).cloned().collect()
    }

    pub fn pods(&self) -> &Pods {
        &self.shared.pods
    }
}

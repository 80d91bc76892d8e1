//! Sandboxes: the same worker, under bubblewrap and a cgroup, with a directory that outlives it.
//!
//! The runner makes and removes those directories, and never opens a file inside one: it would
//! follow the sandbox's symlinks.

pub mod cgroup;
mod egress;
mod launch;
pub mod proxy;
mod seccomp;

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::net::UnixListener;
use tokio::sync::RwLock;
use tokio_util::task::AbortOnDropHandle;

use super::Shared;
use super::supervise::Supervisor;
use crate::common::{Time, hex, is_name, list, lock, now, one_line, random};
use crate::wire::Failure;
use crate::wire::runner::{INSTALLER, Limits, SandboxInfo, Spec};
use cgroup::{Cgroups, Group};
use egress::Policy;

const DIRECTORY: &str = "sandboxes";
const RECORD: &str = "sandbox.json";
const MAX_THROWAWAYS: usize = 200;
const THROWAWAY_SECONDS: Time = 86_400;

pub struct Sandboxes {
    all: Mutex<BTreeMap<String, Arc<Sandbox>>>,
    cgroups: Cgroups,
    shared: Arc<Shared>,
}

struct Sandbox {
    name: String,
    spec: Spec,
    used: AtomicI64,
    state: RwLock<State>,
}

enum State {
    Stopped,
    Running(Arc<Running>),
    Deleted,
}

struct Running {
    supervisor: Supervisor,
    group: Arc<Group>,
    since: Time,
    notices: proxy::Notices,
    reported_hits: AtomicU64,
    proxy: AbortOnDropHandle<()>,
}

impl Sandboxes {
    pub fn load(shared: Arc<Shared>, cgroups: Cgroups) -> Self {
        cgroups.remove_empty();
        let mut all = BTreeMap::new();
        for directory in std::fs::read_dir(DIRECTORY).into_iter().flatten().flatten() {
            let name = directory.file_name().to_string_lossy().into_owned();
            let record = directory.path().join(RECORD);
            let used = record.metadata().map(|record| std::os::unix::fs::MetadataExt::mtime(&record));
            match (used, std::fs::read(&record).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok())) {
                (Ok(used), Some(spec)) if is_name(&name, 64) => {
                    drop(all.insert(name.clone(), Sandbox::new(name, spec, used)))
                }
                (Ok(_), None) => {
                    tracing::warn!("{} cannot be read, so that sandbox is left as it is", record.display())
                }
                // Half made, or half deleted.
                _ if name != INSTALLER => drop(tokio::spawn(remove_tree(directory.path()))),
                _ => {}
            }
        }
        let spec =
            Spec { limits: Limits { memory_mb: 2048, cpus: 2.0, tasks: 512 }, idle_seconds: 900, ..Spec::default() };
        all.insert(INSTALLER.into(), Sandbox::new(INSTALLER.into(), spec, now()));
        Self { all: Mutex::new(all), cgroups, shared }
    }

    /// Either the sandbox runs afterwards, or nothing of it is left.
    pub async fn create(&self, name: String, spec: Spec) -> Result<SandboxInfo, Failure> {
        let max = self.shared.settings().sandboxes.max;
        let sandbox = Sandbox::new(name.clone(), spec, now());
        let surplus = {
            let mut all = lock(&self.all);
            let alike = || {
                all.values().filter(|other| other.name != INSTALLER && other.spec.throwaway == sandbox.spec.throwaway)
            };
            if !is_name(&name, 64) || all.contains_key(&name) || sandbox.directory().exists() {
                return Err(format!(
                    "There is a sandbox named {name} already. Use it, choose another name, \
                     or remove it with sandbox_stop and delete=true."
                )
                .into());
            }
            if !sandbox.spec.throwaway && alike().count() >= max {
                return Err(format!(
                    "There are {max} sandboxes, which is the limit. Remove one with sandbox_stop and delete=true."
                )
                .into());
            }
            let oldest = alike()
                .min_by_key(|other| other.used.load(Relaxed))
                .filter(|_| sandbox.spec.throwaway && alike().count() >= MAX_THROWAWAYS)
                .cloned();
            all.insert(name.clone(), sandbox.clone());
            oldest
        };
        if let Some(oldest) = surplus {
            let _ = self.stop(&oldest.name, true).await;
        }
        let started = self.work(&name, true, super::supervise::PING).await.and_then(|_| {
            // Written last: a directory without it is cleared away at the next start.
            let record = serde_json::to_vec(&sandbox.spec).map_err(io::Error::from);
            record
                .and_then(|record| std::fs::write(sandbox.directory().join(RECORD), record))
                .map_err(|error| format!("The sandbox cannot be saved: {error}").into())
        });
        if started.is_err() {
            let _ = self.stop(&name, true).await;
        }
        started?;
        Ok(self.describe(&sandbox).await)
    }

    /// Starts the sandbox if it is stopped.
    pub async fn work(&self, name: &str, wake: bool, work: Bytes) -> Result<Bytes, Failure> {
        let sandbox = self.get(name)?;
        if wake {
            sandbox.used.store(now(), Relaxed);
        }
        let running = {
            let mut state = sandbox.state.write().await;
            match &*state {
                State::Running(running) => running.clone(),
                State::Deleted => return Err(format!("The sandbox {name} has been deleted.").into()),
                State::Stopped if !wake => return Err(format!("The sandbox {name} is stopped.").into()),
                State::Stopped => {
                    let running = Arc::new(
                        self.prepare(&sandbox).map_err(|error| format!("The sandbox cannot be started: {error}"))?,
                    );
                    *state = State::Running(running.clone());
                    running
                }
            }
        };
        let settings = self.shared.settings();
        let launch = || {
            launch::launch(
                name,
                &sandbox.directory(),
                &sandbox.spec,
                &settings,
                &self.shared.workspace,
                running.group.clone(),
            )
        };
        match running.supervisor.call(work, &settings, launch).await {
            // Were this reported as a loss, the server would ask again, and so start it again.
            Err(Failure::Lost) if running.supervisor.is_stopped() => {
                Err(format!("The sandbox {name} was stopped, which ended its jobs.").into())
            }
            reply => reply,
        }
    }

    pub async fn stop(&self, name: &str, delete: bool) -> Result<(), Failure> {
        let sandbox = self.get(name)?;
        let mut state = sandbox.state.write().await;
        if let State::Running(running) = &*state {
            running.proxy.abort();
            running.supervisor.stop().await;
            for _ in (0..400).take_while(|_| !running.group.remove()) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            *state = State::Stopped;
            sandbox.save_use();
        }
        if delete && matches!(*state, State::Stopped) {
            let doomed = Path::new(DIRECTORY).join(format!(".deleted-{}", hex(&random::<8>())));
            let _ = std::fs::remove_file(sandbox.directory().join(RECORD));
            let moved = std::fs::rename(sandbox.directory(), &doomed);
            *state = State::Deleted;
            lock(&self.all).remove(name);
            // A huge tree is finished in the background.
            let removal = tokio::spawn(remove_tree(if moved.is_ok() { doomed } else { sandbox.directory() }));
            let _ = tokio::time::timeout(Duration::from_secs(30), removal).await;
        }
        Ok(())
    }

    pub async fn list(&self) -> Vec<SandboxInfo> {
        let all = self.snapshot();
        futures_util::future::join_all(
            all.iter().filter(|sandbox| sandbox.name != INSTALLER).map(|sandbox| self.describe(sandbox)),
        )
        .await
    }

    /// What the sandbox has run into since this was last asked.
    pub async fn notices(&self, name: &str) -> Result<Vec<String>, Failure> {
        let sandbox = self.get(name)?;
        let Some(running) = sandbox.running().await else { return Ok(Vec::new()) };
        let hits = running.group.task_limit_hits();
        let limit = (running.reported_hits.swap(hits, Relaxed) < hits)
            .then(|| format!("The sandbox reached its limit of {} processes and threads.", sandbox.spec.limits.tasks));
        Ok(std::mem::take(&mut *lock(&running.notices)).into_iter().chain(limit).collect())
    }

    /// Stops the idle and deletes the old.
    pub async fn sweep(&self) {
        let max_age = self.shared.settings().sandboxes.max_age_seconds;
        for sandbox in self.snapshot() {
            let idle = now() - sandbox.used.load(Relaxed);
            let life = if sandbox.spec.throwaway { THROWAWAY_SECONDS } else { max_age };
            // Until a server has sent its settings, the age limit is not known.
            let old = life > 0 && idle > life && sandbox.name != INSTALLER;
            if old || idle > sandbox.spec.idle_seconds {
                let _ = self.stop(&sandbox.name, old).await;
            } else if idle < 5 {
                sandbox.save_use();
            }
        }
    }

    pub async fn stop_all(&self) {
        futures_util::future::join_all(self.snapshot().iter().map(|sandbox| self.stop(&sandbox.name, false))).await;
    }

    fn snapshot(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.all).values().cloned().collect()
    }

    fn get(&self, name: &str) -> Result<Arc<Sandbox>, String> {
        let all = lock(&self.all);
        all.get(name).cloned().ok_or_else(|| {
            let listed = all
                .values()
                .filter(|sandbox| sandbox.name != INSTALLER && !sandbox.spec.throwaway)
                .map(|sandbox| &sandbox.name);
            format!(
                "There is no sandbox `{}`. Make it with sandbox_create. The sandboxes are: {}.",
                one_line(name, 64),
                list(listed)
            )
        })
    }

    fn prepare(&self, sandbox: &Sandbox) -> io::Result<Running> {
        let directory = sandbox.directory();
        for part in ["workspace", "home", "tmp", "jobs", "net"] {
            super::usable_directory(&directory.join(part), 0o755)?;
        }
        // Sandboxes can pass through it to a set of packages that they know, but cannot list it.
        super::usable_directory(launch::PACKAGES.as_ref(), 0o311)?;
        let socket = directory.join("net/proxy");
        let _ = std::fs::remove_file(&socket);
        let shared = self.shared.clone();
        let spec = sandbox.spec.clone();
        let is_installer = sandbox.name == INSTALLER;
        let notices = proxy::Notices::default();
        let policy = move || {
            let settings = &shared.settings().sandboxes;
            if is_installer {
                Policy::for_installer(&[&settings.registries[..], &settings.private_hosts].concat())
            } else {
                Policy::of(&spec, settings)
            }
        };
        Ok(Running {
            supervisor: Supervisor::default(),
            group: Arc::new(self.cgroups.create(&sandbox.name, sandbox.spec.limits)?),
            since: now(),
            proxy: AbortOnDropHandle::new(tokio::spawn(proxy::serve(
                UnixListener::bind(socket)?,
                policy,
                notices.clone(),
            ))),
            notices,
            reported_hits: AtomicU64::new(0),
        })
    }

    async fn describe(&self, sandbox: &Sandbox) -> SandboxInfo {
        let running = sandbox.running().await;
        let running = running.as_ref();
        SandboxInfo {
            name: sandbox.name.clone(),
            spec: sandbox.spec.clone(),
            uptime_seconds: running.map(|running| now() - running.since),
            memory_bytes: running.and_then(|running| running.group.memory_bytes()),
            cpu_seconds: running.and_then(|running| running.group.cpu_seconds()),
            running_jobs: futures_util::future::OptionFuture::from(
                running.map(|running| running.supervisor.running_jobs()),
            )
            .await
            .unwrap_or(0),
            unenforced: self.cgroups.unenforced(),
        }
    }
}

impl Sandbox {
    fn new(name: String, spec: Spec, used: Time) -> Arc<Self> {
        Arc::new(Self { name, spec, used: AtomicI64::new(used), state: RwLock::new(State::Stopped) })
    }

    fn directory(&self) -> PathBuf {
        Path::new(DIRECTORY).join(&self.name)
    }

    async fn running(&self) -> Option<Arc<Running>> {
        if let State::Running(running) = &*self.state.read().await { Some(running.clone()) } else { None }
    }

    /// The record's time of modification is that of the last use.
    fn save_use(&self) {
        let used = std::time::UNIX_EPOCH + Duration::from_secs(self.used.load(Relaxed) as u64);
        let _ = std::fs::File::open(self.directory().join(RECORD)).and_then(|record| record.set_modified(used));
    }
}

/// Follows no symlink. Programs such as Go leave read-only directories, so those are opened up first.
async fn remove_tree(root: PathBuf) {
    let remove = move || {
        if std::fs::remove_dir_all(&root).is_ok() {
            return;
        }
        let mut waiting = vec![root.clone()];
        while let Some(directory) = waiting.pop() {
            let _ = std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o700));
            let entries = directory.read_dir().into_iter().flatten().flatten();
            waiting.extend(
                entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
            );
        }
        if let Some(error) =
            std::fs::remove_dir_all(&root).err().filter(|error| error.kind() != io::ErrorKind::NotFound)
        {
            tracing::warn!("{} cannot be removed: {error}", root.display());
        }
    };
    let _ = tokio::task::spawn_blocking(remove).await;
}

//! What all sandboxes have in common.

use std::path::Path;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::sync::{Semaphore, mpsc};

use crate::base::disk::space;
use crate::base::time::now_ms;
use crate::protocol::runner::Spec;
use crate::runner::backend::Backend;
use crate::runner::backend::kubernetes::Pods;
use crate::runner::egress::{Capacity, Peers};
use crate::runner::git::GitServers;
use crate::runner::meter::Conditions;
use crate::runner::outbound::ForInstaller;
use crate::runner::settings::SharedSettings;

const MAX_WALKS: usize = 3;

/// What the runner's options say of the host workspace.
#[derive(Default)]
pub struct HostWorkspace {
    pub path: PathBuf,
    /// That directory as the runner sees it.
    pub source: PathBuf,
    /// For `--no-isolation`.
    pub is_unconfined: bool,
    /// Its size, if it is a pod. The installer then is one too.
    pub pod: Option<String>,
}

pub struct Shared {
    /// The backend of the sandboxes on this host.
    local: Arc<dyn Backend>,
    pub pods: Arc<Pods>,
    pub settings: SharedSettings,
    pub egress: Capacity,
    pub git: GitServers,
    pub installer: mpsc::Sender<ForInstaller>,
    pub host: HostWorkspace,
    /// The registry, once there is one.
    pub(super) peers: OnceLock<Weak<dyn Peers>>,
    /// Has a directory for each sandbox.
    pub root: PathBuf,
    /// Limits how many sandboxes are measured at once.
    pub(super) walks: Semaphore,
    /// Counts the deletions of named sandboxes. Each may have been the last to need some of another's hidden files.
    pub(super) deletions: Arc<AtomicU64>,
    disk: Mutex<Conditions>,
}

impl Shared {
    pub fn new(
        local: Arc<dyn Backend>,
        pods: Pods,
        settings: SharedSettings,
        host: HostWorkspace,
        git: GitServers,
        installer: mpsc::Sender<ForInstaller>,
        root: PathBuf,
    ) -> Self {
        Self {
            local,
            pods: Arc::new(pods),
            settings,
            egress: Capacity::for_descriptors(getrlimit(Resource::Nofile).current),
            host,
            peers: OnceLock::new(),
            git,
            installer,
            root,
            walks: Semaphore::new(MAX_WALKS),
            deletions: Arc::default(),
            disk: Mutex::default(),
        }
    }

    pub(super) fn backend_for(&self, spec: &Spec) -> Arc<dyn Backend> {
        if spec.pod.is_some() { self.pods.clone() } else { self.local.clone() }
    }

    /// Finds the backend of a sandbox whose record cannot be read.
    pub(super) fn backend_of(&self, directory: &Path) -> Arc<dyn Backend> {
        if self.pods.has_marked(directory) { self.pods.clone() } else { self.local.clone() }
    }

    /// What [`Self::look_at_disk`] last found.
    pub(super) fn disk(&self) -> Conditions {
        *self.disk.lock()
    }

    pub(super) fn look_at_disk(&self) -> Conditions {
        let mut disk = self.disk.lock();
        if let (Ok(space), Ok(settings)) = (space(&self.root), self.settings.get()) {
            *disk = disk.next(now_ms(), space.free, settings.sandboxes.floor(space.total));
        }
        *disk
    }
}

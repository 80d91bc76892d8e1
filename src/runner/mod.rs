//! The runner: starts, limits, stops and replaces workers, and passes requests on to them.
//!
//! It holds none of the server's secrets. Started as root, it makes its cgroups, its mounts and its range of users, and
//! gives root up before it reads a request. Its working directory is its data directory.

mod backend;
mod egress;
mod git;
mod helper;
mod machine;
mod meter;
mod mounts;
mod outbound;
mod role;
mod sandboxes;
mod servers;
mod session;
mod settings;
mod supervisor;
mod user_range;
mod users;

#[cfg(any(test, feature = "fuzz"))]
#[path = "../../fuzz/runner.rs"]
pub(crate) mod fuzz;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use rustix::process::{DumpableBehavior, getgid, getuid, set_dumpable_behavior};
use sd_notify::NotifyState;
use tokio::net::UnixListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::base::fs::lock_directory;
use crate::base::logging;
use crate::base::privilege::{become_user, drop_capabilities, is_root};
use crate::base::time::now;
use backend::Backend;
use backend::bubblewrap::{Bubblewrap, Cgroups, Places};
use backend::kubernetes::Pods;
use git::GitServers;
use outbound::ForInstaller;
use sandboxes::{HostWorkspace, Registry, Shared};
use session::Runner;
use settings::SharedSettings;
use user_range::UserRange;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const DISK_INTERVAL: Duration = Duration::from_millis(100);
/// The disk is looked at this often while it loses more than [`FILLING_BYTES`] between two looks.
const FILLING_INTERVAL: Duration = Duration::from_millis(10);
const FILLING_BYTES: u64 = 1 << 20;
/// The sandboxes' directory, in the data directory.
const SANDBOXES: &str = "sandboxes";
/// Each sandbox can hold four with slow name lookups. Hundreds that do must leave some for saving and deleting.
const MAX_THREADS: usize = 2048;

#[derive(Parser)]
struct Options {
    /// Where sandboxes and job output are kept
    #[arg(long)]
    data: PathBuf,
    #[arg(long)]
    workspace: PathBuf,
    /// Run the host workspace without bubblewrap
    #[arg(long)]
    no_isolation: bool,
    /// Run the host workspace as a pod of this size
    #[arg(long, value_name = "SIZE")]
    host_pod: Option<String>,
    /// The user and group ids to take, when started as root
    #[arg(long, num_args = 2)]
    ids: Vec<u32>,
    /// As root: remove what an earlier runner with these options made before it gave root up, and exit
    #[arg(long)]
    clean_up: bool,
}

/// The listening socket comes from systemd, or else on standard input from the server.
pub fn main() -> anyhow::Result<()> {
    let rest: Vec<_> = std::env::args_os().skip(3).collect();
    match std::env::args_os().nth(2) {
        Some(role) if role == "as-root" => return user_range::as_root(&rest),
        Some(role) if role == "hold" => return user_range::hold(),
        Some(role) if role == "remove" => return user_range::remove(&rest),
        Some(role) if role == "helper" => return helper::main(),
        Some(role) if role == "launch" => return backend::bubblewrap::launch(),
        Some(role) if role == "pod" => return backend::kubernetes::main(),
        _ => {}
    }
    let options = Options::parse_from(std::env::args_os().skip(1));
    logging::init();
    if options.clean_up {
        Cgroups::remove_for(&options.data);
        return Ok(());
    }
    std::env::set_current_dir(&options.data).with_context(|| format!("cannot enter {}", options.data.display()))?;
    let data = std::env::current_dir()?;
    let mut source = options.workspace.clone();
    let mut cgroups = Cgroups::default();
    let ids: Option<[u32; 2]> = options.ids.try_into().ok();
    let users = match (&options.host_pod, ids) {
        (Some(_), _) => UserRange::none("nothing runs on this host"),
        (None, Some([uid, gid])) => UserRange::make(uid, gid),
        (None, None) => UserRange::make(getuid().as_raw(), getgid().as_raw()),
    };
    if let Some([uid, gid]) = ids {
        cgroups = Cgroups::make_for(&options.data, uid);
        if !options.no_isolation {
            match mounts::make_reachable(&source) {
                Ok(reachable) => source = reachable,
                Err(error) => {
                    tracing::warn!("cannot mount, so the agent's user must be able to reach its directories: {error}")
                }
            }
        }
        become_user(uid, gid)?;
    }
    ensure!(!is_root(), "the runner does not run as root");
    drop_capabilities()?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));

    let from_systemd = listenfd::ListenFd::from_env().take_unix_listener(0)?;
    let permanent = from_systemd.is_some();
    let listener = match from_systemd {
        Some(listener) => listener,
        None => rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3)?.into(),
    };
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    listener.set_nonblocking(true)?;
    // Two runners must not share a data directory, not even while the old one is on its way out.
    let _lock =
        lock_directory(".".as_ref(), Duration::from_secs(5)).context("another runner is using this data directory")?;

    let settings = SharedSettings::default();
    let cgroups = if permanent { Cgroups::delegated() } else { cgroups };
    let workspace = options.workspace;
    let places =
        Places { workspace: workspace.clone(), workspace_source: source.clone(), data, sandboxes: SANDBOXES.into() };
    let local = Arc::new(Bubblewrap::new(cgroups, users, places, settings.clone()));
    let git = GitServers::default();
    let (installer, for_installer) = mpsc::channel(1);
    let pods = Pods::new(Default::default(), settings.clone());
    let is_unconfined = options.no_isolation;
    let host = HostWorkspace { path: workspace.clone(), source, is_unconfined, pod: options.host_pod };
    let shared = Shared::new(local.clone(), pods, settings.clone(), host, git.clone(), installer, SANDBOXES.into());

    let runtime =
        tokio::runtime::Builder::new_current_thread().max_blocking_threads(MAX_THREADS).enable_all().build()?;
    runtime.block_on(async {
        let sandboxes = Arc::new(Registry::load(shared, now())?);
        sandboxes.connect_peers(Arc::<Registry>::downgrade(&sandboxes));
        local.recover();
        let runner = Arc::new(Runner { workspace, sandboxes, local, settings, git, stopped_all: Default::default() });
        tokio::spawn(watch_disk(runner.clone()));
        let watched = runner.clone();
        tokio::spawn(async move { sandboxes::pods::watch(&watched.sandboxes).await });
        tokio::spawn(sweep(runner.clone()));
        tokio::spawn(serve_packages(runner.clone(), for_installer));
        serve(runner, UnixListener::from_std(listener)?, permanent).await;
        anyhow::Ok(())
    })?;
    runtime.shutdown_background();
    Ok(())
}

async fn sweep(runner: Arc<Runner>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        runner.sandboxes.sweep(now()).await;
        if let Ok(settings) = runner.settings.get() {
            let specs = || runner.sandboxes.all().into_iter().filter_map(|(_, sandbox)| sandbox.spec());
            let in_use = || specs().filter_map(|spec| Some(spec.image?.id)).collect();
            runner.local.tidy_images(&in_use, &settings.sandboxes, now());
        }
    }
}

async fn watch_disk(runner: Arc<Runner>) {
    let mut lost = 0;
    loop {
        tokio::time::sleep(if lost > FILLING_BYTES { FILLING_INTERVAL } else { DISK_INTERVAL }).await;
        lost = runner.sandboxes.watch_disk();
    }
}

async fn serve_packages(runner: Arc<Runner>, mut requests: mpsc::Receiver<ForInstaller>) {
    while let Some(request) = requests.recv().await {
        let runner = runner.clone();
        tokio::spawn(async move { sandboxes::installer::serve(&runner.sandboxes, request).await });
    }
}

/// Unless it is `permanent`, the runner ends when its last server has gone.
async fn serve(runner: Arc<Runner>, listener: UnixListener, permanent: bool) {
    logging::notify_systemd(NotifyState::Ready);
    let mut heartbeat = tokio::time::interval(Duration::from_secs(2));
    let mut sessions = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            _ = heartbeat.tick(), if permanent => logging::notify_systemd(NotifyState::Watchdog),
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => {
                    sessions.spawn(session::serve(runner.clone(), socket));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a server's connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
            Some(_) = sessions.join_next() => if sessions.is_empty() && !permanent { break },
        }
    }
    drop(listener);
    runner.sandboxes.shut_down().await;
}

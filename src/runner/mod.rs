//! Starts, watches and restarts workers, and passes requests on to them.
//!
//! The runner holds no secret. Started as root, it makes its cgroups and mounts, and gives root up before it reads a
//! request. Its working directory is its data directory.

mod launch;
pub mod sandbox;
mod stage;
mod supervise;
pub mod view;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use serde_json::value::RawValue;
use tokio::net::UnixListener;
use tokio::task::JoinSet;

use crate::common::{lock, lock_directory};
use crate::privilege::{become_user, is_root};
use crate::wire::runner::{Request, Settings, Welcome};
use crate::wire::{self, Failure, VERSION, encode, link};
use launch::Launcher;
use sandbox::Sandboxes;
use sandbox::cgroup::Cgroups;
use supervise::{Launch, Supervisor};

#[derive(clap::Args)]
pub struct Options {
    /// Where job output is kept
    #[arg(long)]
    pub data: PathBuf,
    #[arg(long)]
    pub workspace: PathBuf,
    /// Confine the host workspace with bubblewrap
    #[arg(long)]
    pub view: bool,
    /// The user and group ids to take, when started as root
    #[arg(long, num_args = 2)]
    pub ids: Vec<u32>,
}

struct Runner {
    host: Supervisor,
    launcher: Launcher,
    sandboxes: Sandboxes,
    shared: Arc<Shared>,
}

pub struct Shared {
    workspace: PathBuf,
    /// From the server that connected last.
    settings: Mutex<Arc<Settings>>,
}

impl Shared {
    fn settings(&self) -> Arc<Settings> {
        lock(&self.settings).clone()
    }
}

/// The listening socket comes from systemd, or else on standard input from the server.
pub fn main(options: Options) -> anyhow::Result<()> {
    std::env::set_current_dir(&options.data).with_context(|| format!("cannot enter {}", options.data.display()))?;
    let (mut source, mut cgroups) = (options.workspace.clone(), Cgroups::default());
    if let &[uid, gid] = options.ids.as_slice() {
        cgroups = Cgroups::make_for(&options.data, uid);
        if options.view {
            source = stage::make_reachable(&source).unwrap_or(source);
        }
        become_user(uid, gid)?;
    }
    if is_root() {
        bail!("the runner does not run as root");
    }
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));

    let from_systemd = listenfd::ListenFd::from_env().take_unix_listener(0)?;
    let permanent = from_systemd.is_some();
    let listener = match from_systemd {
        Some(listener) => listener,
        None => rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3)?.into(),
    };
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    listener.set_nonblocking(true)?;

    let launcher = if options.view { Launcher::View { source } } else { Launcher::Direct };
    let shared = Arc::new(Shared { workspace: options.workspace, settings: Mutex::default() });
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(128).enable_all().build()?;
    runtime.block_on(async {
        // Two runners must not share a data directory, not even while the old one is on its way out.
        let _turn = lock_directory(".".as_ref()).await.context("another runner is using this data directory")?;
        let sandboxes = Sandboxes::load(shared.clone(), if permanent { Cgroups::delegated() } else { cgroups });
        let runner = Arc::new(Runner { host: Supervisor::default(), launcher, sandboxes, shared });
        let sweeper = runner.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(4)).await;
                sweeper.sandboxes.sweep().await;
            }
        });
        serve(runner, UnixListener::from_std(listener)?, permanent).await
    })?;
    runtime.shutdown_background();
    Ok(())
}

/// Makes a directory, or mends its mode: a job may have locked itself out.
fn usable_directory(path: &std::path::Path, mode: u32) -> std::io::Result<()> {
    std::fs::create_dir_all(path)?;
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode))
}

/// Unless it is `permanent`, the runner ends when its last server has gone.
async fn serve(runner: Arc<Runner>, listener: UnixListener, permanent: bool) -> anyhow::Result<()> {
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    let mut heartbeat = tokio::time::interval(Duration::from_secs(2));
    let mut servers = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            accepted = listener.accept() => {
                let (reader, writer) = accepted?.0.into_split();
                let runner = runner.clone();
                servers.spawn(link::serve(reader, writer, move |request| answer(runner.clone(), request)));
            }
            Some(_) = servers.join_next() => if servers.is_empty() && !permanent { break },
            _ = heartbeat.tick(), if permanent => drop(sd_notify::notify(&[sd_notify::NotifyState::Watchdog])),
        }
    }
    drop(listener);
    tokio::join!(runner.host.stop(), runner.sandboxes.stop_all());
    Ok(())
}

async fn answer(runner: Arc<Runner>, request: Bytes) -> Bytes {
    let reply = match serde_json::from_slice::<Request<&RawValue>>(&request) {
        Ok(Request::Hello { version, settings }) => Ok(encode(runner.hello(version, settings))),
        Ok(Request::Host(work)) => runner.on_host(request.slice_ref(work.get().as_bytes())).await,
        Ok(Request::Sandbox { name, wake, work }) => {
            runner.sandboxes.work(&name, wake, request.slice_ref(work.get().as_bytes())).await
        }
        Ok(Request::Create { name, spec }) => Ok(encode(Box::pin(runner.sandboxes.create(name, spec)).await)),
        Ok(Request::Stop { name, delete }) => Ok(encode(runner.sandboxes.stop(&name, delete).await)),
        Ok(Request::List) => Ok(encode(Ok::<_, Failure>(runner.sandboxes.list().await))),
        Ok(Request::Notices(name)) => Ok(encode(runner.sandboxes.notices(&name).await)),
        Err(_) => Ok(wire::not_understood()),
    };
    reply.unwrap_or_else(|failure| encode(Err::<(), _>(failure)))
}

impl Runner {
    fn hello(&self, version: u32, settings: Settings) -> Result<Welcome, String> {
        if version != VERSION {
            return Err(format!(
                "The runner speaks version {VERSION} and the server {version}. \
                 Restart the runner: systemctl restart mcp-sandbox-runner"
            ));
        }
        let outdated = self
            .host
            .settings()
            .is_some_and(|used| (&used.env, &used.read_only) != (&settings.env, &settings.read_only));
        *lock(&self.shared.settings) = Arc::new(settings);
        let view = matches!(self.launcher, Launcher::View { .. });
        let program = std::env::current_exe().unwrap_or_default();
        Ok(Welcome { workspace: self.shared.workspace.clone(), view, program, outdated })
    }

    async fn on_host(&self, work: Bytes) -> Result<Bytes, Failure> {
        let settings = self.shared.settings();
        let launch = || {
            Ok(Launch {
                command: self.launcher.command(&self.shared.workspace, &settings)?,
                prepare: Box::new(|_| Ok(())),
            })
        };
        self.host.call(work, &settings, launch).await
    }
}

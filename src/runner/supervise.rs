//! Keeps one worker available: starts it on demand, and replaces it when it dies or hangs.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::de::IgnoredAny;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::common::{lock, one_line};
use crate::wire::Failure;
use crate::wire::link::Link;
use crate::wire::runner::Settings;

pub const PING: Bytes = Bytes::from_static(b"\"ping\"");
/// A worker that answers no ping for this long is replaced. Its jobs end, so be generous.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Supervisor {
    worker: Mutex<Option<Worker>>,
    stopped: AtomicBool,
    /// When a start last failed, and why.
    failed: std::sync::Mutex<Option<(Instant, String)>>,
}

pub struct Launch {
    /// Its standard input must reach the worker.
    pub command: Command,
    /// Gets the new process's id.
    pub prepare: Box<dyn FnOnce(u32) -> io::Result<()> + Send>,
}

struct Worker {
    link: Arc<Link>,
    pid: Pid,
    settings: Arc<Settings>,
    /// Ends once the process has, with what it printed.
    ended: JoinHandle<String>,
}

impl Supervisor {
    pub async fn call(
        &self,
        work: Bytes,
        settings: &Arc<Settings>,
        command: impl FnOnce() -> io::Result<Launch>,
    ) -> Result<Bytes, Failure> {
        let arrived = Instant::now();
        let (link, pid) = {
            let mut slot = self.worker.lock().await;
            if self.is_stopped() {
                return Err(Failure::Lost);
            }
            if let Some(dead) = slot.take_if(|worker| worker.link.is_closed()) {
                let _ = dead.ended.await;
            }
            let worker = match &*slot {
                Some(worker) => worker,
                None => {
                    // Calls that queued behind a start share its failure, or each would wait as long again.
                    if let Some((_, reason)) = lock(&self.failed).clone().filter(|(when, _)| *when > arrived) {
                        return Err(reason.into());
                    }
                    let started = Worker::start(command(), settings).await.map_err(|cause| {
                        let reason = format!("The workspace could not be started: {cause}");
                        lock(&self.failed).insert((Instant::now(), reason)).1.clone()
                    });
                    slot.insert(started?)
                }
            };
            (worker.link.clone(), worker.pid)
        };
        tokio::select! {
            reply = link.call(work) => reply.and_then(|reply| close_if_garbage(&link, reply)),
            () = close_if_hung(&link, pid) => Err(Failure::Lost),
        }
    }

    /// The settings of the worker that is running, if one is. It does not wait for one that is starting.
    pub fn settings(&self) -> Option<Arc<Settings>> {
        let slot = self.worker.try_lock().ok()?;
        slot.as_ref().filter(|worker| !worker.link.is_closed()).map(|worker| worker.settings.clone())
    }

    /// Starts no worker to find out.
    pub async fn running_jobs(&self) -> usize {
        let ask = async {
            let link = self.worker.lock().await.as_ref()?.link.clone();
            crate::wire::decode(&link.call(PING).await.ok()?).ok()
        };
        timeout(Duration::from_secs(2), ask).await.ok().flatten().unwrap_or(0)
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    /// For good: no further worker is started.
    pub async fn stop(&self) {
        self.stopped.store(true, Relaxed);
        let mut slot = self.worker.lock().await;
        if let Some(worker) = slot.take() {
            worker.link.close();
            let _ = worker.ended.await;
        }
    }
}

impl Worker {
    async fn start(command: io::Result<Launch>, settings: &Arc<Settings>) -> Result<Self, String> {
        let spawn = || {
            // Unlike a pipe, a socket cannot be opened again through /proc.
            let (near, far) = std::os::unix::net::UnixStream::pair()?;
            near.set_nonblocking(true)?;
            let Launch { mut command, prepare } = command?;
            let child = command.stdin(OwnedFd::from(far)).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
            prepare(child.id().unwrap_or_default())?;
            io::Result::Ok((child, tokio::net::UnixStream::from_std(near)?.into_split()))
        };
        let (child, (reader, writer)) = spawn().map_err(|error| error.to_string())?;
        let link = Arc::new(Link::new(reader, writer));
        let pid = Pid::from_raw(child.id().unwrap_or_default() as i32);
        let worker =
            Self { link: link.clone(), pid, settings: settings.clone(), ended: tokio::spawn(bury(child, link)) };
        if matches!(timeout(PATIENCE, worker.link.call(PING)).await, Ok(Ok(_))) {
            return Ok(worker);
        }
        worker.link.close();
        Err(worker.ended.await.unwrap_or_default())
    }
}

/// A worker whose link has closed ends its jobs and exits. One that does not is killed.
async fn bury(mut child: Child, link: Arc<Link>) -> String {
    link.closed().await;
    if timeout(Duration::from_secs(2), child.wait()).await.is_err() {
        let _ = child.kill().await;
    }
    let mut printed = Vec::new();
    if let Some(stderr) = child.stderr.take() {
        let _ = timeout(Duration::from_secs(1), stderr.take(2000).read_to_end(&mut printed)).await;
    }
    let printed = one_line(String::from_utf8_lossy(&printed).trim(), 2000);
    if printed.is_empty() { "its worker gave no answer".into() } else { printed }
}

/// Only the server knows what a reply should hold, but it cannot replace a worker.
fn close_if_garbage(link: &Link, reply: Bytes) -> Result<Bytes, Failure> {
    if serde_json::from_slice::<Result<IgnoredAny, Failure>>(&reply).is_ok() {
        return Ok(reply);
    }
    tracing::warn!("a worker sent garbage, and is being replaced");
    link.close();
    Err(Failure::Lost)
}

/// Returns only if the worker has stopped answering.
async fn close_if_hung(link: &Link, pid: Pid) {
    loop {
        sleep(Duration::from_secs(2)).await;
        // A job may have stopped it. While the link is open, the process has not been reaped.
        if !link.is_closed() {
            let _ = kill(pid, Signal::SIGCONT);
        }
        if !matches!(timeout(PATIENCE, link.call(PING)).await, Ok(Ok(_))) {
            tracing::warn!("a worker stopped answering, and is being replaced");
            return link.close();
        }
    }
}

//! The server's end of the runner: sends work, and finds or starts a runner when there is none.

mod isolation;
mod standalone;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::config::Config;
use crate::wire::link::Link;
use crate::wire::runner::{Request, SandboxInfo, Welcome};
use crate::wire::work::{JobId, JobSummary, Work};
use crate::wire::{Failure, VERSION, decode};

pub use stream::Stream;

/// Clients give up at 60 s.
const DEADLINE: Duration = Duration::from_secs(49);

#[derive(Clone)]
pub struct Workspaces {
    config: Arc<Config>,
    connection: Arc<Mutex<Option<Arc<Connection>>>>,
}

#[derive(Clone, PartialEq)]
pub enum Place {
    Host,
    Sandbox(String),
}

impl Place {
    pub fn sandbox(&self) -> Option<&str> {
        if let Self::Sandbox(name) = self { Some(name) } else { None }
    }

    /// A job's name says where it is: `ID` on the host, and `SANDBOX.ID` in a sandbox.
    pub fn job_name(&self, job: JobId) -> String {
        self.sandbox().map_or_else(|| job.to_string(), |name| format!("{name}.{job}"))
    }

    pub fn of_job(name: &str) -> Option<(Self, JobId)> {
        match name.trim().split_once('.') {
            Some((sandbox, id)) => {
                crate::common::is_name(sandbox, 64).then_some((Self::Sandbox(sandbox.into()), JobId::parse(id)?))
            }
            None => Some((Self::Host, JobId::parse(name.trim())?)),
        }
    }
}

struct Connection {
    link: Link,
    welcome: Welcome,
    /// A runner that this process started.
    runner: Option<standalone::Guard>,
}

impl Workspaces {
    pub fn new(config: Arc<Config>) -> Self {
        Self { config, connection: Arc::default() }
    }

    /// Has a worker do one thing. The error is for the agent to read.
    pub async fn work<T: DeserializeOwned>(&self, place: &Place, work: &Work) -> Result<T, String> {
        let request = match place {
            Place::Host => Request::Host(work),
            Place::Sandbox(name) => Request::Sandbox { name: name.clone(), wake: work.wakes(), work },
        };
        self.ask(&request, work.repeatable()).await
    }

    pub async fn sandboxes(&self) -> Result<Vec<SandboxInfo>, String> {
        self.ask(&Request::List, true).await
    }

    pub async fn sandbox(&self, name: &str) -> Result<Option<SandboxInfo>, String> {
        Ok(self.sandboxes().await?.into_iter().find(|info| info.name == name))
    }

    /// Ends a sandbox's processes, and keeps its files.
    pub async fn stop(&self, sandbox: &str) -> Result<(), String> {
        self.ask(&Request::Stop { name: sandbox.into(), delete: false }, true).await
    }

    pub async fn notices(&self, sandbox: &str) -> Vec<String> {
        self.ask(&Request::Notices(sandbox.into()), false).await.unwrap_or_default()
    }

    /// The jobs of the running sandboxes, and of the host if that is wanted, by name.
    pub async fn jobs(&self, with_host: bool) -> Result<Vec<(String, JobSummary)>, String> {
        let running = self.sandboxes().await?.into_iter().filter(|info| info.uptime_seconds.is_some());
        let places = with_host.then_some(Place::Host).into_iter().chain(running.map(|info| Place::Sandbox(info.name)));
        let lists = places.map(async |place| {
            // One sandbox that does not answer must not hide the others.
            let jobs: Vec<JobSummary> =
                timeout(Duration::from_secs(10), self.work(&place, &Work::ListJobs)).await.ok()?.ok()?;
            Some(jobs.into_iter().map(move |job| (place.job_name(job.job), job)))
        });
        Ok(futures_util::future::join_all(lists).await.into_iter().flatten().flatten().collect())
    }

    pub async fn welcome(&self) -> anyhow::Result<Welcome> {
        Ok(self.connect().await?.welcome.clone())
    }

    /// Lets go of the runner. One that this process started gets a moment to end its jobs.
    pub async fn close(&self) {
        let Some(connection) = self.connection.lock().await.take() else { return };
        connection.link.close();
        if let Some(mut runner) = Arc::into_inner(connection).and_then(|connection| connection.runner) {
            let ended = timeout(Duration::from_secs(3), runner.0.wait()).await.is_ok();
            if ended && crate::privilege::is_root() {
                crate::runner::sandbox::cgroup::Cgroups::remove_for(&self.config.state_dir().join("runner"));
            }
        }
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &Request<&Work>, repeatable: bool) -> Result<T, String> {
        let request = Bytes::from(serde_json::to_vec(request).map_err(|error| error.to_string())?);
        let attempts = async {
            // A runner that is dying may take one more attempt down with it.
            for _ in 0..if repeatable { 3 } else { 1 } {
                let connection =
                    self.connect().await.map_err(|error| format!("The runner cannot be reached: {error:#}"))?;
                match connection.link.call(request.clone()).await.and_then(|reply| decode(&reply)) {
                    Ok(reply) => return Ok(reply),
                    Err(Failure::Refused(reason)) => return Err(reason),
                    Err(Failure::Lost) => {}
                }
            }
            Err("The workspace's worker was lost in mid-call, so the outcome is unknown. \
                 A new one starts with the next call: check before you repeat this one."
                .into())
        };
        if let Ok(reply) = timeout(DEADLINE, attempts).await {
            return reply;
        }
        self.replace_if_hung();
        Err("The workspace did not answer in time, so the outcome is unknown. Check before you repeat this call."
            .into())
    }

    fn replace_if_hung(&self) {
        let Some(connection) = self.connection.try_lock().ok().and_then(|slot| slot.clone()) else { return };
        let config = self.config.clone();
        tokio::spawn(async move {
            if hello(&connection.link, &config).await.is_ok() {
                return;
            }
            // Or it would keep its socket. One that systemd started is left to its watchdog.
            match &connection.runner {
                Some(runner) => runner.signal(rustix::process::Signal::KILL),
                None => connection.link.close(),
            }
        });
    }

    async fn connect(&self) -> anyhow::Result<Arc<Connection>> {
        let mut slot = self.connection.lock().await;
        if let Some(connection) = slot.as_ref().filter(|connection| !connection.link.is_closed()) {
            return Ok(connection.clone());
        }
        *slot = None;
        // The first try may reach a runner that is on its way out.
        let connection = match self.dial().await {
            Ok(connection) => connection,
            Err(_) => self.dial().await?,
        };
        Ok(slot.insert(Arc::new(connection)).clone())
    }

    async fn dial(&self) -> anyhow::Result<Connection> {
        let (stream, runner) = match &self.config.runner_socket {
            Some(path) => (
                UnixStream::connect(path).await.with_context(|| format!("cannot connect to {}", path.display()))?,
                None,
            ),
            None => standalone::connect(&self.config).await?,
        };
        let (reader, writer) = stream.into_split();
        let link = Link::new(reader, writer);
        let welcome = hello(&link, &self.config).await?;
        standalone::check_is_ours(&self.config, &welcome)?;
        Ok(Connection { link, welcome, runner })
    }
}

async fn hello(link: &Link, config: &Config) -> anyhow::Result<Welcome> {
    let hello = serde_json::to_vec(&Request::<()>::Hello { version: VERSION, settings: config.worker_settings() })?;
    let reply =
        timeout(Duration::from_secs(20), link.call(hello.into())).await.context("the runner does not answer")?;
    reply.and_then(|reply| decode(&reply)).map_err(|failure| match failure {
        Failure::Refused(reason) => anyhow!(reason),
        Failure::Lost => anyhow!("the runner ended at once; its log says why"),
    })
}

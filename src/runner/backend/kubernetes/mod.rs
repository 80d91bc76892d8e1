//! Sandboxes as pods. The runner keeps their records, and asks a server for each step in the cluster.
//!
//! The runner may share its user with the agent, so the cluster's credential stays in the server.
//!
//! A pod's init container runs the owner's image, gets a copy of the server's program, tests the network policy, and
//! exits. The sandbox's container then runs that program, read-only, as process 1. This worker listens on a socket, and
//! keeps its jobs when a connection ends.
//!
//! The file `pod-runs`, beside a sandbox's record, marks a pod that should be running. That is how a new runner finds
//! it, and how a stop is remembered while the cluster is down.

mod cluster;
mod inside;
mod volume;
mod waits;

pub use volume::has_claims;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::timeout;

use super::{Backend, Capabilities, Instance, Launch, Started, Volume};
use crate::protocol::cluster::{PodNews, RemovePod, StartPod};
use crate::protocol::error::{Error, Kind, Result};
use crate::protocol::names::SandboxId;
use crate::protocol::runner::{Spec, Usage};
use crate::protocol::stream::Stream;
use crate::runner::machine::PodSetup;
use crate::runner::servers::Servers;
use crate::runner::settings::SharedSettings;
use cluster::Cluster;
pub use inside::main;
use volume::{Claims, PodVolume};
use waits::Waits;

/// While this file is beside a sandbox's record, its pod is to run.
const RUNS: &str = "pod-runs";
/// A stop renames that file to this, which stays until the cluster has been told to end the pod.
const ENDS: &str = "pod-ends";
/// The time limit for a start that a call waits for. It leaves time to answer that call.
const START_TIME: Duration = Duration::from_secs(35);
/// A new sandbox may need a new node, and a large image.
const FIRST_START_TIME: Duration = Duration::from_secs(600);
/// A new sandbox is deleted if it fails to start, so it gets several attempts.
const ATTEMPTS: u32 = 4;
const RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Pods {
    pub cluster: Cluster,
    waits: Waits,
}

struct Pod;

impl Pods {
    pub fn new(servers: Servers, settings: SharedSettings) -> Self {
        Self { cluster: Cluster { servers, settings }, waits: Waits::default() }
    }

    /// Whether the sandbox with this directory has a pod that could not be ended yet.
    pub fn is_ending(directory: &Path) -> bool {
        directory.join(ENDS).exists()
    }

    /// Sends the request, and records its progress. Returns the first other reply.
    async fn follow(&self, request: &StartPod) -> Result<(PodNews, Stream)> {
        let mut stream = self.cluster.send(request).await?;
        loop {
            match Cluster::reply::<StartPod>(&mut stream).await? {
                PodNews::Progress(progress) => self.waits.advance(&request.sandbox, progress),
                news => return Ok((news, stream)),
            }
        }
    }

    async fn connect(&self, mut request: StartPod, can_wait: bool) -> Result<(PodNews, Stream)> {
        let id = request.sandbox.clone();
        let max_wait = if can_wait { FIRST_START_TIME } else { START_TIME };
        let attempts = async {
            let mut attempt = 1;
            loop {
                match self.follow(&request).await {
                    Err(error) if can_wait && error.kind == Kind::Unavailable && attempt < ATTEMPTS => attempt += 1,
                    followed => return followed,
                }
                request.is_fresh = false;
                tokio::time::sleep(RETRY_DELAY).await;
            }
        };
        let Ok(connected) = self.waits.run(&id, "asking the cluster", timeout(max_wait, attempts)).await? else {
            let progress = self.waits.progress(&id).unwrap_or_default();
            let seconds = max_wait.as_secs();
            let advice = if can_wait {
                ""
            } else {
                " Call again in a while. If no node can ever fit it, give it a smaller size."
            };
            return Err(Error::unavailable(format!("after {seconds} s, it is still {progress}.{advice}")));
        };
        self.waits.end(&id);
        connected
    }
}

#[async_trait]
impl Backend for Pods {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            outlives_runner: true,
            is_local: false,
            can_resize: false,
            has_independent_snapshots: true,
            borrow_seconds: 30,
        }
    }

    fn check(&self, _: &Spec) -> Result<()> {
        self.cluster.check()
    }

    fn unenforced_limits(&self) -> Vec<String> {
        vec!["tasks".into()]
    }

    fn progress(&self, id: &SandboxId, _: &Spec) -> Option<String> {
        self.waits.progress(id)
    }

    fn has_marked(&self, directory: &Path) -> bool {
        has_claims(directory)
    }

    fn volume(&self, id: &SandboxId, directory: &Path) -> Box<dyn Volume> {
        let cluster = self.cluster.clone();
        let waits = self.waits.clone();
        Box::new(PodVolume { cluster, waits, id: id.clone(), directory: directory.into() })
    }

    async fn start(&self, launch: Launch<'_>) -> io::Result<Started> {
        let Launch { id, role, directory, spec, settings, .. } = launch;
        let mut claims = Claims::read(directory).map_err(io::Error::other)?;
        let request = StartPod {
            sandbox: id.clone(),
            name: role.name().into(),
            claim: claims.current.clone(),
            is_claim_new: claims.is_new,
            is_fresh: !self.is_left_running(directory),
            image: spec.image_name().cloned(),
            size: spec.size.clone(),
            template: spec.template.clone(),
            setup: serde_json::to_string(&PodSetup::new(settings, spec, role)?)?,
        };
        self.cluster.check().map_err(io::Error::other)?;
        if request.is_fresh {
            // An unfinished stop is completed first. Otherwise a later start could mistake the old pod for the new one.
            self.end(id, directory).await.map_err(io::Error::other)?;
            std::fs::write(directory.join(RUNS), "")?;
        }
        match self.connect(request, launch.can_wait).await.map_err(io::Error::other)? {
            (PodNews::Connected(facts), stream) => {
                if claims.is_new || claims.facts != facts {
                    claims.is_new = false;
                    claims.facts = facts;
                    claims.save(directory).map_err(io::Error::other)?;
                }
                let (reader, writer) = tokio::io::split(stream);
                Ok(Started { instance: Arc::new(Pod), reader: Box::new(reader), writer: Box::new(writer) })
            }
            (PodNews::Failed(why) | PodNews::Progress(why), _) => {
                std::fs::remove_file(directory.join(RUNS))?;
                Err(io::Error::other(why))
            }
        }
    }

    fn is_left_running(&self, directory: &Path) -> bool {
        directory.join(RUNS).exists()
    }

    async fn end(&self, id: &SandboxId, directory: &Path) -> Result<()> {
        self.waits.end(id);
        match std::fs::rename(directory.join(RUNS), directory.join(ENDS)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(Error::internal(format!(
                    "Its pod may still run, since the stop cannot be recorded: {error}."
                )));
            }
            _ => {}
        }
        if Self::is_ending(directory) {
            let removed = self.cluster.ask(&RemovePod { sandbox: id.clone(), uid: None }).await;
            removed.map_err(|error| error.prefix("A pod may still run, and is ended once the cluster answers."))?;
            // If the file stays, the request is only sent again, which does no harm.
            let _ = std::fs::remove_file(directory.join(ENDS));
        }
        Ok(())
    }
}

#[async_trait]
impl Instance for Pod {
    fn usage(&self) -> Usage {
        Usage::default()
    }

    async fn stop(&self) -> String {
        String::new()
    }
}

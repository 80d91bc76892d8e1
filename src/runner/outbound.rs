//! Accepts the streams that a worker opens, and hands each to the egress, the installer or a server.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::protocol::names::SandboxId;
use crate::protocol::runner::{GitOrigin, Spec};
use crate::protocol::stream::Stream;
use crate::protocol::worker::Outbound;
use crate::runner::egress::Egress;
use crate::runner::git::GitServers;
use crate::runner::role::Role;
use crate::runner::supervisor::Worker;

/// A worker's further streams wait until one of these has ended. It is more than a worker's open and held connections
/// together, so that they keep no lookup waiting.
const MAX_STREAMS: usize = 1024;
/// Of those, this many may be for git and for packages.
const MAX_SERVED: usize = 128;
const OPENING_TIME: Duration = Duration::from_secs(30);

/// Where one worker's streams may go.
pub struct Routes {
    pub id: SandboxId,
    pub role: Role,
    pub spec: watch::Receiver<Spec>,
    pub egress: Egress,
    pub git: GitServers,
    pub installer: mpsc::Sender<ForInstaller>,
}

/// A sandbox's stream to the installer.
pub struct ForInstaller {
    pub from: SandboxId,
    pub kind: Outbound,
    pub stream: Stream,
    /// Until it is dropped, the stream counts as one of its sandbox's connections.
    pub _open: oneshot::Sender<()>,
}

/// Returns when the worker has gone, and ends its connections then.
pub async fn serve(worker: Arc<Worker>, routes: Routes) {
    let routes = Arc::new(routes);
    let served = Arc::new(Semaphore::new(MAX_SERVED));
    let mut connections = JoinSet::new();
    let accept = async {
        while let Ok(stream) = worker.connection.accept().await {
            connections.spawn(routes.clone().route(stream, served.clone()));
            while connections.try_join_next().is_some() {}
            if connections.len() >= MAX_STREAMS {
                connections.join_next().await;
            }
        }
    };
    tokio::select! {
        () = accept => {}
        () = worker.connection.closed() => {}
    }
}

impl Routes {
    /// A stream that has no route is dropped, which resets it.
    async fn route(self: Arc<Self>, mut stream: Stream, served: Arc<Semaphore>) {
        let Ok(Ok(opening)) = timeout(OPENING_TIME, stream.reader.receive(1024)).await else { return };
        match opening.decode() {
            Ok(Outbound::Connect { host, port }) => self.egress.carry(&host, port, stream).await,
            Ok(Outbound::Lookup(name)) => self.egress.look_up(&name, stream).await,
            Ok(Outbound::Proxy) => self.egress.proxy(stream).await,
            Ok(kind) => {
                let _turn = served.acquire().await;
                self.serve(kind, stream).await;
            }
            Err(_) => {}
        }
    }

    async fn serve(&self, kind: Outbound, stream: Stream) {
        match (&kind, &self.role) {
            (_, Role::Installer) => {}
            (Outbound::Git, Role::Host) => self.git.relay(GitOrigin::Host, stream).await,
            (Outbound::Git, Role::Client(name)) => {
                let given = self.spec.borrow().repositories.clone();
                let origin = GitOrigin::Sandbox { name: name.clone(), repositories: given.clone() };
                // An update that takes one away ends the connection.
                let mut spec = self.spec.clone();
                let has_lost_one = |spec: &Spec| given.iter().any(|name| !spec.repositories.contains(name));
                tokio::select! {
                    () = self.git.relay(origin, stream) => {}
                    _ = async { spec.wait_for(has_lost_one).await.map(drop) } => {}
                }
            }
            _ => {
                let (_open, closed) = oneshot::channel();
                if self.installer.send(ForInstaller { from: self.id.clone(), kind, stream, _open }).await.is_ok() {
                    // Nothing is ever sent on it.
                    let _ = closed.await;
                }
            }
        }
    }
}

//! Accepts the streams that a worker opens, and hands each to the proxy, the installer or a server.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::protocol::names::SandboxId;
use crate::protocol::runner::{GitOrigin, Spec};
use crate::protocol::stream::Stream;
use crate::protocol::worker::Outbound;
use crate::runner::egress::Proxy;
use crate::runner::git::GitServers;
use crate::runner::role::Role;
use crate::runner::supervisor::Worker;

/// A worker's further connections wait until one of these has ended.
const MAX_CONNECTIONS: usize = 128;
const OPENING_TIME: Duration = Duration::from_secs(30);

/// Where one worker's streams may go.
pub struct Routes {
    pub git: GitServers,
    /// The host workspace has the host's network instead, and every repository.
    pub sandbox: Option<SandboxRoutes>,
}

pub struct SandboxRoutes {
    pub id: SandboxId,
    pub role: Role,
    pub spec: watch::Receiver<Spec>,
    pub proxy: Proxy,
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
    let mut connections = JoinSet::new();
    let accept = async {
        while let Ok(stream) = worker.connection.accept().await {
            connections.spawn(routes.clone().route(stream));
            while connections.try_join_next().is_some() {}
            if connections.len() >= MAX_CONNECTIONS {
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
    async fn route(self: Arc<Self>, mut stream: Stream) {
        let Ok(Ok(opening)) = timeout(OPENING_TIME, stream.reader.receive(1024)).await else { return };
        match (opening.decode(), &self.sandbox) {
            (Ok(Outbound::Git), None) => self.git.relay(GitOrigin::Host, stream).await,
            (Ok(kind), Some(sandbox)) => sandbox.route(kind, stream, &self.git).await,
            _ => {}
        }
    }
}

impl SandboxRoutes {
    async fn route(&self, kind: Outbound, stream: Stream, git: &GitServers) {
        let before = self.spec.borrow().clone();
        match (kind, &self.role) {
            (Outbound::Proxy, _) => {
                self.while_allowed(|spec| spec.has_network_of(&before), self.proxy.relay(stream)).await
            }
            (Outbound::Git, Role::Host) => git.relay(GitOrigin::Host, stream).await,
            (Outbound::Git, Role::Client(name)) => {
                let origin = GitOrigin::Sandbox { name: name.clone(), repositories: before.repositories.clone() };
                let has_all = |spec: &Spec| before.repositories.iter().all(|name| spec.repositories.contains(name));
                self.while_allowed(has_all, git.relay(origin, stream)).await;
            }
            (kind @ (Outbound::Fetch | Outbound::Index), Role::Client(_)) => {
                let (_open, closed) = oneshot::channel();
                if self.installer.send(ForInstaller { from: self.id.clone(), kind, stream, _open }).await.is_ok() {
                    // Nothing is ever sent on it.
                    let _ = closed.await;
                }
            }
            (_, Role::Installer | Role::Host) => {}
        }
    }

    /// Ends an open connection as soon as an update takes away the access that it uses.
    async fn while_allowed(&self, is_allowed: impl Fn(&Spec) -> bool, connection: impl Future<Output = ()>) {
        let mut spec = self.spec.clone();
        let revoked = async { spec.wait_for(|spec| !is_allowed(spec)).await.map(drop) };
        tokio::select! {
            () = connection => {}
            _ = revoked => {}
        }
    }
}

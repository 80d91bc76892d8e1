//! Accepts the streams that a worker opens, and hands each to the proxy or to a server.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::timeout;

use super::egress::Proxy;
use super::git::GitServers;
use super::supervisor::Worker;
use crate::protocol::runner::GitOrigin;
use crate::protocol::stream::Stream;
use crate::protocol::worker::Outbound;

/// A worker's further connections wait until one of these has ended.
const MAX_CONNECTIONS: usize = 128;
const OPENING_TIME: Duration = Duration::from_secs(30);

/// Where one worker's streams may go.
pub struct Routes {
    /// The host workspace has the host's network instead.
    pub proxy: Option<Proxy>,
    /// The installer has no repository.
    pub git: Option<(GitServers, GitOrigin)>,
}

/// Returns when the worker has gone, and ends its connections then.
pub async fn serve(worker: Arc<Worker>, routes: Routes) {
    let routes = Arc::new(routes);
    let mut connections = JoinSet::new();
    let accept = async {
        while let Ok(stream) = worker.connection.accept().await {
            connections.spawn(routes.clone().follow(stream));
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
    async fn follow(self: Arc<Self>, mut stream: Stream) {
        let Ok(Ok(opening)) = timeout(OPENING_TIME, stream.reader.receive(1024)).await else { return };
        match (opening.decode(), &self.proxy, &self.git) {
            (Ok(Outbound::Proxy), Some(proxy), _) => proxy.relay(stream).await,
            (Ok(Outbound::Git), _, Some((servers, origin))) => servers.relay(origin, stream).await,
            _ => {}
        }
    }
}

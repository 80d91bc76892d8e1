//! The connection to the runner. A worker that listens outlives it, and gets another.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::protocol::connection::Connection;
use crate::protocol::stream::Stream;

/// Long enough for a server to restart.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct Runner(watch::Sender<Option<Arc<Connection>>>);

impl Runner {
    /// Ends the connection before it.
    pub fn connect(&self, connection: Arc<Connection>) {
        if let Some(old) = self.0.send_replace(Some(connection)) {
            old.close();
        }
    }

    pub async fn open(&self) -> io::Result<Stream> {
        let mut current = self.0.subscribe();
        let is_open = |current: &Option<Arc<Connection>>| current.as_ref().is_some_and(|current| !current.is_closed());
        let connected =
            tokio::time::timeout(RECONNECT_TIMEOUT, async { current.wait_for(is_open).await.ok()?.clone() }).await;
        connected.ok().flatten().ok_or(io::ErrorKind::BrokenPipe)?.open().await
    }
}

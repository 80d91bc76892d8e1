//! Passes git's connections from a workspace to a server, and says where each comes from.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::stream;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::protocol::connection::Connection;
use crate::protocol::runner::GitOrigin;
use crate::protocol::stream::{Message, Stream};

/// Long enough for a server to restart.
const PATIENCE: Duration = Duration::from_secs(20);
const NO_SERVER: &str = "HTTP/1.1 503 No server\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n\
                         The mcp-sandbox server is not running, and git goes through it. Try again later.\n";

/// The connected servers that serve git, the preferred one first.
#[derive(Clone, Default)]
pub struct GitServers(watch::Sender<Vec<Weak<Connection>>>);

impl GitServers {
    pub fn add(&self, server: &Arc<Connection>, is_owner: bool) {
        self.0.send_modify(|servers| {
            servers.retain(|server| server.strong_count() > 0);
            servers.insert(if is_owner { 0 } else { servers.len() }, Arc::downgrade(server));
        });
    }

    pub async fn relay(&self, origin: &GitOrigin, mut client: Stream) {
        match timeout(PATIENCE, self.open(origin)).await {
            Ok(Some(server)) => client.relay(server).await,
            Ok(None) | Err(_) => {
                let reply = stream::iter([Ok(NO_SERVER.into())]);
                if let Ok(Ok(())) = timeout(PATIENCE, client.writer.send_all(reply)).await {
                    client.linger().await;
                }
            }
        }
    }

    async fn open(&self, origin: &GitOrigin) -> Option<Stream> {
        let mut servers = self.0.subscribe();
        loop {
            let known: Vec<_> = servers.borrow_and_update().iter().filter_map(Weak::upgrade).collect();
            for server in known {
                if let Ok(mut stream) = server.open().await {
                    stream.writer.send(Message::encode(origin).ok()?).ok()?;
                    return Some(stream);
                }
            }
            servers.changed().await.ok()?;
        }
    }
}

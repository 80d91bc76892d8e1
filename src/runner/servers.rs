//! The connected servers that offer one service, such as git.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::watch;

use crate::protocol::connection::Connection;
use crate::protocol::runner::Opening;
use crate::protocol::stream::{Message, Stream};

/// Long enough for a server to restart.
pub const SERVER_TIMEOUT: Duration = Duration::from_secs(20);

/// The preferred one comes first.
#[derive(Clone, Default)]
pub struct Servers(watch::Sender<Vec<Weak<Connection>>>);

impl Servers {
    pub fn add(&self, server: &Arc<Connection>, is_owner: bool) {
        self.0.send_modify(|servers| {
            servers.retain(|server| server.strong_count() > 0);
            servers.insert(if is_owner { 0 } else { servers.len() }, Arc::downgrade(server));
        });
    }

    /// Waits a while for a server.
    pub async fn open(&self, opening: &Opening) -> Option<Stream> {
        tokio::time::timeout(SERVER_TIMEOUT, self.first(opening)).await.ok()?
    }

    async fn first(&self, opening: &Opening) -> Option<Stream> {
        let mut servers = self.0.subscribe();
        loop {
            let known: Vec<_> = servers.borrow_and_update().iter().filter_map(Weak::upgrade).collect();
            for server in known {
                if let Ok(mut stream) = server.open().await {
                    stream.writer.send(Message::encode(opening).ok()?).ok()?;
                    return Some(stream);
                }
            }
            servers.changed().await.ok()?;
        }
    }
}

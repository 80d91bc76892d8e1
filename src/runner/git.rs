//! Passes git's connections from a workspace to a server, and says where each comes from.

use futures_util::stream;
use tokio::time::timeout;

use super::servers::{SERVER_TIMEOUT, Servers};
use crate::protocol::runner::{GitOrigin, Opening};
use crate::protocol::stream::Stream;

const NO_SERVER: &str = "HTTP/1.1 503 No server\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n\
                         The mcp-sandbox server is not running, and git goes through it. Try again later.\n";

#[derive(Clone, Default)]
pub struct GitServers(pub Servers);

impl GitServers {
    pub async fn relay(&self, origin: GitOrigin, mut client: Stream) {
        if let Some(server) = self.0.open(&Opening::Git(origin)).await {
            return client.relay(server).await;
        }
        let reply = stream::iter([Ok(NO_SERVER.into())]);
        if let Ok(Ok(())) = timeout(SERVER_TIMEOUT, client.writer.send_all(reply)).await {
            client.linger().await;
        }
    }
}

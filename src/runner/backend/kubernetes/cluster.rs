//! Sends a request about the cluster to a server.

use crate::protocol::error::{Error, Result};
use crate::protocol::request::{MAX_REPLY, Request};
use crate::protocol::runner::Opening;
use crate::protocol::stream::Stream;
use crate::runner::servers::Servers;
use crate::runner::settings::SharedSettings;

#[derive(Clone)]
pub struct Cluster {
    pub servers: Servers,
    pub settings: SharedSettings,
}

impl Cluster {
    /// Fails if the settings have no cluster. It passes while there are none, since a server with a cluster may yet
    /// connect.
    pub fn check(&self) -> Result<()> {
        if self.settings.get().is_ok_and(|settings| !settings.sandboxes.has_cluster) {
            return Err(Error::unavailable("It runs in a cluster, and the owner has removed sandboxes.kubernetes."));
        }
        Ok(())
    }

    /// There is no time limit here, since the server sets one for each request.
    pub async fn ask<R: Request>(&self, request: &R) -> Result<R::Reply> {
        Self::reply::<R>(&mut self.send(request).await?).await
    }

    pub async fn send(&self, request: &impl Request) -> Result<Stream> {
        self.check()?;
        let mut stream = self.servers.open(&Opening::Cluster).await.ok_or_else(no_server)?;
        stream.writer.send(request.encode()?).map_err(|_| no_server())?;
        Ok(stream)
    }

    pub async fn reply<R: Request>(stream: &mut Stream) -> Result<R::Reply> {
        stream.reader.receive(MAX_REPLY).await.map_err(|_| no_server())?.reply_to::<R>()
    }
}

fn no_server() -> Error {
    Error::unavailable("The mcp-sandbox server has gone, and only it can reach the cluster.")
}

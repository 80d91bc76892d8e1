//! What the egress needs of the other sandboxes.

use async_trait::async_trait;
use futures_util::future::BoxFuture;

use super::policy::Refusal;
use crate::protocol::names::SandboxId;
use crate::protocol::stream::Stream;

#[async_trait]
pub trait Peers: Send + Sync {
    /// Connects to a port of the sandbox of this name, which is in small letters.
    async fn connect(&self, from: &SandboxId, name: &str, port: u16) -> Result<PeerConnection, Refusal>;

    /// Whether the workspace may reach a sandbox of this name.
    fn has(&self, from: &SandboxId, name: &str) -> bool;

    /// Connects a workspace to a server of its own, if one listens there.
    async fn connect_back(&self, from: &SandboxId, port: u16) -> Option<Stream>;
}

pub struct PeerConnection {
    pub stream: Stream,
    /// Completes if the connection is no longer allowed. Until it is dropped, the peer is not idle.
    pub revoked: BoxFuture<'static, ()>,
}

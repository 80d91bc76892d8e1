//! Connects one workspace to the ports of another.
//!
//! All who can use a workspace can use its connections. So it reaches only a sandbox that each of them could use.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;

use super::lifecycle::Sandbox;
use super::registry::Registry;
use crate::base::time::now;
use crate::protocol::error::{Hint, Kind};
use crate::protocol::names::{SandboxId, SandboxName};
use crate::protocol::runner::SandboxRef;
use crate::protocol::stream::Stream;
use crate::protocol::worker::Access;
use crate::runner::egress::{PeerConnection, Peers, Refusal};
use crate::runner::role::Role;

/// How soon an open connection ends once it is no longer allowed.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

#[async_trait]
impl Peers for Registry {
    async fn connect(&self, from: &SandboxId, name: &str, port: u16) -> Result<PeerConnection, Refusal> {
        let from = self.with_id(from).ok_or_else(|| Refusal::new("this sandbox has been deleted"))?;
        let peer = self.peer_of(&from, name)?;
        let lease = peer.lease(Access::IF_RUNNING, now()).await.map_err(|_| {
            Refusal::new(format!(
                "the sandbox {} is stopped. Start its server again, with a command there",
                peer.name()
            ))
        })?;
        let stream = lease.worker.connect(port).await.map_err(|error| match error.kind {
            Kind::NotFound => Refusal::new(format!("nothing listens on that port in the sandbox {}", peer.name())),
            _ => Refusal::new(error.message.trim_end_matches('.')),
        })?;
        let revoked = async move {
            let _lease = lease;
            while from.reaches(&peer) {
                tokio::time::sleep(WATCH_INTERVAL).await;
            }
        };
        Ok(PeerConnection { stream, revoked: revoked.boxed() })
    }

    fn has(&self, from: &SandboxId, name: &str) -> bool {
        !name.contains('.') && self.with_id(from).is_some_and(|from| self.peer_of(&from, name).is_ok())
    }

    async fn connect_back(&self, from: &SandboxId, port: u16) -> Option<Stream> {
        self.with_id(from)?.lease(Access::POLL, now()).await.ok()?.worker.connect(port).await.ok()
    }
}

impl Registry {
    /// A name in DNS has no capitals, and a sandbox's may.
    fn peer_of(&self, from: &Sandbox, name: &str) -> Result<Arc<Sandbox>, Refusal> {
        let mut names: Vec<SandboxName> = match &from.role {
            Role::Host => self.all().into_iter().map(|(name, _)| name).collect(),
            Role::Client(own) => from.spec().into_iter().flat_map(|spec| spec.peers).chain([own.clone()]).collect(),
            Role::Installer => Vec::new(),
        };
        names.retain(|other| other.as_str().eq_ignore_ascii_case(name));
        if names.is_empty() && from.role != Role::Host {
            return Err(Refusal {
                why: format!("{name} is not among this sandbox's peers"),
                hint: Some(Hint::AddPeer),
            });
        }
        // The name in small letters comes first.
        names.sort_by(|one, other| other.cmp(one));
        let name = names.first().map_or(name, SandboxName::as_str);
        let mut peers = names.iter().filter_map(|name| self.ready(&SandboxRef::Name(name.clone())).ok());
        peers.find(|peer| from.reaches(peer)).ok_or_else(|| {
            let cure =
                if from.role == Role::Host { "" } else { ". If you can use it, give peers to sandbox_update again" };
            Refusal::new(format!(
                "there is no sandbox {name}, or it needs a scope that a token which works here lacks{cure}"
            ))
        })
    }
}

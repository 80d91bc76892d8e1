//! Whether a link may be used now.

use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::base::time::now;
use crate::protocol::error::{Error, Result};
use crate::server::http::state::Server;
use crate::server::links::{self, Link};

pub fn find(server: &Server, token: &str) -> Result<Link> {
    let found = server.services.store.read(|db| links::find(db, token, now())).map_err(|error| {
        tracing::error!("cannot read a link: {error}");
        Error::internal("The server failed. Its log says why.")
    })?;
    let link = found.ok_or_else(gone)?;
    if server.services.store.is_paused() {
        return Err(Error::unavailable("The owner has paused all agent access."));
    }
    Ok(link)
}

/// A workspace has few streams, so one link must not be able to hold them all.
pub async fn permit(server: &Server, holder: &str, permits: usize, wait: Duration) -> Result<OwnedSemaphorePermit> {
    match timeout(wait, server.transfers.of(holder, permits).acquire_owned()).await {
        Ok(Ok(permit)) => Ok(permit),
        _ => Err(Error::retry_after(60, "This link is busy with other transfers.")),
    }
}

/// A workspace's error is for the agent, and may have a path of the host. The visitor gets `text` instead.
pub fn for_visitor(error: Error, text: &str) -> Error {
    Error::new(error.kind, text)
}

pub fn gone() -> Error {
    Error::not_found("This link has expired, has been used, or never existed. Ask whoever sent it for a new one.")
}

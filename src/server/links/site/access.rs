//! Whether a link may be used now.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::base::time::{Time, now};
use crate::protocol::error::{Error, Result};
use crate::server::config::values::PublicUrl;
use crate::server::limits::semaphores::Semaphores;
use crate::server::links::state::Links;
use crate::server::links::table::{self, Link};
use crate::server::oauth::client::Client;
use crate::server::oauth::grant::scopes_in_force;
use crate::server::oauth::scope::Scopes;
use crate::server::services::Services;
use crate::server::workspaces::runner::client::Runner;

/// Another process can revoke a link or its client, so a transfer has to look.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// What the requests of visitors share.
pub struct Site {
    pub services: Arc<Services>,
    pub links: Arc<Links>,
    pub public: PublicUrl,
    /// The transfers that are under way, by link.
    pub transfers: Semaphores,
}

impl Site {
    /// The runner as the link's maker sees it now. A workspace may have come to need a scope which that token lacks.
    pub fn runner_for(&self, link: &Link) -> Runner {
        let scopes = self.services.store.read(|db| match link.grant {
            Some(grant) => scopes_in_force(db, grant, now()),
            None if link.client == "stdio" => Ok(Scopes::all()),
            None => Client::scopes(db, &link.client, now()),
        });
        self.links.workspaces.runner.on_behalf(scopes.unwrap_or_default())
    }
}

pub fn find(site: &Site, token: &str) -> Result<Link> {
    find_as_of(site, token, now())
}

/// Completes once a link is no longer valid. A transfer that `began` in time may outlast the link's expiry.
pub async fn ended(site: Arc<Site>, token: String, began: Option<Time>) -> Error {
    loop {
        tokio::time::sleep(WATCH_INTERVAL).await;
        if let Err(error) = find_as_of(&site, &token, began.unwrap_or_else(now)) {
            return error;
        }
    }
}

pub fn find_as_of(site: &Site, token: &str, began: Time) -> Result<Link> {
    let found = table::find(&site.services.store, token, began).map_err(|error| {
        tracing::error!("cannot read a link: {error}");
        Error::internal("The server failed. Its log says why.")
    })?;
    let link = found.ok_or_else(gone)?;
    if site.services.store.is_paused() {
        return Err(Error::unavailable("The owner has paused all agent access."));
    }
    Ok(link)
}

/// A workspace has few streams, so one link must not be able to hold them all.
pub async fn permit(site: &Site, holder: &str, permits: usize, wait: Duration) -> Result<OwnedSemaphorePermit> {
    match timeout(wait, site.transfers.of(holder, permits).acquire_owned()).await {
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

//! Makes links.

use std::sync::Arc;

use super::settings::Settings;
use super::table::{self, Insertion, Link, MAX_LINKS, Target};
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::time::Time;
use crate::protocol::error::Error;
use crate::protocol::error::Result;
use crate::server::config::values::PublicUrl;
use crate::server::oauth::grant;
use crate::server::services::Transport;
use crate::server::workspaces::runner::client::Runner;
use crate::server::workspaces::state::{HasRunner, Workspaces};

pub struct Links {
    pub workspaces: Arc<Workspaces>,
    pub settings: Arc<Settings>,
}

pub struct Created {
    pub url: String,
    pub expires: Time,
}

impl Links {
    /// Stores a new link. It expires earlier than asked if its token does.
    pub async fn create(&self, link: Link, expires: Time) -> Result<Created> {
        let services = &self.workspaces.services;
        let cannot_save = |error: anyhow::Error| Error::internal(format!("The link cannot be saved: {error:#}"));
        let token_ends = link.grant.map(|grant| services.store.read(|db| grant::fixed_end(db, grant))).transpose();
        let expires =
            token_ends.map_err(|error| cannot_save(error.into()))?.flatten().map_or(expires, |end| end.min(expires));
        let public = self.running_public_url().await.ok_or_else(|| {
            Error::unavailable(
                "Links need the HTTP server, which is not running. The owner can start it with `mcp-sandbox serve`.",
            )
        })?;
        let token = hex(&random::<20>());
        let url = match &link.target {
            Target::Preview(_) => {
                let message = "This server cannot share a port, because a preview must not be on the server's own origin. \
                        The owner can set preview_domain.";
                let domain = self.preview_domain(&public).ok_or_else(|| Error::unavailable(message))?;
                let port = public.url.port().map(|port| format!(":{port}"));
                format!("{}://{token}.{domain}{}/", public.url.scheme(), port.unwrap_or_default())
            }
            _ => format!("{}/share/{token}", public.origin),
        };
        let saved = services.store.write(move |db| table::insert(db, &token, &link, expires));
        match saved.await.map_err(cannot_save)? {
            Insertion::NoAccess => Err(Error::invalid("This client has lost its access, so no link was made.")),
            Insertion::TooMany => Err(Error::limit(format!(
                "This client has {MAX_LINKS} links, which is the limit. Wait until some expire, or delete their sandbox."
            ))),
            Insertion::Done => Ok(Created { url, expires }),
        }
    }

    pub fn preview_domain(&self, public: &PublicUrl) -> Option<&str> {
        let configured = self.settings.preview_domain.as_ref().map(|domain| domain.0.as_str());
        configured.or(public.is_local().then_some("localhost"))
    }

    /// Where the HTTP server is, if it runs.
    async fn running_public_url(&self) -> Option<PublicUrl> {
        let services = &self.workspaces.services;
        let runs = services.transport == Transport::Http || self.workspaces.is_beside_server().await;
        services.store.public_url().filter(|_| runs)
    }
}

impl HasRunner for Links {
    fn runner(&self) -> &Runner {
        &self.workspaces.runner
    }
}

//! Expiring, unguessable links to a file or a port in a workspace. Only their hashes are stored.

use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use crate::base::crypto::{random, sha256};
use crate::base::encoding::hex;
use crate::base::time::{Time, now};
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;
use crate::server::config::PublicUrl;
use crate::server::services::Services;
use crate::server::store;
use crate::server::workspace::Workspace;

const MAX_LINKS: i64 = 10_000;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Download(String),
    /// A directory, as an archive.
    Archive(String),
    Upload(String),
    Preview(u16),
}

pub struct Link {
    pub client: String,
    pub workspace: Workspace,
    pub target: Target,
}

/// Returns the URL.
pub async fn create(services: &Services, link: Link, expires: Time) -> Result<String> {
    let public = services.running_public_url().await.ok_or_else(|| {
        Error::unavailable(
            "Links need the HTTP server, which is not running. The owner can start it with `mcp-sandbox serve`.",
        )
    })?;
    let token = hex(&random::<20>());
    let url = match &link.target {
        Target::Preview(_) => {
            let cure = "This server cannot share a port, because a preview must not be on the server's own origin. \
                        The owner can set preview_domain.";
            let domain = preview_domain(services, &public).ok_or_else(|| Error::unavailable(cure))?;
            let port = public.url.port().map(|port| format!(":{port}"));
            format!("{}://{token}.{domain}{}/", public.url.scheme(), port.unwrap_or_default())
        }
        _ => format!("{}/share/{token}", public.origin),
    };
    let saved = services.store.write(move |db| {
        db.execute("DELETE FROM links WHERE expires <= ?", [now()])?;
        let insert =
            "INSERT INTO links SELECT ?1, ?2, ?3, ?4, ?5 WHERE (SELECT count(*) FROM links WHERE client = ?2) < ?6";
        db.execute(
            insert,
            params![
                sha256(&token),
                link.client,
                link.workspace.sandbox().map(SandboxName::as_str),
                serde_json::json!(link.target).to_string(),
                expires,
                MAX_LINKS
            ],
        )
    });
    match saved.await.map_err(|error| Error::internal(format!("The link cannot be saved: {error:#}")))? {
        0 => Err(Error::limit(format!(
            "This client has {MAX_LINKS} links, which is the limit. Wait until some expire, or delete their sandbox."
        ))),
        _ => Ok(url),
    }
}

pub fn preview_domain<'a>(services: &'a Services, public: &PublicUrl) -> Option<&'a str> {
    services.config.preview_domain.as_ref().map(|domain| domain.0.as_str()).or(public.is_local().then_some("localhost"))
}

pub fn find(db: &Connection, token: &str, now: Time) -> store::Result<Option<Link>> {
    let mut query = db.prepare_cached("SELECT client, sandbox, target FROM links WHERE hash = ? AND expires > ?")?;
    let row: Option<(String, Option<String>, String)> =
        query.query_row(params![sha256(token), now], |row| row.try_into()).optional()?;
    Ok(row.and_then(|(client, sandbox, target)| {
        Some(Link {
            client,
            workspace: match sandbox {
                Some(name) => Workspace::Sandbox(SandboxName::parse(&name).ok()?),
                None => Workspace::Host,
            },
            target: serde_json::from_str(&target).ok()?,
        })
    }))
}

pub fn spend(db: &Connection, token: &str) -> store::Result<()> {
    db.execute("DELETE FROM links WHERE hash = ?", [sha256(token)]).map(drop)
}

/// A link must not lead into a later sandbox of the same name.
pub async fn forget(services: &Services, sandbox: &SandboxName) -> Result<()> {
    let any = "SELECT EXISTS (SELECT 1 FROM links WHERE sandbox = ?)";
    let sandbox = sandbox.to_string();
    if services.store.read(|db| db.query_row(any, [&sandbox], |row| row.get(0))).unwrap_or(true) {
        services
            .store
            .write(move |db| db.execute("DELETE FROM links WHERE sandbox = ?", [&sandbox]))
            .await
            .map_err(|error| Error::internal(format!("The sandbox's links cannot be removed: {error:#}")))?;
    }
    Ok(())
}

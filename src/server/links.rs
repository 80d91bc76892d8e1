//! Expiring, unguessable links to a file or a port in a workspace. Only their hashes are stored.

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};

use crate::base::crypto::{random, sha256};
use crate::base::encoding::hex;
use crate::base::text::one_line;
use crate::base::time::{Time, now};
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;
use crate::server::config::PublicUrl;
use crate::server::oauth::client::Client;
use crate::server::oauth::scope::Scope;
use crate::server::services::Services;
use crate::server::store;
use crate::server::workspace::Workspace;

const MAX_LINKS: i64 = 10_000;
/// The SQL for a link's id: the start of its token's hash.
const ID: &str = "lower(hex(substr(hash, 1, 6)))";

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

pub struct Listed {
    /// Names the link in lists. Unlike its token, it gives no access.
    pub id: String,
    pub link: Link,
    pub expires: Time,
}

impl Link {
    fn from_row(row: &Row<'_>) -> store::Result<Option<Self>> {
        let (client, sandbox, target): (String, Option<String>, String) = (row.get(0)?, row.get(1)?, row.get(2)?);
        let workspace = Workspace::sandbox_or_host(&sandbox.unwrap_or_default()).ok();
        Ok(workspace.zip(serde_json::from_str(&target).ok()).map(|(workspace, target)| Self {
            client,
            workspace,
            target,
        }))
    }
}

impl Target {
    /// Its kind, and what it leads to.
    pub fn describe(&self) -> (&'static str, String) {
        match self {
            Self::Download(path) => ("download", one_line(path, 300)),
            Self::Archive(path) => ("archive", one_line(path, 300)),
            Self::Upload(path) => ("upload", one_line(path, 300)),
            Self::Preview(port) => ("preview", format!("port {port}")),
        }
    }
}

/// Stores a new link, and returns its URL.
pub async fn create(services: &Services, link: Link, expires: Time) -> Result<String> {
    let public = services.running_public_url().await.ok_or_else(|| {
        Error::unavailable(
            "Links need the HTTP server, which is not running. The owner can start it with `mcp-sandbox serve`.",
        )
    })?;
    let token = hex(&random::<20>());
    let url = match &link.target {
        Target::Preview(_) => {
            let message = "This server cannot share a port, because a preview must not be on the server's own origin. \
                        The owner can set preview_domain.";
            let domain = preview_domain(services, &public).ok_or_else(|| Error::unavailable(message))?;
            let port = public.url.port().map(|port| format!(":{port}"));
            format!("{}://{token}.{domain}{}/", public.url.scheme(), port.unwrap_or_default())
        }
        _ => format!("{}/share/{token}", public.origin),
    };
    let saved = services.store.write(move |db| {
        // The owner may have revoked it while its call was under way.
        let needed = if link.workspace == Workspace::Host { Scope::Host } else { Scope::Sandbox };
        if !Client::may(db, &link.client, needed, now())? {
            return Ok(None);
        }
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
        .map(Some)
    });
    match saved.await.map_err(|error| Error::internal(format!("The link cannot be saved: {error:#}")))? {
        None => Err(Error::invalid("This client has lost its access, so no link was made.")),
        Some(0) => Err(Error::limit(format!(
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
    Ok(query.query_row(params![sha256(token), now], Link::from_row).optional()?.flatten())
}

/// The links that have not expired, newest first.
pub fn list(db: &Connection, now: Time) -> store::Result<Vec<Listed>> {
    let query =
        format!("SELECT client, sandbox, target, {ID}, expires FROM links WHERE expires > ? ORDER BY rowid DESC");
    let listed = |row: &Row<'_>| {
        let (id, expires) = (row.get(3)?, row.get(4)?);
        Ok(Link::from_row(row)?.map(|link| Listed { id, link, expires }))
    };
    db.prepare(&query)?.query_map([now], listed)?.filter_map(store::Result::transpose).collect()
}

/// Deletes the link that has this id or URL. Returns a message for the owner, or `None` if there is no such link.
pub fn revoke(db: &Connection, name: &str) -> store::Result<Option<String>> {
    let token = name.split(['/', '.']).find(|part| part.len() == 40);
    let id = token.and_then(|token| hex(&sha256(token)).get(..12).map(String::from)).unwrap_or(name.into());
    let delete = format!("DELETE FROM links WHERE {ID} = ? RETURNING client, sandbox, target");
    let link = db.query_row(&delete, [id], Link::from_row).optional()?.flatten();
    Ok(link.map(|link| format!("The link to {} in {} was revoked.", link.target.describe().1, link.workspace)))
}

/// Whether the client has a link that has not expired.
pub fn any_of(db: &Connection, client: &str, now: Time) -> store::Result<bool> {
    let any = "SELECT EXISTS (SELECT 1 FROM links WHERE client = ? AND expires > ?)";
    db.query_row(any, params![client, now], |row| row.get(0))
}

/// Deletes a link that works only once, and has been used.
pub fn spend(db: &Connection, token: &str) -> store::Result<()> {
    db.execute("DELETE FROM links WHERE hash = ?", [sha256(token)]).map(drop)
}

/// Deletes a sandbox's links, so that none leads into a later sandbox of the same name.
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

//! The links in the database. Only the hashes of their tokens are stored.

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};

use crate::base::crypto::sha256;
use crate::base::encoding::hex;
use crate::base::json::to_json;
use crate::base::text::one_line;
use crate::base::time::{Time, now};
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;
use crate::server::names::Workspace;
use crate::server::oauth::client::Client;
use crate::server::oauth::grant::Caller;
use crate::server::oauth::scope::Scope;
use crate::server::store::{self, Stop, Store};

pub const MAX_LINKS: i64 = 10_000;
/// The SQL for a link's id: the start of its token's hash.
const ID: &str = "lower(hex(substr(hash, 1, 6)))";
const COLUMNS: &str = "client, sandbox, target, grant_id, replaces";
/// The SQL for whether a link was valid at the time `?1`, and the sign-in that made it still is at `?2`.
const IS_VALID: &str = "expires > ?1 AND (client = 'stdio' OR EXISTS (
    SELECT 1 FROM grants JOIN tokens ON tokens.grant_id = grants.id
    WHERE grants.client = links.client AND grants.id = coalesce(links.grant_id, grants.id)
      AND revoked IS NULL AND used IS NULL AND tokens.expires > ?2))";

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
    /// The sign-in that made it, and with which it ends.
    pub grant: Option<i64>,
    /// If the link is an upload, this is the version of the file that was there when the link was made.
    pub replaces: Option<String>,
}

pub struct Listed {
    /// Names the link in lists. Unlike its token, it gives no access.
    pub id: String,
    pub link: Link,
    pub expires: Time,
}

impl Link {
    pub fn new(caller: &Caller, workspace: Workspace, target: Target) -> Self {
        Self { client: caller.client.clone(), workspace, target, grant: caller.grant, replaces: None }
    }

    fn from_row(row: &Row<'_>) -> store::Result<Option<Self>> {
        let client: String = row.get(0)?;
        let sandbox: Option<String> = row.get(1)?;
        let target: String = row.get(2)?;
        let grant = row.get(3)?;
        let replaces = row.get(4)?;
        let workspace = Workspace::sandbox_or_host(&sandbox.unwrap_or_default()).ok();
        Ok(workspace.zip(serde_json::from_str(&target).ok()).map(|(workspace, target)| Self {
            client,
            workspace,
            target,
            grant,
            replaces,
        }))
    }
}

impl Listed {
    fn from_row(row: &Row<'_>) -> store::Result<Option<Self>> {
        let id = row.get(5)?;
        let expires = row.get(6)?;
        Ok(Link::from_row(row)?.map(|link| Self { id, link, expires }))
    }

    /// What the owner is told once it is revoked.
    pub fn revoked(&self) -> String {
        format!("The link to {} in {} was revoked.", self.link.target.subject(), self.link.workspace)
    }

    fn is_being_revoked(&self, store: &Store) -> bool {
        store.waiting.has(&Stop::Link(self.id.clone())) || store.is_being_revoked(&self.link.client)
    }
}

impl Target {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Download(_) => "download",
            Self::Archive(_) => "archive",
            Self::Upload(_) => "upload",
            Self::Preview(_) => "preview",
        }
    }

    /// The path or the port, for the owner to read.
    pub fn subject(&self) -> String {
        match self {
            Self::Download(path) | Self::Archive(path) | Self::Upload(path) => one_line(path, 300),
            Self::Preview(port) => format!("port {port}"),
        }
    }
}

pub enum Insertion {
    Done,
    /// The owner has revoked its client while the call was under way.
    NoAccess,
    TooMany,
}

pub fn insert(db: &Connection, token: &str, link: &Link, expires: Time) -> store::Result<Insertion> {
    let needed = if link.workspace == Workspace::Host { Scope::Host } else { Scope::Sandbox };
    if !Client::may(db, &link.client, needed, now())? {
        return Ok(Insertion::NoAccess);
    }
    db.execute("DELETE FROM links WHERE expires <= ?", [now()])?;
    let insert = "INSERT INTO links SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7
                  WHERE (SELECT count(*) FROM links WHERE client = ?2) < ?8";
    let sandbox = link.workspace.sandbox().map(SandboxName::as_str);
    let target = to_json(&link.target);
    let values = params![sha256(token), link.client, sandbox, target, expires, link.grant, link.replaces, MAX_LINKS];
    Ok(if db.execute(insert, values)? == 0 { Insertion::TooMany } else { Insertion::Done })
}

/// The link, if it had not expired at `began` and has not been revoked since.
pub fn find(store: &Store, token: &str, began: Time) -> store::Result<Option<Link>> {
    let query = format!("SELECT {COLUMNS}, {ID}, expires FROM links WHERE {IS_VALID} AND hash = ?3");
    let values = params![began, now(), sha256(token)];
    let found = store.read(|db| db.prepare_cached(&query)?.query_row(values, Listed::from_row).optional())?;
    Ok(found.flatten().filter(|listed| !listed.is_being_revoked(store)).map(|listed| listed.link))
}

/// The links that work, newest first.
pub fn list(store: &Store, db: &Connection, now: Time) -> store::Result<Vec<Listed>> {
    let query = format!("SELECT {COLUMNS}, {ID}, expires FROM links WHERE {IS_VALID} ORDER BY rowid DESC");
    let all: Vec<Option<Listed>> =
        db.prepare(&query)?.query_map([now, now], Listed::from_row)?.collect::<store::Result<_>>()?;
    Ok(all.into_iter().flatten().filter(|listed| !listed.is_being_revoked(store)).collect())
}

/// The link that has this id or URL.
pub fn find_by_name(db: &Connection, name: &str, now: Time) -> store::Result<Option<Listed>> {
    let token = name.split(['/', '.']).find(|part| part.len() == 40);
    let id = token.and_then(|token| hex(&sha256(token)).get(..12).map(String::from)).unwrap_or(name.into());
    let query = format!("SELECT {COLUMNS}, {ID}, expires FROM links WHERE {IS_VALID} AND {ID} = ?3");
    Ok(db.query_row(&query, params![now, now, id], Listed::from_row).optional()?.flatten())
}

pub fn revoke(db: &Connection, id: &str) -> store::Result<()> {
    db.execute(&format!("DELETE FROM links WHERE {ID} = ?"), [id]).map(drop)
}

/// Deletes a link that works only once, and has been used.
pub fn spend(db: &Connection, token: &str) -> store::Result<()> {
    db.execute("DELETE FROM links WHERE hash = ?", [sha256(token)]).map(drop)
}

/// Deletes a sandbox's links, so that none leads into a later sandbox of the same name.
pub async fn forget(store: &Store, sandbox: &SandboxName) -> Result<()> {
    let any = "SELECT EXISTS (SELECT 1 FROM links WHERE sandbox = ?)";
    let sandbox = sandbox.to_string();
    if store.read(|db| db.query_row(any, [&sandbox], |row| row.get(0))).unwrap_or(true) {
        store
            .write(move |db| db.execute("DELETE FROM links WHERE sandbox = ?", [&sandbox]))
            .await
            .map_err(|error| Error::internal(format!("The sandbox's links cannot be removed: {error:#}")))?;
    }
    Ok(())
}

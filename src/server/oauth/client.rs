//! Clients: how they register (RFC 7591), are stored, and prove who they are.

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde_json::Value;
use subtle::ConstantTimeEq;

use super::scope::{Scope, Scopes};
use super::{Code, Error, new_secret, redirect};
use crate::base::crypto::{random, sha256};
use crate::base::encoding::hex;
use crate::base::json;
use crate::base::text::one_line;
use crate::base::time::Time;
use crate::server::store;

/// How many clients that the owner never let in are kept. With the limits on each, they take under 30 MB.
const MAX_UNAUTHORIZED: i64 = 5000;
const MAX_URIS: usize = 10;
const COLUMNS: &str = "id, kind, name, redirect_uris, secret_hash, fresh_until, authorized, last_active";

pub const AUTH_METHODS: [&str; 3] = ["none", "client_secret_post", "client_secret_basic"];

// The values of `Client::kind`: how the client came to be known.
const REGISTERED: &str = "registered";
pub const DOCUMENT: &str = "document";
pub const MANUAL: &str = "manual";
pub const TOKEN: &str = "token";

#[derive(Clone)]
pub struct Client {
    pub id: String,
    pub kind: String,
    /// Whatever the client chose to call itself.
    pub name: String,
    pub redirect_uris: Vec<String>,
    pub(super) secret_hash: Option<Vec<u8>>,
    /// Until when its metadata document is used without being fetched again.
    pub fresh_until: Option<Time>,
    /// When the owner last let it in.
    pub authorized: Option<Time>,
    /// The time of its last call, to the minute.
    pub last_active: Option<Time>,
}

impl Client {
    pub fn new(kind: &str, name: &str, redirect_uris: Vec<String>) -> Self {
        let id = hex(&random::<10>());
        // Escaping can make the name several times longer, so it is cut once more.
        let name = one_line(&one_line(name.trim(), 80), 100);
        Self {
            id,
            kind: kind.into(),
            name,
            redirect_uris,
            secret_hash: None,
            fresh_until: None,
            authorized: None,
            last_active: None,
        }
    }

    /// Returns the new client, and the response for it. Metadata that this server does not support is replaced, not
    /// refused (RFC 7591 §3.2.1).
    pub fn register(request: &[u8], now: Time) -> Result<(Self, Value), Error> {
        let metadata = json::parse(request).ok().filter(Value::is_object);
        let metadata =
            metadata.ok_or_else(|| Code::InvalidClientMetadata.because("The body must be a JSON object."))?;
        let mut client = Self::from_metadata(REGISTERED, &metadata)?;
        let asked = json::text(&metadata, "/token_endpoint_auth_method");
        let method = if AUTH_METHODS.contains(&asked) { asked } else { "client_secret_basic" };
        let secret = (method != "none").then(|| client.issue_secret());
        let reply = json::without_nulls(serde_json::json!({
            "client_id": client.id,
            "client_id_issued_at": now,
            "client_name": client.name,
            "redirect_uris": client.redirect_uris,
            "token_endpoint_auth_method": method,
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "client_secret": secret,
            "client_secret_expires_at": secret.as_ref().map(|_| 0),
        }));
        Ok((client, reply))
    }

    /// Reads RFC 7591 metadata. URIs that this server would never redirect to are dropped.
    pub fn from_metadata(kind: &str, metadata: &Value) -> Result<Self, Error> {
        let uris = metadata.get("redirect_uris").and_then(Value::as_array).map(Vec::as_slice).unwrap_or_default();
        let usable: Vec<String> = uris
            .iter()
            .filter_map(Value::as_str)
            .filter(|uri| redirect::parse(uri).is_some())
            .map(Into::into)
            .collect();
        // Gemini CLI registers so when it wants to refresh and has lost its tokens.
        if uris.is_empty() {
            return Err(Code::InvalidRedirectUri.because(
                "redirect_uris needs 1 to 10 URIs, and has none. If this client worked before, it has lost its tokens: \
                 sign in again. In Gemini CLI, that is /mcp auth and the server's name.",
            ));
        }
        if usable.is_empty() || usable.len() > MAX_URIS {
            return Err(Code::InvalidRedirectUri
                .because("redirect_uris needs 1 to 10 URIs, each https, or http on loopback, with no fragment."));
        }
        let name = metadata.get("client_name").and_then(Value::as_str).filter(|name| !name.trim().is_empty());
        Ok(Self::new(kind, name.unwrap_or("Unnamed client"), usable))
    }

    /// Makes this a confidential client, and returns its secret.
    pub fn issue_secret(&mut self) -> String {
        let secret = new_secret("cs");
        self.secret_hash = Some(sha256(&secret));
        secret
    }

    pub fn authenticate(&self, secret: Option<&str>) -> Result<(), Error> {
        match &self.secret_hash {
            Some(hash) if !bool::from(hash.ct_eq(&sha256(secret.unwrap_or_default()))) => {
                Err(Code::InvalidClient.because("The client secret is wrong or missing."))
            }
            _ => Ok(()),
        }
    }

    pub fn find(db: &Connection, id: &str) -> store::Result<Option<Self>> {
        db.prepare_cached(&format!("SELECT {COLUMNS} FROM clients WHERE id = ?"))?
            .query_row([id], Self::from_row)
            .optional()
    }

    /// Stores the client, and evicts the oldest that were never authorized. Clients replay a cached
    /// id for ever, so one that has been authorized stays.
    pub fn save(&self, db: &Connection, now: Time) -> store::Result<()> {
        let uris = Value::from(self.redirect_uris.clone()).to_string();
        db.execute(
            "INSERT INTO clients VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, NULL, '')
             ON CONFLICT DO UPDATE SET name = ?3, redirect_uris = ?4, fresh_until = ?7,
                                       authorized = coalesce(?8, authorized)",
            params![self.id, self.kind, self.name, uris, self.secret_hash, now, self.fresh_until, self.authorized],
        )?;
        let evict = "DELETE FROM clients WHERE rowid IN
                     (SELECT rowid FROM clients WHERE authorized IS NULL
                      ORDER BY created DESC, rowid DESC LIMIT -1 OFFSET ?)";
        db.execute(evict, [MAX_UNAUTHORIZED]).map(drop)
    }

    /// Every client that was ever let in, with the scopes that it holds now.
    pub fn authorized(db: &Connection, now: Time) -> store::Result<Vec<(Self, Scopes)>> {
        let query = format!("SELECT {COLUMNS} FROM clients WHERE authorized IS NOT NULL ORDER BY authorized DESC");
        let clients: Vec<Self> = db.prepare(&query)?.query_map([], Self::from_row)?.collect::<Result<_, _>>()?;
        clients.into_iter().map(|client| Self::scopes(db, &client.id, now).map(|scopes| (client, scopes))).collect()
    }

    /// What all its sign-ins together allow now.
    pub fn scopes(db: &Connection, id: &str, now: Time) -> store::Result<Scopes> {
        let mut query = db.prepare_cached(
            "SELECT coalesce(group_concat(scopes, ' '), '') FROM grants WHERE client = ? AND revoked IS NULL
             AND EXISTS (SELECT 1 FROM tokens WHERE grant_id = grants.id AND used IS NULL AND expires > ?)",
        )?;
        query.query_row(params![id, now], |row| Ok(Scopes::parse(&row.get::<_, String>(0)?)))
    }

    /// Whether the client holds a scope now. A client on `stdio` always does, as it has no sign-in that could end.
    pub fn may(db: &Connection, id: &str, scope: Scope, now: Time) -> store::Result<bool> {
        Ok(id == "stdio" || Self::scopes(db, id, now)?.allows(scope))
    }

    pub fn mark_active(db: &Connection, id: &str, now: Time) -> store::Result<()> {
        let update = "UPDATE clients SET last_active = ?2 WHERE id = ?1 AND coalesce(last_active, 0) / 60 < ?2 / 60";
        db.prepare_cached(update)?.execute(params![id, now]).map(drop)
    }

    /// The scopes that the owner has refused it, or taken from it.
    pub fn withheld(db: &Connection, id: &str) -> store::Result<Scopes> {
        let stored = db.query_row("SELECT withheld FROM clients WHERE id = ?", [id], |row| row.get::<_, String>(0));
        Ok(Scopes::parse(&stored.optional()?.unwrap_or_default()))
    }

    /// Remembers the owner's decision: of the scopes that were `offered`, the client is to have only those `kept`.
    pub fn decide(db: &Connection, id: &str, offered: Scopes, kept: Scopes) -> store::Result<()> {
        let earlier = Self::withheld(db, id)?;
        let is_withheld = |&scope: &Scope| (earlier.contains(scope) || offered.allows(scope)) && !kept.allows(scope);
        let withheld: Scopes = Scope::ALL.into_iter().filter(is_withheld).collect();
        db.execute("UPDATE clients SET withheld = ? WHERE id = ?", [&withheld.to_string(), id]).map(drop)
    }

    /// Takes from its tokens and links whatever `kept` does not allow.
    pub fn narrow(db: &Connection, id: &str, kept: Scopes) -> store::Result<()> {
        let mut query = db.prepare(
            "SELECT DISTINCT tokens.scopes FROM tokens JOIN grants ON grants.id = grant_id WHERE client = ?1
             UNION SELECT scopes FROM grants WHERE client = ?1",
        )?;
        for old in query.query_map([id], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()? {
            let scopes = Scopes::parse(&old);
            if scopes.within(kept) != scopes {
                Self::decide(db, id, scopes, kept)?;
                let values = params![id, old, scopes.narrowed(kept).to_string()];
                db.execute("UPDATE grants SET scopes = ?3 WHERE client = ?1 AND scopes = ?2", values)?;
                let own = "grant_id IN (SELECT id FROM grants WHERE client = ?1)";
                db.execute(&format!("UPDATE tokens SET scopes = ?3 WHERE scopes = ?2 AND {own}"), values)?;
            }
        }
        db.execute(
            "UPDATE grants SET revoked = 'the owner took its rights away' WHERE client = ? AND scopes = ''",
            [id],
        )?;
        let links = "DELETE FROM links WHERE client = ?1 AND NOT iif(sandbox IS NULL, ?2, ?3)";
        db.execute(links, params![id, kept.allows(Scope::Host), kept.allows(Scope::Sandbox)]).map(drop)
    }

    /// Takes a client off the owner's list. Its name stays for the trail's sake, until it is evicted. Returns false,
    /// and does nothing, if it still has access.
    pub fn remove(db: &Connection, id: &str, now: Time) -> store::Result<bool> {
        if !Self::scopes(db, id, now)?.is_empty() {
            return Ok(false);
        }
        Self::revoke(db, id)?;
        db.execute("UPDATE clients SET authorized = NULL WHERE id = ?", [id])?;
        Ok(true)
    }

    /// Ends all its access. Its id stays valid, so that it can ask the owner again.
    pub fn revoke(db: &Connection, id: &str) -> store::Result<()> {
        db.execute("UPDATE grants SET revoked = 'the owner revoked this client' WHERE client = ?", [id])?;
        db.execute("DELETE FROM links WHERE client = ?", [id]).map(drop)
    }

    pub fn delete(db: &Connection, id: &str) -> store::Result<()> {
        db.execute("DELETE FROM clients WHERE id = ?", [id]).map(drop)
    }

    fn from_row(row: &Row<'_>) -> store::Result<Self> {
        let redirect_uris = serde_json::from_str(&row.get::<_, String>(3)?).unwrap_or_default();
        Ok(Self {
            id: row.get(0)?,
            kind: row.get(1)?,
            name: row.get(2)?,
            redirect_uris,
            secret_hash: row.get(4)?,
            fresh_until: row.get(5)?,
            authorized: row.get(6)?,
            last_active: row.get(7)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_registrations_evicts_only_strangers() {
        let db = store::in_memory();
        let known = Client { authorized: Some(0), ..Client::new(REGISTERED, "known", vec![]) };
        let early = Client::new(REGISTERED, "early", vec![]);
        known.save(&db, 0).unwrap();
        early.save(&db, 0).unwrap();
        (0..MAX_UNAUTHORIZED).for_each(|_| Client::new(REGISTERED, "flood", vec![]).save(&db, 1).unwrap());
        assert!(Client::find(&db, &known.id).unwrap().is_some());
        assert!(Client::find(&db, &early.id).unwrap().is_none());
        assert_eq!(
            db.query_row("SELECT count(*) FROM clients", [], |row| row.get::<_, i64>(0)),
            Ok(MAX_UNAUTHORIZED + 1)
        );
    }
}

//! Codes and tokens: issuing, checking, rotating and revoking them.
//!
//! A refusal can itself change the store, by revoking a grant. So the outer `Result` is the
//! store's, and the inner one is the answer to the client.

use rusqlite::{Connection, OptionalExtension, params};
use subtle::ConstantTimeEq;

use super::authorize::Request;
use super::client::Client;
use super::scope::Scopes;
use super::{Code, Error, new_secret};
use crate::base::crypto::sha256;
use crate::base::encoding::base64url;
use crate::base::time::Time;
use crate::server::config::OAuth;
use crate::server::store;

const CODE_SECONDS: Time = 300;
/// Expired tokens stay this long, so that a refusal can say that they expired.
const REMEMBERED: Time = 7 * 86_400;
/// Bounds a grant's rows, so that all its tokens can be kept until they expire.
const MAX_REFRESHES_A_DAY: i64 = 2000;

pub type Answer<T> = store::Result<Result<T, Error>>;

/// Who is calling. Only a valid token, or the owner's own terminal, makes one.
#[derive(Clone, Debug)]
pub struct Caller {
    pub client: String,
    pub scopes: Scopes,
    /// The consent from which its token descends. The owner's terminal has none.
    pub grant: Option<i64>,
}

#[derive(Debug)]
pub struct Tokens {
    pub access: String,
    pub refresh: String,
    pub scopes: Scopes,
}

struct Token {
    hash: Vec<u8>,
    grant: i64,
    client: String,
    scopes: Scopes,
    generation: i64,
    used: Option<Time>,
    redirect_uri: Option<String>,
    challenge: Option<String>,
}

/// Records the owner's consent, and returns the authorization code.
pub fn consent(
    db: &Connection,
    client: &Client,
    request: &Request,
    scopes: Scopes,
    redirect_uri: &str,
    now: Time,
) -> store::Result<String> {
    let code = issue(db, "code", open_grant(db, client, scopes, request.scopes, now)?, scopes, 0, now + CODE_SECONDS)?;
    db.execute(
        "UPDATE tokens SET redirect_uri = ?, challenge = ? WHERE hash = ?",
        params![redirect_uri, request.challenge, sha256(&code)],
    )?;
    Ok(code)
}

/// A bearer token that the owner makes by hand.
pub fn personal(db: &Connection, client: &Client, scopes: Scopes, expires: Time, now: Time) -> store::Result<String> {
    issue(db, "access", open_grant(db, client, scopes, scopes, now)?, scopes, 0, expires)
}

pub fn authenticate(db: &Connection, token: &str, now: Time) -> Answer<Caller> {
    let token =
        find(db, "access", token, now)?.map_err(|why| Code::InvalidToken.because(format!("The access token {why}.")));
    Ok(token.map(|token| Caller { client: token.client, scopes: token.scopes, grant: Some(token.grant) }))
}

/// What a grant allows now: nothing once it is revoked, or its last token has expired.
pub fn scopes_in_force(db: &Connection, grant: i64, now: Time) -> store::Result<Scopes> {
    let mut query = db.prepare_cached(
        "SELECT scopes FROM grants
         WHERE id = ?1 AND revoked IS NULL AND EXISTS (SELECT 1 FROM tokens WHERE grant_id = ?1 AND expires > ?2)",
    )?;
    let scopes: Option<String> = query.query_row([grant, now], |row| row.get(0)).optional()?;
    Ok(Scopes::parse(&scopes.unwrap_or_default()))
}

/// When a grant ends at the latest. One that can be refreshed has no such time.
pub fn fixed_end(db: &Connection, grant: i64) -> store::Result<Option<Time>> {
    let query = "SELECT iif(max(kind = 'refresh'), NULL, max(expires)) FROM tokens WHERE grant_id = ?";
    db.query_row(query, [grant], |row| row.get(0))
}

pub struct Exchange {
    pub code: String,
    pub verifier: String,
    pub redirect_uri: Option<String>,
}

pub fn exchange(db: &Connection, client: &Client, request: &Exchange, settings: &OAuth, now: Time) -> Answer<Tokens> {
    let refuse = |why: &str| Ok(Err(Code::InvalidGrant.because(why)));
    let code = match find(db, "code", &request.code, now)? {
        Ok(code) if code.client == client.id => code,
        Ok(_) => return refuse("The code was issued to another client."),
        Err(why) => return refuse(&format!("The code {why}.")),
    };
    let proof = base64url(sha256(&request.verifier));
    if !(43..=128).contains(&request.verifier.len())
        || !bool::from(proof.as_bytes().ct_eq(code.challenge.unwrap_or_default().as_bytes()))
    {
        return refuse("The code_verifier does not match the code_challenge.");
    }
    // OAuth 2.1 §4.1.3: only a replay that is otherwise valid revokes, or anyone who saw a code could.
    if code.used.is_some() {
        revoke_grant(db, code.grant, "its code was used twice")?;
        return refuse("The code was already used, so its tokens are revoked.");
    }
    if request.redirect_uri.is_some() && request.redirect_uri != code.redirect_uri {
        return refuse("The redirect_uri differs from that of the authorization request.");
    }
    db.execute("UPDATE tokens SET used = ? WHERE hash = ?", params![now, code.hash])?;
    issue_pair(db, code.grant, code.scopes, code.scopes, 1, settings, now).map(Ok)
}

/// Rotates a refresh token. Clients refresh in parallel, so a replaced token works on for a grace
/// period. After that, its use means that two parties hold the grant, and it is revoked.
pub fn refresh(
    db: &Connection,
    client: &Client,
    token: &str,
    scope: Option<&str>,
    settings: &OAuth,
    now: Time,
) -> Answer<Tokens> {
    let refuse = |why: &str| Ok(Err(Code::InvalidGrant.because(why)));
    let token = match find(db, "refresh", token, now)? {
        Ok(token) if token.client == client.id => token,
        Ok(_) => return refuse("The refresh token was issued to another client."),
        Err(why) => return refuse(&format!("The refresh token {why}.")),
    };
    if token.used.is_some_and(|used| now >= used + settings.refresh_grace_seconds.0) {
        revoke_grant(db, token.grant, "a replaced refresh token was used again")?;
        return refuse("The refresh token was already replaced, so the grant is revoked. Sign in again.");
    }
    // Without this, a thief could refresh until the owner's replaced token had been forgotten.
    let recent = "SELECT count(*) FROM tokens WHERE grant_id = ? AND kind = 'refresh' AND expires > ?";
    let expiry_if_issued_yesterday = now + (settings.refresh_token_days.0 - 1) * 86_400;
    if db.query_row(recent, [token.grant, expiry_if_issued_yesterday], |row| row.get::<_, i64>(0))?
        >= MAX_REFRESHES_A_DAY
    {
        return Ok(Err(
            Code::TemporarilyUnavailable.because("This grant has been refreshed too often today. Try again later.")
        ));
    }
    // Clients repeat the scopes that they first asked for, though the owner unticked some. Those are
    // dropped, and the reply names what is left (RFC 6749 §3.3).
    let asked = Scopes::parse(scope.unwrap_or_default());
    let scopes = if asked.is_empty() { token.scopes } else { asked.within(token.scopes) };
    if asked.within(asked_at_consent(db, token.grant)?) != asked || scopes.is_empty() {
        return Ok(Err(
            Code::InvalidScope.because(format!("A refresh cannot widen the grant, which has: {}.", token.scopes))
        ));
    }
    // Its siblings from parallel refreshes are replaced with it, or a thief could keep one for ever.
    let replace =
        "UPDATE tokens SET used = ? WHERE grant_id = ? AND kind = 'refresh' AND generation <= ? AND used IS NULL";
    db.execute(replace, params![now, token.grant, token.generation])?;
    issue_pair(db, token.grant, scopes, token.scopes, token.generation + 1, settings, now).map(Ok)
}

/// RFC 7009. Either token ends the whole grant. One that is unknown, or another client's, is ignored.
pub fn revoke(db: &Connection, client: &Client, token: &str) -> store::Result<bool> {
    let revoke = "UPDATE grants SET revoked = 'the client revoked it'
                  WHERE client = ? AND id = (SELECT grant_id FROM tokens WHERE hash = ?)";
    Ok(db.execute(revoke, params![client.id, sha256(token)])? > 0)
}

fn asked_at_consent(db: &Connection, grant: i64) -> store::Result<Scopes> {
    db.query_row("SELECT asked FROM grants WHERE id = ?", [grant], |row| Ok(Scopes::parse(&row.get::<_, String>(0)?)))
}

fn open_grant(db: &Connection, client: &Client, scopes: Scopes, asked: Scopes, now: Time) -> store::Result<i64> {
    db.execute("DELETE FROM tokens WHERE expires < ?", [now - REMEMBERED])?;
    db.execute("DELETE FROM grants WHERE NOT EXISTS (SELECT 1 FROM tokens WHERE grant_id = grants.id)", [])?;
    Client { authorized: Some(now), ..client.clone() }.save(db, now)?;
    db.execute(
        "INSERT INTO grants (client, scopes, asked) VALUES (?, ?, ?)",
        params![client.id, scopes.to_string(), asked.to_string()],
    )?;
    Ok(db.last_insert_rowid())
}

fn revoke_grant(db: &Connection, grant: i64, why: &str) -> store::Result<()> {
    db.execute("UPDATE grants SET revoked = ? WHERE id = ?", params![why, grant]).map(drop)
}

fn issue_pair(
    db: &Connection,
    grant: i64,
    scopes: Scopes,
    granted: Scopes,
    generation: i64,
    settings: &OAuth,
    now: Time,
) -> store::Result<Tokens> {
    db.execute("DELETE FROM tokens WHERE grant_id = ? AND expires < ?", [grant, now - REMEMBERED])?;
    let access = issue(db, "access", grant, scopes, generation, now + settings.access_token_seconds.0)?;
    let refresh = issue(db, "refresh", grant, granted, generation, now + settings.refresh_token_days.0 * 86_400)?;
    Ok(Tokens { access, refresh, scopes })
}

fn issue(
    db: &Connection,
    kind: &str,
    grant: i64,
    scopes: Scopes,
    generation: i64,
    expires: Time,
) -> store::Result<String> {
    let secret = new_secret(kind);
    let insert = "INSERT INTO tokens (hash, kind, grant_id, scopes, generation, expires) VALUES (?, ?, ?, ?, ?, ?)";
    db.execute(insert, params![sha256(&secret), kind, grant, scopes.to_string(), generation, expires])?;
    Ok(secret)
}

/// Finds a valid token. Otherwise, the inner error completes the sentence "The token …" with the reason.
fn find(db: &Connection, kind: &str, secret: &str, now: Time) -> store::Result<Result<Token, String>> {
    let hash = sha256(secret);
    let mut query = db.prepare_cached(
        "SELECT revoked, expires, grant_id, client, tokens.scopes, generation, used, redirect_uri, challenge
         FROM tokens JOIN grants ON grants.id = grant_id WHERE hash = ? AND kind = ?",
    )?;
    let found = query.query_row(params![hash, kind], |row| {
        if let Some(why) = row.get::<_, Option<String>>(0)? {
            return Ok(Err(format!("is revoked: {why}")));
        }
        if row.get::<_, Time>(1)? <= now {
            return Ok(Err("has expired".into()));
        }
        let scopes = Scopes::parse(&row.get::<_, String>(4)?);
        Ok(Ok(Token {
            hash: hash.clone(),
            grant: row.get(2)?,
            client: row.get(3)?,
            scopes,
            generation: row.get(5)?,
            used: row.get(6)?,
            redirect_uri: row.get(7)?,
            challenge: row.get(8)?,
        }))
    });
    Ok(found.optional()?.unwrap_or_else(|| Err("is not known".into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERIFIER: &str = "0123456789012345678901234567890123456789012";

    struct Flow(Connection, Client, String);

    impl Flow {
        fn new() -> Self {
            let db = store::in_memory();
            let client = Client::new("registered", "test", vec![]);
            let request = Request { challenge: base64url(sha256(VERIFIER)), scopes: Scopes::all() };
            let code = consent(&db, &client, &request, Scopes::all(), "http://localhost/", 0).unwrap();
            Self(db, client, code)
        }

        fn exchange(&self, now: Time) -> Result<Tokens, Error> {
            exchange(
                &self.0,
                &self.1,
                &Exchange { code: self.2.clone(), verifier: VERIFIER.into(), redirect_uri: None },
                &OAuth::default(),
                now,
            )
            .unwrap()
        }

        fn refresh(&self, tokens: &Tokens, now: Time) -> Result<Tokens, Error> {
            refresh(&self.0, &self.1, &tokens.refresh, None, &OAuth::default(), now).unwrap()
        }
    }

    #[test]
    fn codes_and_tokens_expire() {
        let flow = Flow::new();
        assert_eq!(flow.exchange(300).unwrap_err().description, "The code has expired.");
        let tokens = flow.exchange(0).unwrap();
        assert!(authenticate(&flow.0, &tokens.access, 3599).unwrap().is_ok());
        assert_eq!(
            authenticate(&flow.0, &tokens.access, 3600).unwrap().unwrap_err().description,
            "The access token has expired."
        );
        assert_eq!(flow.refresh(&tokens, 90 * 86_400).unwrap_err().description, "The refresh token has expired.");
    }

    #[test]
    fn a_thief_cannot_refresh_the_evidence_away() {
        let flow = Flow::new();
        let owner = flow.exchange(0).unwrap();
        let stolen = std::iter::successors(flow.refresh(&owner, 1).ok(), |tokens| flow.refresh(tokens, 1).ok());
        assert_eq!(stolen.take(3000).count(), 1999);
        assert!(flow.refresh(&owner, 3600).unwrap_err().description.contains("already replaced"));
    }

    #[test]
    fn a_token_stolen_within_the_grace_period_is_caught_later() {
        let flow = Flow::new();
        let first = flow.exchange(0).unwrap();
        let owner = flow.refresh(&first, 10).unwrap();
        let thief = flow.refresh(&first, 129).unwrap();
        let owner = flow.refresh(&owner, 3600).unwrap();
        assert!(flow.refresh(&thief, 3720).unwrap_err().description.contains("already replaced"));
        assert!(authenticate(&flow.0, &owner.access, 3720).unwrap().unwrap_err().description.contains("revoked"));
    }
}

//! The admin password: where it comes from, and how guessing it is slowed down.

use std::path::Path;
use std::sync::Arc;

use anyhow::{anyhow, bail, ensure};
use argon2::Argon2;
use argon2::password_hash::phc::PasswordHash;
use argon2::password_hash::{PasswordHasher, PasswordVerifier};
use rusqlite::Connection;
use subtle::ConstantTimeEq;
use tokio::sync::Mutex;

use super::new_secret;
use crate::base::crypto::{random, sha256};
use crate::base::encoding::hex;
use crate::base::time::Time;
use crate::base::toml::read_text;
use crate::server::config::Config;
use crate::server::limits::throttle::Throttle;
use crate::server::store::{self, Store};

const HASH: &str = "admin_password";
/// The prefix of a one-time password's key in the settings. Its hash follows, and the value is its expiry.
const ONCE: &str = "once:";
const ONCE_SECONDS: Time = 600;
const MIN_LENGTH: usize = 8;
/// Holds a generated password until the owner sets another, where it cannot be shown.
pub const INITIAL_FILE: &str = "initial-admin-password";

pub struct Password {
    store: Store,
    /// The content of `admin_password_file`: a password, or its Argon2 hash.
    from_file: Option<String>,
    by_source: Throttle,
    overall: Throttle,
    /// Lets one hash run at a time, since Argon2 takes 19 MiB for each.
    hashing: Arc<Mutex<()>>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Right,
    Wrong,
    /// The attempt was not checked. Another is allowed in this many seconds.
    Wait(i64),
}

impl Password {
    pub fn new(config: &Config, store: &Store) -> anyhow::Result<Self> {
        let from_file = config.admin_password_file.as_deref().map(read_file).transpose()?;
        Ok(Self {
            store: store.clone(),
            from_file,
            by_source: Throttle::new(10, 300),
            overall: Throttle::new(60, 600),
            hashing: Arc::default(),
        })
    }

    /// Only wrong guesses count, and a refused try costs nothing, so the wait is 30 s at most once
    /// the guessing stops. While it goes on, a one-time password gets the owner past it.
    pub async fn check(&self, attempt: &str, source: &str, now_ms: i64) -> anyhow::Result<Verdict> {
        let once = once_key(attempt.trim());
        if self.store.read(|db| store::setting(db, &once))?.is_some() {
            let spend = "DELETE FROM settings WHERE key = ? AND CAST(value AS INTEGER) > ?";
            if self.store.write(move |db| db.execute(spend, (&once, now_ms / 1000))).await? == 1 {
                return Ok(Verdict::Right);
            }
        }
        let overall = || self.overall.take("", now_ms).inspect_err(|_| self.by_source.give_back(source));
        if let Err(seconds) = self.by_source.take(source, now_ms).and_then(|()| overall()) {
            return Ok(Verdict::Wait(seconds));
        }
        let expected = self.current()?;
        let attempt = attempt.trim().to_owned();
        let permit = self.hashing.clone().lock_owned().await;
        let is_right = tokio::task::spawn_blocking(move || {
            // The permit is released with the hash, not with the request: a guesser may hang up.
            let _permit = permit;
            expected.is_some_and(|expected| verify(&attempt, &expected))
        });
        if !is_right.await? {
            return Ok(Verdict::Wrong);
        }
        self.by_source.give_back(source);
        self.overall.give_back("");
        Ok(Verdict::Right)
    }

    /// Differs once the password has been changed.
    pub fn version(&self) -> anyhow::Result<Vec<u8>> {
        Ok(sha256(self.current()?.unwrap_or_default()))
    }

    /// Makes a password if there is none, and hands it to `show` before it takes effect.
    pub async fn ensure(&self, show: impl FnOnce(&str) -> anyhow::Result<()>) -> anyhow::Result<()> {
        if self.current()?.is_none() {
            let password = generate();
            show(&password)?;
            set(&self.store, &password).await?;
        }
        Ok(())
    }

    fn current(&self) -> store::Result<Option<String>> {
        match &self.from_file {
            Some(secret) => Ok(Some(secret.clone())),
            None => self.store.read(|db| store::setting(db, HASH)),
        }
    }
}

pub async fn set(store: &Store, password: &str) -> anyhow::Result<()> {
    let password = password.trim();
    ensure!(password.chars().count() >= MIN_LENGTH, "the password needs at least {MIN_LENGTH} characters");
    let hash = Argon2::default().hash_password(password.as_bytes()).map_err(|error| anyhow!("{error}"))?.to_string();
    store.write(move |db| store::set(db, HASH, &hash)).await
}

/// A password that works once, within ten minutes. It cannot be guessed, so it is never throttled.
pub fn one_time(db: &Connection, now: Time) -> store::Result<String> {
    db.execute("DELETE FROM settings WHERE key LIKE ? || '%' AND CAST(value AS INTEGER) <= ?", (ONCE, now))?;
    let password = new_secret("once");
    store::set(db, &once_key(&password), &(now + ONCE_SECONDS).to_string()).map(|()| password)
}

pub fn withdraw(db: &Connection, one_time: &str) -> store::Result<()> {
    db.execute("DELETE FROM settings WHERE key = ?", [once_key(one_time)]).map(drop)
}

pub fn read_file(path: &Path) -> anyhow::Result<String> {
    let secret = read_text(path)?.trim().to_owned();
    let shown = path.display();
    if secret.chars().count() < MIN_LENGTH || secret.contains('\n') {
        bail!("{shown} must hold the admin password alone, on one line, with at least {MIN_LENGTH} characters");
    }
    ensure!(
        !secret.starts_with("$argon2") || PasswordHash::new(&secret).is_ok(),
        "{shown} holds a damaged Argon2 hash. Make it again."
    );
    Ok(secret)
}

/// 100 random bits, in four groups of characters that are hard to mistake for one another.
fn generate() -> String {
    const ALPHABET: &[u8; 32] = b"abcdefghjkmnpqrstuvwxyz234567890";
    let character = |byte: &u8| ALPHABET.get(usize::from(byte % 32)).copied().map(char::from);
    let groups: Vec<String> =
        random::<20>().chunks(5).map(|group| group.iter().filter_map(character).collect()).collect();
    groups.join("-")
}

fn once_key(password: &str) -> String {
    format!("{ONCE}{}", hex(&sha256(password)))
}

fn verify(attempt: &str, expected: &str) -> bool {
    match PasswordHash::new(expected) {
        Ok(hash) if expected.starts_with("$argon2") => {
            Argon2::default().verify_password(attempt.as_bytes(), &hash).is_ok()
        }
        _ => sha256(attempt).ct_eq(&sha256(expected)).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn guessing_from_everywhere_delays_the_owner_but_never_locks_them_out() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let password =
            Password { from_file: Some("the right one".into()), ..Password::new(&Config::default(), &store).unwrap() };
        for source in 0..60 {
            assert_eq!(password.check("guess", &source.to_string(), 0).await.unwrap(), Verdict::Wrong);
        }
        assert_eq!(password.check("the right one", "owner", 0).await.unwrap(), Verdict::Wait(10));
        let (once, late) = store.write(|db| Ok((one_time(db, 0)?, one_time(db, 0)?))).await.unwrap();
        assert_eq!(password.check(&once, "owner", 0).await.unwrap(), Verdict::Right);
        assert_eq!(password.check(&once, "owner", 0).await.unwrap(), Verdict::Wait(10));
        assert_eq!(password.check("the right one", "owner", 10_000).await.unwrap(), Verdict::Right);
        assert_eq!(password.check(&late, "owner", 600_000).await.unwrap(), Verdict::Wrong);
    }
}

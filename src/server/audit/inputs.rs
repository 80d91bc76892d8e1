//! What jobs were given to run, in full: a long command, standard input, variables, and typed text.
//!
//! A call's record has only a part of these, and the hash of the text that is kept here. That text has a random salt, so
//! the hash does not give away a typed password once the text has been removed.

use std::sync::Arc;

use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::Change;
use crate::base::crypto::{random, sha256};
use crate::base::encoding::hex;
use crate::base::json::to_json;
use crate::base::text::clip;
use crate::base::time::now_ms;
use crate::server::store::Result;

/// The most that is kept of each argument.
pub const MAX_BYTES: usize = 1 << 20;
/// The most that is kept of all texts together. The oldest go first.
const MAX_TOTAL: i64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub struct Input {
    salt: String,
    pub arguments: Vec<Argument>,
}

#[derive(Serialize, Deserialize)]
pub struct Argument {
    pub name: String,
    /// Cut at [`MAX_BYTES`].
    pub text: String,
    /// The size and the hash of all of it.
    pub bytes: usize,
    sha256: String,
}

/// What was typed into a job.
pub struct Typed {
    pub time_ms: i64,
    /// `None` if there was no room for it.
    pub input: Option<Input>,
    /// Why the call that sent it failed.
    pub failure: Option<String>,
}

impl Argument {
    pub fn new(name: &str, text: &str) -> Self {
        Self { name: name.into(), text: clip(text, MAX_BYTES), bytes: text.len(), sha256: hex(&sha256(text)) }
    }
}

/// Returns the hash for the call's record, and the change that keeps the text. `job` is the one that it is typed into.
/// Unless the disk `has_room`, only the fact that there was a text is kept.
pub fn prepare(arguments: Vec<Argument>, job: Option<String>, has_room: bool) -> (String, Change) {
    let text = to_json(&Input { salt: hex(&random::<16>()), arguments });
    let hash = sha256(&text);
    let text = if has_room { text } else { "null".into() };
    (hex(&hash), Arc::new(move |db| keep(db, &hash, job.as_deref(), &text)))
}

/// The change that marks a typed text whose call has failed, since the job may never have got it.
pub fn mark_failed(hash: String, reason: &str) -> Change {
    let update = "UPDATE inputs SET failure = ? WHERE hash = unhex(?) AND job NOT NULL";
    let reason = clip(reason, 300);
    Arc::new(move |db| db.execute(update, [&reason, &hash]).map(drop))
}

/// `None` if it is no longer kept, or has been changed.
pub fn find(db: &Connection, hash: &str) -> Result<Option<Input>> {
    let query = "SELECT text FROM inputs WHERE hash = unhex(?)";
    let text: Option<String> = db.query_row(query, [hash], |row| row.get(0)).optional()?;
    Ok(text.filter(|text| hex(&sha256(text)) == hash).and_then(|text| serde_json::from_str(&text).ok()))
}

/// What was typed into a job, oldest first, from the entry at `skip`. Also returns whether more follows.
pub fn typed_into(db: &Connection, job: &str, skip: u32) -> Result<(Vec<Typed>, bool)> {
    let mut query =
        db.prepare("SELECT time_ms, text, failure FROM inputs WHERE job = ? ORDER BY position LIMIT -1 OFFSET ?")?;
    let mut page = Vec::new();
    let mut bytes = 0;
    for row in query.query_map(params![job, skip], |row| <(i64, String, Option<String>)>::try_from(row))? {
        if bytes > MAX_BYTES {
            return Ok((page, true));
        }
        let (time_ms, text, failure) = row?;
        bytes += text.len();
        page.push(Typed { time_ms, input: serde_json::from_str(&text).ok(), failure });
    }
    Ok((page, false))
}

/// The time of the oldest text, if older ones have been removed.
pub fn kept_since_ms(db: &Connection) -> Result<Option<i64>> {
    let query =
        "SELECT time_ms FROM (SELECT * FROM inputs ORDER BY position LIMIT 1) WHERE position > octet_length(text)";
    db.query_row(query, [], |row| row.get(0)).optional()
}

fn keep(db: &Connection, hash: &[u8], job: Option<&str>, text: &str) -> Result<()> {
    let insert = "INSERT INTO inputs SELECT coalesce(max(position), 0) + ?1, ?2, ?3, ?4, ?5, NULL FROM inputs";
    db.prepare_cached(insert)?.execute(params![text.len() as i64, hash, job, now_ms(), text])?;
    let surplus = "DELETE FROM inputs WHERE position <= ?";
    db.prepare_cached(surplus)?.execute([db.last_insert_rowid() - MAX_TOTAL])?;
    // A text goes soon after its record has.
    let outlived = "DELETE FROM inputs WHERE position < (SELECT position FROM inputs
                    WHERE time_ms >= (SELECT time_ms - 60000 FROM audit ORDER BY id LIMIT 1) ORDER BY position LIMIT 1)";
    db.prepare_cached(outlived)?.execute([]).map(drop)
}

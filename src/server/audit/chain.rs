//! The trail's records, each chained to the one before with SHA-256.

use std::ops::Range;

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde_json::{Value, json};

use crate::base::crypto::sha256;
use crate::base::encoding::hex;
use crate::base::text::one_line;
use crate::base::time::timestamp;
use crate::server::store::{Result, set, setting};

/// The setting that holds the last record removed by retention, where the chain now starts.
const ANCHOR: &str = "audit_anchor";
pub(super) const COLUMNS: &str = "id, time_ms, client, event, detail, hash";
const MATCHES: &str = "id >= ?1 AND id < ?2 AND (?3 IS NULL OR client = ?3) AND (?4 IS NULL OR event = ?4)
                       AND (?5 IS NULL OR instr(lower(client || ' ' || event || ' ' || detail), lower(?5)))";

pub struct Entry {
    pub client: String,
    pub event: &'static str,
    pub detail: String,
}

pub struct Record {
    pub id: i64,
    pub time_ms: i64,
    pub client: String,
    pub event: String,
    pub detail: String,
    pub hash: Vec<u8>,
}

/// A place in the chain, written `NUMBER:HASH`.
#[derive(Clone, Default, Debug, PartialEq, derive_more::Display)]
#[display("{id}:{hash}")]
pub struct Head {
    pub id: i64,
    hash: String,
}

#[derive(Default)]
pub struct Filter {
    pub client: Option<String>,
    pub event: Option<String>,
    pub text: Option<String>,
}

/// Returns the number of the first new record. Must run in a write transaction.
pub fn append<'a>(db: &Connection, entries: impl Iterator<Item = &'a Entry>, time_ms: i64, keep: i64) -> Result<i64> {
    let mut head = Head::of(db)?;
    let first = head.id + 1;
    let mut insert = db.prepare_cached("INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?)")?;
    for Entry { client, event, detail } in entries {
        let hash = head.advance(time_ms, client, event, detail);
        insert.execute(params![head.id, time_ms, client, event, detail, hash])?;
    }
    // Old records go a hundred at a time, or a few thousand while catching up with a lowered limit.
    if head.id > keep && head.id / 100 > (first - 1) / 100 {
        let last = (head.id - keep).min(Head::anchor(db)?.id + 5000);
        if let Some(anchor) =
            db.query_row("SELECT id, hash FROM audit WHERE id = ?", [last], Head::from_row).optional()?
        {
            db.execute("DELETE FROM audit WHERE id <= ?", [last])?;
            set(db, ANCHOR, &anchor.to_string())?;
        }
    }
    Ok(first)
}

/// Returns the head, or names the first record that was changed or removed. `logged` is a head from the server's log.
pub fn verify(db: &Connection, logged: Option<&Head>) -> Result<std::result::Result<Head, String>> {
    let db = db.unchecked_transaction()?;
    let mut head = Head::anchor(&db)?;
    if logged.is_some_and(|logged| logged.id <= head.id && *logged != head) {
        return Ok(Err(format!(
            "all records up to {} were removed. If retention did that, check with a newer head",
            head.id
        )));
    }
    let mut query = db.prepare(&format!("SELECT {COLUMNS} FROM audit ORDER BY id"))?;
    for record in query.query_map([], Record::from_row)? {
        let Ok(record) = record else { return Ok(Err(format!("record {} was changed", head.id + 1))) };
        let hash = head.advance(record.time_ms, &record.client, &record.event, &record.detail);
        if record.id != head.id {
            return Ok(Err(format!("record {} was removed", head.id)));
        }
        if record.hash != hash {
            return Ok(Err(format!("record {} was changed", head.id)));
        }
        if logged.is_some_and(|logged| logged.id == head.id && *logged != head) {
            return Ok(Err(format!("record {} or an earlier one was changed, and the chain rebuilt", head.id)));
        }
    }
    Ok(if logged.is_some_and(|logged| logged.id > head.id) {
        Err(format!("record {} and all after it were removed", head.id + 1))
    } else {
        Ok(head)
    })
}

/// The first `limit` matching records whose numbers are in `range`, oldest first.
pub fn search(db: &Connection, filter: &Filter, range: Range<i64>, limit: i64) -> Result<Vec<Record>> {
    let mut query = db.prepare_cached(&format!("SELECT {COLUMNS} FROM audit WHERE {MATCHES} ORDER BY id LIMIT ?6"))?;
    let values = params![range.start, range.end, filter.client, filter.event, filter.text, limit];
    query.query_map(values, Record::from_row)?.collect()
}

/// The part of `range` that starts at its newest `count` matching records.
pub fn newest(db: &Connection, filter: &Filter, range: Range<i64>, count: i64) -> Result<Range<i64>> {
    let query = format!("SELECT min(id) FROM (SELECT id FROM audit WHERE {MATCHES} ORDER BY id DESC LIMIT ?6)");
    let values = params![range.start, range.end, filter.client, filter.event, filter.text, count];
    let start: Option<i64> = db.query_row(&query, values, |row| row.get(0))?;
    Ok(start.unwrap_or(range.end)..range.end)
}

impl Head {
    pub fn of(db: &Connection) -> Result<Self> {
        let last = db
            .prepare_cached("SELECT id, hash FROM audit ORDER BY id DESC LIMIT 1")?
            .query_row([], Self::from_row)
            .optional()?;
        last.map_or_else(|| Self::anchor(db), Ok)
    }

    fn anchor(db: &Connection) -> Result<Self> {
        Ok(setting(db, ANCHOR)?.and_then(|text| text.parse().ok()).unwrap_or_default())
    }

    fn from_row(row: &Row<'_>) -> Result<Self> {
        Ok(Self { id: row.get(0)?, hash: hex(&row.get::<_, Vec<u8>>(1)?) })
    }

    /// Moves on to the next record, and returns its hash. Only `detail` can hold a line feed.
    fn advance(&mut self, time_ms: i64, client: &str, event: &str, detail: &str) -> Vec<u8> {
        self.id += 1;
        let hash = sha256(format!("{}\n{}\n{time_ms}\n{client}\n{event}\n{detail}", self.hash, self.id));
        self.hash = hex(&hash);
        hash
    }
}

impl std::str::FromStr for Head {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let head =
            text.split_once(':').and_then(|(id, hash)| Some(Self { id: id.parse().ok()?, hash: hash.to_owned() }));
        head.ok_or("write it as the log does: NUMBER:HASH")
    }
}

impl Record {
    pub(super) fn from_row(row: &Row<'_>) -> Result<Self> {
        Ok(Self {
            id: row.get(0)?,
            time_ms: row.get(1)?,
            client: row.get(2)?,
            event: row.get(3)?,
            detail: row.get(4)?,
            hash: row.get(5)?,
        })
    }

    pub fn parsed_detail(&self) -> Value {
        serde_json::from_str(&self.detail).unwrap_or_default()
    }

    pub fn to_json(&self) -> Value {
        json!({
            "id": self.id,
            "time_ms": self.time_ms,
            "client": self.client,
            "event": self.event,
            "detail": self.parsed_detail(),
            "hash": hex(&self.hash),
        })
    }
}

impl std::fmt::Display for Record {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let line =
            format!("{} {} {} {} {}", self.id, timestamp(self.time_ms / 1000), self.client, self.event, self.detail);
        f.write_str(&one_line(&line, usize::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trail(records: usize, keep: i64) -> Connection {
        let db = crate::server::store::in_memory();
        for number in 0..records {
            let entry = Entry { client: "c".into(), event: "call", detail: format!("{{\"n\":{number}}}") };
            append(&db, [&entry].into_iter(), 0, keep).unwrap();
        }
        db
    }

    #[test]
    fn tampering_names_the_first_bad_record() {
        for (tamper, finding) in [
            (
                "DROP TRIGGER audit_is_append_only; UPDATE audit SET detail = '{}' WHERE id IN (4, 7)",
                "record 4 was changed",
            ),
            (
                "DELETE FROM audit; INSERT INTO settings VALUES ('audit_anchor', '10:00')",
                "all records up to 10 were removed. If retention did that, check with a newer head",
            ),
            ("DELETE FROM audit WHERE id = 5", "record 5 was removed"),
            ("DELETE FROM audit WHERE id < 3", "record 1 was removed"),
            ("DELETE FROM audit WHERE id > 8", "record 9 and all after it were removed"),
        ] {
            let db = trail(10, 1000);
            let head = verify(&db, None).unwrap().unwrap();
            db.execute_batch(tamper).unwrap();
            assert_eq!(verify(&db, Some(&head)).unwrap().unwrap_err(), finding);
        }
    }

    #[test]
    fn retention_keeps_the_chain_verifiable() {
        let db = trail(1050, 200);
        assert_eq!(verify(&db, None).unwrap().unwrap().id, 1050);
        assert_eq!(search(&db, &Filter::default(), 0..i64::MAX, 9999).unwrap().len(), 250);
    }
}

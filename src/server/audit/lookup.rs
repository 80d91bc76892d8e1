//! Finds records for the owner's pages. None of this takes longer in a longer trail.

use std::ops::{ControlFlow, Range};

use rusqlite::{Connection, OptionalExtension, params};

use super::chain::{COLUMNS, Record};
use crate::server::store::Result;

/// A push has this long to get its outcome, and a call far less.
const OUTCOME_MS: i64 = 3_600_000;

pub fn by_number(db: &Connection, id: i64) -> Result<Option<Record>> {
    let mut query = db.prepare_cached(&format!("SELECT {COLUMNS} FROM audit WHERE id = ?"))?;
    query.query_row([id], Record::from_row).optional()
}

/// The number of the first record that is from this time or later, or that will be.
pub fn first_at(db: &Connection, time_ms: i64) -> Result<i64> {
    let bounds = "SELECT coalesce((SELECT min(id) FROM audit), 0), coalesce((SELECT max(id) FROM audit), 0) + 1";
    let (mut low, mut high): (i64, i64) = db.query_row(bounds, [], |row| row.try_into())?;
    let mut time_of = db.prepare_cached("SELECT time_ms FROM audit WHERE id >= ? ORDER BY id LIMIT 1")?;
    while low < high {
        let middle = low.midpoint(high);
        if time_of.query_row([middle], |row| row.get(0)).optional()?.is_some_and(|time: i64| time < time_ms) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    Ok(low)
}

/// The later record of this event whose `member` has the number of `record`.
pub fn completion_of(db: &Connection, record: &Record, event: &str, member: &str) -> Result<Option<Record>> {
    let mut query = db.prepare_cached(&format!(
        "SELECT {COLUMNS} FROM audit WHERE id > ?1 AND id < ?2 AND event = ?3 AND instr(detail, ?4) LIMIT 1"
    ))?;
    let end = first_at(db, record.time_ms + OUTCOME_MS)?;
    let reference = format!("\"{member}\":{},", record.id);
    query.query_row(params![record.id, end, event, reference], Record::from_row).optional()
}

/// The record of a job that ended after its call had.
pub fn ending_of(db: &Connection, job: &str) -> Result<Option<Record>> {
    let mut query = db
        .prepare_cached(&format!("SELECT {COLUMNS} FROM audit WHERE event = 'job' AND detail ->> 'job' = ? LIMIT 1"))?;
    query.query_row([job], Record::from_row).optional()
}

/// Visits at most `limit` records, newest first. Returns the last one, unless the range has ended.
pub fn backwards(
    db: &Connection,
    range: &Range<i64>,
    limit: usize,
    mut visit: impl FnMut(&Record) -> Result<ControlFlow<()>>,
) -> Result<Option<Record>> {
    let mut query = db.prepare(&format!("SELECT {COLUMNS} FROM audit WHERE id >= ? AND id < ? ORDER BY id DESC"))?;
    let mut records = query.query_map([range.start, range.end], Record::from_row)?.zip(1..);
    while let Some((record, count)) = records.next() {
        let record = record?;
        if visit(&record)?.is_break() || count == limit {
            return Ok(records.next().map(|_| record));
        }
    }
    Ok(None)
}

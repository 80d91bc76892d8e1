//! How an event of the trail is declared: as a struct, whose fields are the record's detail.
//!
//! Records are kept for good. So a field that is added needs a default, and one that is renamed needs an alias.

use rusqlite::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::activity::{Activity, Outcome, Tone};
use super::chain::Record;
use super::lookup;
use crate::base::json::to_json;
use crate::base::time::now_ms;
use crate::server::store;

/// An event that has no completion after this long is shown as one that will never get one.
const COMPLETION_MS: i64 = 60_000;
/// The field that a late record has beside those of its event.
const HAPPENED: &str = "happened_ms";

pub trait Event: Serialize + DeserializeOwned {
    /// Several events may share a name, if their fields tell them apart.
    const NAME: &'static str;

    /// The event's entry on the owner's activity page. A routine event has none. The page reads an event only if its
    /// feature has given it to `Parts::add_event`.
    fn activity(self, _stored: &Stored<'_>) -> store::Result<Option<Activity>> {
        Ok(None)
    }
}

/// The event that says how an earlier one has gone.
pub trait Completion: Event {
    /// The field that has the number of the earlier record. It must not be the last field.
    const REFERS_BY: &'static str;
}

/// An event's record, in the trail.
pub struct Stored<'a> {
    pub db: &'a Connection,
    pub record: &'a Record,
}

/// Turns the records of one event into entries of the activity page.
pub struct EventReader {
    pub name: &'static str,
    pub read: fn(&Stored<'_>) -> store::Result<Option<Activity>>,
}

/// An event as it will be stored.
#[derive(Clone)]
pub struct Draft {
    pub name: &'static str,
    /// A JSON object.
    pub detail: String,
}

impl Stored<'_> {
    pub fn completion<C: Completion>(&self) -> store::Result<Option<C>> {
        Ok(lookup::completion_of(self.db, self.record, C::NAME, C::REFERS_BY)?.and_then(|record| record.event()))
    }

    /// How it stands with an event that has no completion.
    pub fn unanswered(&self) -> Outcome {
        if now_ms() - self.record.time_ms < COMPLETION_MS {
            Outcome::new(Tone::Running, "Running", "")
        } else {
            Outcome::new(Tone::Plain, "No outcome", "None has been recorded. The server may have stopped meanwhile.")
        }
    }
}

impl Record {
    /// `None` if it is another event.
    pub fn event<E: Event>(&self) -> Option<E> {
        if self.event == E::NAME { serde_json::from_str(&self.detail).ok() } else { None }
    }

    /// When its event happened. That is earlier than `time_ms` if the record had to wait for room on the disk.
    pub fn happened_ms(&self) -> i64 {
        let late = self.detail.contains(HAPPENED).then(|| self.parsed_detail().get(HAPPENED)?.as_i64());
        late.flatten().unwrap_or(self.time_ms)
    }
}

impl EventReader {
    pub fn of<E: Event>() -> Self {
        Self {
            name: E::NAME,
            read: |stored| stored.record.event::<E>().map_or(Ok(None), |event| event.activity(stored)),
        }
    }
}

impl Draft {
    pub fn of<E: Event>(event: &E) -> Self {
        Self { name: E::NAME, detail: to_json(event) }
    }

    /// Adds the time of the event, to a record that will be written later.
    pub fn happened_at(self, time_ms: i64) -> Self {
        let mut detail: Map<String, Value> = serde_json::from_str(&self.detail).unwrap_or_default();
        detail.insert(HAPPENED.into(), time_ms.into());
        Self { detail: Value::from(detail).to_string(), ..self }
    }
}

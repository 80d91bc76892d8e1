//! Puts each call together with its outcome, and with the ending of its job.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::{ControlFlow, Range};

use rusqlite::Connection;
use serde_json::Value;

use super::entry::{Entry, Kind};
use super::outcome::{Outcome, Tone};
use super::{calls, events};
use crate::base::json::text;
use crate::base::time::now_ms;
use crate::protocol::gate::is_job_id;
use crate::server::audit::chain::Record;
use crate::server::audit::lookup;
use crate::server::job_table::{JobTable, PENDING, RUNNING};
use crate::server::oauth::client::Client;
use crate::server::store::Result;
use crate::server::workspace::JobName;

/// A call that has no outcome after this long will never get one.
const CALL_MS: i64 = 60_000;

pub struct Reader<'a> {
    db: &'a Connection,
    jobs: &'a JobTable,
    names: Names<'a>,
}

/// The clients' names, each looked up once.
pub struct Names<'a> {
    db: &'a Connection,
    known: RefCell<HashMap<String, String>>,
}

impl<'a> Names<'a> {
    pub fn new(db: &'a Connection) -> Self {
        Self { db, known: RefCell::default() }
    }

    pub fn of(&self, client: &str) -> String {
        let find = || match client {
            "owner" => String::new(),
            "-" => "Not signed in".into(),
            "stdio" => "A client on stdio".into(),
            id => Client::find(self.db, id).ok().flatten().map_or(id.into(), |client| client.name),
        };
        self.known.borrow_mut().entry(client.into()).or_insert_with(find).clone()
    }
}

impl<'a> Reader<'a> {
    pub fn new(db: &'a Connection, jobs: &'a JobTable) -> Self {
        Self { db, jobs, names: Names::new(db) }
    }

    /// The entry whose first record has this number.
    pub fn entry(&self, id: i64) -> Result<Option<Entry>> {
        lookup::by_number(self.db, id)?.map_or(Ok(None), |record| self.entry_of(&record, None))
    }

    /// Visits the entries in at most `limit` records, newest first. Returns the last record, unless the range has ended.
    pub fn backwards(
        &self,
        range: &Range<i64>,
        client: Option<&str>,
        limit: usize,
        mut visit: impl FnMut(Entry) -> ControlFlow<()>,
    ) -> Result<Option<Record>> {
        let mut outcomes: HashMap<i64, Value> = HashMap::new();
        lookup::backwards(self.db, range, limit, |record| {
            if client.is_some_and(|client| client != record.client) {
                return Ok(ControlFlow::Continue(()));
            }
            let entry = match record.event.as_str() {
                "result" => {
                    let detail = record.parsed_detail();
                    outcomes.insert(call_of(&detail), detail);
                    None
                }
                // A job that failed within the range is listed, even if its call came before the range.
                "job" => match call_of(&record.parsed_detail()) {
                    call if call < range.start => self.entry(call)?.filter(|entry| entry.outcome.tone == Tone::Failed),
                    _ => None,
                },
                _ => self.entry_of(record, outcomes.remove(&record.id))?,
            };
            Ok(entry.map_or(ControlFlow::Continue(()), &mut visit))
        })
    }

    fn entry_of(&self, record: &Record, result: Option<Value>) -> Result<Option<Entry>> {
        let detail = record.parsed_detail();
        let later = || Result::Ok(lookup::outcome_of(self.db, record)?.map(|later| later.parsed_detail()));
        let entry = if record.event == "call" {
            Some(self.call(record, &detail, result.map_or_else(later, |result| Ok(Some(result)))?)?)
        } else if record.event == "console" {
            events::console(&detail, later()?.as_ref().unwrap_or(&detail))
        } else if record.event == "approval" {
            Some(events::approval(&detail, later()?.as_ref()))
        } else {
            match events::describe(&record.event, &detail) {
                Some(push) if push.kind == Kind::Push && push.outcome.tone == Tone::Plain => {
                    let outcome = match later()? {
                        Some(result) if text(&result, "/error").is_empty() => Outcome::new(Tone::Good, "Pushed", ""),
                        Some(result) => Outcome::failed(text(&result, "/error")),
                        None => unanswered(record),
                    };
                    Some(Entry { outcome, ..push })
                }
                other => other,
            }
        };
        // A record that had to wait for room on the disk says when its event happened.
        let time_ms = detail.get("happened_ms").and_then(Value::as_i64).unwrap_or(record.time_ms);
        let (id, client) = (record.id, &record.client);
        Ok(entry.map(|entry| Entry {
            id,
            time_ms,
            client: client.clone(),
            client_name: self.names.of(client),
            ..entry
        }))
    }

    fn call(&self, record: &Record, call: &Value, result: Option<Value>) -> Result<Entry> {
        let Some(result) = result else {
            let job = self.jobs.of_call(record.id)?.map(|job| job.name);
            let outcome = job.as_ref().map_or(Ok(unanswered(record)), |job| self.later_outcome(job))?;
            return Ok(Entry { outcome, ..with_job(calls::describe(call, true), job.as_deref()) });
        };
        let facts = result.get("outcome").unwrap_or(&Value::Null);
        let (job, is_ok) = (facts.get("job").and_then(Value::as_str), facts.get("ok") == Some(&Value::Bool(true)));
        // A call that broke off does not name the job that it has left.
        let left = if job.is_none() && !is_ok { self.jobs.of_call(record.id)? } else { None };
        let job = job.or(left.as_ref().map(|job| job.name.as_str()));
        let entry = with_job(calls::describe(call, is_ok || left.is_some()), job);
        // A gate answers a repeated request with the first one's job.
        let first = match job {
            Some(job) if entry.gateway.is_some() => self.jobs.find_stored(job)?,
            _ => None,
        };
        let outcome = match job {
            None if is_ok => Outcome::default(),
            None => Outcome::failed(text(facts, "/error").trim_start_matches("error: ")),
            // How the job went is for the entry of the call that started it.
            Some(_) if call.pointer("/arguments/job").is_some() => Outcome::default(),
            Some(_) if first.is_some_and(|first| first.call != record.id) => {
                Outcome::new(Tone::Plain, "Repeated", "It had been asked for already, and did not run again.")
            }
            Some(job) if ["", RUNNING, PENDING].contains(&text(facts, "/status")) => self.later_outcome(job)?,
            Some(_) => ending(&result),
        };
        Ok(Entry { outcome, ..entry })
    }

    fn later_outcome(&self, job: &str) -> Result<Outcome> {
        // In this order, a job that ends meanwhile is seen in one of the two.
        let open = self.jobs.find(job)?.filter(|job| job.is_open());
        Ok(match lookup::ending_of(self.db, job)? {
            Some(record) => ending(&record.parsed_detail()),
            None => Outcome::of_status(open.as_ref().map_or("", |job| &job.status)),
        })
    }
}

/// Sets the entry's job. The name comes from a gate or the agent and goes into a link, so it is checked first.
fn with_job(mut entry: Entry, job: Option<&str>) -> Entry {
    match job.map(|job| (job, JobName::parse(job))) {
        Some((job, _)) if entry.gateway.is_some() => entry.job = is_job_id(job).then(|| job.into()),
        Some((_, Ok(job))) => {
            entry.job = Some(job.to_string());
            if entry.workspaces.is_empty() {
                entry.workspaces.push(job.workspace);
            }
        }
        _ => {}
    }
    entry
}

fn call_of(detail: &Value) -> i64 {
    detail.get("call").and_then(Value::as_i64).unwrap_or_default()
}

/// How a job ended, from the record of its call's outcome or of its own ending.
fn ending(detail: &Value) -> Outcome {
    Outcome::of_job(detail.get("outcome").unwrap_or(&Value::Null))
        .with_duration(detail.get("ms").and_then(Value::as_i64))
}

fn unanswered(record: &Record) -> Outcome {
    if now_ms() - record.time_ms < CALL_MS {
        Outcome::of_status(RUNNING)
    } else {
        Outcome::new(Tone::Plain, "No outcome", "None has been recorded. The server may have stopped meanwhile.")
    }
}

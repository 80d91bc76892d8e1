//! Puts each call together with its outcome, and with the ending of its job.
//!
//! The activity page has no table of its own, because that would double each call's writes. It reads the trail
//! backwards, so that it sees each outcome before its call, and finds a time by binary search. Only the records of
//! finished jobs have an index.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use rusqlite::Connection;

use crate::protocol::gate::is_job_id;
use crate::server::audit::activity::{Activity, Outcome, Tone};
use crate::server::audit::chain::Record;
use crate::server::audit::event::{EventReader, Stored};
use crate::server::audit::job_facts::{JobEnded, JobStatus};
use crate::server::audit::jobs::JobTable;
use crate::server::audit::{OWNER, STRANGER, lookup};
use crate::server::call::dispatcher::Dispatcher;
use crate::server::call::events::{Call, CallOutcome, CallRefused, CallResult};
use crate::server::names::JobName;
use crate::server::oauth::client::Client;
use crate::server::store::Result;

/// What turns records into entries: each tool describes its own calls, and each event itself.
pub struct Describers {
    pub dispatcher: Arc<Dispatcher>,
    pub events: Vec<EventReader>,
}

pub struct Reader<'a> {
    db: &'a Connection,
    jobs: &'a JobTable,
    describers: &'a Describers,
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
            OWNER => String::new(),
            STRANGER => "Not signed in".into(),
            "stdio" => "A client on stdio".into(),
            id => Client::find(self.db, id).ok().flatten().map_or(id.into(), |client| client.name),
        };
        self.known.borrow_mut().entry(client.into()).or_insert_with(find).clone()
    }
}

impl<'a> Reader<'a> {
    pub fn new(db: &'a Connection, jobs: &'a JobTable, describers: &'a Describers) -> Self {
        Self { db, jobs, describers, names: Names::new(db) }
    }

    /// The entry whose first record has this number.
    pub fn entry(&self, id: i64) -> Result<Option<Activity>> {
        lookup::by_number(self.db, id)?.map_or(Ok(None), |record| self.entry_of(&record, None))
    }

    /// Visits the entries in at most `limit` records, newest first. Returns the last record, unless the range has ended.
    pub fn backwards(
        &self,
        range: &Range<i64>,
        client: Option<&str>,
        limit: usize,
        mut visit: impl FnMut(Activity) -> ControlFlow<()>,
    ) -> Result<Option<Record>> {
        let mut results: HashMap<i64, CallResult> = HashMap::new();
        lookup::backwards(self.db, range, limit, |record| {
            if client.is_some_and(|client| client != record.client) {
                return Ok(ControlFlow::Continue(()));
            }
            let entry = if let Some(result) = record.event::<CallResult>() {
                results.insert(result.call, result);
                None
            } else if let Some(JobEnded { call, .. }) = record.event() {
                // A job that failed within the range is listed, even if its call came before the range.
                let earlier = if call < range.start { self.entry(call)? } else { None };
                earlier.filter(|entry| entry.outcome.tone == Tone::Failed)
            } else {
                self.entry_of(record, results.remove(&record.id))?
            };
            Ok(entry.map_or(ControlFlow::Continue(()), &mut visit))
        })
    }

    /// `result` is that of the record's call, if it has been read already.
    pub fn entry_of(&self, record: &Record, result: Option<CallResult>) -> Result<Option<Activity>> {
        let stored = Stored { db: self.db, record };
        let entry = if let Some(call) = record.event::<Call>() {
            let result = if result.is_some() { result } else { stored.completion()? };
            Some(self.call(&stored, &call, result)?)
        } else if let Some(CallRefused { call, reason }) = record.event() {
            Some(Activity { outcome: Outcome::refused(&reason), ..self.describe(&call, false) })
        } else {
            let readers = self.describers.events.iter().filter(|reader| reader.name == record.event);
            readers.map(|reader| (reader.read)(&stored)).find_map(Result::transpose).transpose()?
        };
        let client = &record.client;
        Ok(entry.map(|entry| Activity {
            id: record.id,
            time_ms: record.happened_ms(),
            client: client.clone(),
            client_name: self.names.of(client),
            ..entry
        }))
    }

    fn describe(&self, call: &Call, was_done: bool) -> Activity {
        self.describers.dispatcher.tools.activity(call, was_done)
    }

    fn call(&self, stored: &Stored<'_>, call: &Call, result: Option<CallResult>) -> Result<Activity> {
        let number = stored.record.id;
        let Some(CallResult { ms, outcome: CallOutcome { facts, ok, error }, .. }) = result else {
            let job = self.jobs.of_call(number)?.map(|job| job.name);
            let outcome = job.as_ref().map_or(Ok(stored.unanswered()), |job| self.later_outcome(job))?;
            return Ok(Activity { outcome, ..with_job(self.describe(call, true), job.as_deref()) });
        };
        // A call that broke off does not name the job that it has left.
        let left = if facts.job.is_none() && !ok { self.jobs.of_call(number)? } else { None };
        let job = facts.job.as_deref().or(left.as_ref().map(|job| job.name.as_str()));
        let entry = self.describe(call, ok || left.is_some());
        // A gate answers a repeated request with the first one's job.
        let first = match job {
            Some(job) if entry.gateway.is_some() => self.jobs.find_stored(job)?,
            _ => None,
        };
        let outcome = match job {
            None if ok => Outcome::default(),
            None => Outcome::failed(error.unwrap_or_default().trim_start_matches("error: ")),
            // How the job went is for the entry of the call that started it.
            Some(_) if entry.job.is_some() => Outcome::default(),
            Some(_) if first.is_some_and(|first| first.call != number) => {
                Outcome::new(Tone::Plain, "Repeated", "It had been asked for already, and did not run again.")
            }
            Some(job) if facts.status.is_none_or(JobStatus::is_open) => self.later_outcome(job)?,
            Some(_) => Outcome::of_job(&facts).with_duration(Some(ms)),
        };
        Ok(Activity { outcome, ..with_job(entry, job) })
    }

    fn later_outcome(&self, job: &str) -> Result<Outcome> {
        // In this order, a job that ends meanwhile is seen in one of the two.
        let open = self.jobs.find(job)?.filter(|job| job.is_open());
        Ok(match lookup::ending_of(self.db, job)?.and_then(|record| record.event::<JobEnded>()) {
            Some(ended) => Outcome::of_job(&ended.outcome).with_duration(ended.ms),
            None => Outcome::of_status(open.map_or(JobStatus::Unknown, |job| job.status)),
        })
    }
}

/// Sets the entry's job. The name comes from a gate or the agent and goes into a link, so it is checked first.
fn with_job(mut entry: Activity, job: Option<&str>) -> Activity {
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

//! The audit trail: what each client did, written before it happens.

pub mod chain;
pub mod inputs;
pub mod lookup;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use rusqlite::Connection;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::base::json::{text, with};
use crate::base::time::now_ms;
use crate::server::store::{self, Store};
use chain::{Entry, Head};
use parking_lot::Mutex;

/// Limited events of one kind that a client can have recorded between two calls of [`Audit::tick`].
const SINGLY: u64 = 20;
/// Records that wait for room on the disk. Further ones are only in the log.
const MAX_LATE: usize = 10_000;

/// A further change to the database, in the transaction of a record.
pub type Change = Arc<dyn Fn(&Connection) -> store::Result<()> + Send + Sync>;

/// A record that could not be written when its event happened.
#[derive(Clone)]
struct Late {
    client: String,
    event: &'static str,
    detail: Value,
    change: Option<Change>,
    /// The record that follows it, and refers to it by its number.
    outcome: Option<Outcome>,
}

/// The record that says how a call, or an action of the owner's, has gone.
#[derive(Clone)]
pub struct Outcome {
    pub event: &'static str,
    /// The member that gets the first record's number.
    pub refers_by: &'static str,
    pub detail: Value,
}

struct Queued {
    entry: Entry,
    change: Option<Change>,
    done: oneshot::Sender<Result<i64, String>>,
}

pub struct Audit {
    queue: mpsc::Sender<Queued>,
    counts: Mutex<HashMap<(String, &'static str), u64>>,
    store: Store,
    logged: Mutex<i64>,
    failing: AtomicBool,
    late: Mutex<VecDeque<Late>>,
    catching_up: tokio::sync::Mutex<()>,
}

impl Audit {
    pub fn start(store: &Store, keep: i64) -> anyhow::Result<Self> {
        let (queue, mut waiting) = mpsc::channel::<Queued>(1024);
        let writer = store.clone();
        // Whatever has queued up shares one transaction.
        std::thread::Builder::new().name("audit".into()).spawn(move || {
            let mut batch = Vec::new();
            while waiting.blocking_recv_many(&mut batch, 256) > 0 {
                let first = writer.write_unsynced(|db| {
                    batch.iter().filter_map(|queued| queued.change.as_ref()).try_for_each(|change| change(db))?;
                    chain::append(db, batch.iter().map(|queued| &queued.entry), now_ms(), keep)
                });
                let first = first.map_err(|error| error.to_string());
                for (index, Queued { done, .. }) in (0..).zip(batch.drain(..)) {
                    // A caller that has gone needs no number.
                    let _ = done.send(first.clone().map(|first| first + index));
                }
            }
        })?;
        Ok(Self {
            queue,
            counts: Mutex::default(),
            store: store.clone(),
            logged: Mutex::default(),
            failing: AtomicBool::new(false),
            late: Mutex::default(),
            catching_up: Default::default(),
        })
    }

    /// Returns the record's number once it would survive a crash of the server.
    pub async fn record(&self, client: &str, event: &'static str, detail: Value) -> anyhow::Result<i64> {
        self.record_with(client, event, detail, None).await
    }

    pub async fn record_with(
        &self,
        client: &str,
        event: &'static str,
        detail: Value,
        change: Option<Change>,
    ) -> anyhow::Result<i64> {
        let (done, recorded) = oneshot::channel();
        let entry = Entry { client: client.to_owned(), event, detail: detail.to_string() };
        self.queue.send(Queued { entry, change, done }).await.ok().context("the audit writer has stopped")?;
        let recorded = recorded.await?;
        self.failing.store(recorded.is_err(), Relaxed);
        recorded.map_err(|cause| anyhow!("the audit trail cannot be written: {cause}"))
    }

    /// Whether records can be written. After a failure it tries one, since an idle server would write no other.
    pub async fn is_working(&self) -> bool {
        if self.failing.load(Relaxed) {
            // The failure that set the flag was logged, and the flag has this one's result.
            let _ = self.record("-", "recovered", json!({})).await;
        }
        !self.failing.load(Relaxed)
    }

    /// Records what has already happened: now, or else once the trail can be written again.
    pub async fn note(&self, client: &str, event: &'static str, detail: Value) {
        self.note_with(client, event, detail, None).await;
    }

    pub async fn note_with(&self, client: &str, event: &'static str, detail: Value, change: Option<Change>) {
        if let Err(error) = self.record_with(client, event, detail.clone(), change.clone()).await {
            tracing::error!("{error:#}");
            self.keep_for_later(Late { client: client.into(), event, detail, change, outcome: None });
        }
    }

    /// Like [`Self::note_with`], but does nothing while a record of this event for this job is waiting.
    pub async fn note_once(&self, job: &str, client: &str, event: &'static str, detail: Value, change: Change) {
        if !self.late.lock().iter().any(|late| late.event == event && text(&late.detail, "/job") == job) {
            self.note_with(client, event, detail, Some(change)).await;
        }
    }

    /// For a stop that was carried out although its own record could not be written.
    pub fn note_late(&self, client: &str, event: &'static str, detail: Value, outcome: Outcome) {
        self.keep_for_later(Late { client: client.into(), event, detail, change: None, outcome: Some(outcome) });
    }

    /// Writes the records that wait, in their order, until one fails.
    pub async fn catch_up(&self) {
        let _alone = self.catching_up.lock().await;
        loop {
            let Some(Late { client, event, detail, change, outcome }) = self.late.lock().front().cloned() else {
                return;
            };
            let Ok(number) = self.record_with(&client, event, detail, change).await else { return };
            self.late.lock().pop_front();
            if let Some(outcome) = outcome {
                self.note_outcome(&client, number, outcome, None).await;
            }
        }
    }

    pub async fn note_outcome(&self, client: &str, first: i64, outcome: Outcome, change: Option<Change>) {
        self.note_with(client, outcome.event, with(json!({ (outcome.refers_by): first }), outcome.detail), change)
            .await;
    }

    fn keep_for_later(&self, mut late: Late) {
        tracing::warn!("not in the audit trail yet: {} {} {}", late.client, late.event, late.detail);
        late.detail = with(late.detail, json!({ "happened_ms": now_ms() }));
        let mut waiting = self.late.lock();
        // A flood of refusals must not displace what was done.
        if waiting.len() < if late.event == "refusal" { MAX_LATE / 10 } else { MAX_LATE } {
            waiting.push_back(late);
        }
    }

    /// All strangers are one client: `-`.
    pub async fn refusal(&self, client: &str, detail: Value) {
        self.limited(client, "refusal", detail).await;
    }

    /// For what costs no quota. A flood of it is counted, so that it cannot push history out.
    pub async fn limited(&self, client: &str, event: &'static str, detail: Value) {
        let count = *self.counts.lock().entry((client.to_owned(), event)).and_modify(|count| *count += 1).or_insert(1);
        if count <= SINGLY {
            self.note(client, event, detail).await;
        }
    }

    /// Records what was only counted, and logs the chain's head so that a cut tail can be noticed.
    pub async fn tick(&self) {
        let counts = std::mem::take(&mut *self.counts.lock());
        for ((client, event), count) in counts.into_iter().filter(|&(_, count)| count > SINGLY) {
            self.note(&client, "more", json!({ "event": event, "count": count - SINGLY })).await;
        }
        if let Ok(head) = self.store.read(Head::of)
            && std::mem::replace(&mut *self.logged.lock(), head.id) != head.id
        {
            tracing::info!("audit head {head}");
        }
    }
}

pub const TICK: Duration = Duration::from_secs(60);

pub fn elapsed_ms(since: Instant) -> u64 {
    since.elapsed().as_millis() as u64
}

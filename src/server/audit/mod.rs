//! The audit trail: what each client did, written before it happens.

pub mod chain;
pub mod lookup;

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use rusqlite::Connection;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::base::sync::lock;
use crate::base::time::now_ms;
use crate::server::store::{self, Store};
use chain::{Entry, Head};

/// Limited events of one kind that a client can have recorded between two calls of [`Audit::tick`].
const SINGLY: u64 = 20;

/// A further change to the database, in the transaction of a record.
pub type Change = Box<dyn Fn(&Connection) -> store::Result<()> + Send>;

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

    /// Records what has already happened, where a failure can only be logged.
    pub async fn note(&self, client: &str, event: &'static str, detail: Value) {
        self.note_with(client, event, detail, None).await;
    }

    pub async fn note_with(&self, client: &str, event: &'static str, detail: Value, change: Option<Change>) {
        if let Err(error) = self.record_with(client, event, detail, change).await {
            tracing::error!("{error:#}");
        }
    }

    /// All strangers are one client: `-`.
    pub async fn refusal(&self, client: &str, detail: Value) {
        self.limited(client, "refusal", detail).await;
    }

    /// For what costs no quota. A flood of it is counted, so that it cannot push history out.
    pub async fn limited(&self, client: &str, event: &'static str, detail: Value) {
        let count = *lock(&self.counts).entry((client.to_owned(), event)).and_modify(|count| *count += 1).or_insert(1);
        if count <= SINGLY {
            self.note(client, event, detail).await;
        }
    }

    /// Records what was only counted, and logs the chain's head so that a cut tail can be noticed.
    pub async fn tick(&self) {
        let counts = std::mem::take(&mut *lock(&self.counts));
        for ((client, event), count) in counts.into_iter().filter(|&(_, count)| count > SINGLY) {
            self.note(&client, "more", json!({ "event": event, "count": count - SINGLY })).await;
        }
        if let Ok(head) = self.store.read(Head::of)
            && std::mem::replace(&mut *lock(&self.logged), head.id) != head.id
        {
            tracing::info!("audit head {head}");
        }
    }
}

pub const TICK: Duration = Duration::from_secs(60);

pub fn elapsed_ms(since: Instant) -> u64 {
    since.elapsed().as_millis() as u64
}

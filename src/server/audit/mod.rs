//! The audit trail: what each client did, written before it happens.

pub mod activity;
pub mod chain;
pub mod event;
pub mod inputs;
pub mod job_facts;
pub mod jobs;
pub mod lookup;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::base::time::now_ms;
use crate::server::store::{self, Store};
use activity::{Activity, Category};
use chain::{Entry, Head};
use event::{Completion, Draft, Event, Stored};

/// The name of each event that says that a request was turned away.
pub const REFUSAL: &str = "refusal";
/// The client of what the owner does.
pub const OWNER: &str = "owner";
/// The client of all requests without a valid token.
pub const STRANGER: &str = "-";
/// How often [`Audit::tick`] is to be called.
pub const TICK: Duration = Duration::from_secs(60);
/// Limited events of one kind that a client can have recorded between two calls of [`Audit::tick`].
const SINGLY: u64 = 20;
/// Records that wait for room on the disk. Further ones are only in the log.
const MAX_LATE: usize = 10_000;

/// A further change to the database, in the transaction of a record.
pub type Change = Arc<dyn Fn(&Connection) -> store::Result<()> + Send + Sync>;

/// A record that could not be written when its event happened.
struct Late {
    client: String,
    draft: Draft,
    change: Option<Change>,
    /// What it is about, if only one record about that may wait.
    key: Option<String>,
    /// Makes the record that follows it, from its number.
    completion: Option<Box<dyn FnOnce(i64) -> Draft + Send>>,
}

/// An event that is still to get its completion.
pub enum Begun {
    /// The call is in the trail, in the record with this number.
    Recorded(i64),
    /// The call only stops something, and so goes ahead although the trail cannot be written.
    Unrecorded(Draft),
}

/// The trail can be written again.
#[derive(Serialize, Deserialize)]
struct Recovered {}

impl Event for Recovered {
    const NAME: &str = "recovered";
}

/// How many events of a client were only counted, in the last minute.
#[derive(Serialize, Deserialize)]
pub struct More {
    event: String,
    count: u64,
}

impl Event for More {
    const NAME: &str = "more";

    fn activity(self, _: &Stored<'_>) -> store::Result<Option<Activity>> {
        let title = format!("{} more refusals in a minute", self.count);
        Ok((self.event == REFUSAL).then(|| Activity::new(Category::Other, title, "")))
    }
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
    pub async fn record(&self, client: &str, event: &impl Event) -> anyhow::Result<i64> {
        self.write(client, Draft::of(event), None).await
    }

    /// Like [`Self::record`], with a change in the same transaction.
    pub async fn write(&self, client: &str, draft: Draft, change: Option<Change>) -> anyhow::Result<i64> {
        let (done, recorded) = oneshot::channel();
        let entry = Entry { client: client.to_owned(), event: draft.name, detail: draft.detail };
        self.queue.send(Queued { entry, change, done }).await.ok().context("the audit writer has stopped")?;
        let recorded = recorded.await?;
        self.failing.store(recorded.is_err(), Relaxed);
        recorded.map_err(|cause| anyhow!("the audit trail cannot be written: {cause}"))
    }

    /// Whether records can be written. After a failure it tries one, since an idle server would write no other.
    pub async fn is_working(&self) -> bool {
        if self.failing.load(Relaxed) {
            // The failure that set the flag was logged, and the flag has this one's result.
            let _ = self.record(STRANGER, &Recovered {}).await;
        }
        !self.failing.load(Relaxed)
    }

    /// Records what has already happened: now, or else once the trail can be written again.
    pub async fn note(&self, client: &str, event: &impl Event) {
        self.write_or_keep(Late::new(client, Draft::of(event))).await;
    }

    /// Like [`Self::note`], with a change. It does nothing while a record with this key is waiting.
    pub async fn note_once(&self, key: &str, client: &str, event: &impl Event, change: Change) {
        if !self.late.lock().iter().any(|late| late.key.as_deref() == Some(key)) {
            self.write_or_keep(Late {
                change: Some(change),
                key: Some(key.into()),
                ..Late::new(client, Draft::of(event))
            })
            .await;
        }
    }

    /// Like [`Self::note`], for what costs no quota, such as a refusal. A flood of it is only counted, so that it cannot
    /// push history out.
    pub async fn note_limited<E: Event>(&self, client: &str, event: &E) {
        let count =
            *self.counts.lock().entry((client.to_owned(), E::NAME)).and_modify(|count| *count += 1).or_insert(1);
        if count <= SINGLY {
            self.note(client, event).await;
        }
    }

    /// Records an event that must go ahead even if the trail cannot be written.
    pub async fn begin(&self, client: &str, event: &impl Event) -> Begun {
        self.record(client, event).await.map_or_else(|_| Begun::Unrecorded(Draft::of(event)), Begun::Recorded)
    }

    /// Records how an event has gone. `completion` gets the number of that event's record.
    pub async fn complete<C: Completion>(
        &self,
        client: &str,
        begun: Begun,
        completion: impl FnOnce(i64) -> C + Send + 'static,
        change: Option<Change>,
    ) {
        let completion = |first| Draft::of(&completion(first));
        match begun {
            Begun::Recorded(first) => self.write_or_keep(Late { change, ..Late::new(client, completion(first)) }).await,
            Begun::Unrecorded(draft) => {
                self.keep(Late { completion: Some(Box::new(completion)), ..Late::new(client, draft) })
            }
        }
    }

    /// Writes the records that wait, in their order, until one fails.
    pub async fn catch_up(&self) {
        let _alone = self.catching_up.lock().await;
        loop {
            let Some(late) = self.late.lock().front().map(Late::without_completion) else { return };
            let Ok(number) = self.write(&late.client, late.draft, late.change).await else { return };
            let completion = self.late.lock().pop_front().and_then(|late| late.completion);
            if let Some(completion) = completion {
                self.write_or_keep(Late::new(&late.client, completion(number))).await;
            }
        }
    }

    async fn write_or_keep(&self, late: Late) {
        if let Err(error) = self.write(&late.client, late.draft.clone(), late.change.clone()).await {
            tracing::error!("{error:#}");
            self.keep(late);
        }
    }

    fn keep(&self, late: Late) {
        tracing::warn!("not in the audit trail yet: {} {} {}", late.client, late.draft.name, late.draft.detail);
        // A flood of refusals must not displace what was done.
        let limit = if late.draft.name == REFUSAL { MAX_LATE / 10 } else { MAX_LATE };
        let mut waiting = self.late.lock();
        if waiting.len() < limit {
            waiting.push_back(Late { draft: late.draft.happened_at(now_ms()), ..late });
        }
    }

    /// Records what was only counted, and logs the chain's head so that a cut tail can be noticed.
    pub async fn tick(&self) {
        let counts = std::mem::take(&mut *self.counts.lock());
        for ((client, event), count) in counts.into_iter().filter(|&(_, count)| count > SINGLY) {
            self.note(&client, &More { event: event.into(), count: count - SINGLY }).await;
        }
        if let Ok(head) = self.store.read(Head::of)
            && std::mem::replace(&mut *self.logged.lock(), head.id) != head.id
        {
            tracing::info!("audit head {head}");
        }
    }
}

impl Begun {
    pub fn number(&self) -> Option<i64> {
        if let Self::Recorded(number) = self { Some(*number) } else { None }
    }
}

impl Late {
    fn new(client: &str, draft: Draft) -> Self {
        Self { client: client.into(), draft, change: None, key: None, completion: None }
    }

    fn without_completion(&self) -> Self {
        Self { change: self.change.clone(), ..Self::new(&self.client, self.draft.clone()) }
    }
}

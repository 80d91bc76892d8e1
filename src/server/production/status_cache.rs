//! Caches the gates' answers for the owner's pages, so that a slow production host does not hold a page up.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, watch};

use super::gateway::{Answer, Gateway};
use crate::protocol::error::Result;
use crate::protocol::gate::Request;
use crate::server::limits::deadline::Deadline;

/// How long an answer is reused. For each request, production runs a project's command and writes a log line.
const REFRESH_AGE: Duration = Duration::from_secs(10);
/// An older answer is no longer shown while a new one is awaited.
const MAX_AGE: Duration = Duration::from_secs(40);
/// How many of a gateway's SSH channels the pages may use. The rest are left for tool calls.
const MAX_AT_ONCE: usize = 4;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Default)]
pub struct StatusCache {
    /// The answers, by gateway and request.
    slots: Mutex<HashMap<(String, String), watch::Sender<Slot>>>,
    channels: Mutex<HashMap<String, Arc<Semaphore>>>,
}

#[derive(Default)]
struct Slot {
    last: Option<Cached>,
    is_asking: bool,
}

struct Cached {
    answer: Result<Answer>,
    received: Instant,
    /// The value of [`Gateway::changes`] when the request was sent.
    changes: u64,
}

impl Slot {
    /// The last answer, unless it is older than `max_age` or a job has changed since.
    fn answer(&self, max_age: Duration, changes: u64) -> Option<&Result<Answer>> {
        let last = self.last.as_ref()?;
        (last.received.elapsed() < max_age && last.changes == changes).then_some(&last.answer)
    }
}

impl StatusCache {
    /// Returns a recent answer, or `None` if none has come by `until`. The request then goes on in the background.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        gateway: &Arc<Gateway>,
        request: Request,
        until: Deadline,
    ) -> Option<Result<T>> {
        let slot = self.slots.lock().entry((gateway.name.clone(), request.to_string())).or_default().clone();
        let changes = gateway.changes.load(Relaxed);
        let is_due = slot.send_if_modified(|slot| {
            let is_due = !slot.is_asking && slot.answer(REFRESH_AGE, changes).is_none();
            slot.is_asking |= is_due;
            is_due
        });
        if is_due {
            let new = || Arc::new(Semaphore::new(MAX_AT_ONCE));
            let channels = self.channels.lock().entry(gateway.name.clone()).or_insert_with(new).clone();
            let gateway = gateway.clone();
            let slot = slot.clone();
            tokio::spawn(async move {
                let _permit = channels.acquire().await;
                let mut answer = gateway.send(&request, Deadline::after(REQUEST_TIMEOUT)).await;
                if let (Request::Catalogue, Ok(catalogue)) = (&request, &answer) {
                    answer = gateway.keep_catalogue(catalogue).await.and(answer);
                }
                slot.send_replace(Slot {
                    last: Some(Cached { answer, received: Instant::now(), changes }),
                    is_asking: false,
                });
            });
        }
        let mut receiver = slot.subscribe();
        // Whether the wait ends with an answer or at the deadline, the slot has what there is to show.
        until.limit(receiver.wait_for(|slot| !slot.is_asking)).await;
        let slot = slot.borrow();
        Some(slot.answer(MAX_AGE, changes)?.as_ref().map_err(Clone::clone).and_then(Answer::parse))
    }
}

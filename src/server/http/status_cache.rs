//! What production last said, for the owner's pages. They wait only a moment for a newer answer, and then ask again.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, watch};

use crate::base::sync::lock;
use crate::protocol::error::{Error, Result};
use crate::server::deadline::Deadline;
use crate::server::gate_client::{Answer, Gateway, Request, UNSENT};

/// Production runs the project's commands for an answer, and logs each request.
const REFRESH_AGE: Duration = Duration::from_secs(10);
/// An older answer is no longer shown while a new one is awaited.
const MAX_AGE: Duration = Duration::from_secs(40);
/// Of a gateway's channels. The rest are the agent's.
const MAX_AT_ONCE: usize = 4;

#[derive(Default)]
pub struct StatusCache {
    /// By gateway and request.
    slots: Mutex<HashMap<(String, String), watch::Sender<Slot>>>,
    channels: Mutex<HashMap<String, Arc<Semaphore>>>,
}

#[derive(Default)]
struct Slot {
    /// With its time, and the gateway's count of changes when it was asked for.
    last: Option<(Result<Answer>, Instant, u64)>,
    is_asking: bool,
}

impl StatusCache {
    /// `None` while there is no recent answer.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        gateway: &Arc<Gateway>,
        request: Request,
        until: Deadline,
    ) -> Option<Result<T>> {
        let slot = lock(&self.slots).entry((gateway.name.clone(), request.line())).or_default().clone();
        let changes = gateway.changes.load(Relaxed);
        let is_due = slot.send_if_modified(|slot| {
            let is_fresh =
                slot.last.as_ref().is_some_and(|(_, time, seen)| time.elapsed() < REFRESH_AGE && *seen == changes);
            !is_fresh && !std::mem::replace(&mut slot.is_asking, true)
        });
        if is_due {
            let new = || Arc::new(Semaphore::new(MAX_AT_ONCE));
            let channels = lock(&self.channels).entry(gateway.name.clone()).or_insert_with(new).clone();
            let (gateway, slot) = (gateway.clone(), slot.clone());
            tokio::spawn(async move {
                let _permit = channels.acquire().await;
                let mut answer = gateway.send(&request, Deadline::after(Duration::from_secs(25))).await;
                if let (Request::Catalogue, Ok(catalogue)) = (&request, &answer) {
                    answer = gateway.keep_catalogue(catalogue).await.and(answer);
                }
                slot.send_replace(Slot { last: Some((answer, Instant::now(), changes)), is_asking: false });
            });
        }
        let mut receiver = slot.subscribe();
        until.limit(async { drop(receiver.wait_for(|slot| !slot.is_asking).await) }).await;
        let slot = slot.borrow();
        let (answer, ..) = slot.last.as_ref().filter(|(_, time, seen)| time.elapsed() < MAX_AGE && *seen == changes)?;
        Some(answer.as_ref().map_err(of_looking).and_then(Answer::parse))
    }
}

/// The owner who only looks has sent nothing, and would take that for news of a deploy.
pub fn of_looking(error: &Error) -> Error {
    Error { message: error.message.replace(UNSENT, ""), ..error.clone() }
}

//! Reads request bodies, each within a size and a time, and all together within a share of memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::headers::header_text;
use super::page::Problem;
use crate::base::json::count_values;
use crate::server::limits::reservation::Reservation;
use crate::server::limits::semaphores::Semaphores;

/// The most that a client can send in one request.
pub const MAX_BODY: usize = 16 << 20;
/// The most that a stranger can send in one request, and the size up to which a client's needs no share.
const SMALL: usize = 32 << 10;
/// What a body of unknown length is taken for, until it proves to be longer.
const MEDIUM: usize = 256 << 10;
/// Bytes of all larger requests together, and of one client's. Each is copied a few times on its way to a worker.
const BUDGET: usize = 48 << 20;
const FOR_EACH: usize = 20 << 20;
/// What one JSON value takes once it is parsed.
const VALUE_BYTES: usize = 128;
const QUEUE_TIME: Duration = Duration::from_secs(20);

pub struct Budget {
    all: Arc<Semaphore>,
    by_client: Semaphores,
    /// Bodies of unknown length hold a part while they wait for the rest, so only a few are read at once.
    growing: Semaphores,
}

/// A form, or anything else that comes without a token.
pub async fn small(headers: &HeaderMap, body: Body) -> Result<Bytes, Problem> {
    declared_length(headers, SMALL)?;
    let read = timeout(Duration::from_secs(10), axum::body::to_bytes(body, SMALL)).await;
    read.map_err(|_| late())?.map_err(|_| too_large(SMALL))
}

impl Default for Budget {
    fn default() -> Self {
        Self { all: Arc::new(Semaphore::new(BUDGET)), by_client: Semaphores::default(), growing: Semaphores::default() }
    }
}

impl Budget {
    /// The JSON of a client that has shown its token.
    pub async fn read(&self, client: &str, headers: &HeaderMap, body: Body) -> Result<(Bytes, Reservation), Problem> {
        let declared = declared_length(headers, MAX_BODY)?;
        let mut reservation = Reservation::default();
        let read = async {
            let mut bytes = Vec::new();
            let mut growing = None;
            let mut pieces = body.into_data_stream();
            while let Some(piece) = pieces.next().await {
                let piece = piece.map_err(|_| Problem(StatusCode::BAD_REQUEST, "The request broke off.".into()))?;
                let length = bytes.len() + piece.len();
                if length > MAX_BODY {
                    return Err(too_large(MAX_BODY));
                }
                if length > SMALL && declared.is_none() && growing.is_none() {
                    growing = Some(queue_for(self.growing.of(client, (FOR_EACH - MAX_BODY) / MEDIUM), 1).await?);
                }
                // All of it at once, or several requests could each hold a part and wait for the rest.
                if length > SMALL {
                    let whole = declared.unwrap_or(if length > MEDIUM { MAX_BODY } else { MEDIUM });
                    self.resize(client, &mut reservation, whole).await?;
                }
                bytes.extend_from_slice(&piece);
            }
            Ok(bytes)
        };
        let bytes = timeout(Duration::from_secs(60), read).await.map_err(|_| late())??;

        let values = count_values(&bytes).map_err(|why| {
            Problem(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("The request's JSON is refused: {why}. Send less at a time."),
            )
        })?;
        let size = bytes.len().max(values * VALUE_BYTES);
        if size > SMALL {
            self.resize(client, &mut reservation, size).await?;
        }
        Ok((bytes.into(), reservation))
    }

    async fn resize(&self, client: &str, reservation: &mut Reservation, bytes: usize) -> Result<(), Problem> {
        if reservation.0.is_empty() {
            let budgets = [self.by_client.of(client, FOR_EACH), self.all.clone()];
            reservation.0.extend(budgets.into_iter().filter_map(|budget| budget.try_acquire_many_owned(0).ok()));
        }
        for held in &mut reservation.0 {
            drop(held.split(held.num_permits().saturating_sub(bytes)));
            held.merge(queue_for(held.semaphore().clone(), bytes - held.num_permits()).await?);
        }
        Ok(())
    }
}

async fn queue_for(budget: Arc<Semaphore>, count: usize) -> Result<OwnedSemaphorePermit, Problem> {
    let granted = timeout(QUEUE_TIME, budget.acquire_many_owned(count as u32)).await;
    let reason = "Too many large requests are under way, and nothing was done. Try again in a moment.";
    granted.ok().and_then(Result::ok).ok_or_else(|| Problem(StatusCode::TOO_MANY_REQUESTS, reason.into()))
}

/// Refuses what is too large before any of it is read.
fn declared_length(headers: &HeaderMap, max: usize) -> Result<Option<usize>, Problem> {
    match header_text(headers, header::CONTENT_LENGTH).and_then(|length| length.parse().ok()) {
        Some(length) if length > max => Err(too_large(max)),
        length => Ok(length),
    }
}

fn too_large(max: usize) -> Problem {
    Problem(StatusCode::PAYLOAD_TOO_LARGE, format!("The request is over {max} bytes. Send less at a time."))
}

fn late() -> Problem {
    Problem(StatusCode::REQUEST_TIMEOUT, "The request's body did not arrive in time.".into())
}

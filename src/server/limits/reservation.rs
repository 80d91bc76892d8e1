//! The memory that a large request may take.

use tokio::sync::OwnedSemaphorePermit;

/// A request's part of its client's budget, and of the whole. Keep it until the request's call has ended.
#[derive(Default)]
pub struct Reservation(pub Vec<OwnedSemaphorePermit>);

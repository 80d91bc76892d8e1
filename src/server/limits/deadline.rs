//! The time by which something has to be answered. It is set once, and handed down.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::base::time::Monotonic;

#[derive(Clone, Copy)]
pub struct Deadline {
    /// When the work that it limits was taken on.
    pub began: Monotonic,
    end: Instant,
}

impl Deadline {
    /// The deadline of a tool call, or of anything else that a client waits for. Clients give up at 60 s.
    pub fn usual() -> Self {
        Self::after(Duration::from_secs(49))
    }

    pub fn after(time: Duration) -> Self {
        Self { began: Monotonic::now(), end: Instant::now() + time }
    }

    /// This deadline, or `time` from now if that is sooner.
    pub fn within(self, time: Duration) -> Self {
        Self { end: self.end.min(Instant::now() + time), ..self }
    }

    pub fn remaining(self) -> Duration {
        self.end.saturating_duration_since(Instant::now())
    }

    /// Returns `None` if the time runs out first. Work that is ready at that moment still counts.
    pub async fn limit<T>(self, work: impl Future<Output = T>) -> Option<T> {
        timeout_at(self.end, work).await.ok()
    }
}

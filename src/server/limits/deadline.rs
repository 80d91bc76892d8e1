//! The time by which something has to be answered. It is set once, and handed down.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

#[derive(Clone, Copy)]
pub struct Deadline(Instant);

impl Deadline {
    /// For a tool call, or anything else that a client waits for. Clients give up at 60 s.
    pub fn usual() -> Self {
        Self::after(Duration::from_secs(49))
    }

    pub fn after(time: Duration) -> Self {
        Self(Instant::now() + time)
    }

    /// This one, or `time` from now if that is sooner.
    pub fn within(self, time: Duration) -> Self {
        Self(self.0.min(Instant::now() + time))
    }

    pub fn remaining(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    /// Returns `None` if the time runs out first. Work that is ready at that moment still counts.
    pub async fn limit<T>(self, work: impl Future<Output = T>) -> Option<T> {
        timeout_at(self.0, work).await.ok()
    }
}

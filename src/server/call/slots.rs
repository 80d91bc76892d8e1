//! Limits the calls that are under way.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::server::limits::semaphores::Semaphores;

/// One client can have half of them.
const MAX_CALLS: usize = 1024;

pub struct Slots {
    all: Arc<Semaphore>,
    by_client: Semaphores,
}

impl Default for Slots {
    fn default() -> Self {
        Self { all: Arc::new(Semaphore::new(MAX_CALLS)), by_client: Semaphores::default() }
    }
}

impl Slots {
    /// The permits for one more call, if there are any.
    pub fn take(&self, client: &str) -> Option<[OwnedSemaphorePermit; 2]> {
        let own = self.by_client.of(client, MAX_CALLS / 2).try_acquire_owned().ok()?;
        Some([own, self.all.clone().try_acquire_owned().ok()?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_client_cannot_take_every_permit() {
        let slots = Slots::default();
        let fill = |client| std::iter::from_fn(|| slots.take(client)).collect::<Vec<_>>();
        let held = ["a", "b", "c"].map(fill);
        assert_eq!(held.each_ref().map(Vec::len), [512, 512, 0]);
        drop(held);
        assert_eq!(fill("c").len(), 512);
    }
}

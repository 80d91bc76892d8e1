//! A semaphore for each of many holders.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Default)]
pub struct Semaphores(Mutex<HashMap<String, Weak<Semaphore>>>);

impl Semaphores {
    /// Returns a holder's semaphore. It is forgotten once no permit is held or waited for.
    pub fn of(&self, holder: &str, permits: usize) -> Arc<Semaphore> {
        let mut holders = self.0.lock();
        if let Some(semaphore) = holders.get(holder).and_then(Weak::upgrade) {
            return semaphore;
        }
        let semaphore = Arc::new(Semaphore::new(permits));
        holders.retain(|_, semaphore| semaphore.strong_count() > 0);
        holders.insert(holder.into(), Arc::downgrade(&semaphore));
        semaphore
    }

    /// Waits for one permit from each of these semaphores, given by name and size. With the narrowest first, a holder
    /// that has used up its share waits without taking a permit that others could use.
    pub async fn acquire(&self, shares: &[(impl AsRef<str>, usize)]) -> Vec<OwnedSemaphorePermit> {
        let mut permits = Vec::new();
        for (holder, size) in shares {
            // It fails only for a semaphore that has been closed, and none is.
            permits.extend(self.of(holder.as_ref(), *size).acquire_owned().await.ok());
        }
        permits
    }
}

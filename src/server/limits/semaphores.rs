//! A semaphore for each of many holders.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::Semaphore;

use crate::base::sync::lock;

#[derive(Default)]
pub struct Semaphores(Mutex<HashMap<String, Weak<Semaphore>>>);

impl Semaphores {
    /// Returns a holder's semaphore. It is forgotten once no permit is held or waited for.
    pub fn of(&self, holder: &str, permits: usize) -> Arc<Semaphore> {
        let mut holders = lock(&self.0);
        if let Some(semaphore) = holders.get(holder).and_then(Weak::upgrade) {
            return semaphore;
        }
        let semaphore = Arc::new(Semaphore::new(permits));
        holders.retain(|_, semaphore| semaphore.strong_count() > 0);
        holders.insert(holder.into(), Arc::downgrade(&semaphore));
        semaphore
    }
}

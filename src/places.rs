//! A limit on what each of many holders can have at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::Semaphore;

use crate::common::lock;

#[derive(Default)]
pub struct Places(Mutex<HashMap<String, Weak<Semaphore>>>);

impl Places {
    /// A holder's own `count` places. They are forgotten once none is held or waited for.
    pub fn of(&self, holder: &str, count: usize) -> Arc<Semaphore> {
        let mut holders = lock(&self.0);
        holders.get(holder).and_then(Weak::upgrade).unwrap_or_else(|| {
            let places = Arc::new(Semaphore::new(count));
            holders.retain(|_, places| places.strong_count() > 0);
            holders.insert(holder.into(), Arc::downgrade(&places));
            places
        })
    }
}

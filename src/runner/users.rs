//! Counts the requests that are under way in a sandbox.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub struct Users(Arc<AtomicUsize>);

/// Counts as one user until it is dropped.
pub struct User(Arc<AtomicUsize>);

impl Users {
    pub fn enter(&self) -> User {
        self.0.fetch_add(1, Relaxed);
        User(self.0.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.0.load(Relaxed) == 0
    }
}

impl Drop for User {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

//! Counts the requests that are under way in a sandbox.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::time::{Time, now};

#[derive(Default)]
pub struct Users(Arc<Mutex<State>>);

/// Counts as one user until it is dropped.
pub struct User(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    count: usize,
    last_left: Time,
}

impl Users {
    pub fn enter(&self) -> User {
        self.0.lock().count += 1;
        User(self.0.clone())
    }

    pub fn count(&self) -> usize {
        self.0.lock().count
    }

    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    /// The last time at which there was a user.
    pub fn last_seen(&self) -> Time {
        let state = self.0.lock();
        if state.count == 0 { state.last_left } else { now() }
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.count -= 1;
        state.last_left = now();
    }
}

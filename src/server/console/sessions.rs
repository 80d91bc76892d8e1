//! The owner's sign-ins. They are kept in memory: a restart ends them, and so does a new password.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::base::time::Time;

const MAX_SESSIONS: usize = 32;

#[derive(Default)]
pub struct Sessions(Mutex<VecDeque<Session>>);

pub struct Session {
    /// The hash of the cookie's secret.
    pub hash: Vec<u8>,
    pub expires: Time,
    pub password_version: Vec<u8>,
    /// The result of the last action, which the next page shows once.
    pub message: Option<String>,
}

impl Sessions {
    pub fn add(&self, session: Session) {
        let mut sessions = self.0.lock();
        sessions.push_front(session);
        sessions.truncate(MAX_SESSIONS);
    }

    pub fn is_valid(&self, hash: &[u8], password_version: &[u8], now: Time) -> bool {
        self.0.lock().iter().any(|session| {
            session.hash == hash && session.expires > now && session.password_version == password_version
        })
    }

    /// Returns the earlier message.
    pub fn replace_message(&self, hash: &[u8], message: Option<String>) -> Option<String> {
        std::mem::replace(&mut self.0.lock().iter_mut().find(|session| session.hash == hash)?.message, message)
    }

    pub fn remove(&self, hash: &[u8]) {
        self.0.lock().retain(|session| session.hash != hash);
    }
}

//! What has left one workspace, and what has not.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::base::time::now_ms;
use crate::protocol::runner::{Notice, Refused};

const MAX_NOTICES: usize = 32;
/// Refusals that follow each other within this time are kept as one.
const REPEAT_MS: i64 = 1000;

#[derive(Default)]
pub struct Traffic {
    bytes: AtomicU64,
    /// Kept for replies, since a program learns no reason. Each has its first and last time, the latest last.
    notices: Mutex<VecDeque<(Notice, RangeInclusive<i64>)>>,
}

impl Traffic {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// The distinct notices between these times, in milliseconds. The latest come first.
    pub fn notices(&self, times: RangeInclusive<i64>) -> Vec<Notice> {
        let notices = self.notices.lock();
        let within =
            notices.iter().rev().filter(|(_, seen)| seen.end() >= times.start() && seen.start() <= times.end());
        let mut distinct: Vec<Notice> = Vec::new();
        for (notice, _) in within {
            if !distinct.contains(notice) {
                distinct.push(notice.clone());
            }
        }
        distinct
    }

    pub(super) fn count(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Relaxed);
    }

    /// A program that has waited for a port has not failed to reach it.
    pub(super) fn reached(&self, host: &str, port: u16) {
        let is_it = |refused: &Refused| refused.host == host && refused.port == Some(port);
        self.notices.lock().retain(|(notice, _)| !notice.refused.as_ref().is_some_and(is_it));
    }

    pub(super) fn note(&self, notice: Notice) {
        let mut notices = self.notices.lock();
        let now = now_ms();
        let earlier = notices
            .iter()
            .position(|(other, seen)| *other == notice && now - seen.end() < REPEAT_MS)
            .and_then(|index| notices.remove(index));
        if notices.len() == MAX_NOTICES {
            notices.pop_front();
        }
        notices.push_back((notice, earlier.map_or(now, |(_, seen)| *seen.start())..=now));
    }
}

//! When to measure a workspace's files, and when it is at fault for what they take. These are pure functions.
//!
//! A walk is slow, and the disk's free space is known at once. So a sandbox is measured when all writers together have
//! taken more than it had left, and otherwise only now and then.

use crate::base::time::Time;
use crate::runner::helper::Measured;

/// What a sandbox may add while it is past a limit, so that it can run the commands that delete files.
const SLACK: u64 = 2 << 20;
/// Deletions elsewhere can hide its growth. So one that is in use is measured at least this often.
const INTERVAL_MS: i64 = 30_000;
/// No job can write this much between two looks at the disk.
const PLENTY: u64 = 8 << 30;

/// A disk at one time. Sizes are in bytes.
#[derive(Clone, Copy, Default)]
pub struct Conditions {
    pub time_ms: i64,
    pub free: u64,
    /// What must stay free.
    pub floor: u64,
    /// The sum of all falls in free space so far.
    pub written: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    OverLimit,
    BelowFloor,
    TooDeep,
}

#[derive(Clone, Default)]
pub struct Meter {
    last: Option<(Measured, Conditions)>,
    /// The least that it has used since its baseline was set. It is not at fault for that much.
    lowest: Option<u64>,
    /// The limit that it had when it was last measured.
    limit: u64,
    /// The least that the workspace has used since the disk has been below its floor.
    lowest_below_floor: Option<u64>,
    /// While it has a tree that is too deep: what had been written to the disk before that.
    too_deep_since: Option<u64>,
    /// After a walk, twice its time passes before the next.
    rests_until_ms: i64,
}

impl Conditions {
    pub fn next(self, time_ms: i64, free: u64, floor: u64) -> Self {
        Self { time_ms, free, floor, written: self.written + self.free.saturating_sub(free) }
    }

    fn has_changed_since(self, then: Self) -> bool {
        let written = self.written.saturating_sub(then.written);
        let freed = (self.free + written).saturating_sub(then.free);
        written > SLACK || freed > SLACK
    }
}

impl Meter {
    /// A meter for a sandbox that has no files.
    pub fn empty(now: Conditions, limit: u64) -> Self {
        Self { last: Some((Measured::default(), now)), lowest: Some(0), limit, ..Self::default() }
    }

    /// A meter for files that have yet to be measured, and that are known to be within the limit.
    pub fn within(limit: u64) -> Self {
        Self { lowest: Some(0), limit, ..Self::default() }
    }

    pub fn measured(&self) -> Option<Measured> {
        self.last.map(|(measured, _)| measured)
    }

    /// Whether its files may have changed since they were measured. What its jobs do between requests shows only in the
    /// disk's free space.
    pub fn is_stale(&self, now: Conditions, last_change: Time, is_running: bool) -> bool {
        self.last
            .is_none_or(|(_, then)| last_change >= then.time_ms / 1000 || (is_running && now.has_changed_since(then)))
    }

    pub fn is_due(&self, now: Conditions, limit: u64, last_change: Time, is_running: bool) -> bool {
        let Some((Measured { bytes, .. }, then)) = self.last else { return now.time_ms >= self.rests_until_ms };
        let room = limit.saturating_sub(bytes).min(then.free.saturating_sub(now.floor)).max(SLACK);
        // Past a limit, it is told so until a measure shows otherwise, and must not take back what it frees.
        let interval_ms = if bytes > limit || then.free < then.floor { 0 } else { INTERVAL_MS };
        now.time_ms >= self.rests_until_ms
            && ((is_running && now.written.saturating_sub(then.written) > room)
                || (now.time_ms - then.time_ms >= interval_ms && self.is_stale(now, last_change, is_running)))
    }

    /// Like [`Self::is_due`], for files that have no limit but the floor. They are measured whenever the disk has lost
    /// half of its room above that, so a disk with plenty of room costs no walk.
    pub fn is_due_for_floor(&self, now: Conditions) -> bool {
        let room = |disk: Conditions| disk.free.saturating_sub(disk.floor);
        let is_due = match self.last {
            Some((_, then)) => now.written.saturating_sub(then.written) > (room(then).max(room(now)) / 2).max(SLACK),
            None => room(now) < PLENTY,
        };
        is_due && now.time_ms >= self.rests_until_ms
    }

    /// Takes a new measurement, and returns why the sandbox must be stopped, if it must. `began` is from before the
    /// walk.
    pub fn record(&mut self, measured: Measured, began: Conditions, limit: u64) -> Option<Fault> {
        let bytes = measured.bytes;
        // It is not at fault for what it wrote under a higher limit.
        if limit < std::mem::replace(&mut self.limit, limit) {
            self.lowest = None;
        }
        let grew_from = |lowest: Option<u64>| lowest.is_some_and(|lowest| bytes > lowest + SLACK);
        let caused_shortage = self.took_most_of_the_space(bytes, began);
        let is_below_floor = began.free < began.floor;
        let before = self.last.map_or(began.written, |(_, then)| then.written);
        self.too_deep_since = measured.is_too_deep.then(|| self.too_deep_since.unwrap_or(before));
        // All that the disk has lost since then may be in that tree.
        let unseen = self.too_deep_since.map_or(0, |since| began.written.saturating_sub(since));
        let fault = if unseen > SLACK && (unseen.saturating_add(bytes) > limit || is_below_floor) {
            Some(Fault::TooDeep)
        } else if bytes > limit && grew_from(self.lowest) {
            Some(Fault::OverLimit)
        } else if is_below_floor && (caused_shortage || grew_from(self.lowest_below_floor)) {
            Some(Fault::BelowFloor)
        } else {
            None
        };
        let lower = |lowest: Option<u64>| lowest.map_or(bytes, |lowest| lowest.min(bytes));
        self.lowest = Some(lower(self.lowest));
        self.lowest_below_floor = is_below_floor.then(|| lower(self.lowest_below_floor));
        self.last = Some((measured, began));
        fault
    }

    /// Whether the workspace's growth is at least half of what the disk has lost since the last measurement. When the
    /// floor is first passed, other writers may have taken most of the space.
    fn took_most_of_the_space(&self, bytes: u64, now: Conditions) -> bool {
        let (Some(_), Some((before, then))) = (self.lowest, self.last) else { return false };
        let own_growth = bytes.saturating_sub(before.bytes);
        let disk_growth = now.written.saturating_sub(then.written);
        own_growth > SLACK && own_growth * 2 >= disk_growth
    }

    pub fn rest(&mut self, until_ms: i64) {
        self.rests_until_ms = until_ms;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    /// The faults of a sandbox with a limit of 100 MB. Each step is its use, and the disk's free space above a floor of 50.
    fn faults(mut meter: Meter, steps: &[(u64, u64)]) -> Vec<Option<Fault>> {
        let mut now = Conditions::default().next(0, 1000 * MB, 50 * MB);
        let step = |&(used, free): &(u64, u64)| {
            now = now.next(0, free * MB, 50 * MB);
            meter.record(Measured { bytes: used * MB, ..Measured::default() }, now, 100 * MB)
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn a_sandbox_is_at_fault_only_for_what_it_adds() {
        let new = Meter::empty(Conditions::default(), 100 * MB);
        let over = Some(Fault::OverLimit);
        assert_eq!(faults(new.clone(), &[(100, 900), (101, 900)]), [None, over]);
        // One that was over when it was first measured may stay so, and may not take back what it frees.
        let steps = [(500, 900), (501, 900), (300, 900), (310, 900)];
        assert_eq!(faults(Meter::default(), &steps), [None, None, None, over]);
        assert_eq!(faults(Meter::default(), &[(500, 900), (10, 900), (99, 900)]), [None; 3]);

        let floor = Some(Fault::BelowFloor);
        assert_eq!(faults(new.clone(), &[(0, 120), (80, 40)]), [None, floor]);
        assert_eq!(faults(new, &[(0, 900), (10, 40), (11, 30), (14, 20)]), [None, None, None, floor]);
    }

    #[test]
    fn a_walk_is_due_when_the_disk_has_lost_more_than_the_sandbox_had_left() {
        let start = Conditions::default().next(10_000, 1000 * MB, 50 * MB);
        let meter = Meter::empty(start, 100 * MB);
        let is_due = |seconds: i64, free: u64, limit: u64, last_use, is_running| {
            meter.is_due(start.next(10_000 + seconds * 1000, free * MB, 50 * MB), limit * MB, last_use, is_running)
        };
        assert!(!is_due(1, 901, 100, 10, true) && is_due(1, 899, 100, 10, true) && !is_due(1, 899, 100, 10, false));
        assert!(!is_due(1, 51, 5000, 10, true) && is_due(1, 49, 5000, 10, true));
        assert!(is_due(30, 1000, 100, 10, false) && !is_due(3000, 1000, 100, 9, true));
    }
}

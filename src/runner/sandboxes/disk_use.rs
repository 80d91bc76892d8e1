//! What is known of one sandbox's use of the disk, and which measurements of it count.

use parking_lot::Mutex;

use crate::base::time::{Time, now_ms};
use crate::protocol::runner::Notice;
use crate::runner::helper::Measured;
use crate::runner::meter::{Conditions, Fault, Meter};

/// Fewer hidden bytes than this are not worth a second walk to remove them.
const MIN_RECLAIMED: u64 = 1 << 20;
/// How long to rest after a walk that has failed.
const RETRY_MS: i64 = 30_000;

#[derive(Default)]
pub struct DiskUse {
    /// Held while the files are measured, and until that has been acted on.
    pub measuring: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    meter: Meter,
    /// Rises whenever the files may have moved between layers. A walk during which it rose is discarded.
    layout_version: u64,
    /// How many such moves are under way.
    moves: usize,
    /// How many sandboxes had been deleted when the hidden files were last removed. A new measurement clears this.
    reclaimed: Option<u64>,
    last_stop: Option<DiskStop>,
}

/// The sandbox was stopped for the disk.
#[derive(Clone)]
pub struct DiskStop {
    pub time_ms: i64,
    pub notice: Notice,
}

/// A walk of the files that has begun.
pub struct Walk {
    disk: Conditions,
    layout_version: u64,
    began: std::time::Instant,
}

/// Ends a move when it is dropped, so also if the move fails or is cancelled.
struct Move<'a>(&'a DiskUse);

impl DiskUse {
    /// Runs a change that may move the files between layers. A walk could then miss them or count them twice, and the
    /// sandbox would be stopped for growing. So no walk that overlaps the change counts.
    pub async fn while_moving<T>(&self, change: impl Future<Output = T>) -> T {
        self.state.lock().moves += 1;
        let _move = Move(self);
        change.await
    }

    pub fn is_busy(&self) -> bool {
        self.measuring.try_lock().is_err() || self.state.lock().moves > 0
    }

    pub fn measured(&self) -> Option<Measured> {
        self.state.lock().meter.measured()
    }

    pub fn is_stale(&self, disk: Conditions, last_change: Time, is_running: bool) -> bool {
        self.state.lock().meter.is_stale(disk, last_change, is_running)
    }

    pub fn is_due(&self, disk: Conditions, limit: u64, last_change: Time, is_running: bool) -> bool {
        self.state.lock().meter.is_due(disk, limit, last_change, is_running)
    }

    /// Forgets the earlier measurements, and any walk that is under way.
    pub fn start_from(&self, meter: Meter) {
        let mut state = self.state.lock();
        state.meter = meter;
        state.layout_version += 1;
    }

    pub fn begin_walk(&self, disk: Conditions) -> Walk {
        Walk { disk, layout_version: self.state.lock().layout_version, began: std::time::Instant::now() }
    }

    /// Takes what a walk has found. Returns why the sandbox must be stopped, if it must.
    pub fn finish_walk(&self, walk: Walk, measured: Measured, limit: u64) -> Option<Fault> {
        let mut state = self.state.lock();
        if state.moves > 0 || state.layout_version != walk.layout_version {
            return None;
        }
        state.meter.rest(now_ms() + 2 * walk.began.elapsed().as_millis() as i64);
        state.reclaimed = None;
        state.meter.record(measured, walk.disk, limit)
    }

    pub fn fail_walk(&self) {
        self.state.lock().meter.rest(now_ms() + RETRY_MS);
    }

    /// Whether it has hidden files that may be worth removing, now that `deletions` sandboxes have been deleted.
    pub fn has_hidden_files(&self, deletions: u64) -> bool {
        let state = self.state.lock();
        state.reclaimed != Some(deletions)
            && state.meter.measured().is_some_and(|measured| measured.hidden_bytes >= MIN_RECLAIMED)
    }

    pub fn note_reclaimed(&self, deletions: u64) {
        self.state.lock().reclaimed = Some(deletions);
    }

    pub fn note_stop(&self, notice: Notice) {
        self.state.lock().last_stop = Some(DiskStop { time_ms: now_ms(), notice });
    }

    pub fn last_stop(&self) -> Option<DiskStop> {
        self.state.lock().last_stop.clone()
    }
}

impl Drop for Move<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.moves -= 1;
        state.layout_version += 1;
    }
}

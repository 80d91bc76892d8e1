//! Keeps a workspace whose directories are no volume from filling a disk. They have no limit, but must leave the floor.

use std::path::PathBuf;
use std::time::Instant;

use parking_lot::Mutex;

use crate::base::disk::space;
use crate::base::time::now_ms;
use crate::protocol::runner::SandboxSettings;
use crate::protocol::worker::{KillAll, MeasureDeleted, Reason};
use crate::runner::backend::bubblewrap::measure_directory;
use crate::runner::meter::{Conditions, Meter};
use crate::runner::supervisor::Worker;

/// After a walk that has failed.
const RETRY_MS: i64 = 5000;

/// A directory to which the host workspace's jobs can write. Each may be on another disk.
pub struct Place {
    directory: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    disk: Conditions,
    meter: Meter,
    is_failing: bool,
}

impl Place {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, state: Mutex::default() }
    }

    /// Returns the bytes that its disk has lost since the last look.
    pub fn look_at_disk(&self, settings: &SandboxSettings) -> u64 {
        let Ok(space) = space(&self.directory) else { return 0 };
        let mut state = self.state.lock();
        let before = state.disk;
        state.disk = before.next(now_ms(), space.free, settings.floor(space.total));
        state.disk.written - before.written
    }

    /// Returns whether a walk is due. If so, no other is until [`Self::check`] has made it.
    pub fn claim_walk(&self) -> bool {
        let mut state = self.state.lock();
        let is_due = state.meter.is_due_for_floor(state.disk);
        if is_due {
            state.meter.rest(i64::MAX);
        }
        is_due
    }

    /// Measures the directory, and ends the worker's jobs if they are filling its disk.
    pub async fn check(&self, worker: &Worker) {
        let began = self.state.lock().disk;
        let timer = Instant::now();
        let mut measured = match measure_directory(&self.directory).await {
            Ok(measured) => measured,
            Err(error) => {
                let mut state = self.state.lock();
                if !std::mem::replace(&mut state.is_failing, true) {
                    tracing::warn!("the disk use of {} is not known: {error}", self.directory.display());
                }
                return state.meter.rest(now_ms() + RETRY_MS);
            }
        };
        self.state.lock().is_failing = false;
        measured.add_deleted(worker.ask(&MeasureDeleted).await.unwrap_or(0));
        let mut rest_ms = 2 * timer.elapsed().as_millis() as i64;
        let fault = self.state.lock().meter.record(measured, began, u64::MAX);
        if fault.is_some() {
            tracing::warn!("ending the jobs of the host workspace: they are filling the disk");
            if let Err(error) = worker.ask(&KillAll { reason: Reason::Disk, is_final: false }).await {
                tracing::warn!("the host workspace's worker is replaced, since it did not end them: {error}");
                worker.connection.close();
            }
            // What they wrote during the walk must not count against the job that comes to delete it.
            self.state.lock().meter = Meter::default();
            rest_ms = 0;
        }
        self.state.lock().meter.rest(now_ms() + rest_ms);
    }
}

//! What a sandbox's use of the disk does to it.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;

use super::{Phase, Sandbox};
use crate::base::time::Time;
use crate::protocol::error::Hint;
use crate::protocol::runner::{Disk, Notice};
use crate::protocol::worker::{MeasureDeleted, Reason};
use crate::runner::meter::{Fault, Meter};

/// A stop this close to a job's end still explains that end. The runner and the worker each note their own time.
const SLACK_MS: u64 = 100;

impl Sandbox {
    pub(super) fn disk(&self, hard_limit_mb: Option<u64>) -> Disk {
        let is_hard = hard_limit_mb.is_some();
        if !self.capabilities().is_local {
            return Disk { limit_mb: hard_limit_mb, is_hard, ..Disk::default() };
        }
        let limit_mb = self.disk_limit_mb();
        let disk = self.shared.disk();
        Disk {
            bytes: self.disk_use.measured().map(|measured| measured.bytes),
            limit_mb,
            is_hard,
            is_below_floor: disk.free < disk.floor,
        }
    }

    /// Begins the measures of its places that are due. Returns the most bytes that one of their disks has lost since the
    /// last call.
    pub fn watch_places(&self) -> u64 {
        let (Some(worker), Ok(settings)) = (self.supervisor.worker(), self.shared.settings.get()) else { return 0 };
        let mut lost = 0;
        for place in &self.places {
            lost = lost.max(place.look_at_disk(&settings.sandboxes));
            if place.claim_walk() {
                let (place, worker) = (place.clone(), worker.clone());
                tokio::spawn(async move { place.check(&worker).await });
            }
        }
        lost
    }

    pub fn is_measure_due(&self) -> bool {
        if !self.is_measured() || self.disk_use.is_busy() {
            return false;
        }
        let has_worker = self.supervisor.worker().is_some();
        // A throw-away sandbox that has stopped is kept only for its files' links.
        if !has_worker && (self.is_throwaway() || self.is_pending()) {
            return false;
        }
        let limit = self.disk_limit();
        self.can_reclaim() || self.disk_use.is_due(self.shared.disk(), limit, self.last_change(), has_worker)
    }

    /// The last time at which it is known to have been at work. Its files may change until a request or a run has ended.
    fn last_change(&self) -> Time {
        let last_request = self.users.last_seen();
        let status = self.status.lock();
        last_request.max(status.last_use).max(status.last_run_ended)
    }

    fn is_measured(&self) -> bool {
        self.spec.is_ok() && self.capabilities().is_local
    }

    /// Measures it if it may have changed, and stops it if it is at fault.
    pub async fn check_disk(&self) {
        let _measuring = self.disk_use.measuring.lock().await;
        let has_worker = self.supervisor.worker().is_some();
        let is_stale = self.is_measured() && self.disk_use.is_stale(self.shared.disk(), self.last_change(), has_worker);
        if is_stale && let Some(fault) = self.measure().await {
            let notice = self.explain(fault);
            let mut control = self.supervisor.urgent_control().await;
            if self.supervisor.worker().is_some() {
                self.disk_use.note_stop(notice);
                self.stop_or_log(&mut control, Reason::Disk).await;
            }
            // What it has now is its baseline, so that it can start again and delete files.
            self.measure_afresh(false).await;
        }
        if self.can_reclaim() {
            let _control = self.supervisor.control().await;
            if self.phase() == Phase::Stopped {
                self.disk_use.note_reclaimed(self.shared.deletions.load(Relaxed));
                if let Err(error) = self.volume().reclaim().await {
                    tracing::warn!("sandbox {} keeps the space of its deleted files: {error}", self.name());
                }
            }
        }
    }

    fn can_reclaim(&self) -> bool {
        self.phase() == Phase::Stopped && self.disk_use.has_hidden_files(self.shared.deletions.load(Relaxed))
    }

    /// Why it was stopped between these times, or else that it is over its limit.
    pub(super) fn disk_notice(&self, times_ms: &RangeInclusive<i64>) -> Option<Notice> {
        match self.disk_use.last_stop() {
            Some(stop) if times_ms.contains(&stop.time_ms) || times_ms.end().abs_diff(stop.time_ms) < SLACK_MS => {
                Some(stop.notice)
            }
            _ if self.disk_use.measured()?.bytes > self.disk_limit() => {
                let text =
                    format!("When last measured, {}. It is stopped whenever it grows further.", self.use_and_limit());
                Some(Notice { refused: None, text, hint: Some(Hint::FreeDisk) })
            }
            _ => None,
        }
    }

    /// Whether its files and snapshots are known to take no more than this.
    pub(super) fn fits(&self, limit: u64) -> bool {
        let measured = self.disk_use.measured();
        self.disk_limit() <= limit && measured.is_some_and(|measured| measured.bytes <= self.disk_limit())
    }

    /// Forgets the earlier measurements. Unless its files are known to `fit` its limit, they are measured now, before
    /// it can start: what it is first found to have does not count as its fault.
    pub(super) async fn measure_afresh(&self, fit: bool) {
        self.disk_use.start_from(if fit { Meter::within(self.disk_limit()) } else { Meter::default() });
        if !fit && self.is_measured() {
            self.measure().await;
        }
    }

    async fn measure(&self) -> Option<Fault> {
        let _permit = self.shared.walks.acquire().await;
        let walk = self.disk_use.begin_walk(self.shared.look_at_disk());
        let measured = self.volume().measure().await;
        let deleted = match self.supervisor.worker() {
            Some(worker) => worker.ask(&MeasureDeleted).await.unwrap_or(0),
            None => 0,
        };
        match measured {
            Ok(mut measured) => {
                measured.add_deleted(deleted);
                self.disk_use.finish_walk(walk, measured, self.disk_limit())
            }
            Err(error) => {
                self.disk_use.fail_walk();
                tracing::warn!("the disk use of sandbox {} is not known: {error}", self.name());
                None
            }
        }
    }

    fn explain(&self, fault: Fault) -> Notice {
        let text = match fault {
            Fault::OverLimit => format!("It was stopped because {}.", self.use_and_limit()),
            Fault::BelowFloor => format!(
                "It was stopped for writing while the host's disk had under {} MB free. Delete files or sandboxes, \
                 or ask the owner to free space or lower sandboxes.min_free_mb.",
                self.shared.disk().floor >> 20
            ),
            Fault::TooDeep => "It was stopped because it has a tree of directories that is too deep to measure.".into(),
        };
        Notice { refused: None, text, hint: (fault != Fault::BelowFloor).then_some(Hint::FreeDisk) }
    }

    fn use_and_limit(&self) -> String {
        let bytes = self.disk_use.measured().map_or(0, |measured| measured.bytes);
        let has_snapshots = self.volume_info().is_ok_and(|volume| !volume.snapshots.is_empty());
        let what = if has_snapshots { "the sandbox and its snapshots" } else { "the sandbox" };
        format!("{what} used {} MB of disk, and its limit is {}", bytes.div_ceil(1 << 20), self.disk_limit() >> 20)
    }

    pub(super) fn disk_limit_mb(&self) -> Option<u64> {
        let settings = self.shared.settings.get().ok()?;
        settings.sandboxes.disk_mb.get(&self.spec.as_ref().ok()?.borrow().size).copied()
    }

    pub(super) fn disk_limit(&self) -> u64 {
        self.disk_limit_mb().map_or(u64::MAX, |mb| mb << 20)
    }
}

//! What the passing of time does to a sandbox.

use super::{Cause, Phase, Sandbox};
use crate::base::time::Time;
use crate::protocol::worker::{MeasureActivity, Reason};
use crate::runner::sandboxes::activity::Sample;
use crate::runner::sandboxes::removal::Removal;

const DAY: Time = 86_400;

/// What the passing of time asks for.
#[derive(Clone, Copy)]
enum Due {
    Stop,
    Delete,
}

impl Sandbox {
    /// Stops the sandbox if it is idle, and deletes a throw-away one that is old.
    pub async fn sweep(&self, now: Time) -> Option<Removal> {
        self.observe(now).await;
        self.save_last_use();
        self.due(now)?;
        let mut control = self.supervisor.control().await;
        // A request may have come while this waited.
        match self.due(now)? {
            Due::Stop => {
                self.stop_or_log(&mut control, Reason::Idle).await;
                None
            }
            // It fails only for a sandbox that is deleted already.
            Due::Delete => self.delete_with(&mut control, Cause::OldThrowaway).await.ok(),
        }
    }

    /// Counts requests that are under way, and work without any request, as use.
    async fn observe(&self, now: Time) {
        // A pod that cannot be reached may well be at work.
        if !self.users.is_empty() || (self.is_cut_off() && !self.is_waiting()) {
            self.status.lock().last_use = now;
        }
        let (Ok(spec), Some(worker)) = (&self.spec, self.supervisor.worker()) else { return };
        let earlier = self.status.lock().sample;
        let idle_seconds = spec.borrow().idle_seconds;
        if !self.is_running() || !(earlier.is_due(idle_seconds, now) || self.due(now).is_some()) {
            return;
        }
        // A worker that does not answer shows no work of its own.
        let activity = worker.ask(&MeasureActivity).await.unwrap_or(earlier.activity);
        let sample = Sample { time: now, activity, network_bytes: self.traffic.bytes() };
        let mut status = self.status.lock();
        if sample.shows_work_since(&earlier) {
            status.last_use = status.last_use.max(now);
        }
        status.sample = sample;
    }

    fn due(&self, now: Time) -> Option<Due> {
        // Nothing is known of a broken sandbox's use, so it waits for a person.
        let spec = self.spec.as_ref().ok()?.borrow();
        let status = self.status.lock();
        if status.pending || !self.users.is_empty() {
            return None;
        }
        let idle = now - status.last_use;
        let borrow_seconds = self.capabilities().borrow_seconds;
        match status.phase {
            Phase::Running { .. } if idle > spec.idle_seconds => Some(Due::Stop),
            Phase::Borrowed if idle > borrow_seconds && self.watchers.is_empty() => Some(Due::Stop),
            Phase::Stopped if spec.throwaway && idle > DAY => Some(Due::Delete),
            _ => None,
        }
    }
}

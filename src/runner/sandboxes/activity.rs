//! Whether a sandbox that gets no calls is still at work.

use crate::base::time::Time;
use crate::protocol::worker::Activity;

/// CPU time in each second that counts as work. An idle dev server's timers take less.
const BUSY_MS_PER_SECOND: u64 = 20;

/// A sandbox's totals at one time.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub time: Time,
    pub activity: Activity,
    /// Through its proxy, in both directions.
    pub network_bytes: u64,
}

impl Sample {
    pub fn is_due(&self, idle_seconds: i64, now: Time) -> bool {
        now - self.time >= (idle_seconds / 4).clamp(1, 60)
    }

    pub fn shows_work_since(&self, earlier: &Self) -> bool {
        let seconds = (self.time - earlier.time).max(1) as u64;
        self.activity.output_bytes != earlier.activity.output_bytes
            || self.network_bytes != earlier.network_bytes
            || self.activity.cpu_ms.saturating_sub(earlier.activity.cpu_ms) >= seconds * BUSY_MS_PER_SECOND
    }
}

//! Time that nobody can set. The clock may be, and a job's age must not change with it.

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::base::time::Time;

#[derive(Clone, Serialize, Deserialize)]
pub struct Uptime {
    boot: String,
    seconds: Time,
}

impl Uptime {
    pub fn now() -> Self {
        Self { boot: boot_id(), seconds: clock_gettime(ClockId::Boottime).tv_sec }
    }

    /// The seconds since then. That is not known after a reboot.
    pub fn elapsed(&self) -> Option<Time> {
        let now = Self::now();
        (now.boot == self.boot).then_some(now.seconds - self.seconds)
    }
}

pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

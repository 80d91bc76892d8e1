//! The wall clock.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Seconds since the Unix epoch. Decisions take it as an argument, so that their tests never sleep.
pub type Time = i64;

pub fn now() -> Time {
    now_ms() / 1000
}

pub fn now_ms() -> i64 {
    let elapsed = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    elapsed.as_millis() as i64
}

pub fn timestamp(time: Time) -> String {
    // The formatter panics past the year 9999.
    let seconds = time.clamp(0, 253_402_300_799) as u64;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds)).to_string()
}

/// A time that all processes of this host agree on, and that setting the clock does not change.
#[cfg(feature = "server")]
#[derive(Clone, Copy, Default, PartialEq, PartialOrd, serde::Serialize, serde::Deserialize)]
pub struct Monotonic {
    nanoseconds: i64,
}

#[cfg(feature = "server")]
impl Monotonic {
    pub fn now() -> Self {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        Self { nanoseconds: time.tv_sec * 1_000_000_000 + time.tv_nsec }
    }
}

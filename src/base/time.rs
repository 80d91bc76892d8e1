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

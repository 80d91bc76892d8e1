//! Token buckets by key, in bounded memory.

use std::collections::HashMap;

use parking_lot::Mutex;

const MAX_KEYS: usize = 10_000;

pub struct Throttle {
    /// Microseconds that one token takes to come back.
    interval: i64,
    burst: i64,
    /// When each bucket will be full again.
    full_at: Mutex<HashMap<String, i64>>,
}

impl Throttle {
    /// Allows `count` at once, and `count` more in each `period_seconds`. A count of 0 allows everything.
    pub fn new(count: u32, period_seconds: i64) -> Self {
        let interval = (period_seconds * 1_000_000).checked_div(count.into()).unwrap_or(0);
        Self { interval, burst: count.into(), full_at: Mutex::default() }
    }

    /// Takes a token, or returns the seconds until there is one.
    pub fn take(&self, key: &str, now_ms: i64) -> Result<(), i64> {
        let now = now_ms * 1000;
        let mut buckets = self.full_at.lock();
        if buckets.len() >= MAX_KEYS {
            buckets.retain(|_, full_at| *full_at > now);
            if buckets.len() >= MAX_KEYS / 2 {
                buckets.clear();
            }
        }
        // Time can run backwards, between threads or when the clock is set. A bucket is never worse than empty.
        let empty = now + self.burst * self.interval;
        let full_at = buckets.entry(key.to_owned()).or_insert(now);
        *full_at = (*full_at).clamp(now, empty);
        let wait = *full_at + self.interval - empty;
        if wait > 0 {
            return Err((wait + 999_999) / 1_000_000);
        }
        *full_at += self.interval;
        Ok(())
    }

    pub fn give_back(&self, key: &str) {
        if let Some(full_at) = self.full_at.lock().get_mut(key) {
            *full_at -= self.interval;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refused_tries_do_not_lengthen_the_wait() {
        let throttle = Throttle::new(2, 60);
        assert_eq!([0, 0, 0, 29_000].map(|now| throttle.take("a", now)), [Ok(()), Ok(()), Err(30), Err(1)]);
        assert_eq!(throttle.take("b", 0), Ok(()));
        assert_eq!(throttle.take("a", 30_000), Ok(()));
    }

    #[test]
    fn time_that_runs_backwards_locks_nobody_out() {
        let off = Throttle::new(0, 60);
        let on = Throttle::new(2, 60);
        assert_eq!([5, 4, 4].map(|now| off.take("a", now)), [Ok(()); 3]);
        assert_eq!([86_400_000, 0, 30_000].map(|now| on.take("a", now)), [Ok(()), Err(30), Ok(())]);
    }
}

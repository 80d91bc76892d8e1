//! What each client may use. The counts are in memory, and start afresh with the server.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::common::{Time, lock};
use crate::config::Limits;
use crate::places::Places;
use crate::throttle::Throttle;

const DAY: Time = 86_400;
/// Calls under way. One client can have half of them.
const MAX_CALLS: usize = 1024;

pub struct Quotas {
    pub calls: Throttle,
    pub sandboxes: Throttle,
    pub run_time: RunTime,
    under_way: Arc<Semaphore>,
    under_way_by_client: Places,
}

/// The time that each client's jobs have run today, in UTC.
pub struct RunTime {
    limit_ms: i64,
    used: Mutex<(Time, HashMap<String, i64>)>,
    /// Jobs that outlasted their call, by name: their client, and until when they are paid for.
    running: Mutex<HashMap<String, (String, i64)>>,
}

impl Quotas {
    pub fn new(limits: &Limits) -> Self {
        let run_time = RunTime {
            limit_ms: (limits.run_minutes_per_day * 60_000.0) as i64,
            used: Mutex::default(),
            running: Mutex::default(),
        };
        Self {
            calls: Throttle::new(limits.calls_per_minute, 60),
            sandboxes: Throttle::new(limits.sandboxes_per_hour, 3600),
            run_time,
            under_way: Arc::new(Semaphore::new(MAX_CALLS)),
            under_way_by_client: Places::default(),
        }
    }

    /// A place among the calls under way, if there is one. It is free again when it is dropped.
    pub fn begin_call(&self, client: &str) -> Option<[OwnedSemaphorePermit; 2]> {
        let own = self.under_way_by_client.of(client, MAX_CALLS / 2).try_acquire_owned().ok()?;
        Some([own, self.under_way.clone().try_acquire_owned().ok()?])
    }
}

impl RunTime {
    /// Answers the seconds until the client may start jobs again.
    pub fn check(&self, client: &str, now_ms: i64) -> Result<(), i64> {
        if self.limit_ms > 0 && self.charge(client, 0, now_ms) >= self.limit_ms {
            Err(DAY - now_ms / 1000 % DAY)
        } else {
            Ok(())
        }
    }

    /// Answers the client's total for the day.
    pub fn charge(&self, client: &str, ms: i64, now_ms: i64) -> i64 {
        let mut used = lock(&self.used);
        let today = now_ms / 1000 / DAY;
        if used.0 != today {
            *used = (today, HashMap::new());
        }
        *used.1.entry(client.to_owned()).and_modify(|total| *total += ms).or_insert(ms)
    }

    pub fn runs_on(&self, job: String, client: &str, now_ms: i64) {
        lock(&self.running).insert(job, (client.to_owned(), now_ms));
    }

    pub fn has_running(&self) -> bool {
        !lock(&self.running).is_empty()
    }

    /// Charges the jobs that are still alive, and forgets the others.
    pub fn settle(&self, alive: &[String], now_ms: i64) {
        lock(&self.running).retain(|job, (client, paid)| {
            let is_alive = alive.contains(job);
            self.charge(client, if is_alive { now_ms - std::mem::replace(paid, now_ms) } else { 0 }, now_ms);
            is_alive
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_client_cannot_take_every_place() {
        let quotas = Quotas::new(&Limits::default());
        let fill = |client| std::iter::from_fn(|| quotas.begin_call(client)).collect::<Vec<_>>();
        let held = ["a", "b", "c"].map(fill);
        assert_eq!(held.each_ref().map(Vec::len), [512, 512, 0]);
        drop(held);
        assert_eq!(fill("c").len(), 512);
    }

    #[test]
    fn background_jobs_count_until_they_end_and_the_next_day_starts_afresh() {
        let time = Quotas::new(&Limits { run_minutes_per_day: 2.0, ..Limits::default() }).run_time;
        time.runs_on("job".into(), "a", 0);
        time.settle(&["job".into()], 60_000);
        assert_eq!(time.check("a", 60_000), Ok(()));
        time.settle(&["job".into()], 120_000);
        assert_eq!((time.check("a", 120_000), time.check("b", 120_000)), (Err(DAY - 120), Ok(())));
        time.settle(&[], DAY * 1000);
        assert_eq!((time.check("a", DAY * 1000), time.has_running()), (Ok(()), false));
    }
}

//! What each client may use. The counts are in memory, and start afresh with the server.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::time::Time;
use crate::server::config::Limits;
use crate::server::limits::semaphores::Semaphores;
use crate::server::limits::throttle::Throttle;
use crate::server::workspace::{JobName, Workspace};

const DAY: Time = 86_400;
/// Calls under way. One client can have half of them.
const MAX_CALLS: usize = 1024;

pub struct Quotas {
    pub calls: Throttle,
    pub sandboxes: Throttle,
    pub run_time: RunTime,
    under_way: Arc<Semaphore>,
    under_way_by_client: Semaphores,
}

/// The time that each client's jobs have run today, in UTC.
pub struct RunTime {
    limit_ms: i64,
    used: Mutex<(Time, HashMap<String, i64>)>,
    /// Jobs that outlasted their call: their client, and until when they are paid for.
    running: Mutex<HashMap<JobName, (String, i64)>>,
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
            under_way_by_client: Semaphores::default(),
        }
    }

    /// The permits for one more call under way, if there are any.
    pub fn begin_call(&self, client: &str) -> Option<[OwnedSemaphorePermit; 2]> {
        let own = self.under_way_by_client.of(client, MAX_CALLS / 2).try_acquire_owned().ok()?;
        Some([own, self.under_way.clone().try_acquire_owned().ok()?])
    }
}

impl RunTime {
    /// Returns the seconds until the client may start jobs again.
    pub fn check(&self, client: &str, now_ms: i64) -> Result<(), i64> {
        if self.limit_ms > 0 && self.charge(client, 0, now_ms) >= self.limit_ms {
            Err(DAY - now_ms / 1000 % DAY)
        } else {
            Ok(())
        }
    }

    /// Returns the client's total for the day.
    pub fn charge(&self, client: &str, ms: i64, now_ms: i64) -> i64 {
        let mut used = self.used.lock();
        let today = now_ms / 1000 / DAY;
        if used.0 != today {
            *used = (today, HashMap::new());
        }
        *used.1.entry(client.to_owned()).and_modify(|total| *total += ms).or_insert(ms)
    }

    pub fn runs_on(&self, job: JobName, client: &str, now_ms: i64) {
        self.running.lock().insert(job, (client.to_owned(), now_ms));
    }

    pub fn has_running(&self) -> bool {
        !self.running.lock().is_empty()
    }

    /// Charges the jobs that were `alive` at `listed_ms`, and forgets those that had ended. The jobs of a workspace that
    /// was `silent` count as alive, or freezing its worker would make them free.
    pub fn settle(&self, alive: &HashSet<JobName>, silent: &[Workspace], listed_ms: i64) {
        self.running.lock().retain(|job, (client, paid)| {
            if *paid >= listed_ms {
                return true;
            }
            let runs = alive.contains(job) || silent.contains(&job.workspace);
            if runs {
                self.charge(client, listed_ms - *paid, listed_ms);
                *paid = listed_ms;
            }
            runs
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_client_cannot_take_every_permit() {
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
        let job = JobName::parse("box.0123456789ab").unwrap();
        let alive = HashSet::from([job.clone()]);
        time.runs_on(job, "a", 0);
        time.settle(&alive, &[], 60_000);
        assert_eq!(time.check("a", 60_000), Ok(()));
        time.settle(&alive, &[], 120_000);
        assert_eq!((time.check("a", 120_000), time.check("b", 120_000)), (Err(DAY - 120), Ok(())));
        time.settle(&HashSet::new(), &[], DAY * 1000);
        assert_eq!((time.check("a", DAY * 1000), time.has_running()), (Ok(()), false));
    }

    #[test]
    fn a_job_that_one_listing_misses_is_still_charged() {
        let time = Quotas::new(&Limits::default()).run_time;
        let job = JobName::parse("box.0123456789ab").unwrap();
        time.runs_on(job.clone(), "a", 1000);
        // This listing was made before the job started, and the next got no answer from its sandbox.
        time.settle(&HashSet::new(), &[], 0);
        time.settle(&HashSet::new(), std::slice::from_ref(&job.workspace), 60_000);
        time.settle(&HashSet::from([job]), &[], 121_000);
        assert_eq!(time.charge("a", 0, 121_000), 120_000);
    }
}

//! Limits the time for which each client's jobs run. The counts are in memory, and start afresh with the server.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::jobs::{AllJobs, live_jobs};
use super::runner::client::Runner;
use crate::base::time::{Time, now_ms};
use crate::protocol::error::{Error, Result};
use crate::server::limits::deadline::Deadline;
use crate::server::names::{JobName, Workspace};

const DAY: Time = 86_400;

const CHARGE_INTERVAL: Duration = Duration::from_secs(60);

/// Clones share the counts.
#[derive(Clone)]
pub struct RunTime {
    minutes_per_day: f64,
    used: Arc<Mutex<Used>>,
    /// The jobs that have outlasted their calls.
    running: Arc<Mutex<HashMap<JobName, Account>>>,
}

/// The time that each client's jobs have run on one day, in UTC.
#[derive(Default)]
struct Used {
    day: Time,
    ms: HashMap<String, i64>,
}

struct Account {
    client: String,
    paid_until_ms: i64,
}

/// Runs for as long as the server does.
pub async fn charge_running_jobs(runner: Arc<Runner>, run_time: RunTime) {
    loop {
        tokio::time::sleep(CHARGE_INTERVAL).await;
        if !run_time.has_running() {
            continue;
        }
        let asked = now_ms();
        match live_jobs(&runner, Deadline::usual()).await {
            Ok(AllJobs { jobs, silent, .. }) => {
                let alive = jobs.into_iter().filter(|(_, job)| job.is_alive());
                let alive = alive.map(|(name, job)| name.workspace.job(job.first_cell.unwrap_or(name.id))).collect();
                run_time.settle(&alive, &silent, asked);
            }
            Err(error) => tracing::warn!("running jobs are charged next time: {error}"),
        }
    }
}

impl RunTime {
    pub fn new(minutes_per_day: f64) -> Self {
        Self { minutes_per_day, used: Arc::default(), running: Arc::default() }
    }

    /// Fails if the client may start no more jobs today.
    pub fn check(&self, client: &str, now_ms: i64) -> Result<()> {
        let minutes = self.minutes_per_day;
        let limit_ms = (minutes * 60_000.0) as i64;
        if limit_ms > 0 && self.charge(client, 0, now_ms) >= limit_ms {
            let message = format!("This client has used its {minutes} minutes of run time for today.");
            return Err(Error::retry_after(DAY - now_ms / 1000 % DAY, message));
        }
        Ok(())
    }

    /// Returns the client's total for the day.
    pub fn charge(&self, client: &str, ms: i64, now_ms: i64) -> i64 {
        let mut used = self.used.lock();
        let today = now_ms / 1000 / DAY;
        if used.day != today {
            *used = Used { day: today, ms: HashMap::new() };
        }
        *used.ms.entry(client.to_owned()).and_modify(|total| *total += ms).or_insert(ms)
    }

    pub fn runs_on(&self, job: JobName, client: &str, now_ms: i64) {
        self.running.lock().insert(job, Account { client: client.to_owned(), paid_until_ms: now_ms });
    }

    pub fn has_running(&self) -> bool {
        !self.running.lock().is_empty()
    }

    /// Charges the jobs that were `alive` at `listed_ms`, and forgets those that had ended. The jobs of a workspace that
    /// was `silent` count as alive, or freezing its worker would make them free.
    pub fn settle(&self, alive: &HashSet<JobName>, silent: &[Workspace], listed_ms: i64) {
        self.running.lock().retain(|job, Account { client, paid_until_ms: paid }| {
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
    use crate::protocol::error::Kind;

    #[test]
    fn background_jobs_count_until_they_end_and_the_next_day_starts_afresh() {
        let time = RunTime::new(2.0);
        let job = JobName::parse("box.0123456789ab").unwrap();
        let alive = HashSet::from([job.clone()]);
        time.runs_on(job, "a", 0);
        time.settle(&alive, &[], 60_000);
        assert_eq!(time.check("a", 60_000), Ok(()));
        time.settle(&alive, &[], 120_000);
        assert_eq!(time.check("a", 120_000).unwrap_err().kind, Kind::Limit { retry_after_seconds: Some(DAY - 120) });
        assert_eq!(time.check("b", 120_000), Ok(()));
        time.settle(&HashSet::new(), &[], DAY * 1000);
        assert_eq!((time.check("a", DAY * 1000), time.has_running()), (Ok(()), false));
    }

    #[test]
    fn a_job_that_one_listing_misses_is_still_charged() {
        let time = RunTime::new(0.0);
        let job = JobName::parse("box.0123456789ab").unwrap();
        time.runs_on(job.clone(), "a", 1000);
        // This listing was made before the job started, and the next got no answer from its sandbox.
        time.settle(&HashSet::new(), &[], 0);
        time.settle(&HashSet::new(), std::slice::from_ref(&job.workspace), 60_000);
        time.settle(&HashSet::from([job]), &[], 121_000);
        assert_eq!(time.charge("a", 0, 121_000), 120_000);
    }
}

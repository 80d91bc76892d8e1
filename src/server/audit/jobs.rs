//! Which call started which job, in a workspace or on production, and that job's status as last seen.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Row, params};

use super::job_facts::JobStatus;
use crate::server::store::{Result, Store};

const MAX_ENDED: i64 = 5000;
const SELECT: &str = "SELECT call, name, gateway, client, status FROM jobs";
const IS_OPEN: &str = "status IN ('running', 'pending_approval')";

#[derive(Clone)]
pub struct Job {
    /// The number of that call's record.
    pub call: i64,
    pub name: String,
    /// The other host that runs it. A job in a workspace has none.
    pub gateway: Option<String>,
    pub client: String,
    pub status: JobStatus,
}

pub struct JobTable {
    /// A connection of its own, since the table is read in the midst of other reads.
    db: Mutex<Connection>,
    /// The jobs in workspaces whose calls have yet to return, by call. Each is stored with its call's outcome, which saves a write.
    under_way: Mutex<BTreeMap<i64, Job>>,
    /// Held while a job's new status is stored.
    pub changing: tokio::sync::Mutex<()>,
}

/// Forgets a call's job when it is dropped.
pub struct UnderWay<'a>(&'a JobTable, i64);

impl JobTable {
    pub fn open(store: &Store) -> Result<Self> {
        Ok(Self { db: store.connect()?.into(), under_way: Mutex::default(), changing: Default::default() })
    }

    pub fn begin_call(&self, call: i64) -> UnderWay<'_> {
        UnderWay(self, call)
    }

    /// The job is kept only while its call is under way.
    pub fn add(&self, job: Job) {
        self.under_way.lock().insert(job.call, job);
    }

    pub fn of_call_under_way(&self, call: i64) -> Option<Job> {
        self.under_way.lock().get(&call).cloned()
    }

    /// The job that this call has started.
    pub fn of_call(&self, call: i64) -> Result<Option<Job>> {
        let under_way = self.of_call_under_way(call);
        let query = format!("{SELECT} WHERE call = ?");
        Ok(self.db.lock().prepare_cached(&query)?.query_row([call], Job::from_row).optional()?.or(under_way))
    }

    /// Newest first.
    pub fn of_gateway(&self, gateway: &str, limit: u32) -> Result<Vec<Job>> {
        let query = format!("{SELECT} WHERE gateway = ? ORDER BY call DESC LIMIT ?");
        self.db.lock().prepare_cached(&query)?.query_map(params![gateway, limit], Job::from_row)?.collect()
    }

    pub fn find(&self, name: &str) -> Result<Option<Job>> {
        let under_way = self.under_way.lock().values().find(|job| job.name == name).cloned();
        Ok(self.find_stored(name)?.or(under_way))
    }

    pub fn find_stored(&self, name: &str) -> Result<Option<Job>> {
        self.db.lock().prepare_cached(&format!("{SELECT} WHERE name = ?"))?.query_row([name], Job::from_row).optional()
    }

    /// The jobs that outlasted their calls and have not been seen to end, oldest first.
    pub fn open_stored(&self) -> Result<Vec<Job>> {
        let query = format!("{SELECT} WHERE {IS_OPEN} ORDER BY call");
        self.db.lock().prepare_cached(&query)?.query_map([], Job::from_row)?.collect()
    }

    /// The open jobs that are stored, and those whose calls are under way.
    pub fn all_open(&self) -> Result<Vec<Job>> {
        let under_way: Vec<Job> = self.under_way.lock().values().cloned().collect();
        let mut open = self.open_stored()?;
        for job in under_way {
            if self.find_stored(&job.name)?.is_none() {
                open.push(job);
            }
        }
        Ok(open)
    }

    pub fn output(&self, name: &str) -> Result<Option<String>> {
        let query = "SELECT output FROM jobs WHERE name = ?";
        Ok(self.db.lock().query_row(query, [name], |row| row.get(0)).optional()?.flatten())
    }
}

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        self.0.under_way.lock().remove(&self.1);
    }
}

impl Job {
    pub fn is_open(&self) -> bool {
        self.status.is_open()
    }

    pub fn save(&self, db: &Connection, output: Option<&str>) -> Result<()> {
        let mut save = db.prepare_cached(
            "INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE SET status = ?5, output = ?6",
        )?;
        save.execute(params![self.call, self.name, self.gateway, self.client, <&str>::from(self.status), output])?;
        // Now and then is enough.
        if self.call % 97 == 0 {
            let newest_surplus = "SELECT call FROM jobs ORDER BY call DESC LIMIT 1 OFFSET ?";
            db.execute(&format!("DELETE FROM jobs WHERE call <= ({newest_surplus}) AND NOT {IS_OPEN}"), [MAX_ENDED])?;
        }
        Ok(())
    }

    fn from_row(row: &Row<'_>) -> Result<Self> {
        let status = row.get_ref(4)?.as_str()?.parse().unwrap_or(JobStatus::Unknown);
        Ok(Self { call: row.get(0)?, name: row.get(1)?, gateway: row.get(2)?, client: row.get(3)?, status })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ended_jobs_level_off_and_an_open_one_stays() {
        let db = crate::server::store::in_memory();
        for call in 1..8000 {
            let status = if call == 1 { JobStatus::Running } else { JobStatus::Exited };
            Job { call, name: call.to_string(), gateway: None, client: "c".into(), status }.save(&db, None).unwrap();
        }
        let kept = db.query_row("SELECT min(call), count(*) FROM jobs", [], |row| <(i64, i64)>::try_from(row)).unwrap();
        assert!(kept.0 == 1 && (MAX_ENDED..MAX_ENDED + 100).contains(&kept.1), "{kept:?}");
    }
}

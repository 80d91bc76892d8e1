//! What the gate remembers of one project or action: what is live, and its recent jobs.
//!
//! It is one JSON file, replaced atomically, so a job's status and the live revision never disagree.
//! A running job holds a lock on its log file. The kernel frees that when the process dies, so a
//! crash or a reboot leaves no stale lock, and the next reader sees that the job was interrupted.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::disk;
use super::job::Job;
use super::leftovers::Family;
use crate::base::disk::Reserve;
use crate::base::fs::{create_private_directory, lock_directory};
use crate::protocol::gate::Expiry;
use crate::protocol::gate::Status;

const FORMAT: u32 = 1;
const MAX_JOBS: usize = 50;
const MAX_UNLISTED: usize = 20;
const MAX_HISTORY: usize = 20;
/// Nothing slow happens under the lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(40);

/// The fields with a default are not in every ledger of this format, and a gate that drops them stays correct.
#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    format: u32,
    /// `None` when it is not known: before the first deploy, during one, and after one broke off.
    pub live: Option<String>,
    /// Revisions that passed their health check, oldest first.
    pub history: Vec<String>,
    /// Oldest first. Only the last can be running.
    pub jobs: Vec<Job>,
    /// Jobs that have yet to touch anything: one that fetches, and those that wait for approval.
    #[serde(default)]
    pub waiting: Vec<Job>,
    /// Jobs whose caller got a refusal, or an earlier job, in their place.
    #[serde(default)]
    pub unlisted: Vec<Job>,
    /// Where the revisions in `history` were last deployed from, and the newest that was switched to. Oldest first.
    #[serde(default)]
    pub sources: Vec<Source>,
    /// Runs of `deploy` that have not passed the health check, and so may have left unwanted processes.
    #[serde(default)]
    pub unsettled: Vec<Unsettled>,
}

#[derive(Serialize, Deserialize)]
pub struct Unsettled {
    #[serde(flatten)]
    pub family: Family,
    /// The directory of the job's source, which those processes may still use.
    pub source: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Source {
    pub revision: String,
    /// The name of the source's directory, below the helper's.
    pub name: String,
}

#[derive(Deserialize)]
struct Header {
    format: u32,
}

impl Ledger {
    /// Returns the ledger as it is now, without keeping it locked.
    pub fn read(config: &Config, target: &str) -> anyhow::Result<Self> {
        LockedLedger::open(config, target).map(LockedLedger::unlock)
    }

    pub fn running(&self) -> Option<&Job> {
        self.jobs.last().filter(|job| job.status == Status::Running)
    }

    pub fn find(&self, id: &str) -> Option<&Job> {
        self.jobs.iter().chain(&self.waiting).chain(&self.unlisted).find(|job| job.id == id)
    }

    /// Newest first.
    pub fn recent(&self) -> Vec<&Job> {
        let mut jobs: Vec<&Job> = self.jobs.iter().chain(&self.waiting).collect();
        jobs.sort_by_key(|job| (job.number, job.requested));
        jobs.reverse();
        jobs
    }

    pub fn take_waiting(&mut self, id: &str) -> Option<Job> {
        self.waiting.extract_if(.., |job| job.id == id).next()
    }

    /// Lists a job that ended without having run. A running job stays the last.
    pub fn add_unstarted(&mut self, job: Job) {
        self.jobs.insert(self.jobs.len() - usize::from(self.running().is_some()), job);
    }

    /// The revisions that may yet be deployed or compared with.
    pub fn revisions(&self) -> BTreeSet<String> {
        let open = self.waiting.iter().chain(self.running()).filter_map(|job| job.revision.as_ref());
        self.history.iter().chain(&self.live).chain(open).cloned().collect()
    }

    pub fn source_of(&self, revision: &str) -> Option<String> {
        self.sources.iter().rfind(|source| source.revision == revision).map(|source| source.name.clone())
    }

    fn parse(bytes: &[u8], path: &Path) -> anyhow::Result<Self> {
        let path = path.display();
        let newer = || format!("{path} is newer than this gate. Upgrade the gate again, and leave the file as it is.");
        let damaged = || format!("{path} is damaged. Restore it, or remove it to start a new history");
        let header: Header = serde_json::from_slice(bytes).with_context(damaged)?;
        ensure!(header.format <= FORMAT, newer());
        let mut ledger: Self = serde_json::from_slice(bytes).with_context(damaged)?;
        ensure!(ledger.recent().iter().all(|job| job.status != Status::Unknown), newer());
        // An older gate keeps a job that waits for approval in `jobs`, and lets nothing change what is live meanwhile.
        if let Some(job) = ledger.jobs.pop_if(|job| job.status == Status::PendingApproval) {
            ledger.waiting.push(Job { base: ledger.live.clone(), ..job });
        }
        Ok(ledger)
    }
}

/// A ledger that no other process can change until this is dropped.
pub struct LockedLedger {
    pub ledger: Ledger,
    directory: PathBuf,
    reserve: Reserve,
    _lock: File,
}

impl LockedLedger {
    pub fn open(config: &Config, target: &str) -> anyhow::Result<Self> {
        let directory = directory(config, target)?;
        let lock = lock_directory(&directory, LOCK_TIMEOUT)
            .with_context(|| format!("cannot lock {}, which another request may hold", directory.display()))?;
        let path = directory.join("ledger.json");
        let ledger = match std::fs::read(&path) {
            Ok(bytes) => Ledger::parse(&bytes, &path)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ledger { format: FORMAT, ..Ledger::default() },
            Err(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
        };
        let mut locked = Self { ledger, directory, reserve: disk::reserve_of(&config.state_dir), _lock: lock };
        if locked.close_stale_jobs(config) {
            // If this fails, the next reader works the same out again.
            let _ = locked.save();
        }
        Ok(locked)
    }

    pub fn unlock(self) -> Ledger {
        self.ledger
    }

    pub fn log(&self, job: &str) -> PathBuf {
        self.directory.join(format!("{job}.log"))
    }

    /// Opens a job's log, and takes the lock by which the job is seen to run.
    pub fn lock_log(&self, job: &str) -> anyhow::Result<File> {
        let open = || File::options().create(true).append(true).read(true).mode(0o600).open(self.log(job));
        let log = self.with_room(open).context("the gate cannot make the job's log")?;
        log.lock()?;
        Ok(log)
    }

    pub fn save(&mut self) -> anyhow::Result<()> {
        let Ledger { jobs, unlisted, history, sources, .. } = &mut self.ledger;
        history.drain(..history.len().saturating_sub(MAX_HISTORY));
        let newest = sources.pop();
        sources.retain(|source| history.contains(&source.revision));
        sources.extend(newest);
        let mut old: Vec<Job> = jobs.drain(..jobs.len().saturating_sub(MAX_JOBS)).collect();
        old.extend(unlisted.drain(..unlisted.len().saturating_sub(MAX_UNLISTED)));
        for job in old {
            self.remove_log(&job);
        }
        loop {
            let json = serde_json::to_vec_pretty(&self.ledger)?;
            match self.with_room(|| disk::replace(&self.directory.join("ledger.json"), &json)) {
                // What is live matters more than the oldest job.
                Err(error) if disk::is_lack_of_space(&error) && self.ledger.jobs.len() > 1 => {
                    self.ledger.jobs.remove(0);
                }
                saved => return saved.context("the gate cannot save its state"),
            }
        }
    }

    /// Runs `write`. On a full disk, it gives up the reserve, and then the logs of finished jobs, oldest first.
    fn with_room<T>(&self, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let lacks_space = |result: &io::Result<T>| result.as_ref().is_err_and(disk::is_lack_of_space);
        let mut result = write();
        if lacks_space(&result) {
            self.reserve.release();
            result = write();
        }
        let mut finished = self.ledger.unlisted.iter().chain(&self.ledger.jobs).filter(|job| !job.is_open());
        while lacks_space(&result)
            && let Some(job) = finished.next()
        {
            self.remove_log(job);
            result = write();
        }
        result
    }

    fn remove_log(&self, job: &Job) {
        // A job that never ran has no log.
        let _ = std::fs::remove_file(self.log(&job.id));
    }

    fn has_process(&self, job: &Job) -> bool {
        File::open(self.log(&job.id)).is_ok_and(|log| log.try_lock().is_err())
    }

    /// Closes each job whose process has died, or whose approval can no longer be given. Returns whether there was one.
    fn close_stale_jobs(&mut self, config: &Config) -> bool {
        let mut has_changed = false;
        if self.ledger.running().is_some_and(|job| !self.has_process(job))
            && let Some(job) = self.ledger.jobs.last_mut()
        {
            let message = "It was cut off by a crash or a reboot, and may be half done. \
                           Check the project, then run it again or roll back.";
            job.finish(Status::Interrupted, message);
            has_changed = true;
        }
        for mut job in std::mem::take(&mut self.ledger.waiting) {
            if self.end_wait(&mut job, config) {
                self.ledger.add_unstarted(job);
                has_changed = true;
            } else {
                self.ledger.waiting.push(job);
            }
        }
        has_changed
    }

    /// Finishes a waiting job that can no longer run. Returns whether it has.
    fn end_wait(&self, job: &mut Job, config: &Config) -> bool {
        if job.fetch.is_some() {
            if !self.has_process(job) {
                job.finish(
                    Status::Interrupted,
                    "Its fetch was cut off by a crash or a reboot. Nothing ran, so ask again.",
                );
            }
        } else if self.ledger.running().is_none() && job.base != self.ledger.live {
            // This comes first. Had the time run out before the change, the job that made that would have closed it.
            job.reason = Some(Expiry::Superseded);
            let message = "What is live has changed since this was asked for, so its approval is void. \
                           Nothing ran. If it is still wanted, ask again.";
            job.finish(Status::Expired, message);
        } else if job.has_waited_too_long(config.approval_timeout_seconds.0) {
            job.reason = Some(Expiry::Timeout);
            job.finish(Status::Expired, "Nobody approved it in time. Nothing ran.");
        }
        !job.is_open()
    }
}

pub fn directory(config: &Config, target: &str) -> anyhow::Result<PathBuf> {
    let directory = config.ensure_state_dir()?.join("ledgers").join(target);
    create_private_directory(&directory).with_context(|| format!("cannot create {}", directory.display()))?;
    Ok(directory)
}

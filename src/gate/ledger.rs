//! What the gate remembers of one project or action: what is live, and its recent jobs.
//!
//! It is one JSON file, replaced atomically, so a job's status and the live revision never disagree.
//! A running job holds a lock on its log file. The kernel frees that when the process dies, so a
//! crash or a reboot leaves no stale lock, and the next reader sees that the job was interrupted.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::passkey::Decision;
use crate::base::crypto::sha256;
use crate::base::encoding::base64url;
use crate::base::fs::{lock_directory, write_private};
use crate::base::time::{Time, now};
use crate::protocol::gate::{JobKind, Status};

const FORMAT: u32 = 1;
const MAX_JOBS: usize = 50;
const MAX_HISTORY: usize = 20;

#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    format: u32,
    /// `None` when it is not known: before the first deploy, during one, and after one broke off.
    pub live: Option<String>,
    /// Revisions that passed their health check, oldest first.
    pub history: Vec<String>,
    /// Oldest first. Only the last can be pending or running.
    pub jobs: Vec<Job>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub id: String,
    pub action: JobKind,
    /// The full name of the ref.
    pub name: Option<String>,
    pub revision: Option<String>,
    pub subject: Option<String>,
    pub params: BTreeMap<String, String>,
    pub status: Status,
    pub message: String,
    pub requested: Time,
    pub finished: Option<Time>,
    /// Of a request for approval.
    pub expires: Option<Time>,
    pub nonce: String,
    pub decided_by: Option<String>,
}

impl Job {
    pub fn is_open(&self) -> bool {
        matches!(self.status, Status::PendingApproval | Status::Running)
    }

    /// Binds a signature to this decision on this job, and to all that the job would do.
    pub fn challenge(&self, decision: Decision) -> String {
        let Self { nonce, id, action, revision, params, .. } = self;
        let signed = serde_json::json!(["mcp-sandbox approval", nonce, id, decision.name(), action, revision, params]);
        base64url(sha256(signed.to_string()))
    }

    pub fn finish(&mut self, status: Status, message: impl Into<String>) {
        self.status = status;
        self.message = message.into();
        self.finished = Some(now());
        tracing::info!("job {} {}: {}", self.id, status, self.message);
    }
}

/// A ledger that no other process can change until this is dropped.
pub struct LockedLedger {
    pub ledger: Ledger,
    directory: PathBuf,
    _lock: File,
}

impl LockedLedger {
    pub fn open(config: &Config, target: &str) -> anyhow::Result<Self> {
        let directory = directory(config, target)?;
        let lock = lock(&directory)?;
        let path = directory.join("ledger.json");
        let ledger = match std::fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes).with_context(|| {
                format!("{} is damaged. Restore it, or remove it to start a new history", path.display())
            })?,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Ledger { format: FORMAT, ..Ledger::default() }
            }
            Err(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
        };
        let is_known = ledger.format <= FORMAT && ledger.jobs.iter().all(|job| job.status != Status::Unknown);
        ensure!(is_known, "a newer gate wrote {}. Upgrade it again.", path.display());
        let mut locked = Self { ledger, directory, _lock: lock };
        locked.settle();
        Ok(locked)
    }

    pub fn log(&self, job: &str) -> PathBuf {
        self.directory.join(format!("{job}.log"))
    }

    pub fn save(&mut self) -> anyhow::Result<()> {
        let Ledger { jobs, history, .. } = &mut self.ledger;
        history.drain(..history.len().saturating_sub(MAX_HISTORY));
        let old: Vec<Job> = jobs.drain(..jobs.len().saturating_sub(MAX_JOBS)).collect();
        for job in old {
            // A job that never ran has no log.
            let _ = std::fs::remove_file(self.log(&job.id));
        }
        write_private(&self.directory.join("ledger.json"), &serde_json::to_vec_pretty(&self.ledger)?)
            .context("the gate cannot save its state")
    }

    /// Closes a job whose process has died, or whose approval has run out.
    fn settle(&mut self) {
        let log = self.ledger.jobs.last().map(|job| self.log(&job.id)).unwrap_or_default();
        let has_process = || File::open(log).is_ok_and(|log| log.try_lock().is_err());
        match self.ledger.jobs.last_mut() {
            Some(job) if job.status == Status::Running && !has_process() => {
                job.finish(
                    Status::Interrupted,
                    "It was cut off by a crash or a reboot, and may be half done. \
                     Check the project, then run it again or roll back.",
                );
            }
            Some(job) if job.status == Status::PendingApproval && job.expires <= Some(now()) => {
                job.finish(Status::Expired, "Nobody approved it in time. Nothing ran.")
            }
            _ => return,
        }
        // On a full disk, the next reader works this out again.
        let _ = self.save();
    }
}

pub fn directory(config: &Config, target: &str) -> anyhow::Result<PathBuf> {
    let directory = config.state()?.join("ledgers").join(target);
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    Ok(directory)
}

/// Locks a directory until the returned file is dropped. It waits longer than a fetch may take.
pub fn lock(directory: &Path) -> anyhow::Result<File> {
    lock_directory(directory, Duration::from_secs(330))
        .with_context(|| format!("cannot lock {}, which another request may hold", directory.display()))
}

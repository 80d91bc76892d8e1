//! What the gate remembers of one project or action: what is live, and its recent jobs.
//!
//! It is one JSON file, replaced atomically, so a job's status and the live revision never disagree.
//! A running job holds a lock on its log file. The kernel frees that when the process dies, so a
//! crash or a reboot leaves no stale lock, and the next reader sees that the job was interrupted.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::config::Config;
use crate::common::{Time, now, write_private};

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
    /// `deploy`, `restart`, `rollback`, or the name of the owner's action.
    pub action: String,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    PendingApproval,
    Denied,
    Expired,
    Running,
    Succeeded,
    Failed,
    RolledBack,
    RollbackFailed,
    Interrupted,
}

impl Status {
    pub fn is_open(self) -> bool {
        matches!(self, Self::PendingApproval | Self::Running)
    }

    pub fn name(self) -> String {
        crate::json::unquoted(self)
    }
}

impl Job {
    pub fn finish(&mut self, status: Status, message: impl Into<String>) {
        (self.status, self.message, self.finished) = (status, message.into(), Some(now()));
        tracing::info!("job {} {}: {}", self.id, status.name(), self.message);
    }
}

/// A ledger that no other process can change until this is dropped.
pub struct Open {
    pub ledger: Ledger,
    directory: PathBuf,
    _turn: File,
}

impl Open {
    pub fn new(config: &Config, target: &str) -> anyhow::Result<Self> {
        let directory = directory(config, target)?;
        let turn = take_turn(&directory)?;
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
        ensure!(ledger.format <= FORMAT, "a newer gate wrote {}. Upgrade it again.", path.display());
        let mut open = Self { ledger, directory, _turn: turn };
        open.settle();
        Ok(open)
    }

    pub fn log(&self, job: &str) -> PathBuf {
        self.directory.join(format!("{job}.log"))
    }

    pub fn save(&mut self) -> anyhow::Result<()> {
        let Ledger { jobs, history, .. } = &mut self.ledger;
        history.drain(..history.len().saturating_sub(MAX_HISTORY));
        let old: Vec<Job> = jobs.drain(..jobs.len().saturating_sub(MAX_JOBS)).collect();
        old.iter().for_each(|job| drop(std::fs::remove_file(self.log(&job.id))));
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

/// Locks a directory for as long as the answer is kept.
pub fn take_turn(directory: &Path) -> anyhow::Result<File> {
    let turn = File::open(directory)?;
    let began = Instant::now();
    while turn.try_lock().is_err() {
        ensure!(
            began.elapsed() < Duration::from_secs(330),
            "another request has held {} for minutes",
            directory.display()
        );
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(turn)
}

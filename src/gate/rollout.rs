//! Carries out a job, in a process of its own: deploy, check health, and go back if either fails.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use super::command::{Ending, Tail};
use super::config::Config;
use super::git::Repository;
use super::helper;
use super::ledger::{Job, Ledger, LockedLedger};
use super::step::Step;
use crate::protocol::gate::{JobKind, Status};

/// A log that reaches this size is cut back to its last quarter.
const MAX_LOG: u64 = 1 << 20;

struct Rollout<'a> {
    config: &'a Config,
    target: &'a str,
    log: File,
}

/// Standard input is the job's log, already locked.
pub fn run(config: &Config, id: &str) -> anyhow::Result<()> {
    let (target, _) = id.rsplit_once('-').context("that is not a job")?;
    let rollout = Rollout { config, target, log: std::io::stdin().as_fd().try_clone_to_owned()?.into() };
    let ledger = LockedLedger::open(config, target)?.ledger;
    let job = ledger.jobs.last().filter(|job| job.id == id).context("there is no such job")?;
    ensure!(job.status == Status::Running, "it is not running");

    let simple = |what: &str, failure: Option<String>| {
        failure.map_or((Status::Succeeded, format!("{what} succeeded.")), |failure| (Status::Failed, failure))
    };
    let (status, message) = match &job.revision {
        Some(revision) => rollout.deploy(revision, &ledger)?,
        None if job.action == JobKind::Restart => {
            let failure = rollout.step(&Step::Restart, None).failure().map(|how| format!("The restart {how}."));
            simple("The restart", failure.or_else(|| rollout.health_failure()))
        }
        None => simple(
            "The action",
            rollout
                .step(&Step::Action { params: job.params.clone() }, None)
                .failure()
                .map(|how| format!("The action {how}.")),
        ),
    };
    rollout.update(|ledger| {
        if status == Status::Succeeded {
            remember(&mut ledger.history, job);
        }
        if let Some(job) = ledger.jobs.last_mut() {
            job.finish(status, &message);
        }
    })
}

/// A rollback forgets what it went back from, so that a second one goes further back.
fn remember(history: &mut Vec<String>, job: &Job) {
    let Some(revision) = &job.revision else { return };
    if job.action == JobKind::Rollback
        && let Some(index) = history.iter().rposition(|earlier| earlier == revision)
    {
        history.truncate(index);
    }
    history.push(revision.clone());
    history.dedup();
}

impl Rollout<'_> {
    fn deploy(&self, revision: &str, before: &Ledger) -> anyhow::Result<(Status, String)> {
        let failure = match self.switch(revision)? {
            Ending::Succeeded => return Ok((Status::Succeeded, format!("{revision} is live."))),
            Ending::NotStarted(failure) => return Ok((Status::Failed, format!("{failure} Nothing was changed."))),
            Ending::Failed(failure) => failure,
        };
        let Some(good) = before.history.last() else {
            return Ok((
                Status::Failed,
                format!("{failure} There is nothing to go back to, so {}", self.what_is_live()?),
            ));
        };
        Ok(match self.switch(good)?.failure() {
            None => (Status::RolledBack, format!("{failure} Went back to {good}, which is live.")),
            Some(again) => (
                Status::RollbackFailed,
                format!("{failure} Going back to {good} failed too. {again} Tell the owner: {}", self.what_is_live()?),
            ),
        })
    }

    /// Deploys one revision and checks its health. The ledger says "not known" for as long as that is so.
    fn switch(&self, revision: &str) -> anyhow::Result<Ending> {
        self.write(format!("== deploying {revision}\n").as_bytes());
        let project = self.config.project(self.target).filter(|project| project.repository.is_some());
        let archive = match project
            .map(|project| Repository::open(self.config, self.target, project)?.archive(revision))
            .transpose()
        {
            Ok(archive) => archive,
            Err(error) => return Ok(Ending::NotStarted(format!("The commit's files could not be read: {error:#}."))),
        };
        let mut was_live = None;
        self.update(|ledger| was_live = ledger.live.take())?;
        let (live, ending) = match self.step(&Step::Deploy { revision: revision.into() }, archive) {
            Ending::Succeeded => (Some(revision.to_owned()), Ending::Succeeded),
            Ending::Failed(how) => (None, Ending::Failed(format!("The deploy command {how}."))),
            Ending::NotStarted(how) => (was_live, Ending::NotStarted(format!("The deploy command {how}."))),
        };
        self.update(|ledger| ledger.live = live)?;
        Ok(if ending.failure().is_some() {
            ending
        } else {
            self.health_failure().map_or(Ending::Succeeded, Ending::Failed)
        })
    }

    fn what_is_live(&self) -> anyhow::Result<String> {
        let live = LockedLedger::open(self.config, self.target)?.ledger.live;
        Ok(live.map_or("what is live now is not known.".into(), |live| format!("{live} is live, and is not healthy.")))
    }

    /// Tries until the check passes or its time is up. Only the last try's output is kept.
    fn health_failure(&self) -> Option<String> {
        let seconds =
            self.config.project(self.target).filter(|project| project.health.is_some())?.health_timeout_seconds.0
                as u64;
        let deadline = Instant::now() + Duration::from_secs(seconds);
        loop {
            let mut printed = Tail::new(2000);
            // One try that hangs must not use up all the time.
            let step = Step::Health {
                seconds: deadline.saturating_duration_since(Instant::now()).as_secs().min((seconds / 3).max(10)),
            };
            let ending = helper::run(self.config, self.target, &step, None, &mut |bytes| printed.push(bytes));
            if ending.failure().is_none() || Instant::now() >= deadline {
                self.write(
                    format!(
                        "== health check {}\n{}\n",
                        ending.failure().unwrap_or("passed"),
                        printed.text().trim_end()
                    )
                    .as_bytes(),
                );
                return ending
                    .failure()
                    .map(|how| format!("The health check did not pass in {seconds} s; it last {how}."));
            }
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    fn step(&self, step: &Step, archive: Option<File>) -> Ending {
        helper::run(self.config, self.target, step, archive, &mut |bytes| self.write(bytes))
    }

    fn update(&self, change: impl FnOnce(&mut Ledger)) -> anyhow::Result<()> {
        let mut locked = LockedLedger::open(self.config, self.target)?;
        change(&mut locked.ledger);
        locked.save()
    }

    fn write(&self, bytes: &[u8]) {
        // A log that cannot be written is no reason to stop in mid-deploy.
        let _ = append_bounded(&self.log, bytes);
    }
}

fn append_bounded(mut log: &File, bytes: &[u8]) -> std::io::Result<()> {
    let size = log.metadata()?.len();
    if size > MAX_LOG {
        let mut kept = vec![0; MAX_LOG as usize / 4];
        log.read_exact_at(&mut kept, size - MAX_LOG / 4)?;
        log.set_len(0)?;
        log.write_all(&kept)?;
    }
    log.write_all(bytes)
}

//! A job from its start to its status.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::Context;

use super::health;
use super::log::Log;
use super::switch::Switch;
use crate::gate::command::{self, Ending, Tail};
use crate::gate::config::Config;
use crate::gate::disk;
use crate::gate::git::{Fetcher, Repository};
use crate::gate::job::Job;
use crate::gate::jobs;
use crate::gate::ledger::Ledger;
use crate::gate::logs::Excerpt;
use crate::gate::step::Step;
use crate::protocol::gate::went_live;
use crate::protocol::gate::{JobKind, Status};

const FETCH_LIMIT: Duration = Duration::from_secs(600);
/// How often a fetch looks whether its job was withdrawn, so that it does not hold up the next.
const WITHDRAWAL_POLL: Duration = Duration::from_millis(500);
/// Disk space that is kept for the logs of the jobs that have to run on a full disk.
const RESERVE: u64 = 1 << 20;
/// The automatic rollback logs only this much, so that the reply still has room for the failed deploy's output.
const MAX_ROLLBACK_OUTPUT: usize = 3000;

struct Rollout<'a> {
    config: &'a Config,
    target: &'a str,
    switch: Switch<'a>,
    /// The job's message says already that a disk is full.
    has_blamed_the_disk: bool,
    log: &'a Log,
}

pub fn run(config: &Config, id: &str) -> anyhow::Result<()> {
    let (target, _) = id.rsplit_once('-').context("that is not a job")?;
    let log = Log::inherited()?;
    let mut rollout = Rollout {
        config,
        target,
        switch: Switch { config, target, survivors: None, ended: None },
        log: &log,
        has_blamed_the_disk: false,
    };
    let fetch = rollout.switch.ledger()?.find(id).context("there is no such job")?.fetch.clone();
    let is_to_run = match fetch {
        Some(fetch) => rollout.fetch(id, &fetch.refs)?,
        None => true,
    };
    if is_to_run {
        rollout.carry_out(id)?;
        disk::refill_reserve(&config.state_dir, RESERVE);
    }
    log.close()?;
    if config.has_repository(target) {
        command::detach(config, &["tidy", target])?;
    }
    Ok(())
}

/// A rollback forgets what it went back from, so that a second one goes further back.
fn add_to_history(history: &mut Vec<String>, job: &Job) {
    let Some(revision) = &job.revision else { return };
    if job.action == JobKind::Rollback
        && let Some(index) = history.iter().rposition(|earlier| earlier == revision)
    {
        history.truncate(index);
    }
    history.push(revision.clone());
    history.dedup();
}

/// Forgets the revision that a rollback failed to reach, so that the next one can go to an earlier revision. Returns a
/// sentence that says so.
fn drop_from_history(ledger: &mut Ledger, job: &Job) -> Option<String> {
    let failed = job.revision.as_ref()?;
    let live = ledger.live.as_ref();
    let next = ledger.history.iter().rfind(|&revision| revision != failed && Some(revision) != live)?.clone();
    ledger.history.retain(|revision| revision != failed);
    ledger.history.dedup();
    Some(format!(" The next rollback passes over {failed}, and goes to {next}."))
}

impl Rollout<'_> {
    /// The one place where a ref becomes a commit. Returns whether the job is to run now.
    fn fetch(&self, id: &str, refs: &[String]) -> anyhow::Result<bool> {
        let repository = Repository::open(self.config, self.target, FETCH_LIMIT)?;
        let is_withdrawn = || self.switch.ledger().is_ok_and(|ledger| ledger.waiting.iter().all(|job| job.id != id));
        std::thread::scope(|threads| {
            let (_fetching, ended) = channel::<()>();
            let repository = &repository;
            threads.spawn(move || {
                while ended.recv_timeout(WITHDRAWAL_POLL) == Err(RecvTimeoutError::Timeout) {
                    if is_withdrawn() {
                        repository.deadline.end_now();
                    }
                }
            });
            let fetcher = match Fetcher::new(repository) {
                Ok(fetcher) => fetcher,
                Err(reason) => return jobs::admit(self.config, self.target, id, Err(reason)),
            };
            let fetched = fetcher.fetch(refs);
            // On a full disk, half a pack may be what stands in the way of a rollback.
            if fetched.is_err() {
                repository.remove_temporary_files()?;
            }
            // The fetcher still has its lock, so the commit cannot be pruned before the ledger names it.
            jobs::admit(self.config, self.target, id, fetched)
        })
    }

    fn carry_out(&mut self, id: &str) -> anyhow::Result<()> {
        let ledger = self.switch.ledger()?;
        let job = ledger.running().filter(|job| job.id == id).context("it is not running")?;
        let (status, mut message) = match &job.revision {
            Some(revision) => self.deploy(job, revision, ledger.history.last())?,
            None if job.action == JobKind::Restart => self.restart(),
            None => self.action(job),
        };
        if let Some(ended) = &self.switch.ended {
            message += &format!(
                " Its command left processes in the background, which were ended: {ended}. \
                 What is to keep running needs a systemd unit of its own."
            );
        }
        if disk::is_full(&self.config.state_dir) && !self.has_blamed_the_disk {
            message += " The disk that holds the gate's state is full. Tell the owner.";
        }
        self.switch.update(|ledger| {
            if status == Status::Succeeded {
                add_to_history(&mut ledger.history, job);
            }
            if (status, &job.action) == (Status::RolledBack, &JobKind::Rollback) {
                message += &drop_from_history(ledger, job).unwrap_or_default();
            }
            if let Some(job) = ledger.jobs.last_mut() {
                job.finish(status, &message);
            }
        })
    }

    fn action(&mut self, job: &Job) -> (Status, String) {
        match self.switch.run_step(Step::Action { params: job.params.clone() }, &mut |bytes| self.log.write(bytes)) {
            Some(how) => (Status::Failed, format!("The action {how}.")),
            None => (Status::Succeeded, "The action succeeded.".into()),
        }
    }

    fn restart(&mut self) -> (Status, String) {
        let excerpt = Excerpt::begin(self.config, self.target, true);
        let failure = match self.switch.run_step(Step::Restart, &mut |bytes| self.log.write(bytes)) {
            Some(how) => Some(format!("The restart {how}.")),
            None => health::failure(self.config, self.target, self.log),
        };
        match failure {
            Some(failure) => {
                self.log.write(excerpt.text().unwrap_or_default());
                (Status::Failed, failure)
            }
            None => (Status::Succeeded, "The restart succeeded.".into()),
        }
    }

    /// `good` is the last revision that was healthy.
    fn deploy(&mut self, job: &Job, revision: &str, good: Option<&String>) -> anyhow::Result<(Status, String)> {
        let log = self.log;
        let is_rollback = job.action == JobKind::Rollback;
        let excerpt = Excerpt::begin(self.config, self.target, is_rollback);
        log.write(format!("== deploying {revision}\n"));
        let ending = self.switch.to(revision, is_rollback, &mut |bytes| log.write(bytes))?;
        let has_switched = ending.failure().is_none();
        self.has_blamed_the_disk = matches!(ending, Ending::NoRoom { .. });
        let mut failure = match self.check_health(ending)? {
            Ending::Succeeded if self.switch.survivors.is_some() => {
                return Ok((
                    Status::Succeeded,
                    format!("{revision} was deployed. Tell the owner: {}", self.what_is_live()?),
                ));
            }
            Ending::Succeeded => return Ok((Status::Succeeded, went_live(revision))),
            Ending::NotStarted(failure) => return Ok((Status::Failed, format!("{failure} Nothing was changed."))),
            failed => failed.failure().unwrap_or_default().to_owned(),
        };
        if disk::is_full(&self.config.state_dir) && !self.has_blamed_the_disk {
            failure += " The disk that holds the gate's state was full.";
        }
        // What the failed command has left running must not go on changing production while the log is read.
        if !has_switched {
            self.switch.end_leftovers()?;
        }
        log.write(excerpt.text().unwrap_or_default());
        let Some(good) = good else {
            return Ok((
                Status::Failed,
                format!("{failure} There is nothing to go back to, so {}", self.what_is_live()?),
            ));
        };

        log.write(format!("== deploying {good}\n"));
        let mut printed = Tail::new(MAX_ROLLBACK_OUTPUT);
        let ending = self.switch.to(good, true, &mut |bytes| printed.push(bytes))?;
        log.write(printed.text());
        if matches!(ending, Ending::Failed(_)) {
            self.switch.end_leftovers()?;
        }
        Ok(match (self.check_health(ending)?.failure(), &self.switch.survivors) {
            (None, None) => (Status::RolledBack, format!("{failure} Went back to {good}, which is live.")),
            (None, Some(_)) => (
                Status::RollbackFailed,
                format!("{failure} Went back to {good}. Tell the owner: {}", self.what_is_live()?),
            ),
            (Some(again), _) => (
                Status::RollbackFailed,
                format!("{failure} Going back to {good} failed too. {again} Tell the owner: {}", self.what_is_live()?),
            ),
        })
    }

    fn check_health(&self, deployed: Ending) -> anyhow::Result<Ending> {
        if deployed.failure().is_some() {
            return Ok(deployed);
        }
        match health::failure(self.config, self.target, self.log) {
            Some(failure) => Ok(Ending::Failed(failure)),
            None => self.switch.keep_last_processes().map(|()| Ending::Succeeded),
        }
    }

    fn what_is_live(&self) -> anyhow::Result<String> {
        Ok(match (self.switch.ledger()?.live, &self.switch.survivors) {
            (Some(live), _) => format!("{live} is live, and is not healthy."),
            (None, None) => "what is live now is not known.".into(),
            (None, Some(survivors)) => format!(
                "what is live now is not known, since a failed deploy may have left processes that could not be \
                 ended: {survivors}. Once they are gone, deploy or roll back."
            ),
        })
    }
}

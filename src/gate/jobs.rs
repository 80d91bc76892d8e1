//! Which jobs are taken, and when each starts.
//!
//! One job of a project or action runs at a time. One that fetches, or waits for approval, holds up no other kind.

use std::fs::File;

use super::command;
use super::config::Config;
use super::error::{Error, refuse};
use super::git::Fetched;
use super::job::{Fetch, Job};
use super::ledger::{Ledger, LockedLedger};
use super::policy::Change;
use super::uptime::Uptime;
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::text::{list, one_line, wildcard};
use crate::base::time::{Time, now};
use crate::protocol::gate::request::Decision;
use crate::protocol::gate::{JobKind, Status};

/// A client that lost the reply asks again. For this long after a success, that is not a new deploy.
pub const REPEAT_SECONDS: Time = 120;

pub struct Submitted {
    pub id: String,
    /// Whether the job is that of an earlier, equal request.
    pub is_earlier: bool,
}

pub struct FoundJob<'a> {
    pub target: &'a str,
    pub locked: LockedLedger,
    pub job: Job,
}

pub fn submit(config: &Config, target: &str, change: Change) -> Result<Submitted, Error> {
    let mut locked = LockedLedger::open(config, target)?;
    let id = format!("{target}-{}", hex(&random::<6>()));
    let number = locked.ledger.recent().first().map_or(0, |newest| newest.number) + 1;
    let new = |action| Job {
        id: id.clone(),
        number,
        action,
        requested: now(),
        changed: Some(Uptime::now()),
        ..Job::default()
    };
    let has_repository = config.has_repository(target);
    let (mut job, from) = match change {
        Change::Deploy { refs } if has_repository => return start_fetch(config, locked, new(JobKind::Deploy), refs),
        Change::Deploy { refs } => (Job { revision: refs.first().cloned(), ..new(JobKind::Deploy) }, None),
        Change::Restart => (new(JobKind::Restart), None),
        Change::Rollback { from } => (new(JobKind::Rollback), from),
        Change::Action { params } => (Job { params, ..new(JobKind::Action(target.into())) }, None),
    };
    let ledger = &locked.ledger;
    let agrees_with_from = |live: &Option<String>| match (&from, live) {
        (Some(from), Some(live)) => is_name_of(from, live),
        (Some(_), None) => false,
        (None, _) => true,
    };
    if let Some(earlier) = repeated(ledger, &job).filter(|earlier| agrees_with_from(&earlier.base)) {
        return Ok(Submitted { id: earlier.id.clone(), is_earlier: true });
    }
    check_is_free(ledger, target, &job)?;
    if !agrees_with_from(&ledger.live) {
        return refuse(match &ledger.live {
            Some(live) => format!("`from` is not what is live, which is {live}. Nothing was done."),
            None => "What is live is not known, so leave out `from`.".into(),
        });
    }
    if job.action == JobKind::Rollback {
        choose_rollback_revision(&mut job, target, ledger)?;
    }
    if needs_approval(config, target) {
        hold_for_approval(config, &mut locked, job)?;
    } else {
        start(config, locked, job)?;
    }
    Ok(Submitted { id, is_earlier: false })
}

/// Takes a deploy whose fetch has ended. Returns whether its process is to go on and run it.
pub fn admit(config: &Config, target: &str, id: &str, fetched: Result<Fetched, String>) -> anyhow::Result<bool> {
    let mut locked = LockedLedger::open(config, target)?;
    let ledger = &mut locked.ledger;
    // A rollback may have withdrawn it.
    let Some(mut job) = ledger.take_waiting(id) else { return Ok(false) };
    let earlier = job.fetch.take().and_then(|fetch| fetch.earlier);
    let Fetched { name, commit, subject, notes } = match fetched {
        Ok(fetched) => fetched,
        Err(reason) => {
            job.refuse(format!("{}. Nothing was deployed.", reason.trim_end_matches(['.', ' '])));
            ledger.add_unstarted(job);
            return locked.save().map(|()| false);
        }
    };
    job = Job { name: Some(name), revision: Some(commit), subject: Some(subject), notes, ..job };
    let earlier = earlier.and_then(|id| ledger.find(&id)).filter(|earlier| is_same(&job, earlier));
    if let Some(earlier) = repeated(ledger, &job).or(earlier).map(|earlier| earlier.id.clone()) {
        job.finish(Status::Succeeded, format!("It repeats {earlier}."));
        ledger.unlisted.push(Job { repeat_of: Some(earlier), ..job });
    } else if let Err(refusal) = check_is_free(ledger, target, &job) {
        job.refuse(refusal.into_message());
        ledger.add_unstarted(job);
    } else if needs_approval(config, target) {
        return hold_for_approval(config, &mut locked, job).map(|()| false);
    } else {
        return mark_running(&mut locked, job).map(|()| true);
    }
    locked.save().map(|()| false)
}

/// Takes a job out of what `status` lists, since its caller gets a refusal in place of the job.
pub fn unlist(mut locked: LockedLedger, id: &str) -> anyhow::Result<()> {
    let Ledger { jobs, unlisted, .. } = &mut locked.ledger;
    unlisted.extend(jobs.extract_if(.., |job| job.id == id));
    locked.save()
}

/// `authority` names who decided, or says why the proof is not good for this job.
pub fn decide(
    config: &Config,
    id: &str,
    decision: Decision,
    authority: impl FnOnce(&Job) -> Result<String, String>,
) -> Result<(), Error> {
    let FoundJob { target, mut locked, mut job } = find_pending(config, id)?;
    let by = authority(&job).map_err(Error::Refused)?;
    if decision == Decision::Approve {
        check_may_start(config, target, &locked.ledger, &job)?;
    }
    tracing::info!("job {id}: {decision} by {by}");
    job.decided_by = Some(by);
    locked.ledger.take_waiting(&job.id);
    if decision == Decision::Approve {
        return Ok(start(config, locked, job)?);
    }
    Ok(deny(locked, job, "The owner denied it. Nothing ran.")?)
}

/// Another job may have begun, or the configuration have changed, while this one waited for approval.
fn check_may_start(config: &Config, target: &str, ledger: &Ledger, job: &Job) -> Result<(), Error> {
    if let Some(running) = ledger.running() {
        return refuse(format!("{} Wait for it to end, then approve again.", busy(target, running)));
    }
    if job.action == JobKind::Deploy
        && let Some(name) = job.name.as_ref().or(job.revision.as_ref())
        && let Some(project) = config.project(target)
        && !project.refs.iter().any(|pattern| wildcard(pattern, name))
    {
        return refuse(format!("`refs` no longer allows {name}. Deny the job, or allow that ref again."));
    }
    Ok(())
}

/// Withdraws a job that has yet to run: one that waits for approval, or still fetches.
pub fn cancel(config: &Config, id: &str) -> Result<(), Error> {
    let FoundJob { mut locked, job, .. } = find(config, id)?;
    if job.fetch.is_none() {
        check_is_pending(&job)?;
    }
    locked.ledger.take_waiting(&job.id);
    Ok(deny(locked, job, "The request was cancelled. Nothing ran.")?)
}

fn deny(mut locked: LockedLedger, mut job: Job, message: &str) -> anyhow::Result<()> {
    job.finish(Status::Denied, message);
    locked.ledger.add_unstarted(job);
    locked.save()
}

/// Finds a job, and locks its ledger. The id of a repeat leads to the earlier job.
pub fn find<'a>(config: &Config, id: &'a str) -> Result<FoundJob<'a>, Error> {
    if let Some((target, _)) = id.rsplit_once('-')
        && config.targets().any(|listed| listed == target)
    {
        let locked = LockedLedger::open(config, target)?;
        let meant = locked.ledger.find(id).map(|job| job.repeat_of.as_deref().unwrap_or(id));
        if let Some(job) = meant.and_then(|id| locked.ledger.find(id)).cloned() {
            return Ok(FoundJob { target, locked, job });
        }
    }
    refuse(format!("There is no job {}. `status` lists the recent ones.", one_line(id, 64)))
}

pub fn find_pending<'a>(config: &Config, id: &'a str) -> Result<FoundJob<'a>, Error> {
    let found = find(config, id)?;
    check_is_pending(&found.job)?;
    Ok(found)
}

fn check_is_pending(job: &Job) -> Result<(), Error> {
    if job.status == Status::PendingApproval {
        return Ok(());
    }
    refuse(
        format!("Job {} is not waiting for approval: its status is {}. {}", job.id, job.status, job.message).trim_end(),
    )
}

/// A deploy is a job before its ref is fetched, so that a slow remote hides nothing and holds up nothing.
fn start_fetch(config: &Config, mut locked: LockedLedger, job: Job, refs: Vec<String>) -> Result<Submitted, Error> {
    let ledger = &locked.ledger;
    if let Some(fetching) = ledger.waiting.iter().find(|job| job.fetch.is_some()) {
        if fetching.fetch.as_ref().is_some_and(|fetch| fetch.refs == refs) {
            return Ok(Submitted { id: fetching.id.clone(), is_earlier: true });
        }
        return refuse(format!(
            "A project has one job at a time, and {} is fetching another ref. Wait for it to end, or cancel it, then ask again.",
            fetching.id
        ));
    }
    let earlier = ledger.running().into_iter().chain(&ledger.waiting).find(|job| job.action == JobKind::Deploy);
    let message = format!("It is fetching {}. Nothing has been deployed yet.", list(&refs));
    let fetch = Some(Fetch { refs, earlier: earlier.map(|job| job.id.clone()) });
    let id = job.id.clone();
    let log = locked.lock_log(&job.id)?;
    locked.ledger.waiting.push(Job { status: Status::Running, message, fetch, ..job });
    locked.save()?;
    spawn_job(config, &id, log)?;
    Ok(Submitted { id, is_earlier: false })
}

/// The earlier job that this one asks for again.
fn repeated<'a>(ledger: &'a Ledger, job: &Job) -> Option<&'a Job> {
    let has_run = |job: &&Job| !job.is_refused && !matches!(job.status, Status::Denied | Status::Expired);
    let pending = ledger.waiting.iter().filter(|job| job.status == Status::PendingApproval);
    pending.chain(ledger.jobs.iter().rfind(has_run)).find(|earlier| repeats(job, earlier))
}

fn repeats(job: &Job, earlier: &Job) -> bool {
    // A deploy is compared once its fetch has ended, but as of the time of its request.
    let fetch_seconds = job.changed.as_ref().and_then(Uptime::elapsed).unwrap_or(0);
    let just_succeeded = earlier.status == Status::Succeeded
        && earlier.revision.is_some()
        && earlier.seconds_since_end().is_some_and(|seconds| (0..REPEAT_SECONDS + fetch_seconds).contains(&seconds));
    is_same(job, earlier) && (earlier.is_open() || just_succeeded)
}

fn is_same(job: &Job, other: &Job) -> bool {
    job.action == other.action
        && job.params == other.params
        && (job.action != JobKind::Deploy || job.revision == other.revision)
}

/// Whether `given` is the revision, or the usual short form of a commit's id.
fn is_name_of(given: &str, revision: &str) -> bool {
    given == revision || (given.len() >= 7 && revision.len() == 40 && revision.starts_with(given))
}

fn check_is_free(ledger: &Ledger, target: &str, job: &Job) -> Result<(), Error> {
    if let Some(running) = ledger.running() {
        return refuse(format!("{} Wait for it to end, then ask again.", busy(target, running)));
    }
    match ledger.waiting.iter().find(|other| other.status == Status::PendingApproval && other.action == job.action) {
        Some(pending) => refuse(format!("{} Wait for it to end, or cancel it, then ask again.", busy(target, pending))),
        None => Ok(()),
    }
}

fn busy(target: &str, job: &Job) -> String {
    let revision = job.revision.as_ref().map(|revision| format!(" of {revision}")).unwrap_or_default();
    format!("{target} has one job at a time, and {} ({}{revision}) is {}.", job.id, job.action, job.status)
}

/// A rollback goes to the newest good revision that is not the live one.
fn choose_rollback_revision(job: &mut Job, target: &str, ledger: &Ledger) -> Result<(), Error> {
    job.revision = ledger.history.iter().rev().find(|&revision| Some(revision) != ledger.live.as_ref()).cloned();
    if job.revision.is_none() {
        return refuse(format!(
            "There is nothing to go back to: the gate has deployed no earlier revision of {target}."
        ));
    }
    if let Some(earlier) = ledger.jobs.iter().rfind(|earlier| earlier.revision == job.revision) {
        job.subject.clone_from(&earlier.subject);
        job.notes.clone_from(&earlier.notes);
    }
    Ok(())
}

fn needs_approval(config: &Config, target: &str) -> bool {
    config.project(target).is_some_and(|project| project.approval)
        || config.action(target).is_some_and(|action| action.approval)
}

fn hold_for_approval(config: &Config, locked: &mut LockedLedger, job: Job) -> anyhow::Result<()> {
    locked.ledger.waiting.push(Job {
        status: Status::PendingApproval,
        message: "Nothing runs until the owner approves.".into(),
        nonce: hex(&random::<32>()),
        expires: Some(now() + config.approval_timeout_seconds.0),
        changed: Some(Uptime::now()),
        base: locked.ledger.live.clone(),
        ..job
    });
    locked.save()
}

/// Records the job as running, then hands its lock to a detached process.
fn start(config: &Config, mut locked: LockedLedger, job: Job) -> anyhow::Result<()> {
    let id = job.id.clone();
    let log = locked.lock_log(&job.id)?;
    mark_running(&mut locked, job)?;
    spawn_job(config, &id, log)
}

fn mark_running(locked: &mut LockedLedger, job: Job) -> anyhow::Result<()> {
    let ledger = &mut locked.ledger;
    // A deploy that still fetches would undo the rollback once its fetch ended.
    if job.action == JobKind::Rollback
        && let Some(index) = ledger.waiting.iter().position(|other| other.fetch.is_some())
    {
        let mut deploy = ledger.waiting.remove(index);
        deploy.refuse("A rollback began during its fetch, so nothing was deployed. If it is still wanted, ask again.");
        ledger.add_unstarted(deploy);
    }
    ledger.jobs.push(Job { status: Status::Running, message: String::new(), base: ledger.live.clone(), ..job });
    locked.save()
}

/// The process gets the locked log as its standard input.
fn spawn_job(config: &Config, id: &str, log: File) -> anyhow::Result<()> {
    command::own_program(config).args(["run", id]).stdin(log).spawn()?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_success_is_repeated_for_two_minutes_and_a_failure_never() {
        let deploy =
            |revision: &str| Job { action: JobKind::Deploy, revision: Some(revision.into()), ..Job::default() };
        let done = |status, seconds_ago: Time| Job { status, finished: Some(now() - seconds_ago), ..deploy("a") };
        assert!(repeats(&deploy("a"), &done(Status::Succeeded, 115)));
        assert!(!repeats(&deploy("a"), &done(Status::Succeeded, 120)));
        assert!(!repeats(&deploy("b"), &done(Status::Succeeded, 1)));
        assert!(!repeats(&deploy("a"), &done(Status::RolledBack, 1)));
        // The clock was set back, and the host has been rebooted.
        assert!(!repeats(&deploy("a"), &done(Status::Succeeded, -3000)));
    }
}

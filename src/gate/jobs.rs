//! Jobs: one at a time for each project or action, held for approval where the configuration says so.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use super::command;
use super::config::Config;
use super::error::{Error, refuse};
use super::git::{Commit, Repository};
use super::ledger::{Job, Ledger, LockedLedger};
use super::passkey::Decision;
use super::request::Change;
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::text::one_line;
use crate::base::time::{Time, now, timestamp};
use crate::protocol::gate::{JobKind, Status};

/// A client that lost the reply asks again. For this long after a success, that is not a new deploy.
const REPEAT_SECONDS: Time = 120;

/// Returns the job's id, and whether it is that of an earlier, equal request.
pub fn submit(config: &Config, target: &str, change: Change) -> Result<(String, bool), Error> {
    let project = config.project(target);
    let with_repository =
        project.filter(|project| project.repository.is_some() && matches!(change, Change::Deploy { .. }));
    let repository = with_repository.map(|project| Repository::open(config, target, project)).transpose()?;
    let is_rollback = matches!(change, Change::Rollback);
    let mut job = new_job(target, change, repository.as_ref())?;

    let mut locked = LockedLedger::open(config, target)?;
    job.requested = now();
    if let Some(last) = locked.ledger.jobs.last() {
        if repeats(&job, last) {
            return Ok((last.id.clone(), true));
        }
        if last.is_open() {
            let revision = last.revision.as_ref().map(|revision| format!(" of {revision}")).unwrap_or_default();
            return refuse(format!(
                "{target} has one job at a time, and {} ({}{revision}) is {}. Wait for it to end, then ask again.",
                last.id, last.action, last.status
            ));
        }
    }
    if is_rollback {
        aim_rollback(&mut job, target, &locked.ledger)?;
    }
    if let Some(repository) = repository {
        repository.keep(locked.ledger.history.iter().chain(&job.revision).map(String::as_str))?;
    }

    let id = job.id.clone();
    if project.map_or_else(|| config.action(target).is_some_and(|action| action.approval), |project| project.approval) {
        job.nonce = hex(&random::<32>());
        job.expires = Some(job.requested + config.approval_timeout_seconds.0);
        job.message = "Nothing runs until the owner approves.".into();
        locked.ledger.jobs.push(job);
        locked.save()?;
    } else {
        start(config, locked, job)?;
    }
    Ok((id, false))
}

/// `authority` names who decided, or says why the proof is not good for this job.
pub fn decide(
    config: &Config,
    id: &str,
    decision: Decision,
    authority: impl FnOnce(&Job) -> Result<String, String>,
) -> Result<(), Error> {
    let (_, mut locked, mut job) = find(config, id)?;
    if job.status != Status::PendingApproval {
        return refuse(format!("Job {id} is not waiting for approval: its status is {}.", job.status));
    }
    let by = authority(&job).map_err(Error::Refused)?;
    tracing::info!("job {id}: {} by {by}", decision.name());
    job.decided_by = Some(by);
    locked.ledger.jobs.pop();
    if decision == Decision::Approve {
        return start(config, locked, job);
    }
    job.finish(Status::Denied, "The owner denied it. Nothing ran.");
    locked.ledger.jobs.push(job);
    Ok(locked.save()?)
}

/// The job's target, that target's ledger, and the job.
pub fn find<'a>(config: &Config, id: &'a str) -> Result<(&'a str, LockedLedger, Job), Error> {
    if let Some((target, _)) =
        id.rsplit_once('-').filter(|(target, _)| config.targets().any(|listed| listed == *target))
    {
        let locked = LockedLedger::open(config, target)?;
        if let Some(job) = locked.ledger.jobs.iter().find(|job| job.id == id).cloned() {
            return Ok((target, locked, job));
        }
    }
    refuse(format!("There is no job {}. `status` lists the recent ones.", one_line(id, 64)))
}

/// A line for each job that waits for approval.
pub fn pending(config: &Config) -> anyhow::Result<Vec<String>> {
    let mut lines = Vec::new();
    for target in config.targets() {
        let Ledger { live, mut jobs, .. } = LockedLedger::open(config, target)?.ledger;
        if let Some(job) = jobs.pop().filter(|job| job.status == Status::PendingApproval) {
            let facts = [
                ("ref", job.name),
                ("revision", job.revision),
                ("live", live),
                ("expires", job.expires.map(timestamp)),
                ("subject", job.subject),
            ];
            let facts = facts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).chain(job.params);
            lines.push(facts.fold(format!("{} {}", job.id, job.action), |line, (name, value)| {
                format!("{line} {name}={:?}", value)
            }));
        }
    }
    Ok(lines)
}

fn repeats(job: &Job, last: &Job) -> bool {
    let same = job.action == last.action
        && job.params == last.params
        && (job.action != JobKind::Deploy || job.revision == last.revision);
    let just_succeeded = last.status == Status::Succeeded
        && last.revision.is_some()
        && last.finished > Some(job.requested - REPEAT_SECONDS);
    same && (last.is_open() || just_succeeded)
}

fn new_job(target: &str, change: Change, repository: Option<&Repository>) -> Result<Job, Error> {
    let job = |action| Job { id: format!("{target}-{}", hex(&random::<6>())), action, ..Job::default() };
    Ok(match (change, repository) {
        // The one place where a ref becomes a commit.
        (Change::Deploy { refs }, Some(repository)) => {
            let Commit { name, id, subject } = repository.resolve(&refs)?;
            Job { name: Some(name), revision: Some(id), subject: Some(subject), ..job(JobKind::Deploy) }
        }
        (Change::Deploy { refs }, None) => Job { revision: refs.first().cloned(), ..job(JobKind::Deploy) },
        (Change::Restart, _) => job(JobKind::Restart),
        (Change::Rollback, _) => job(JobKind::Rollback),
        (Change::Action { params }, _) => Job { params, ..job(JobKind::Action(target.into())) },
    })
}

/// It goes to the newest good revision that is not the live one.
fn aim_rollback(job: &mut Job, target: &str, ledger: &Ledger) -> Result<(), Error> {
    job.revision = ledger.history.iter().rev().find(|&revision| Some(revision) != ledger.live.as_ref()).cloned();
    if job.revision.is_none() {
        return refuse(format!(
            "There is nothing to go back to: the gate has deployed no earlier revision of {target}."
        ));
    }
    let earlier = ledger.jobs.iter().find(|earlier| earlier.revision == job.revision);
    job.subject = earlier.and_then(|earlier| earlier.subject.clone());
    Ok(())
}

/// Records the job as running, then hands its lock to a detached process.
fn start(config: &Config, mut locked: LockedLedger, mut job: Job) -> Result<(), Error> {
    let log = File::options().create(true).append(true).read(true).mode(0o600).open(locked.log(&job.id))?;
    log.lock()?;
    job.status = Status::Running;
    job.message.clear();
    let id = job.id.clone();
    locked.ledger.jobs.push(job);
    locked.save()?;
    command::own_program(config).args(["run", &id]).stdin(log).spawn()?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_success_is_repeated_for_two_minutes_and_a_failure_never() {
        let deploy = |revision: &str, requested| Job {
            action: JobKind::Deploy,
            revision: Some(revision.into()),
            requested,
            ..Job::default()
        };
        let done = |status| Job { status, finished: Some(1000), ..deploy("a", 900) };
        assert!(repeats(&deploy("a", 1119), &done(Status::Succeeded)));
        assert!(!repeats(&deploy("a", 1120), &done(Status::Succeeded)));
        assert!(!repeats(&deploy("b", 1001), &done(Status::Succeeded)));
        assert!(!repeats(&deploy("a", 1001), &done(Status::RolledBack)));
    }
}

//! Jobs: one at a time for each project or action, held for approval where the list says so.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use super::config::Config;
use super::git::{Commit, Repository};
use super::ledger::{Job, Ledger, Open, Status};
use super::request::Change;
use super::{Error, command, refuse};
use crate::common::{Time, hex, now, one_line, random, timestamp};

/// A client that lost the reply asks again. For this long after a success, that is not a new deploy.
const REPEAT_SECONDS: Time = 120;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    Approve,
    Deny,
}

impl Decision {
    pub fn name(self) -> &'static str {
        if self == Self::Approve { "approve" } else { "deny" }
    }
}

/// Answers the job's id, and whether it is that of an earlier, equal request.
pub fn submit(config: &Config, target: &str, change: Change) -> Result<(String, bool), Error> {
    let project = config.project(target);
    let with_repository =
        project.filter(|project| project.repository.is_some() && matches!(change, Change::Deploy { .. }));
    let repository = with_repository.map(|project| Repository::open(config, target, project)).transpose()?;
    let is_rollback = matches!(change, Change::Rollback);
    let mut job = new_job(target, change, repository.as_ref())?;

    let mut open = Open::new(config, target)?;
    job.requested = now();
    if let Some(last) = open.ledger.jobs.last() {
        if repeats(&job, last) {
            return Ok((last.id.clone(), true));
        }
        if last.status.is_open() {
            let revision = last.revision.as_ref().map(|revision| format!(" of {revision}")).unwrap_or_default();
            return refuse(format!(
                "{target} has one job at a time, and {} ({}{revision}) is {}. Wait for it to end, then ask again.",
                last.id,
                last.action,
                last.status.name()
            ));
        }
    }
    if is_rollback {
        aim_rollback(&mut job, target, &open.ledger)?;
    }
    if let Some(repository) = repository {
        repository.keep(open.ledger.history.iter().chain(&job.revision).map(String::as_str))?;
    }

    let id = job.id.clone();
    if project.map_or_else(|| config.action(target).is_some_and(|action| action.approval), |project| project.approval) {
        (job.nonce, job.expires) = (hex(&random::<32>()), Some(job.requested + config.approval_timeout_seconds.0));
        job.message = "Nothing runs until the owner approves.".into();
        open.ledger.jobs.push(job);
        open.save()?;
    } else {
        start(config, open, job)?;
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
    let (_, mut open, mut job) = find(config, id)?;
    if job.status != Status::PendingApproval {
        return refuse(format!("Job {id} is not waiting for approval: its status is {}.", job.status.name()));
    }
    let by = authority(&job).map_err(Error::Refused)?;
    tracing::info!("job {id}: {} by {by}", decision.name());
    job.decided_by = Some(by);
    open.ledger.jobs.pop();
    if decision == Decision::Approve {
        return start(config, open, job);
    }
    job.finish(Status::Denied, "The owner denied it. Nothing ran.");
    open.ledger.jobs.push(job);
    Ok(open.save()?)
}

/// The job's target, that target's ledger, and the job.
pub fn find<'a>(config: &Config, id: &'a str) -> Result<(&'a str, Open, Job), Error> {
    if let Some((target, _)) =
        id.rsplit_once('-').filter(|(target, _)| config.targets().any(|listed| listed == *target))
    {
        let open = Open::new(config, target)?;
        if let Some(job) = open.ledger.jobs.iter().find(|job| job.id == id).cloned() {
            return Ok((target, open, job));
        }
    }
    refuse(format!("There is no job {}. `status` lists the recent ones.", one_line(id, 64)))
}

/// A line for each job that waits for approval.
pub fn pending(config: &Config) -> anyhow::Result<Vec<String>> {
    let mut lines = Vec::new();
    for target in config.targets() {
        let Ledger { live, mut jobs, .. } = Open::new(config, target)?.ledger;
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
        && (job.action != "deploy" || job.revision == last.revision);
    let just_succeeded = last.status == Status::Succeeded
        && last.revision.is_some()
        && last.finished > Some(job.requested - REPEAT_SECONDS);
    same && (last.status.is_open() || just_succeeded)
}

fn new_job(target: &str, change: Change, repository: Option<&Repository>) -> Result<Job, Error> {
    let job =
        |action: &str| Job { id: format!("{target}-{}", hex(&random::<6>())), action: action.into(), ..Job::default() };
    Ok(match (change, repository) {
        // The one place where a ref becomes a commit.
        (Change::Deploy { refs }, Some(repository)) => {
            let Commit { name, id, subject } = repository.resolve(&refs)?;
            Job { name: Some(name), revision: Some(id), subject: Some(subject), ..job("deploy") }
        }
        (Change::Deploy { refs }, None) => Job { revision: refs.first().cloned(), ..job("deploy") },
        (Change::Restart, _) => job("restart"),
        (Change::Rollback, _) => job("rollback"),
        (Change::Action { params }, _) => Job { params, ..job(target) },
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
fn start(config: &Config, mut open: Open, mut job: Job) -> Result<(), Error> {
    let log = File::options().create(true).append(true).read(true).mode(0o600).open(open.log(&job.id))?;
    log.lock()?;
    (job.status, job.message) = (Status::Running, String::new());
    let id = job.id.clone();
    open.ledger.jobs.push(job);
    open.save()?;
    command::own_program(config).args(["run", &id]).stdin(log).spawn()?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_success_is_repeated_for_two_minutes_and_a_failure_never() {
        let deploy = |revision: &str, requested| Job {
            action: "deploy".into(),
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

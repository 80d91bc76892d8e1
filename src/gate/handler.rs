//! Carries out an allowed request, and makes the reply.

use std::time::{Duration, Instant};

use anyhow::Context;
use serde::Serialize;

use super::command::{self, Ending, Tail};
use super::config::{Action, Config, Param, host_name};
use super::error::{Error, refuse};
use super::git::{self, Repository};
use super::job::Job;
use super::jobs::{self, FoundJob, REPEAT_SECONDS, Submitted};
use super::ledger::Ledger;
use super::policy::{Change, Task};
use super::step::Step;
use super::{approval, check, helper, logs};
use crate::base::time::timestamp;
use crate::protocol::gate::{
    ActionEntry, Catalogue, Changes, Checkup, Diff, Inspection, JobKind, JobReport, JobSummary, Output, Overview,
    PROTOCOL, ParamEntry, ProjectEntry, ProjectOverview, ProjectStatus, Status, Subject,
};

/// The time limit for a request that starts no job. It leaves a tool call time for the network.
const DIRECT_LIMIT: Duration = Duration::from_secs(35);
/// However short its wait, a deploy waits this long for its fetch, so that a bad ref is a refusal and not a job.
const FETCH_WAIT: Duration = Duration::from_secs(10);
const MAX_OUTPUT: usize = 24_000;
const MAX_JOB_OUTPUT: usize = 12_000;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Reply {
    Catalogue(Catalogue),
    Overview(Overview),
    Status(ProjectStatus),
    Inspection(Inspection),
    Job(Box<JobReport>),
    /// The job is denied, and that is what was asked for.
    Cancelled(Box<JobReport>),
    Changes(Changes),
    Diff(Diff),
    Checkup(Checkup),
}

impl Reply {
    /// Whether what was asked for is done or under way.
    pub fn is_ok(&self) -> bool {
        match self {
            Self::Inspection(inspection) => inspection.output.error.is_none(),
            Self::Job(job) => matches!(job.status, Status::PendingApproval | Status::Running | Status::Succeeded),
            _ => true,
        }
    }

    /// What the log says of it.
    pub fn summary(&self) -> String {
        match self {
            Self::Inspection(inspection) => inspection.output.error.clone().unwrap_or_default(),
            Self::Job(job) | Self::Cancelled(job) => format!("{} {}", job.job, job.status),
            _ => String::new(),
        }
    }
}

pub fn handle(config: &Config, task: Task) -> Result<Reply, Error> {
    if let Task::Inspect { target, .. } | Task::Logs { target, .. } | Task::Change { target, .. } = &task
        && let Some(cure) = config.lacks_helper(target)
    {
        return refuse(format!("{cure}."));
    }
    Ok(match task {
        Task::Catalogue => Reply::Catalogue(catalogue(config)),
        Task::Status { project: Some(name) } => Reply::Status(status(config, &name, true)?),
        Task::Status { project: None } => Reply::Overview(overview(config)),
        Task::Inspect { target, step } => Reply::Inspection(inspect(config, target, &step)?),
        Task::Logs { target, query } => {
            let output = logs::search(config, &target, &query, DIRECT_LIMIT);
            Reply::Inspection(Inspection { subject: Subject::Project(target), output })
        }
        Task::Changes { target, refs } => {
            let changes = git::changes(config, &target, &refs, DIRECT_LIMIT);
            command::detach(config, &["tidy", &target])?;
            Reply::Changes(changes?)
        }
        Task::Change { target, change, wait } => Reply::Job(submit(config, &target, change, wait)?.into()),
        Task::Job { id, wait } => {
            // The wait also ends when a job begins to need approval, so that the caller can ask the owner for it.
            let status_before = jobs::find(config, &id)?.job.status;
            let waits_on = |job: &Job| job.status == Status::Running || (job.is_open() && job.status == status_before);
            Reply::Job(follow(config, &id, wait, waits_on)?.into())
        }
        Task::Cancel { id } => {
            jobs::cancel(config, &id)?;
            Reply::Cancelled(follow(config, &id, Duration::ZERO, Job::is_open)?.into())
        }
        Task::Diff { id } => Reply::Diff(approval::diff(config, &id)?),
        Task::Check => {
            let findings = check::live(config, DIRECT_LIMIT - FETCH_WAIT);
            Reply::Checkup(Checkup { findings })
        }
        Task::Passkey { id, decision, assertion } => {
            jobs::decide(config, &id, decision, |job| assertion.verify(&config.approvers, &job.challenge(decision)))?;
            Reply::Job(follow(config, &id, Duration::ZERO, Job::is_open)?.into())
        }
    })
}

fn catalogue(config: &Config) -> Catalogue {
    let projects = config.projects.iter().map(|(name, project)| ProjectEntry {
        name: name.to_string(),
        actions: project.offered_names(),
        refs: project.refs.clone(),
        approval: project.approval,
        has_health_check: project.health.is_some(),
    });
    let actions = config.actions.iter().map(|(name, action)| action_entry(name, action));
    Catalogue {
        protocol: PROTOCOL,
        host: host_name(),
        projects: projects.collect(),
        actions: actions.collect(),
        passkeys: approval::passkeys(config),
    }
}

fn action_entry(name: &str, action: &Action) -> ActionEntry {
    let entry = |param: &Param| ParamEntry {
        description: param.description.clone(),
        one_of: param.one_of.clone(),
        min: param.min,
        max: param.max,
        pattern: param.pattern.clone(),
        default: param.default.as_ref().map(|default| serde_json::json!(default)),
    };
    ActionEntry {
        name: name.into(),
        description: action.description.clone(),
        read_only: action.read_only,
        approval: action.approval,
        params: action.params.iter().map(|(name, param)| (name.to_string(), entry(param))).collect(),
    }
}

/// The status of every project, asked in parallel.
fn overview(config: &Config) -> Overview {
    let brief = |name: &str| match status(config, name, false) {
        Ok(status) => ProjectOverview::Status(status),
        Err(error) => ProjectOverview::Failed { project: name.into(), error: format!("{error:#}") },
    };
    let projects = std::thread::scope(|threads| {
        let asked: Vec<_> = config.projects.keys().map(|name| threads.spawn(|| brief(name))).collect();
        asked.into_iter().filter_map(|thread| thread.join().ok()).collect()
    });
    let mut recent_actions = Vec::new();
    for name in config.actions.keys() {
        match Ledger::read(config, name) {
            Ok(ledger) => recent_actions.extend(recent(&ledger, 1)),
            Err(error) => tracing::warn!("the overview leaves out the jobs of {}: {error:#}", name.as_str()),
        }
    }
    Overview { host: host_name(), projects, recent_actions }
}

fn status(config: &Config, name: &str, in_full: bool) -> anyhow::Result<ProjectStatus> {
    let project = config.project(name).context("there is no such project")?;
    let ledger = Ledger::read(config, name)?;
    let has_command = Step::Status.plan(config, name, "".as_ref()).is_some();
    let state = has_command.then(|| {
        let (ending, printed) = helper::capture(config, name, &Step::Status, if in_full { 8000 } else { 300 });
        // A non-zero exit is how a status command says "not running". Its words are the better answer.
        match (printed.trim(), ending.failure()) {
            ("", Some(how)) => format!("the status command {how}"),
            (text, _) => text.to_owned(),
        }
    });
    Ok(ProjectStatus {
        project: name.into(),
        state,
        recent: recent(&ledger, if in_full { 10 } else { 1 }),
        live_subject: ledger.live.as_ref().and_then(|live| subject(config, name, &ledger, live)),
        live_revision: ledger.live,
        actions: project.offered_names(),
        refs: project.refs.clone(),
        approval: project.approval,
    })
}

/// The newest `count` jobs, and any older one that is still open.
fn recent(ledger: &Ledger, count: usize) -> Vec<JobSummary> {
    let jobs = ledger.recent().into_iter().enumerate();
    jobs.filter(|(index, job)| *index < count || job.is_open()).map(|(_, job)| summary(job)).collect()
}

/// The first line of a revision's commit message.
fn subject(config: &Config, name: &str, ledger: &Ledger, revision: &str) -> Option<String> {
    let mut jobs = ledger.jobs.iter().filter(|job| job.revision.as_deref() == Some(revision));
    let from_git = || Some(Repository::open(config, name, FETCH_WAIT).ok()?.commit(revision)?.subject);
    jobs.find_map(|job| job.subject.clone()).or_else(from_git)
}

fn submit(config: &Config, target: &str, change: Change, wait: Duration) -> Result<JobReport, Error> {
    let began = Instant::now();
    let Submitted { id, is_earlier } = jobs::submit(config, target, change)?;
    let FoundJob { locked, job, .. } = await_job(config, &id, wait.max(FETCH_WAIT), |job| job.fetch.is_some())?;
    if job.is_refused {
        jobs::unlist(locked, &job.id)?;
        return refuse(job.message);
    }
    drop(locked);
    let repeated = is_earlier || job.id != id;
    let had_ended = !job.is_open();
    let mut report =
        follow(config, &job.id, wait.saturating_sub(began.elapsed()), |job| job.status == Status::Running)?;
    if repeated && had_ended && report.status == Status::Succeeded && report.revision.is_some() {
        report.message += " This request was taken as a repeat of that job, so nothing more was done.";
        if let (JobKind::Rollback, Some(live)) = (&report.action, &report.live_revision) {
            report.message += &format!(
                " To go further back, ask with from={live}, or again {REPEAT_SECONDS} s after that job ended."
            );
        }
    }
    Ok(JobReport { repeated, ..report })
}

fn inspect(config: &Config, target: String, step: &Step) -> Result<Inspection, Error> {
    let reads_file = matches!(step, Step::ReadFile { .. });
    // A page of a file comes as JSON, in which one byte can take six.
    let max_bytes = if reads_file { 7 * MAX_OUTPUT } else { MAX_OUTPUT };
    let (ending, printed) = helper::capture(config, &target, step, max_bytes);
    let output = match &ending {
        Ending::NotStarted(how) if reads_file => return refuse(format!("The read {how}.")),
        Ending::Succeeded if reads_file => serde_json::from_str::<Result<Output, String>>(&printed)?.or_else(refuse)?,
        _ => Output {
            error: ending.failure().map(|how| format!("The command {how}.")),
            output: Some(printed),
            ..Output::default()
        },
    };
    let subject = if config.project(&target).is_some() { Subject::Project(target) } else { Subject::Action(target) };
    Ok(Inspection { subject, output })
}

/// Returns as [`jobs::find`] does, once `waits_on` no longer holds for the job or `wait` has passed.
fn await_job<'a>(
    config: &Config,
    id: &'a str,
    wait: Duration,
    waits_on: impl Fn(&Job) -> bool,
) -> Result<FoundJob<'a>, Error> {
    let began = Instant::now();
    loop {
        let found = jobs::find(config, id)?;
        if !waits_on(&found.job) || began.elapsed() >= wait {
            return Ok(found);
        }
        drop(found);
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Waits as [`await_job`] does, and reports on the job.
fn follow(config: &Config, id: &str, wait: Duration, waits_on: impl Fn(&Job) -> bool) -> Result<JobReport, Error> {
    let FoundJob { target, locked, job } = await_job(config, id, wait, waits_on)?;
    let mut output = Tail::new(MAX_JOB_OUTPUT);
    output.push(&std::fs::read(locked.log(&job.id)).unwrap_or_default());
    let pending = job.status == Status::PendingApproval;
    Ok(JobReport {
        approval: pending.then(|| approval::challenges(config, &job)),
        repeated: job.id != id,
        expires: if pending { job.expires.map(timestamp) } else { None },
        job: job.id,
        status: job.status,
        revision: job.revision,
        live_revision: locked.ledger.live.clone(),
        action: job.action,
        git_ref: job.name,
        params: job.params,
        requested: timestamp(job.requested),
        finished: job.finished.map(timestamp),
        host: host_name(),
        project: config.project(target).map(|_| target.to_owned()),
        subject: job.subject,
        message: job.message,
        reason: job.reason,
        decided_by: job.decided_by,
        output: output.text(),
        notes: job.notes,
    })
}

fn summary(job: &Job) -> JobSummary {
    JobSummary {
        job: job.id.clone(),
        action: job.action.clone(),
        status: job.status,
        git_ref: job.name.clone(),
        revision: job.revision.clone(),
        params: job.params.clone(),
        requested: timestamp(job.requested),
        finished: job.finished.map(timestamp),
        subject: job.subject.clone(),
        decided_by: job.decided_by.clone(),
    }
}

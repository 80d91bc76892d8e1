//! Acts on a checked request, and makes the reply.

use std::time::{Duration, Instant};

use anyhow::Context;
use serde::Serialize;

use super::command::{Ending, Tail};
use super::config::{Action, Config, Param};
use super::error::{Error, refuse};
use super::ledger::{Job, LockedLedger};
use super::passkey::Decision;
use super::request::Request;
use super::step::Step;
use super::{helper, jobs};
use crate::base::encoding::base64url;
use crate::base::time::timestamp;
use crate::protocol::gate::{
    ActionEntry, Approval, Catalogue, Inspection, JobReport, JobSummary, Output, Overview, PROTOCOL, ParamEntry,
    Passkey, ProjectEntry, ProjectOverview, ProjectStatus, Status, Subject,
};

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
}

impl Reply {
    /// Whether what was asked for is done or under way.
    pub fn is_ok(&self) -> bool {
        match self {
            Self::Inspection(inspection) => inspection.output.error.is_none(),
            Self::Job(job) => matches!(job.status, Status::PendingApproval | Status::Running | Status::Succeeded),
            Self::Catalogue(_) | Self::Overview(_) | Self::Status(_) => true,
        }
    }

    /// What the log says of it.
    pub fn summary(&self) -> String {
        match self {
            Self::Inspection(inspection) => inspection.output.error.clone().unwrap_or_default(),
            Self::Job(job) => format!("{} {}", job.job, job.status),
            Self::Catalogue(_) | Self::Overview(_) | Self::Status(_) => String::new(),
        }
    }
}

pub fn handle(config: &Config, request: Request) -> Result<Reply, Error> {
    Ok(match request {
        Request::Catalogue => Reply::Catalogue(catalogue(config)),
        Request::Status { project: Some(name) } => Reply::Status(status(config, &name, true)?),
        Request::Status { project: None } => Reply::Overview(overview(config)),
        Request::Inspect { target, step } => Reply::Inspection(inspect(config, target, &step)?),
        Request::Change { target, change, wait } => {
            let (id, repeated) = jobs::submit(config, &target, change)?;
            let report = follow(config, &id, wait, |job| job.status == Status::Running)?;
            Reply::Job(JobReport { repeated, ..report }.into())
        }
        Request::Job { id, wait } => Reply::Job(follow(config, &id, wait, Job::is_open)?.into()),
        Request::Passkey { id, decision, assertion } => {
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
    });
    let actions = config.actions.iter().map(|(name, action)| action_entry(name, action));
    Catalogue { protocol: PROTOCOL, host: host(), projects: projects.collect(), actions: actions.collect() }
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
    let latest = |name: &str| LockedLedger::open(config, name).ok()?.ledger.jobs.last().map(summary);
    Overview { host: host(), projects, recent_actions: config.actions.keys().filter_map(|name| latest(name)).collect() }
}

fn status(config: &Config, name: &str, in_full: bool) -> anyhow::Result<ProjectStatus> {
    let project = config.project(name).context("there is no such project")?;
    let ledger = LockedLedger::open(config, name)?.ledger;
    let has_command = Step::Status.plan(config, name, "".as_ref()).is_some();
    let state = has_command.then(|| {
        let mut printed = Tail::new(if in_full { 8000 } else { 300 });
        let ending = helper::run(config, name, &Step::Status, None, &mut |bytes| printed.push(bytes));
        // A non-zero exit is how a status command says "not running". Its words are the better answer.
        match (printed.text().trim(), ending.failure()) {
            ("", Some(how)) => format!("the status command {how}"),
            (text, _) => text.to_owned(),
        }
    });
    Ok(ProjectStatus {
        project: name.into(),
        state,
        recent: ledger.jobs.iter().rev().take(if in_full { 10 } else { 1 }).map(summary).collect(),
        live_revision: ledger.live,
        actions: project.offered_names(),
        refs: project.refs.clone(),
        approval: project.approval,
    })
}

fn inspect(config: &Config, target: String, step: &Step) -> Result<Inspection, Error> {
    let reads_file = matches!(step, Step::ReadFile { .. });
    // A page of a file comes as JSON, in which one byte can take six.
    let mut printed = Tail::new(if reads_file { 7 * MAX_OUTPUT } else { MAX_OUTPUT });
    let ending = helper::run(config, &target, step, None, &mut |bytes| printed.push(bytes));
    let output = match &ending {
        Ending::NotStarted(reason) if reads_file => return refuse(reason),
        Ending::Succeeded if reads_file => serde_json::from_str(&printed.text())?,
        _ => Output {
            error: ending.failure().map(|how| format!("The command {how}.")),
            output: Some(printed.text()),
            ..Output::default()
        },
    };
    let subject = if config.project(&target).is_some() { Subject::Project(target) } else { Subject::Action(target) };
    Ok(Inspection { subject, output })
}

/// Returns the job's state, once `waits_on` no longer holds for it or `wait` has passed.
fn follow(config: &Config, id: &str, wait: Duration, waits_on: fn(&Job) -> bool) -> Result<JobReport, Error> {
    let began = Instant::now();
    let (target, locked, job) = loop {
        let (target, locked, job) = jobs::find(config, id)?;
        if !waits_on(&job) || began.elapsed() >= wait {
            break (target, locked, job);
        }
        drop(locked);
        std::thread::sleep(Duration::from_millis(50));
    };
    let mut output = Tail::new(MAX_JOB_OUTPUT);
    output.push(&std::fs::read(locked.log(id)).unwrap_or_default());
    let pending = job.status == Status::PendingApproval;
    Ok(JobReport {
        approval: pending.then(|| approval(config, &job)),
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
        host: host(),
        project: config.project(target).map(|_| target.to_owned()),
        subject: job.subject,
        message: job.message,
        decided_by: job.decided_by,
        output: output.text(),
        repeated: false,
    })
}

fn approval(config: &Config, job: &Job) -> Approval {
    let passkeys = config
        .approvers
        .iter()
        .map(|approver| Passkey { origin: approver.origin.clone(), credential: base64url(&approver.credential) });
    Approval {
        approve: job.challenge(Decision::Approve),
        deny: job.challenge(Decision::Deny),
        passkeys: passkeys.collect(),
    }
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
    }
}

fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

//! What the owner's buttons do. Each action is safe to repeat, and returns a message that says what it did.

use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use futures_util::future::join_all;

use super::events::{Action, ActionReport, ActionResult, OwnerAction};
use super::layout::problem;
use super::session::OwnerForm;
use super::state::Console;
use super::stops;
use super::widgets::count;
use crate::base::text::one_line;
use crate::base::time::now;
use crate::protocol::error::{Error, Kind};
use crate::protocol::gate::request::Cancel;
use crate::protocol::gate::{JobReport, Request};
use crate::protocol::names::SandboxName;
use crate::protocol::runner::{Describe, SandboxRef, Stop, StopAll};
use crate::protocol::worker::{ControlJob, PeekJob, Reason};
use crate::server::audit::OWNER;
use crate::server::audit::job_facts::JobStatus;
use crate::server::audit::jobs::Job;
use crate::server::http::forms::Params;
use crate::server::http::page::Problem;
use crate::server::limits::deadline::Deadline;
use crate::server::links::table;
use crate::server::names::JobName;
use crate::server::oauth::client::Client;
use crate::server::oauth::rights;
use crate::server::oauth::scope::Scopes;
use crate::server::production::job_watch;
use crate::server::sandboxes::deletion;
use crate::server::store;
use crate::server::workspaces::jobs::live_jobs;

/// What a client has under way.
pub struct Work {
    /// The client's jobs in workspaces, each with its row in the job table. A session has the row of its first cell.
    pub jobs: Vec<(JobName, Job)>,
    /// The client's production jobs that wait for approval.
    pub waiting: Vec<Job>,
    /// The client's production jobs that have begun, and so cannot be stopped.
    pub begun: Vec<Job>,
    /// Every workspace has answered, so no job is missing from `jobs`.
    pub is_complete: bool,
}

impl Action {
    /// The page to return to afterwards.
    pub fn page(self, id: &str) -> String {
        match (self, JobName::parse(id)) {
            (Self::StopJob, Ok(job)) => format!("/admin/jobs/{job}"),
            (Self::Pause | Self::Resume | Self::StopJob, _) => "/admin".into(),
            (Self::StopSandbox | Self::DeleteSandbox, _) => "/admin/sandboxes".into(),
            (Self::EndLink, _) => "/admin/links".into(),
            (Self::Narrow | Self::Revoke | Self::RemoveClient, _) => "/admin/clients".into(),
        }
    }
}

pub async fn act(Path(name): Path<String>, OwnerForm(owner, form): OwnerForm) -> Response {
    let Ok(action) = name.parse::<Action>() else {
        return problem(&owner, Error::invalid("There is no such action.").into());
    };
    // In a task of its own, it is completed even if the browser leaves.
    let acted = tokio::spawn(async move {
        let console = &owner.console;
        let id = form.first("id");
        let scopes = (action == Action::Narrow).then(|| rights::ticked(&form).to_string());
        let event = OwnerAction { action, id: Some(one_line(id, 200)), scopes, report: ActionReport::default() };
        // A trail that cannot be written must not keep the owner from stopping the agent.
        let audit = &console.services.audit;
        let begun = audit.begin(OWNER, &event).await;
        let done = carry_out(console, action, &form).await;
        let report = match &done {
            Ok(said) => ActionReport { said: Some(said.clone()), error: None },
            Err(Problem(_, error)) => ActionReport { said: None, error: Some(error.clone()) },
        };
        audit.complete(OWNER, begun, |console| ActionResult { console, report }, None).await;
        match done {
            Ok(said) => {
                owner.set_message(said);
                Redirect::to(&action.page(id)).into_response()
            }
            Err(failure) => problem(&owner, failure),
        }
    });
    acted.await.unwrap_or_else(|panic| Problem::from(anyhow::Error::from(panic)).into_response())
}

async fn carry_out(console: &Console, action: Action, form: &Params) -> Result<String, Problem> {
    let services = &console.services;
    let deadline = Deadline::usual();
    let id = form.first("id").to_owned();
    Ok(match action {
        Action::Pause => {
            pause(console, deadline).await?;
            "You paused agent access. All jobs and sandboxes were stopped. A deploy under way runs on.".into()
        }
        Action::Resume => {
            stops::settle(&services.store, &services.audit).await?;
            services.store.write(|db| store::set(db, store::PAUSED, "no")).await?;
            "Agent access is on again.".into()
        }
        Action::StopJob if stop_job(console, &JobName::parse(&id)?).await? => "The job was stopped.".into(),
        Action::StopJob => "The job had ended already.".into(),
        Action::StopSandbox => {
            let stop = Stop { sandbox: SandboxRef::Name(SandboxName::parse(&id)?), reason: Reason::Owner };
            console.workspaces.runner.ask(&stop, deadline).await?;
            format!("The sandbox {id} is stopped. Its files are kept.")
        }
        Action::DeleteSandbox => delete_sandbox(console, SandboxName::parse(&id)?, form.first("sandbox")).await?,
        Action::EndLink => {
            let Some(listed) = services.store.read(|db| table::find_by_name(db, &id, now()))? else {
                return Ok("The link had ended already.".into());
            };
            stops::order(&services.store, store::Stop::Link(listed.id.clone())).await?;
            listed.revoked()
        }
        Action::Narrow => {
            let ((client, held), kept) = (find_client(console, &id)?, rights::ticked(form));
            services.store.write(move |db| Client::narrow(db, &id, kept)).await?;
            match held.narrowed(kept) {
                left if left.is_empty() => format!("“{}” has no access now.", client.name),
                left => format!("“{}” may now: {}.", client.name, left.titles()),
            }
        }
        Action::Revoke => revoke(console, id, !form.first("end").is_empty()).await?,
        Action::RemoveClient => {
            let (client, _) = find_client(console, &id)?;
            if !services.store.write(move |db| Client::remove(db, &id, now())).await? {
                return Err(Error::invalid("This client has access. Revoke it first.").into());
            }
            format!("“{}” was removed.", client.name)
        }
    })
}

async fn pause(console: &Console, deadline: Deadline) -> Result<(), Problem> {
    // The jobs are ended whatever becomes of the switch.
    let switched = stops::order(&console.services.store, store::Stop::Pause).await;
    let stopped = console.workspaces.runner.ask(&StopAll, deadline).await;
    switched?;
    Ok(stopped.map_err(|error| error.prefix("Access is paused, but jobs may still run."))?)
}

/// Kills a job. Returns false if it had ended already.
async fn stop_job(console: &Console, job: &JobName) -> Result<bool, Error> {
    let runner = &console.workspaces.runner;
    let deadline = Deadline::usual();
    if !runner.work(&job.workspace, &PeekJob { job: job.id, cursor: None }, deadline).await?.report.is_alive() {
        return Ok(false);
    }
    let kill = ControlJob { job: job.id, input: None, eof: false, signal: Some("KILL".into()), reason: Reason::Owner };
    if runner.work(&job.workspace, &kill, deadline).await?.is_alive() {
        return Err(Error::unavailable(
            "The job was killed, but some of its processes are still there. Stop its sandbox, or pause.",
        ));
    }
    Ok(true)
}

/// `shown` is the id of the sandbox that the owner was asked about.
async fn delete_sandbox(console: &Console, name: SandboxName, shown: &str) -> Result<String, Error> {
    let deleted = async {
        let info = console.workspaces.runner.ask(&Describe(name.clone()), Deadline::usual()).await?;
        if !shown.is_empty() && info.id.to_string() != shown {
            return Err(Error::invalid(format!("{name} is another sandbox by now, so nothing was deleted.")));
        }
        deletion::delete(&console.sandboxes, &info, Reason::Owner, Deadline::usual()).await
    };
    match deleted.await {
        Ok(()) => Ok(format!("The sandbox {name} was deleted.")),
        Err(error) if error.kind == Kind::NotFound => Ok(format!("The sandbox {name} had been deleted already.")),
        Err(error) => Err(error),
    }
}

async fn revoke(console: &Console, id: String, ends_work: bool) -> Result<String, Problem> {
    let (services, (client, _)) = (&console.services, find_client(console, &id)?);
    stops::order(&services.store, store::Stop::client(&id)).await?;
    let mut said = format!("“{}” was revoked.", client.name);
    let Work { jobs, waiting, begun, is_complete } = work_of(console, &client.id).await?;
    let job_count = count(jobs.len(), "job", "jobs");
    let request_count = count(waiting.len(), "request", "requests");
    if jobs.is_empty() && waiting.is_empty() {
        if is_complete && begun.is_empty() {
            said += " It has nothing under way.";
        }
    } else if ends_work {
        let stopped = join_all(jobs.iter().map(|(name, _)| stop_job(console, name))).await;
        let withdrawn = join_all(waiting.iter().map(|job| withdraw(console, job))).await;
        let mut errors =
            stopped.into_iter().filter_map(Result::err).chain(withdrawn.into_iter().filter_map(Result::err));
        said += &match errors.next() {
            None => format!(" Stopped: {job_count}. Withdrawn: {request_count}."),
            Some(error) => format!(" Not all of its work was ended, so see the overview. {error}"),
        };
    } else {
        said += &format!(" Still running: {job_count}. Still waiting for approval: {request_count}.");
    }
    if !begun.is_empty() {
        said += &format!(" Under way on production, where it runs to its end: {}.", count(begun.len(), "job", "jobs"));
    }
    if !is_complete {
        said += " A workspace did not answer, so it may have more jobs.";
    }
    Ok(said)
}

async fn withdraw(console: &Console, job: &Job) -> Result<(), Error> {
    let Some(gateway) = job.gateway.as_ref().and_then(|name| console.production.gateways.get(name)) else {
        return Ok(());
    };
    let report: JobReport =
        gateway.send(&Request::Cancel(Cancel { job: job.name.clone() }), Deadline::usual()).await?.parse()?;
    job_watch::seen(&console.services, gateway, &report).await;
    Ok(())
}

/// Returns the client, and the scopes that it holds now.
pub fn find_client(console: &Console, id: &str) -> Result<(Client, Scopes), Problem> {
    let store = &console.services.store;
    let client = store.read(|db| Client::find(db, id))?;
    let client = client.ok_or_else(|| Problem(StatusCode::NOT_FOUND, "There is no such client.".into()))?;
    Ok((client, store.read(|db| Client::scopes(db, id, now()))?))
}

pub async fn work_of(console: &Console, client: &str) -> anyhow::Result<Work> {
    let table = &console.services.jobs;
    let alive = live_jobs(&console.workspaces.runner, Deadline::usual()).await;
    let is_complete = alive.as_ref().is_ok_and(|all| all.silent.is_empty());
    let mut jobs = Vec::new();
    for (name, job) in alive.unwrap_or_default().jobs.into_iter().filter(|(_, job)| job.is_alive()) {
        let started = table.find(&name.workspace.job(job.first_cell.unwrap_or(name.id)).to_string())?;
        jobs.extend(started.filter(|started| started.client == client).map(|started| (name, started)));
    }
    let on_production = table.open_stored()?.into_iter().filter(|job| job.client == client && job.gateway.is_some());
    let (waiting, begun) = on_production.partition(|job| job.status == JobStatus::PendingApproval);
    Ok(Work { jobs, waiting, begun, is_complete })
}

//! The overview, and the switches on it.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{Redirect, Response};
use futures_util::future::join_all;
use maud::{Markup, html};
use serde_json::json;

use super::layout::frame;
use super::session::{Owner, OwnerForm};
use crate::base::json::unquoted;
use crate::base::text::one_line;
use crate::base::time::{now, timestamp};
use crate::protocol::error::Error;
use crate::protocol::gate::{JobSummary, Overview, ProjectOverview, Status, is_job_id};
use crate::protocol::names::SandboxName;
use crate::protocol::runner::{self, List, SandboxRef, Stop, StopAll};
use crate::protocol::worker::{ControlJob, Reason};
use crate::server::deadline::Deadline;
use crate::server::gate_client::{Gateway, Request};
use crate::server::http::page::Problem;
use crate::server::http::state::Shared;
use crate::server::oauth::client::Client;
use crate::server::runner_client::all_jobs;
use crate::server::services::Services;
use crate::server::store;
use crate::server::workspace::JobName;

/// The page, and with it the pause switch, does not wait longer for any of its parts.
const PATIENCE: Duration = Duration::from_secs(3);

pub async fn overview(State(server): Shared, owner: Owner) -> Result<Response, Problem> {
    let services = &server.services;
    let clients = services.store.read(|db| Client::authorized(db, now())).map_err(anyhow::Error::from)?;
    let deadline = Deadline::after(PATIENCE);
    let (jobs, sandboxes, gateways) = tokio::join!(
        all_jobs(&services.runner, true, deadline),
        services.runner.ask(&List, deadline),
        join_all(services.gateways.values().map(|gateway| overview_of(gateway, deadline)))
    );
    let silent = jobs.as_ref().map(|all| all.silent.clone()).unwrap_or_default();
    let jobs = jobs.map(|all| all.jobs.into_iter().filter(|(_, job)| job.is_alive()).collect());
    let sandboxes =
        sandboxes.map(|all| all.into_iter().filter(|info| !info.is_throwaway() || info.is_running()).collect());
    let mut pending = Vec::new();
    for (gateway, overview) in &gateways {
        let latest = overview.iter().flat_map(latest_jobs);
        pending.extend(
            latest.filter(|job| job.status == Status::PendingApproval && is_job_id(&job.job)).map(|job| (gateway, job)),
        );
    }
    let button = |action: &str, id: &str, label: &str| {
        html! {
            form method="post" action={ "/admin/do/" (action) } {
                (owner.token_field())
                button.danger name="id" value=(id) { (label) }
            }
        }
    };

    let content = html! {
        .row {
            @if services.store.is_paused() {
                .problem { strong { "Agent access is paused." } " Every tool call and shared link is refused." }
                (button("resume", "", "Resume"))
            } @else {
                div {
                    strong { "Agent access is on." }
                    small { "Pausing refuses every call, and ends all jobs and sandboxes. A deploy under way runs on." }
                }
                (button("pause", "", "Pause"))
            }
        }
        (section("Waiting for approval", Ok(pending), |(gateway, job)| html! {
            div {
                a href={ "/admin/approve/" (gateway) "/" (job.job) } { (job.job) }
                small { (one_line(&job.action.to_string(), 40)) " on " (gateway) }
            }
        }))
        (section("Running jobs", jobs, |(name, job)| html! {
            div {
                code { (one_line(&job.command, 200)) }
                small { (name) " · since " (timestamp(job.started_ms / 1000)) }
            }
            (button("stop-job", &name.to_string(), "Stop"))
        }))
        @for workspace in silent { p.problem { "The jobs of " (workspace) " are not shown: it did not answer." } }
        (section("Sandboxes", sandboxes, |info| html! {
            div {
                strong { (info.name) }
                small {
                    @if let Some(spec) = &info.spec { (spec.size) " · network " (unquoted(spec.network)) " · " }
                    @match &info.state {
                        runner::State::Running { usage, .. } => {
                            (info.running_jobs) " running"
                            @if let Some(bytes) = usage.memory_bytes { " · " (bytes >> 20) " MiB" }
                        }
                        runner::State::Broken { problem } => { "broken: " (problem) }
                        state => (state.name()),
                    }
                }
            }
            @if info.is_running() { (button("stop-sandbox", info.name.as_str(), "Stop")) }
        }))
        (section("Clients", Ok(clients), |(client, scopes)| html! {
            div {
                strong { bdi { (client.name) } } " " code { @if scopes.is_empty() { "no access" } @else { (scopes) } }
                small {
                    a href={ "/admin/audit?" (super::audit::query(&client.id)) } { (client.id) }
                    " · " (client.kind) " · " (timestamp(client.authorized.unwrap_or_default()))
                }
            }
            @if !scopes.is_empty() { (button("revoke", &client.id, "Revoke")) }
        }))
        (section("Gateways", Ok(gateways.iter().collect()), |(name, status)| html! {
            div {
                strong { (name) }
                @match status {
                    Ok(status) => small { "Reachable: " (one_line(&status.host, 80)) },
                    Err(cause) => p.problem { (cause) },
                }
            }
        }))
    };
    Ok(frame(&owner, StatusCode::OK, "Overview", content))
}

pub async fn act(
    State(server): Shared,
    Path(action): Path<String>,
    OwnerForm(_, form): OwnerForm,
) -> Result<Redirect, Problem> {
    let services = &server.services;
    let id = form.first("id").to_owned();
    services.audit.note("owner", "console", json!({ "action": one_line(&action, 20), "id": one_line(&id, 200) })).await;
    let deadline = Deadline::usual();
    match action.as_str() {
        "pause" => pause(services, deadline).await?,
        "resume" => services.store.write(|db| store::set(db, store::PAUSED, "no")).await?,
        "revoke" => services.store.write(move |db| Client::revoke(db, &id).map(drop)).await?,
        "stop-job" => {
            let JobName { workspace, id } = JobName::parse(&id)?;
            let kill =
                ControlJob { job: id, input: None, eof: false, signal: Some("KILL".into()), reason: Reason::Owner };
            services.runner.work(&workspace, &kill, deadline).await?;
        }
        "stop-sandbox" => {
            let stop = Stop { sandbox: SandboxRef::Name(SandboxName::parse(&id)?), reason: Reason::Owner };
            services.runner.ask(&stop, deadline).await?;
        }
        _ => return Err(Error::invalid("There is no such action.").into()),
    }
    Ok(Redirect::to("/admin"))
}

async fn pause(services: &Services, deadline: Deadline) -> Result<(), Problem> {
    services.store.write(|db| store::set(db, store::PAUSED, "yes")).await?;
    let first = services.runner.ask(&StopAll, deadline).await;
    // Once more, for a call that was admitted just before the switch.
    tokio::time::sleep(Duration::from_millis(100)).await;
    let second = services.runner.ask(&StopAll, deadline).await;
    Ok(first.and(second).map_err(|error| error.prefix("Access is paused, but jobs may still run."))?)
}

async fn overview_of(gateway: &Gateway, deadline: Deadline) -> (&str, Result<Overview, Error>) {
    let answer = gateway.send(&Request::Status { project: None }, deadline).await;
    (&gateway.name, answer.and_then(|answer| answer.parse()))
}

fn latest_jobs(overview: &Overview) -> impl Iterator<Item = &JobSummary> {
    let of_projects = overview.projects.iter().flat_map(|project| match project {
        ProjectOverview::Status(status) => status.recent.as_slice(),
        ProjectOverview::Failed { .. } => &[],
    });
    of_projects.chain(&overview.recent_actions)
}

fn section<T>(title: &str, items: Result<Vec<T>, Error>, row: impl Fn(T) -> Markup) -> Markup {
    html! {
        section aria-label=(title) {
            h2 { (title) }
            @match items {
                Ok(items) if items.is_empty() => p.quiet { "None." },
                Ok(items) => @for item in items { .row { (row(item)) } },
                Err(cause) => p.problem { (cause) },
            }
        }
    }
}

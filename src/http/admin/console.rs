//! The overview, and the switches on it.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{Redirect, Response};
use futures_util::future::join_all;
use maud::{Markup, html};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::frame;
use super::session::{Owner, OwnerForm};
use crate::app::App;
use crate::common::{is_name, now, one_line, timestamp};
use crate::gate::request::is_job_id;
use crate::gateway::{Gateway, PENDING};
use crate::http::Shared;
use crate::http::page::Problem;
use crate::json::{text, unquoted};
use crate::oauth::client::Client;
use crate::store;
use crate::wire::runner::INSTALLER;
use crate::wire::work::{ControlJob, JobReport, Work};
use crate::workspace::Place;

/// The page, and with it the pause switch, does not wait longer for any of its parts.
const PATIENCE: Duration = Duration::from_secs(3);

pub async fn overview(State(server): Shared, owner: Owner) -> Result<Response, Problem> {
    let app = &server.app;
    let clients = app.store.read(|db| Client::authorized(db, now())).map_err(anyhow::Error::from)?;
    let (jobs, sandboxes, gateways) = tokio::join!(
        soon(app.workspaces.jobs(true)),
        soon(app.workspaces.sandboxes()),
        join_all(app.gateways.values().map(|gateway| status(gateway)))
    );
    let jobs = jobs.map(|jobs| jobs.into_iter().filter(|(_, job)| job.is_alive()).collect::<Vec<_>>());
    let sandboxes = sandboxes.map(|all| {
        all.into_iter().filter(|info| !info.spec.throwaway || info.uptime_seconds.is_some()).collect::<Vec<_>>()
    });
    let pending: Vec<(&str, &Value)> = gateways
        .iter()
        .flat_map(|(name, status)| status.iter().flat_map(latest_jobs).map(|job| (*name, job)))
        .collect();
    let pending = pending
        .into_iter()
        .filter(|(_, job)| text(job, "/status") == PENDING && is_job_id(text(job, "/job")))
        .collect();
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
            @if app.is_paused() {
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
                a href={ "/admin/approve/" (gateway) "/" (text(job, "/job")) } { (text(job, "/job")) }
                small { (one_line(text(job, "/action"), 40)) " on " (gateway) }
            }
        }))
        (section("Running jobs", jobs, |(name, job)| html! {
            div {
                code { (one_line(&job.command, 200)) }
                small { (name) " · since " (timestamp(job.started_ms / 1000)) }
            }
            (button("stop-job", &name, "Stop"))
        }))
        (section("Sandboxes", sandboxes, |info| html! {
            div {
                strong { (info.name) }
                small {
                    (info.spec.size) " · network " (unquoted(info.spec.network)) " · "
                    @if info.uptime_seconds.is_some() { (info.running_jobs) " running" } @else { "stopped" }
                    @if let Some(bytes) = info.memory_bytes { " · " (bytes >> 20) " MiB" }
                }
            }
            @if info.uptime_seconds.is_some() { (button("stop-sandbox", &info.name, "Stop")) }
        }))
        (section("Clients", Ok(clients), |(client, scopes)| html! {
            div {
                strong { bdi { (client.name) } } " " code { @if scopes.is_empty() { "no access" } @else { (scopes) } }
                small {
                    a href={ "/admin/audit?" (super::trail::query(&client.id)) } { (client.id) }
                    " · " (client.kind) " · " (timestamp(client.authorized.unwrap_or_default()))
                }
            }
            @if !scopes.is_empty() { (button("revoke", &client.id, "Revoke")) }
        }))
        (section("Gateways", Ok(gateways.iter().collect()), |(name, status)| html! {
            div {
                strong { (name) }
                @match status {
                    Ok(status) => small { "Reachable: " (one_line(text(status, "/host"), 80)) },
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
    let app = &server.app;
    let id = form.first("id").to_owned();
    app.audit.note("owner", "console", json!({ "action": one_line(&action, 20), "id": one_line(&id, 200) })).await;
    let done = match (action.as_str(), Place::of_job(&id)) {
        ("pause" | "resume", _) => {
            let paused = action == "pause";
            app.store.write(move |db| store::set(db, store::PAUSED, if paused { "yes" } else { "no" })).await?;
            // Twice, for the call that was admitted just before the switch.
            if paused { end_everything(app).await.and(end_everything(app).await) } else { Ok(()) }
        }
        ("revoke", _) => Ok(app.store.write(move |db| Client::revoke(db, &id).map(drop)).await?),
        ("stop-job", Some((place, job))) => {
            let kill = Work::ControlJob(ControlJob { job, input: None, eof: false, signal: Some("KILL".into()) });
            app.workspaces.work::<JobReport>(&place, &kill).await.map(drop)
        }
        ("stop-sandbox", _) if is_name(&id, 64) => app.workspaces.stop(&id).await,
        _ => Err("There is no such action.".into()),
    };
    done.map(|()| Redirect::to("/admin")).map_err(|reason| Problem(StatusCode::BAD_REQUEST, reason))
}

async fn end_everything(app: &App) -> Result<(), String> {
    let names = app.workspaces.sandboxes().await?.into_iter().map(|info| info.name).chain([INSTALLER.into()]);
    let stops = join_all(names.map(async |name| app.workspaces.stop(&name).await));
    let (_, killed) = tokio::join!(stops, app.workspaces.work::<usize>(&Place::Host, &Work::KillAll));
    tokio::time::sleep(Duration::from_millis(100)).await;
    killed.map(drop).map_err(|cause| format!("Access is paused, but the host's jobs may still run. {cause}"))
}

async fn soon<T>(work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    timeout(PATIENCE, work).await.unwrap_or_else(|_| Err("No answer in 3 s.".into()))
}

async fn status(gateway: &Gateway) -> (&str, Result<Value, String>) {
    let answer = soon(gateway.request("status", &[])).await;
    (
        &gateway.name,
        answer.and_then(|answer| {
            if answer.failed { Err(one_line(answer.text("error"), 300)) } else { Ok(answer.object.into()) }
        }),
    )
}

fn latest_jobs(status: &Value) -> impl Iterator<Item = &Value> {
    let each = |name| status.get(name).and_then(Value::as_array).into_iter().flatten();
    each("projects").filter_map(|project| project.pointer("/recent/0")).chain(each("recent_actions"))
}

fn section<T>(title: &str, items: Result<Vec<T>, String>, row: impl Fn(T) -> Markup) -> Markup {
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

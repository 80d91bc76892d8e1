//! Enrolling a passkey, and approving a job with one. The server only carries the signature: the gate checks it.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, PreEscaped, html};
use serde_json::json;

use super::diff;
use super::layout::frame;
use super::session::{Owner, OwnerForm};
use crate::base::text::one_line;
use crate::protocol::error::{Error, Kind};
use crate::protocol::gate::{Approval, Diff, JobReport, Status, is_job_id};
use crate::server::deadline::Deadline;
use crate::server::gate_client::{Gateway, Request};
use crate::server::http::page::{PASSKEY_SCRIPT, Problem};
use crate::server::http::state::{Server, Shared};

const ASSERTION: [&str; 5] = ["decision", "credential", "authenticator_data", "client_data", "signature"];

pub async fn enrol(State(server): Shared, owner: Owner) -> Response {
    let content = html! {
        p {
            "A project with " code { "approval = true" } " changes only when you approve with a passkey. "
            "Production checks the signature itself, so it needs the passkey's public half."
        }
        @if server.public.url.domain().is_none() {
            p.notice {
                "Browsers make passkeys only for a host name. Set public_url to one, such as http://localhost:8750."
            }
        }
        .buttons { button.primary #enrol type="button" { "Create a passkey" } }
        #enrolled hidden {
            p { "Add this line to " code { "approvers" } " in the gate's configuration on production:" }
            pre #line {}
            p.quiet { "This server keeps no copy, and the passkey does nothing until production lists it." }
        }
        (script())
    };
    frame(&owner, StatusCode::OK, "Passkeys", content)
}

pub async fn show(
    State(server): Shared,
    Path((gateway, job)): Path<(String, String)>,
    owner: Owner,
) -> Result<Response, Problem> {
    page(&server, find(&server, &gateway, &job)?, &job, &owner, None).await
}

pub async fn decide(
    State(server): Shared,
    Path((gateway, job)): Path<(String, String)>,
    OwnerForm(owner, form): OwnerForm,
) -> Result<Response, Problem> {
    let gateway = find(&server, &gateway, &job)?;
    let value = |name| form.first(name).to_owned();
    let assertion = ASSERTION.into_iter().map(|name| (name.to_owned(), value(name))).collect();
    let detail = json!({ "gateway": gateway.name, "job": job, "decision": one_line(&value("decision"), 20) });
    server.services.audit.record("owner", "approval", detail).await?;
    let answer = gateway
        .send(&Request::Passkey { job: job.clone(), assertion }, Deadline::usual())
        .await
        .map_err(bad_gateway)?;
    let Err(Error { message: reason, .. }) = answer.parse::<JobReport>() else {
        return Ok(Redirect::to(&format!("/admin/approve/{}/{job}", gateway.name)).into_response());
    };
    server.services.audit.refusal("owner", json!({ "gateway": gateway.name, "job": job, "reason": reason })).await;
    page(&server, gateway, &job, &owner, Some(&reason)).await
}

fn find<'a>(server: &'a Server, gateway: &str, job: &str) -> Result<&'a Gateway, Problem> {
    match server.services.gateways.get(gateway) {
        Some(gateway) if is_job_id(job) => Ok(gateway),
        _ => Err(Problem(StatusCode::NOT_FOUND, "There is no such gateway or job.".into())),
    }
}

/// Every fact comes from production now, and none from the link.
async fn page(
    server: &Server,
    gateway: &Gateway,
    job: &str,
    owner: &Owner,
    refusal: Option<&str>,
) -> Result<Response, Problem> {
    let answer = gateway.follow(job, Duration::ZERO, Deadline::usual()).await.map_err(bad_gateway)?;
    let report: JobReport = answer.parse().map_err(|error| match error.kind {
        Kind::Invalid => Problem(StatusCode::NOT_FOUND, error.message),
        _ => bad_gateway(error),
    })?;
    let pending = report.status == Status::PendingApproval;
    let diff = if pending && report.revision.is_some() { Some(diff_of(gateway, &report).await) } else { None };
    let line = |text: &str| one_line(text, 500);
    let action = Some(report.action.to_string());
    let content = html! {
        dl {
            dt { "Host" } dd { strong { (gateway.name) } " (" (line(&report.host)) ")" }
            @for (label, text) in [("Project", &report.project), ("Action", &action), ("Ref", &report.git_ref)] {
                @if let Some(text) = text { dt { (label) } dd { strong { (line(text)) } } }
            }
            @for (name, value) in &report.params {
                dt { (one_line(name, 40)) } dd { code { (one_line(value, 2000)) } }
            }
            @if let Some(revision) = &report.revision {
                dt { "Commit" }
                dd { code { (line(revision)) } small { bdi { (line(report.subject.as_deref().unwrap_or_default())) } } }
            }
            @if report.project.is_some() {
                dt { "Live now" }
                dd { @if let Some(live) = &report.live_revision { code { (line(live)) } } @else { "Not known" } }
            }
            dt { "Status" } dd #status { (report.status.to_string().replace('_', " ")) }
            @if let Some(expires) = &report.expires { dt { "Expires" } dd { (line(expires)) } }
        }
        @if let Some(refusal) = refusal { p.problem role="alert" { "Production refused: " (refusal) } }
        @for note in &report.notes { p.notice { (line(note)) } }
        @match &diff {
            Some(Ok(diff)) => { (diff::warnings(diff)) (diff::render(diff)) }
            Some(Err(reason)) => p.problem { "What this would change is NOT shown. " (reason) },
            None => {}
        }
        @if let Some(approval) = &report.approval {
            (buttons(server, approval, job, owner))
        } @else {
            p { (line(&report.message)) " " a href="" { "Refresh" } }
            @if !report.output.is_empty() { pre { (report.output) } }
        }
    };
    let status = if refusal.is_some() { StatusCode::FORBIDDEN } else { StatusCode::OK };
    Ok(frame(owner, status, if pending { "Approve this change?" } else { "Production job" }, content))
}

/// An error says why there is none.
async fn diff_of(gateway: &Gateway, report: &JobReport) -> Result<Diff, String> {
    if report.approval.as_ref().is_some_and(|approval| approval.command.is_none()) {
        return Err("The gate on production is too old to give a diff. Upgrade it.".into());
    }
    let answer = gateway.send(&Request::Diff { job: report.job.clone() }, Deadline::usual()).await;
    let diff: Diff = answer.and_then(|answer| answer.parse()).map_err(|error| error.message)?;
    if Some(&diff.revision) == report.revision.as_ref() {
        Ok(diff)
    } else {
        Err("Production sent another commit's.".into())
    }
}

fn bad_gateway(error: Error) -> Problem {
    Problem(StatusCode::BAD_GATEWAY, error.message)
}

fn buttons(server: &Server, approval: &Approval, job: &str, owner: &Owner) -> Markup {
    let usable = approval.passkeys.iter().filter(|passkey| passkey.origin == server.public.origin);
    let credentials: Vec<&str> = usable.map(|passkey| passkey.credential.as_str()).collect();
    let command =
        one_line(approval.command.as_deref().unwrap_or("mcp-sandbox-gate --config /etc/mcp-sandbox/gate.toml"), 500);
    html! {
        @if credentials.is_empty() {
            p.notice {
                "Production lists no passkey for this site. "
                a href="/admin/passkeys" { "Enrol one" } ", or decide on production."
            }
        } @else {
            form method="post" data-credentials=(credentials.join(" ")) {
                (owner.token_field())
                @for name in ASSERTION { input type="hidden" name=(name); }
                .buttons {
                    button.primary type="button" value="approve" data-challenge=(approval.approve) { "Approve" }
                    button type="button" value="deny" data-challenge=(approval.deny) { "Deny" }
                }
            }
            (script())
        }
        p.quiet {
            "Root on production can decide there instead. "
            code { (command) " pending" } " shows the change, and then: "
            code #command { (command) " approve " (job) }
        }
    }
}

fn script() -> Markup {
    html! { p.problem #problem role="alert" hidden {} script { (PreEscaped(PASSKEY_SCRIPT)) } }
}

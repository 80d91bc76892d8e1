//! Enrolling a passkey, and approving a job with one. The server only carries the signature: the gate checks it.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, PreEscaped, html};
use serde_json::{Value, json};

use super::frame;
use super::session::{Owner, OwnerForm};
use crate::common::one_line;
use crate::gate::request::is_job_id;
use crate::gateway::{Answer, Gateway};
use crate::http::page::{PASSKEY_SCRIPT, Problem};
use crate::http::{Server, Shared};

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
    let params: Vec<_> = ASSERTION
        .into_iter()
        .map(|name| (name.to_owned(), value(name)))
        .chain([("job".to_owned(), job.clone())])
        .collect();
    let detail = json!({ "gateway": gateway.name, "job": job, "decision": one_line(&value("decision"), 20) });
    server.app.audit.record("owner", "approval", detail).await?;
    let answer = gateway.request("passkey", &params).await.map_err(|cause| Problem(StatusCode::BAD_GATEWAY, cause))?;
    if answer.text("error").is_empty() {
        return Ok(Redirect::to(&format!("/admin/approve/{}/{job}", gateway.name)).into_response());
    }
    let reason = one_line(answer.text("error"), 500);
    server.app.audit.refusal("owner", json!({ "gateway": gateway.name, "job": job, "reason": reason })).await;
    page(&server, gateway, &job, &owner, Some(&reason)).await
}

fn find<'a>(server: &'a Server, gateway: &str, job: &str) -> Result<&'a Gateway, Problem> {
    let gateway = server.app.gateways.get(gateway).filter(|_| is_job_id(job));
    gateway
        .map(|gateway| &**gateway)
        .ok_or_else(|| Problem(StatusCode::NOT_FOUND, "There is no such gateway or job.".into()))
}

/// Every fact comes from production now, and none from the link.
async fn page(
    server: &Server,
    gateway: &Gateway,
    job: &str,
    owner: &Owner,
    refusal: Option<&str>,
) -> Result<Response, Problem> {
    let answer = gateway
        .follow(job, std::time::Duration::ZERO)
        .await
        .map_err(|cause| Problem(StatusCode::BAD_GATEWAY, cause))?;
    if !answer.text("error").is_empty() {
        return Err(Problem(StatusCode::NOT_FOUND, one_line(answer.text("error"), 500)));
    }
    let pending = answer.is_pending();
    let text = |name| one_line(answer.text(name), 500);
    let params = answer.object.get("params").and_then(Value::as_object);
    let content = html! {
        dl {
            dt { "Host" } dd { strong { (gateway.name) } " (" (text("host")) ")" }
            @for (label, name) in [("Project", "project"), ("Action", "action"), ("Ref", "ref")] {
                @if !text(name).is_empty() { dt { (label) } dd { strong { (text(name)) } } }
            }
            @for (name, value) in params.into_iter().flatten() {
                dt { (one_line(name, 40)) } dd { code { (one_line(value.as_str().unwrap_or_default(), 2000)) } }
            }
            @if !text("revision").is_empty() {
                dt { "Commit" } dd { code { (text("revision")) } small { bdi { (text("subject")) } } }
            }
            @if !text("project").is_empty() {
                dt { "Live now" }
                dd { @if text("live_revision").is_empty() { "Not known" } @else { code { (text("live_revision")) } } }
            }
            dt { "Status" } dd #status { (text("status").replace('_', " ")) }
            @if pending { dt { "Expires" } dd { (text("expires")) } }
        }
        @if let Some(refusal) = refusal { p.problem role="alert" { "Production refused: " (refusal) } }
        @if pending {
            (buttons(server, &answer, job, owner))
        } @else {
            p { (text("message")) " " a href="" { "Refresh" } }
            @if !answer.text("output").is_empty() { pre { (answer.text("output")) } }
        }
    };
    let status = if refusal.is_some() { StatusCode::FORBIDDEN } else { StatusCode::OK };
    Ok(frame(owner, status, if pending { "Approve this change?" } else { "Production job" }, content))
}

fn buttons(server: &Server, answer: &Answer, job: &str, owner: &Owner) -> Markup {
    let approval = |name: &str| answer.object.get("approval").and_then(|approval| approval.get(name));
    let challenge = |decision| approval(decision).and_then(Value::as_str).unwrap_or_default();
    let passkeys = approval("passkeys").and_then(Value::as_array).into_iter().flatten();
    let usable = passkeys.filter(|passkey| passkey.get("origin").is_some_and(|origin| *origin == server.public.origin));
    let credentials: Vec<&str> = usable.filter_map(|passkey| passkey.get("credential")?.as_str()).collect();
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
                    button.primary type="button" value="approve" data-challenge=(challenge("approve")) { "Approve" }
                    button type="button" value="deny" data-challenge=(challenge("deny")) { "Deny" }
                }
            }
            (script())
        }
        p.quiet { "Root on production can decide there instead: " code { "mcp-sandbox-gate approve " (job) } }
    }
}

fn script() -> Markup {
    html! { p.problem #problem role="alert" hidden {} script { (PreEscaped(PASSKEY_SCRIPT)) } }
}

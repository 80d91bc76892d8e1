//! A production job's page, on which a passkey approves it. The server only carries the signature: the gate checks it.

use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};

use super::layout::{FAST_REFRESH, Page, SLOW_REFRESH, frame, problem};
use super::production::{decision, title};
use super::reader::Names;
use super::session::{Owner, OwnerForm};
use super::state::Console;
use super::widgets::{badge, gate_time, revision, section};
use super::{diff, entries, job};
use crate::base::text::one_line;
use crate::protocol::error::{Error, Kind};
use crate::protocol::gate::{Approval, Diff, JobReport, Request, Status, is_job_id, request, went_live};
use crate::server::audit::OWNER;
use crate::server::audit::activity::{Outcome, Tone};
use crate::server::http::page::Problem;
use crate::server::limits::deadline::Deadline;
use crate::server::production::events::{Decided, DecisionResult, Delivery};
use crate::server::production::gateway::{Answer, Gateway};
use crate::server::production::job_watch;

/// The `data-state` of a page that asks for a decision.
const PENDING: &str = "pending_approval";
const ASSERTION: [&str; 5] = ["decision", "credential", "authenticator_data", "client_data", "signature"];

pub async fn show(owner: Owner, Path((gateway, job)): Path<(String, String)>) -> Response {
    let page = async { page(&owner, find(&owner.console, &gateway, &job)?, &job, None).await };
    page.await.unwrap_or_else(|failure| problem(&owner, failure))
}

pub async fn decide(Path((gateway, job)): Path<(String, String)>, OwnerForm(owner, form): OwnerForm) -> Response {
    let decided = async {
        let gateway = find(&owner.console, &gateway, &job)?;
        let services = &owner.console.services;
        let value = |name| form.first(name).to_owned();
        let decision =
            form.first("decision").parse().map_err(|_| Error::invalid("The decision must be approve or deny."))?;
        let signed = request::Passkey {
            job: job.clone(),
            decision,
            credential: value("credential"),
            authenticator_data: value("authenticator_data"),
            client_data: value("client_data"),
            signature: value("signature"),
        };
        // The decision may be on a rollback, which a full disk must not hold up. Production keeps its own record.
        let begun =
            services.audit.begin(OWNER, &Decided { gateway: gateway.name.clone(), job: job.clone(), decision }).await;
        let answer = gateway.send(&Request::Passkey(signed), Deadline::usual()).await;
        let report = answer.as_ref().map_err(Error::clone).and_then(Answer::parse::<JobReport>);
        let delivery = match (&answer, &report) {
            (_, Ok(_)) => Delivery::Taken,
            (Ok(_), Err(_)) => Delivery::Refused,
            (Err(error), _) if error.kind == Kind::OutcomeUnknown => Delivery::Unknown,
            (Err(_), _) => Delivery::Unsent,
        };
        let error = report.as_ref().err().map(|error| error.message.clone());
        services.audit.complete(OWNER, begun, move |approval| DecisionResult { approval, delivery, error }, None).await;
        answer
            .map_err(|error| if error.kind == Kind::Unsent { error.suffix("Nothing was sent.") } else { error })
            .map_err(bad_gateway)?;
        match report {
            Ok(report) => {
                job_watch::seen(services, gateway, &report).await;
                owner.set_message(if report.status == Status::Denied {
                    "You denied it. Nothing ran."
                } else {
                    "You approved it."
                });
                Ok(Redirect::to(&format!("/admin/approve/{}/{job}", gateway.name)).into_response())
            }
            Err(Error { message: reason, .. }) => page(&owner, gateway, &job, Some(&reason)).await,
        }
    };
    decided.await.unwrap_or_else(|failure| problem(&owner, failure))
}

fn find<'a>(console: &'a Console, gateway: &str, job: &str) -> Result<&'a Gateway, Problem> {
    match console.production.gateways.get(gateway) {
        Some(gateway) if is_job_id(job) => Ok(gateway),
        _ => Err(Problem(StatusCode::NOT_FOUND, "There is no such gateway or job.".into())),
    }
}

/// Every fact about the change comes from production now, and none from the link.
async fn page(owner: &Owner, gateway: &Gateway, job: &str, refusal: Option<&str>) -> Result<Response, Problem> {
    let console = &owner.console;
    let answer = match gateway.job(job).await {
        Ok(answer) => answer,
        Err(error) => return unreachable_page(owner, job, &error),
    };
    let report: JobReport = answer.parse().map_err(|error| match error.kind {
        Kind::Invalid => Problem(StatusCode::NOT_FOUND, error.message),
        _ => bad_gateway(error),
    })?;
    job_watch::seen(&console.services, gateway, &report).await;
    let is_pending = report.status == Status::PendingApproval;
    // A refresh leaves a pending job's page alone: a diff is slow to make, and must not move while it is read.
    if is_pending && owner.shown_state.as_deref() == Some(PENDING) {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let diff = if is_pending && report.revision.is_some() { Some(diff_of(gateway, &report).await) } else { None };
    let asker = console.services.jobs.find(job)?.map(|job| job.client);
    let has_lost_access = match &asker {
        Some(client) if is_pending => !entries::may_deploy(console, client)?,
        _ => false,
    };
    let asker = asker.map(|client| console.services.store.read(|db| Names::new(db).of(&client)));
    let content = html! {
        (facts(gateway, &report, asker))
        div data-state=[is_pending.then_some(PENDING)] {
            @if let Some(refusal) = refusal { p.problem role="alert" { "Production refused: " (refusal) } }
            @if has_lost_access { p.problem { "The client that asked for this has since lost its access." } }
            @for note in &report.notes { p.notice { (one_line(note, 500)) } }
            @match &diff {
                Some(Ok(diff)) => { (diff::warnings(diff)) (diff::render(diff)) }
                Some(Err(reason)) => p.problem { "What this would change is NOT shown. " (reason) },
                None => {}
            }
            @if let Some(approval) = &report.approval { (buttons(console, approval, job, owner)) } @else { (message(&report)) }
        }
        div { @if !report.output.is_empty() { (job::stream("Log", &report.output)) } }
    };
    let refresh =
        if report.status == Status::Running { Some(FAST_REFRESH) } else { is_pending.then_some(SLOW_REFRESH) };
    let status = if refusal.is_some() { StatusCode::FORBIDDEN } else { StatusCode::OK };
    let title = if is_pending { "Approve this change?" } else { "Production job" };
    Ok(frame(owner, Page { status, title, refresh, content }))
}

fn unreachable_page(owner: &Owner, job: &str, error: &Error) -> Result<Response, Problem> {
    let known = owner.console.services.jobs.find(job)?;
    let entry = known.map(|job| entries::of_job(&owner.console, &job)).transpose()?.flatten();
    let content = html! {
        p.problem role="alert" { (error) }
        @if let Some(entry) = entry { (section("As this server last saw it", &[entries::row(&entry, None)], "", &html! {})) }
    };
    Ok(frame(
        owner,
        Page { status: StatusCode::BAD_GATEWAY, title: "Production job", refresh: Some(SLOW_REFRESH), content },
    ))
}

fn facts(gateway: &Gateway, report: &JobReport, asker: Option<String>) -> Markup {
    let line = |text: &str| one_line(text, 500);
    html! {
        dl {
            dt { "Status" } dd #status { (badge(&Outcome::of_status(report.status.into()))) }
            dt { "Action" }
            dd { strong { (title(&report.action)) @if let Some(project) = &report.project { " of " (line(project)) } } }
            dt { "Host" } dd { strong { (gateway.name) } " (" (line(&report.host)) ")" }
            @if let Some(name) = &report.git_ref { dt { "Ref" } dd { strong { (line(name)) } } }
            @for (name, value) in &report.params { dt { (one_line(name, 40)) } dd { code { (one_line(value, 2000)) } } }
            @if let Some(name) = &report.revision {
                dt { "Commit" }
                dd { code { (line(name)) } small { bdi { (line(report.subject.as_deref().unwrap_or_default())) } } }
            }
            @if report.project.is_some() {
                dt { "Live now" }
                dd {
                    @match &report.live_revision {
                        None => "Not known",
                        Some(live) if report.revision.as_ref() == Some(live) => "This commit",
                        Some(live) => (revision(live)),
                    }
                }
            }
            dt { "Asked" } dd { (gate_time(&report.requested)) @if let Some(asker) = asker { ", by " bdi { (asker) } } }
            @if let Some(by) = &report.decided_by { dt { (decision(report.status)) } dd { "By " (line(by)) } }
            @if let Some(expires) = &report.expires { dt { "Expires" } dd { (gate_time(expires)) } }
            @if let Some(finished) = &report.finished { dt { "Ended" } dd { (gate_time(finished)) } }
        }
    }
}

/// Shows the gate's message as a thing of the past. The gate wrote it in the present tense, when the job ended.
fn message(report: &JobReport) -> Markup {
    let text = one_line(&report.message, 2000);
    let tone = Outcome::of_status(report.status.into()).tone;
    html! {
        @if report.revision.as_ref().is_some_and(|name| text == went_live(name)) {
            p { "It went live." @if report.live_revision.is_some() && report.live_revision != report.revision { " It has since been replaced." } }
        } @else if !text.is_empty() {
            p.problem[tone == Tone::Failed] { "At the time, production said: " q { (text) } }
        }
    }
}

/// Fetches the job's diff. The error tells the owner why there is none.
async fn diff_of(gateway: &Gateway, report: &JobReport) -> Result<Diff, String> {
    let answer = gateway.send(&Request::Diff(request::Diff { job: report.job.clone() }), Deadline::usual()).await;
    let diff: Diff = answer.and_then(|answer| answer.parse()).map_err(|error| error.message)?;
    if Some(&diff.revision) == report.revision.as_ref() {
        Ok(diff)
    } else {
        Err("Production sent the diff of another commit.".into())
    }
}

fn bad_gateway(error: Error) -> Problem {
    Problem(StatusCode::BAD_GATEWAY, error.message)
}

fn buttons(console: &Console, approval: &Approval, job: &str, owner: &Owner) -> Markup {
    let usable = approval.passkeys.iter().filter(|passkey| passkey.origin == console.public.origin);
    let credentials: Vec<&str> = usable.map(|passkey| passkey.credential.as_str()).collect();
    let command = one_line(&approval.command, 500);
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
            p.problem #problem role="alert" hidden {}
        }
        p.quiet {
            "Root on production can decide there instead. "
            code { (command) " pending" } " shows the change, and then: "
            code #command { (command) " approve " (job) }
        }
    }
}

//! `/admin/jobs/{job}`: a command, how it ended, and its output. Viewing it does not keep its sandbox from going idle.

use std::time::Duration;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};

use super::entries;
use super::given::{self, Given};
use super::layout::{FAST_REFRESH, Page, SLOW_REFRESH, framed};
use super::outcomes::duration;
use super::session::Owner;
use super::state::Console;
use super::widgets::{action, badge, time, url};
use crate::base::text::one_line;
use crate::protocol::error::{Error, Kind};
use crate::protocol::worker::{Cursor, JobReport, PeekJob, Peeked};
use crate::server::audit::activity::{Activity, Category, Outcome, Tone};
use crate::server::audit::job_facts::Facts;
use crate::server::audit::jobs::Job;
use crate::server::http::forms::{Params, Query};
use crate::server::http::page::Problem;
use crate::server::limits::deadline::Deadline;
use crate::server::names::JobName;
use crate::server::workspaces::job_watch;

const MAX_WAIT: Duration = Duration::from_secs(10);

pub async fn show(owner: Owner, Path(job): Path<String>, Query(params): Query) -> Response {
    let known = owner.console.services.jobs.find(&job).ok().flatten();
    if let Some(Job { gateway: Some(gateway), name, .. }) = &known {
        return Redirect::to(&format!("/admin/approve/{gateway}/{name}")).into_response();
    }
    framed(&owner, page(&owner.console, &job, known, params)).await
}

async fn page(console: &Console, name: &str, known: Option<Job>, params: Params) -> Result<Page<'static>, Problem> {
    let missing = || Problem(StatusCode::NOT_FOUND, "There is no such job. Old ones are removed.".into());
    let services = &console.services;
    let job = JobName::parse(name).map_err(|_| missing())?;
    let call = known.map(|known| known.call).or(params.first("call").parse().ok());
    let entry = call.map(|call| entries::of_call(console, call)).transpose()?.flatten();
    let entry = entry.filter(|entry| entry.job.as_deref() == Some(name) && !entry.subject.is_empty());
    let offset = |name| params.first(name).parse().ok();
    let cursor = offset("out").zip(offset("err")).map(Cursor::from);

    let given = given::load(console, &job, entry.as_ref(), params.first("typed").parse().unwrap_or(0)).await?;

    let peek = PeekJob { job: job.id, cursor };
    let (content, refresh) =
        match console.workspaces.runner.work(&job.workspace, &peek, Deadline::after(MAX_WAIT)).await {
            Ok(Peeked { command, mut report }) => {
                let facts = Facts::of_command(&job, &report.ending);
                if cursor.is_none() {
                    job_watch::seen(services, &job, &report).await;
                }
                services.redactor.text(&mut report.stdout);
                services.redactor.text(&mut report.stderr);
                let entry = entry.unwrap_or_else(|| Activity::new(Category::Command, "", command));
                // The agent can write to its workspace's record of a job, but not to the trail.
                let is_recorded = matches!(entry.outcome.tone, Tone::Good | Tone::Failed);
                let outcome = if is_recorded { entry.outcome.clone() } else { Outcome::of_job(&facts) };
                let entry = Activity { time_ms: report.started_ms, outcome, ..entry };
                let content =
                    html! { (facts_of(&job, &entry, &given, Some(&report))) (output(&job, &report, cursor.is_some())) };
                (content, (report.is_alive() && cursor.is_none()).then_some(FAST_REFRESH))
            }
            Err(error) => match entry {
                Some(entry) => {
                    let kept = services.jobs.output(name)?;
                    let content = html! { (facts_of(&job, &entry, &given, None)) (kept_output(&error, kept)) };
                    (content, (error.kind != Kind::NotFound).then_some(SLOW_REFRESH))
                }
                None if error.kind == Kind::NotFound => return Err(missing()),
                None => return Err(error.into()),
            },
        };
    Ok(Page { title: "Job", refresh, content, ..Page::default() })
}

fn facts_of(job: &JobName, entry: &Activity, given: &Given, report: Option<&JobReport>) -> Markup {
    let is_alive = report.is_some_and(JobReport::is_alive);
    html! {
        div { pre.command aria-label="Command" { (given.command.as_ref().unwrap_or(&entry.subject)) } small { (entry.inputs) } }
        dl {
            dt { "Status" } dd #status { (badge(&entry.outcome)) " " (entry.outcome.detail) }
            dt { "Started" }
            dd {
                (time(entry.time_ms / 1000))
                @if let Some(report) = report.filter(|report| report.elapsed_ms > 0 && !is_alive) { ", and took " (duration(report.elapsed_ms)) }
            }
            dt { "In" }
            dd { a href=(url("/admin/activity", &[("sandbox", entries::filter_of(&job.workspace))])) { (job.workspace) } }
            @if !entry.client_name.is_empty() {
                dt { "Client" } dd { a href=(url("/admin/activity", &[("client", &entry.client)])) { bdi { (entry.client_name) } } }
            }
            @for process in report.iter().flat_map(|report| &report.background).take(10) {
                dt { "Still runs" } dd { code { (one_line(&process.command, 200)) } }
            }
        }
        div { @if is_alive { (action("stop-job", &job.to_string(), "Stop")) } }
        div { (given.sections) }
    }
}

fn output(job: &JobName, report: &JobReport, is_paged: bool) -> Markup {
    let from = |[out, err]: Cursor| format!("/admin/jobs/{job}?out={out}&err={err}");
    let outcome = report.outcome.as_deref();
    let mut streams = [
        ("Install log", outcome.map_or("", |outcome| &outcome.install_log)),
        ("Output", &report.stdout),
        ("Standard error", &report.stderr),
        ("Value", outcome.and_then(|outcome| outcome.value.as_deref()).unwrap_or_default()),
    ];
    if report.ending.is_failure() {
        // Standard error comes first, as it says why.
        streams.swap(1, 2);
    }
    html! {
        @for (title, text) in streams { div { @if !text.is_empty() { (stream(title, text)) } } }
        div {
            @if streams.iter().all(|(_, text)| text.is_empty()) { p.empty { "It has printed nothing." } }
            @if is_paged {
                .buttons {
                    @if report.remaining > 0 { a.button href=(from(report.cursor)) { "Next page" } }
                    a.button href={ "/admin/jobs/" (job) } { "Its end" }
                }
            } @else if report.omitted.is_some() {
                .buttons { a.button href=(from([0, 0])) { "Read all of it, page by page" } }
            }
        }
    }
}

/// Shows the end of a job's output as the server last stored it, when its workspace cannot show the job.
fn kept_output(error: &Error, kept: Option<String>) -> Markup {
    html! {
        p.notice {
            @if error.kind == Kind::NotFound { "Its sandbox has been deleted, or has dropped this job." } @else { (error) }
            @if kept.is_some() { " The server has kept the end of its output, as that was last read." }
        }
        @match kept.as_deref() {
            Some("") => p.empty { "It printed nothing." },
            Some(kept) => (stream("Output", kept)),
            None => {}
        }
    }
}

pub fn stream(title: &str, text: &str) -> Markup {
    let end = format!("end-of-{}", title.to_lowercase().replace(' ', "-"));
    html! {
        section aria-label=(title) {
            .head { h2 { (title) } @if text.len() > 1000 || text.lines().count() > 25 { a.more href={ "#" (end) } { "Skip to its end" } } }
            pre.output { (text) }
            .end id=(end) {}
        }
    }
}

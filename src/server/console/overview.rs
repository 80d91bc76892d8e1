//! `/admin`: what needs the owner, what runs, what is live, and what has failed.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use maud::{Markup, html};

use super::entries;
use super::layout::{FAST_REFRESH, Page, SLOW_REFRESH, framed};
use super::production::{self, Host};
use super::session::Owner;
use super::state::Console;
use super::widgets::{action, alarm, badge, count, gate_time, list, section, time};
use crate::base::text::one_line;
use crate::base::time::{now, now_ms};
use crate::protocol::error::Error;
use crate::protocol::gate::{Status, is_job_id};
use crate::protocol::runner::{List, State};
use crate::server::audit::activity::{Activity, Category, Outcome, Tone};
use crate::server::audit::job_facts::JobStatus;
use crate::server::audit::jobs::Job;
use crate::server::audit::lookup::{by_number, first_at};
use crate::server::http::page::Problem;
use crate::server::limits::deadline::Deadline;
use crate::server::names::Workspace;
use crate::server::workspaces::jobs::{AllJobs, live_jobs};

/// The page, and with it the pause switch, does not wait longer for the workspaces.
const MAX_WAIT: Duration = Duration::from_secs(3);
const DAY_MS: i64 = 86_400_000;
const MAX_READ: i64 = 5000;
const MAX_SHOWN: usize = 4;
const MAX_JOBS: usize = 30;

/// A summary of the last day, or of as much of it as [`MAX_READ`] records cover.
#[derive(Default)]
struct Recent {
    /// When the summary starts, if it covers less than the day.
    since_ms: Option<i64>,
    commands: usize,
    /// Each by its workspace and its path.
    files: BTreeSet<(Option<String>, String)>,
    pushes: usize,
    deploys: usize,
    failed: usize,
    failures: Vec<Activity>,
    changes: Vec<Activity>,
}

pub async fn show(owner: Owner) -> Response {
    framed(&owner, page(&owner.console)).await
}

async fn page(console: &Arc<Console>) -> Result<Page<'static>, Problem> {
    let services = &console.services;
    let deadline = Deadline::after(MAX_WAIT);
    let (jobs, sandboxes, hosts, recent) = tokio::join!(
        live_jobs(&console.workspaces.runner, deadline),
        console.workspaces.runner.ask(&List, deadline),
        production::hosts(console),
        recent(console)
    );
    let recent = recent?;
    let open = services.jobs.all_open()?;
    let mut needs = approvals(console, &open, &hosts)?;
    needs.extend(hosts.iter().flat_map(Host::alarms));
    for info in sandboxes.iter().flatten().filter(|info| matches!(info.state, State::Broken { .. })) {
        needs.push(alarm("/admin/sandboxes", &format!("The sandbox {} is broken", info.name), ""));
    }
    if !services.audit.is_working().await {
        let detail = "The agent's calls are rejected until it can be. If the disk is full, delete a sandbox.";
        needs.push(alarm("/admin/sandboxes", "The audit trail cannot be written", detail));
    } else if services.store.reserve.is_disk_full() {
        needs.push(alarm(
            "/admin/sandboxes",
            "The server's disk is full",
            "Delete a sandbox, or free space on the host.",
        ));
    }
    if let Some(cause) = services.notifier.failure() {
        needs.push(alarm("", "A message to your phone was not sent", &cause));
    }
    let lost = services.notifier.lost(now());
    if lost > 0 {
        let title = format!("{} never reached your phone", count(lost, "message", "messages"));
        needs.push(alarm("/admin/activity", &title, "The server's log has their text."));
    }
    let unknown: Vec<String> =
        hosts.iter().filter(|host| !host.has_listed_all_jobs()).map(|host| host.name.clone()).collect();
    let caveat = html! {
        @for name in &unknown { p.quiet { (name) " has not answered in full, so more may be waiting there." } }
    };

    let rows = |entries: &[Activity]| entries.iter().map(|entry| entries::row(entry, None)).collect::<Vec<_>>();
    let all_failures = html! {
        @if let Some(since) = recent.since_ms { p.quiet { "That goes back only to " (time(since / 1000)) "." } }
        @if recent.failed > recent.failures.len() || recent.since_ms.is_some() { p.more { a href="/admin/activity?show=failures" { "All failures" } } }
    };
    let all_activity = html! { p.more { a href="/admin/activity" { "All activity" } } };
    let live: Vec<Markup> = hosts.iter().flat_map(Host::summaries).collect();
    let content = html! {
        (section("Needs you", &needs, if unknown.is_empty() { "Nothing." } else { "Nothing, as far as is known." }, &caveat))
        (running(console, jobs, &open)?)
        @if !hosts.is_empty() { (section("Live", &live, "Production has no projects.", &html! {})) }
        (section("Recent failures", &rows(&recent.failures), "None.", &all_failures))
        section aria-label="Latest work" {
            h2 { "Latest work" }
            p.quiet { (recent.summary()) }
            (list(&rows(&recent.changes), ""))
            (all_activity)
        }
    };
    let refresh = Some(if hosts.iter().any(Host::is_awaited) { FAST_REFRESH } else { SLOW_REFRESH });
    Ok(Page { title: "Overview", refresh, content, ..Page::default() })
}

/// The jobs that wait for approval: first those in the server's own table, which need no answer from production, and
/// then any others that production lists.
fn approvals(console: &Console, open: &[Job], hosts: &[Host]) -> Result<Vec<Markup>, Problem> {
    let mut rows = Vec::new();
    let mut listed = BTreeSet::new();
    for job in open.iter().filter(|job| job.status == JobStatus::PendingApproval) {
        let Some(mut entry) = entries::of_job(console, job)? else { continue };
        let summary = hosts.iter().flat_map(Host::jobs).find(|(.., summary)| summary.job == job.name);
        entry.inputs = summary
            .and_then(|(.., summary)| summary.subject.as_deref())
            .map(|subject| one_line(subject, 200))
            .unwrap_or_default();
        if !entries::may_deploy(console, &job.client)? {
            entry.outcome.detail = "The client that asked for this has since lost its access.".into();
        }
        let review = html! { a.button.primary href=[entries::job_path(&entry)] { "Review" } };
        rows.push(entries::row(&entry, Some(review)));
        listed.insert(&job.name);
    }
    for (host, project, job) in hosts.iter().flat_map(Host::jobs) {
        let has_ended = console
            .services
            .jobs
            .find_stored(&job.job)
            .is_ok_and(|own| own.is_some_and(|own| own.status != JobStatus::PendingApproval));
        if job.status == Status::PendingApproval && is_job_id(&job.job) && !listed.contains(&job.job) && !has_ended {
            rows.push(html! {
                li.waiting { div {
                    .head {
                        a.title href={ "/admin/approve/" (host) "/" (job.job) } {
                            (production::title(&job.action)) " of " (project) " on " (host)
                        }
                        (badge(&Outcome::of_status(JobStatus::PendingApproval)))
                    }
                    small { (gate_time(&job.requested)) }
                } }
            });
        }
    }
    Ok(rows)
}

fn running(console: &Console, jobs: Result<AllJobs, Error>, open: &[Job]) -> Result<Markup, Problem> {
    let mut rows = Vec::new();
    for job in open.iter().filter(|job| job.gateway.is_some() && job.status != JobStatus::PendingApproval) {
        rows.extend(entries::of_job(console, job)?.map(|entry| entries::row(&entry, None)));
    }
    let (AllJobs { mut jobs, silent, .. }, failure) = match jobs {
        Ok(all) => (all, None),
        Err(error) => (AllJobs::default(), Some(error)),
    };
    jobs.retain(|(_, job)| job.is_alive());
    jobs.sort_by_key(|(_, job)| std::cmp::Reverse(job.started_ms));
    for (name, job) in jobs.iter().take(MAX_JOBS) {
        let entry_of = |id| match console.services.jobs.find(&name.workspace.job(id).to_string())? {
            Some(known) => entries::of_job(console, &known),
            None => Ok(None),
        };
        let entry = match entry_of(name.id)? {
            Some(entry) => entry,
            // A session belongs to whoever ran its first cell.
            None => {
                let first_cell = job.first_cell.map(entry_of).transpose()?.flatten().unwrap_or_default();
                Activity {
                    client: first_cell.client,
                    client_name: first_cell.client_name,
                    time_ms: job.started_ms,
                    workspaces: vec![name.workspace.clone()],
                    ..Activity::new(Category::Command, "A job", &job.command)
                }
            }
        };
        let label = if job.background.is_empty() { "" } else { "Background" };
        let entry = Activity { job: Some(name.to_string()), outcome: Outcome::new(Tone::Running, label, ""), ..entry };
        rows.push(entries::row(&entry, Some(action("stop-job", &name.to_string(), "Stop"))));
    }
    let is_known = failure.is_none() && silent.is_empty();
    let after = html! {
        @if jobs.len() > MAX_JOBS { p.quiet { (count(jobs.len() - MAX_JOBS, "older job runs", "older jobs run")) " too." } }
        @if let Some(failure) = failure { p.problem { "Which jobs run is not known. " (failure) } }
        @for workspace in silent { p.problem { "The jobs of " (workspace) " are not known: it did not answer." } }
    };
    Ok(section("Running", &rows, if is_known { "Nothing." } else { "" }, &after))
}

async fn recent(console: &Arc<Console>) -> anyhow::Result<Recent> {
    let shared = console.clone();
    let query = move |db: &_| {
        let day = first_at(db, now_ms() - DAY_MS)?;
        let limit = first_at(db, i64::MAX)? - MAX_READ;
        let since_ms = if limit > day { by_number(db, limit)?.map(|record| record.time_ms) } else { None };
        let mut recent = Recent { since_ms, ..Recent::default() };
        shared.reader(db).backwards(&(day.max(limit)..i64::MAX), None, usize::MAX, |entry| {
            recent.add(entry);
            ControlFlow::Continue(())
        })?;
        Ok(recent)
    };
    console.services.store.search(query).await
}

impl Recent {
    fn add(&mut self, entry: Activity) {
        let tone = entry.outcome.tone;
        match (entry.category, tone) {
            (Category::Command, _) => self.commands += 1,
            (Category::Files, Tone::Plain) => {
                self.files.insert((entry.workspaces.last().map(Workspace::label), entry.subject.clone()));
            }
            (Category::Push, Tone::Good) => self.pushes += 1,
            (Category::Deploy, Tone::Good) => self.deploys += 1,
            _ => {}
        }
        self.failed += usize::from(tone == Tone::Failed);
        let is_work = entry.category != Category::Read && !entry.client_name.is_empty();
        match tone {
            Tone::Failed => {
                // However many commands have failed since, production's come first.
                self.failures.push(entry);
                self.failures.sort_by_key(|entry| entry.gateway.is_none() || entry.job.is_none());
                self.failures.truncate(MAX_SHOWN);
            }
            Tone::Plain | Tone::Good if is_work && self.changes.len() < MAX_SHOWN => self.changes.push(entry),
            _ => {}
        }
    }

    fn summary(&self) -> Markup {
        let counts = [
            (self.commands, "command", "commands"),
            (self.files.len(), "file written", "files written"),
            (self.pushes, "push", "pushes"),
            (self.deploys, "change to production", "changes to production"),
            (self.failed, "failure", "failures"),
        ];
        let above_zero = counts.into_iter().filter(|(number, ..)| *number > 0);
        let counts: Vec<String> = above_zero.map(|(number, one, many)| count(number, one, many)).collect();
        html! {
            @match self.since_ms {
                Some(since) => { "Since " (time(since / 1000)) },
                None => "In the last 24 hours",
            }
            ": " @if counts.is_empty() { "no change" } @else { (counts.join(", ")) } "."
        }
    }
}

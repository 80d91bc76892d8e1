//! `/admin/production`: for each project, what is live, its health, and its deploys.

use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use futures_util::future::join_all;
use maud::{Markup, html};

use super::entries;
use super::layout::{FAST_REFRESH, Page, SLOW_REFRESH, framed};
use super::session::Owner;
use super::state::Console;
use super::widgets::{alarm, badge, class, gate_time, list, revision, section};
use crate::base::text::{clip, one_line};
use crate::protocol::error::{Error, Result};
use crate::protocol::gate::{
    Catalogue, JobKind, JobSummary, Output, ProjectEntry, ProjectStatus, Request, Status, is_job_id, request,
};
use crate::server::audit::activity::{Category, Outcome, Tone};
use crate::server::http::page::Problem;
use crate::server::limits::deadline::Deadline;
use crate::server::production::gateway::Gateway;

/// How long a page waits for production. A later answer is filled in at the page's next refresh.
pub const MAX_WAIT: Duration = Duration::from_millis(400);
const MAX_PROJECTS: usize = 100;

/// One gateway. Each `None` is an answer that is still awaited.
pub struct Host {
    pub name: String,
    reached: Option<Result<()>>,
    projects: Vec<Project>,
}

struct Project {
    name: String,
    status: Option<Result<ProjectStatus>>,
    has_health_check: bool,
    health: Option<Result<Output>>,
}

pub async fn show(owner: Owner) -> Response {
    let page = async {
        let hosts = hosts(&owner.console).await;
        let content = html! {
            @if hosts.is_empty() { p.empty { "No production host is set up. Add one under " code { "gateways" } "." } }
            @for host in &hosts {
                div { (list(host.connection_row().as_slice(), "")) }
                @for project in &host.projects { (project.section(&host.name)) }
                div { (own_jobs(&owner.console, host)?) }
            }
        };
        let refresh = Some(if hosts.iter().any(Host::is_awaited) { FAST_REFRESH } else { SLOW_REFRESH });
        Ok(Page { title: "Production", refresh, content, ..Page::default() })
    };
    framed(&owner, page).await
}

/// The jobs from the server's own table that no project lists: actions, and all jobs while production is down.
fn own_jobs(console: &Console, host: &Host) -> std::result::Result<Markup, Problem> {
    let mut rows = Vec::new();
    for job in console.services.jobs.of_gateway(&host.name, 30)? {
        let Some(entry) = entries::of_job(console, &job)? else { continue };
        if entry.category != Category::Deploy || host.has_failed() {
            rows.push(entries::row(&entry, None));
        }
    }
    rows.truncate(10);
    let title = if host.has_failed() { "As this server last saw them" } else { "Actions" };
    Ok(html! { @if !rows.is_empty() { (section(&format!("{title} on {}", host.name), &rows, "", &html! {})) } })
}

pub async fn hosts(console: &Console) -> Vec<Host> {
    let until = Deadline::after(MAX_WAIT);
    join_all(console.production.gateways.values().map(|gateway| Host::ask(console, gateway, until))).await
}

pub fn title(action: &JobKind) -> String {
    match action {
        JobKind::Deploy => "Deploy".into(),
        JobKind::Restart => "Restart".into(),
        JobKind::Rollback => "Rollback".into(),
        JobKind::Action(name) => format!("The action {}", one_line(name, 64)),
    }
}

impl Host {
    /// Each project is asked about by itself, so that a slow one hides no other.
    async fn ask(console: &Console, gateway: &Arc<Gateway>, until: Deadline) -> Self {
        let cache = &console.production.statuses;
        let catalogue = cache.ask::<Catalogue>(gateway, Request::Catalogue, until).await;
        let last = gateway.last_catalogue();
        let entries = match &catalogue {
            Some(Ok(current)) => &current.projects,
            _ => &last.projects,
        };
        let is_down = matches!(catalogue, Some(Err(_)));
        let project = async |ProjectEntry { name, has_health_check, .. }: &ProjectEntry| {
            let status = async {
                let request = Request::Status(request::Status { project: Some(name.clone()) });
                if is_down { not_asked() } else { cache.ask(gateway, request, until).await }
            };
            let health = async {
                let request = Request::Health(request::Health { project: name.clone() });
                if is_down || !has_health_check { not_asked() } else { cache.ask(gateway, request, until).await }
            };
            let (status, health) = tokio::join!(status, health);
            Project { name: one_line(name, 64), status, has_health_check: *has_health_check, health }
        };
        let projects = join_all(entries.iter().take(MAX_PROJECTS).map(project)).await;
        Self { name: gateway.name.clone(), reached: catalogue.map(|catalogue| catalogue.map(drop)), projects }
    }

    pub fn is_awaited(&self) -> bool {
        self.reached.is_none()
            || self.projects.iter().any(|project| project.status.is_none() || project.health.is_none())
    }

    /// Whether it has answered for every project.
    pub fn has_listed_all_jobs(&self) -> bool {
        matches!(self.reached, Some(Ok(()))) && self.projects.iter().all(|project| project.known().is_some())
    }

    fn has_failed(&self) -> bool {
        matches!(self.reached, Some(Err(_)))
            || self.projects.iter().any(|project| matches!(project.status, Some(Err(_))))
    }

    /// The recent jobs of all its projects, each with the names of its gateway and project.
    pub fn jobs(&self) -> impl Iterator<Item = (&str, &str, &JobSummary)> {
        self.projects
            .iter()
            .flat_map(move |project| project.jobs().iter().map(move |job| (&*self.name, &*project.name, job)))
    }

    /// The problems that need the owner.
    pub fn alarms(&self) -> Vec<Markup> {
        let mut alarms = Vec::new();
        if self.reached.is_some() {
            alarms.extend(self.connection_row());
        }
        for project in &self.projects {
            if let Some(job) = project.unsettled() {
                let title = format!("{} on {} needs a deploy or a rollback", project.name, self.name);
                let detail =
                    format!("Its last change did not end well. {}", Outcome::of_status(job.status.into()).detail);
                alarms.push(alarm(&format!("/admin/approve/{}/{}", self.name, job.job), &title, &detail));
            }
        }
        for project in &self.projects {
            let health = project.health();
            if health.tone == Tone::Failed {
                let title = format!("{} on {} fails its health check", project.name, self.name);
                alarms.push(alarm("/admin/production", &title, &health.detail));
            }
        }
        alarms
    }

    pub fn summaries(&self) -> Vec<Markup> {
        if self.projects.is_empty() {
            return self.connection_row().into_iter().collect();
        }
        let summary = |project: &Project| {
            let head = html! { a.title href="/admin/production" { (project.name) " on " (self.name) } };
            project.summary(&head, 100)
        };
        self.projects.iter().map(summary).collect()
    }

    /// A list item that says that the gateway is down, or is still being asked.
    fn connection_row(&self) -> Option<Markup> {
        match &self.reached {
            Some(Ok(())) => None,
            Some(Err(error)) => Some(alarm("", &format!("{} does not answer", self.name), &error.message)),
            None => self.projects.is_empty().then(|| html! { li { p.quiet { "Asking " (self.name) "…" } } }),
        }
    }
}

/// Stands for an answer that is neither known nor awaited.
fn not_asked<T>() -> Option<Result<T>> {
    Some(Err(Error::unavailable("")))
}

impl Project {
    fn known(&self) -> Option<&ProjectStatus> {
        self.status.as_ref()?.as_ref().ok()
    }

    fn jobs(&self) -> &[JobSummary] {
        self.known().map_or(&[], |status| &status.recent)
    }

    /// The last job that ran, if it has left the project in an unknown state.
    fn unsettled(&self) -> Option<&JobSummary> {
        let has_run =
            |job: &&JobSummary| ![Status::PendingApproval, Status::Denied, Status::Expired].contains(&job.status);
        let job = self.jobs().iter().find(has_run).filter(|job| is_job_id(&job.job))?;
        let is_lost = self.known()?.live_revision.is_none() && job.revision.is_some();
        (job.status == Status::RollbackFailed
            || (is_lost && matches!(job.status, Status::Failed | Status::Interrupted)))
        .then_some(job)
    }

    fn health(&self) -> Outcome {
        match &self.health {
            // A check may well fail between two revisions.
            _ if self.jobs().iter().any(|job| job.status == Status::Running) => {
                Outcome::new(Tone::Running, "Changing", "")
            }
            _ if !self.has_health_check => Outcome::new(Tone::Plain, "No health check", ""),
            None => Outcome::new(Tone::Plain, "Checking…", ""),
            Some(Err(error)) => Outcome::new(Tone::Plain, "Health not known", &error.message),
            Some(Ok(Output { error: None, .. })) => Outcome::new(Tone::Good, "Healthy", ""),
            Some(Ok(Output { error: Some(error), output, .. })) => {
                let last_line = output.as_deref().and_then(|output| output.trim_end().lines().last());
                Outcome::new(Tone::Failed, "Unhealthy", format!("{error} {}", last_line.unwrap_or_default()).trim_end())
            }
        }
    }

    /// What is live, and its health. The output of the project's status command is cut to `max_state` bytes.
    fn summary(&self, head: &Markup, max_state: usize) -> Markup {
        let health = self.health();
        html! {
            li.(class(health.tone)) { div {
                .head { (head) (badge(&health)) }
                @match &self.status {
                    None => p.detail { "What is live is not known yet. Asking…" },
                    Some(Err(error)) => p.detail { "What is live is not known. " (error) },
                    Some(Ok(ProjectStatus { live_revision, live_subject, state, .. })) => {
                        p.detail {
                            @if let Some(live) = live_revision {
                                (revision(live)) " " bdi { (one_line(live_subject.as_deref().unwrap_or_default(), 200)) }
                            } @else {
                                "Which revision is live is not known."
                            }
                        }
                        @if let Some(state) = state { code.subject { (clip(state, max_state)) } }
                    }
                }
                @if !health.detail.is_empty() { p.detail { (health.detail) } }
            } }
        }
    }

    fn section(&self, host: &str) -> Markup {
        let name = format!("{} on {host}", self.name);
        let jobs: Vec<Markup> =
            self.jobs().iter().filter(|job| is_job_id(&job.job)).map(|job| job_row(host, job)).collect();
        html! {
            section aria-label=(name) {
                h2 { (name) }
                (list(&[self.summary(&html! { strong { "Live now" } }, 2000)], ""))
                (list(&jobs, if self.known().is_some() { "It has no deploys yet." } else { "" }))
            }
        }
    }
}

fn job_row(host: &str, job: &JobSummary) -> Markup {
    let outcome = Outcome::of_status(job.status.into());
    html! {
        li.(class(outcome.tone)) { div {
            .head {
                a.title href={ "/admin/approve/" (host) "/" (job.job) } {
                    (title(&job.action))
                    @if let Some(name) = &job.git_ref { " of " (one_line(name.trim_start_matches("refs/heads/"), 100)) }
                }
                (badge(&outcome))
            }
            @if let Some(name) = &job.revision {
                p.detail { (revision(name)) " " bdi { (one_line(job.subject.as_deref().unwrap_or_default(), 200)) } }
            }
            small.facts {
                span { (gate_time(&job.requested)) }
                @if let Some(by) = &job.decided_by { span { (decision(job.status)) " by " (one_line(by, 100)) } }
            }
        } }
    }
}

pub fn decision(status: Status) -> &'static str {
    if status == Status::Denied { "Denied" } else { "Approved" }
}

//! An entry of the activity, as a list shows it.

use maud::{Markup, html};

use super::state::Console;
use super::widgets::{badge, class, time, url};
use crate::base::text::clip;
use crate::base::time::now;
use crate::server::audit::activity::{Activity, Category};
use crate::server::audit::jobs::Job;
use crate::server::http::page::Problem;
use crate::server::names::Workspace;
use crate::server::oauth::client::Client;
use crate::server::oauth::scope::Scope;

/// Stands for the host workspace in a filter. No sandbox can have this name.
pub const HOST: &str = "-";

/// A list item for the entry, with `button` beside it.
pub fn row(entry: &Activity, button: Option<Markup>) -> Markup {
    let Activity { id, client, client_name, subject, outcome, .. } = entry;
    let record = format!("/admin/audit?before={}", id + 1);
    html! {
        li.(class(outcome.tone)).read[entry.category == Category::Read] {
            div {
                .head { a.title href=(job_path(entry).unwrap_or(record)) { (entry.title()) } (badge(outcome)) }
                @if !subject.is_empty() { code.subject { (clip(subject, 2100)) } }
                @if !entry.inputs.is_empty() { small { (entry.inputs) } }
                @if !outcome.detail.is_empty() { p.detail { (outcome.detail) } }
                small.facts {
                    span { (time(entry.time_ms / 1000)) }
                    @if !outcome.took.is_empty() { span { (outcome.took) } }
                    @if !client_name.is_empty() {
                        a href=(url("/admin/activity", &[("client", client)])) { bdi { (client_name) } }
                    }
                    @for workspace in &entry.workspaces {
                        a href=(url("/admin/activity", &[("sandbox", filter_of(workspace))])) { (workspace.label()) }
                    }
                }
            }
            @if let Some(button) = button { (button) }
        }
    }
}

/// The value of the activity page's parameter `sandbox` that selects this workspace.
pub fn filter_of(workspace: &Workspace) -> &str {
    workspace.sandbox().map_or(HOST, |name| name.as_str())
}

/// The entry of the call that started a job, unless the trail has dropped it.
pub fn of_job(console: &Console, job: &Job) -> Result<Option<Activity>, Problem> {
    of_call(console, job.call)
}

pub fn of_call(console: &Console, call: i64) -> Result<Option<Activity>, Problem> {
    Ok(console.services.store.read(|db| console.reader(db).entry(call))?)
}

/// Whether the client may still change production.
pub fn may_deploy(console: &Console, client: &str) -> anyhow::Result<bool> {
    Ok(console.services.store.read(|db| Client::may(db, client, Scope::ProdWrite, now()))?)
}

/// The path of the page that shows the job's output.
pub fn job_path(entry: &Activity) -> Option<String> {
    let job = entry.job.as_ref()?;
    Some(match &entry.gateway {
        Some(gateway) => format!("/admin/approve/{gateway}/{job}"),
        None => format!("/admin/jobs/{job}?call={}", entry.id),
    })
}

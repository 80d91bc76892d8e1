//! An entry of the activity, as a list shows it.

use maud::{Markup, html};

use super::widgets::{badge, class, time, url};
use crate::base::text::clip;
use crate::base::time::now;
use crate::server::activity::{Entry, Kind, Reader};
use crate::server::http::page::Problem;
use crate::server::http::state::Server;
use crate::server::job_table::Job;
use crate::server::oauth::client::Client;
use crate::server::oauth::scope::Scope;
use crate::server::workspace::Workspace;

/// Stands for the host workspace in a filter. No sandbox can have this name.
pub const HOST: &str = "-";

/// A list item for the entry, with `button` beside it.
pub fn row(entry: &Entry, button: Option<Markup>) -> Markup {
    let Entry { id, client, client_name, subject, outcome, .. } = entry;
    let record = format!("/admin/audit?before={}", id + 1);
    html! {
        li.(class(outcome.tone)).read[entry.kind == Kind::Read] {
            div {
                .head { a.title href=(entry.job_path().unwrap_or(record)) { (entry.title()) } (badge(outcome)) }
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
pub fn of_job(server: &Server, job: &Job) -> Result<Option<Entry>, Problem> {
    of_call(server, job.call)
}

pub fn of_call(server: &Server, call: i64) -> Result<Option<Entry>, Problem> {
    let services = &server.services;
    Ok(services.store.read(|db| Reader::new(db, &services.jobs).entry(call))?)
}

/// Whether the client may still change production.
pub fn may_deploy(server: &Server, client: &str) -> anyhow::Result<bool> {
    Ok(server.services.store.read(|db| Client::may(db, client, Scope::ProdWrite, now()))?)
}

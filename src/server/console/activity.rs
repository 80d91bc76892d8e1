//! `/admin/activity`: what happened, newest first.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use axum::response::Response;
use maud::{Markup, html};

use super::entries::{self, HOST, filter_of};
use super::layout::{Page, framed};
use super::search::Search;
use super::session::Owner;
use super::widgets::{list, time, url};
use crate::base::time::{now, now_ms};
use crate::server::audit::activity::{Activity, Category, Tone};
use crate::server::audit::chain::Record;
use crate::server::audit::lookup::first_at;
use crate::server::http::forms::{Params, Query};
use crate::server::http::page::Problem;
use crate::server::oauth::client::Client;

pub const PAGE_SIZE: usize = 50;
/// How many records one page searches at most, so that a rare match cannot make it slow.
pub const MAX_READ: usize = 100_000;
const FILTERS: [&str; 7] = ["q", "show", "hours", "until", "until_ms", "client", "sandbox"];

pub async fn show(owner: Owner, Query(params): Query) -> Response {
    framed(&owner, page(&owner, params)).await
}

async fn page(owner: &Owner, params: Params) -> Result<Page<'static>, Problem> {
    let (entries, last) = find(owner, params.clone()).await?;
    let clients = owner.console.services.store.read(|db| Client::authorized(db, now()))?;
    let mut clients: Vec<(String, String)> = clients.into_iter().map(|(client, _)| (client.id, client.name)).collect();
    clients.extend(entries.iter().map(|entry| (entry.client.clone(), entry.client_name.clone())));
    let named = entries.iter().flat_map(|entry| &entry.workspaces).map(filter_of).chain([params.first("sandbox")]);
    let sandboxes: BTreeSet<&str> = named.filter(|name| !["", HOST].contains(name)).collect();

    let rows: Vec<Markup> = entries.iter().map(|entry| entries::row(entry, None)).collect();
    let filters = FILTERS.map(|name| (name, params.first(name)));
    let is_filtered = filters.iter().any(|(_, value)| !value.is_empty());
    let content = html! {
        (form(&params, clients, sandboxes))
        (list(&rows, if last.is_some() { "" } else if is_filtered { "Nothing matches." } else { "Nothing has happened yet." }))
        @if let Some(last) = &last { (older("/admin/activity", &filters, last, rows.len())) }
        p.quiet { "Each entry comes from the " a href=(url("/admin/audit", &[("q", params.first("q"))])) { "raw trail" } "." }
    };
    Ok(Page { title: "Activity", content, ..Page::default() })
}

/// The link to the next page, for a page that has not reached the trail's start.
pub fn older(path: &str, filters: &[(&str, &str)], last: &Record, shown: usize) -> Markup {
    let before = last.id.to_string();
    html! {
        @if shown < PAGE_SIZE { p.notice { "This is all that matches back to " (time(last.time_ms / 1000)) ". The trail goes on." } }
        .buttons { a.button href=(url(path, &[filters, &[("before", &before)]].concat())) { "Older" } }
    }
}

/// Returns a page of matching entries, and the last record that was read if there are older ones.
async fn find(owner: &Owner, params: Params) -> anyhow::Result<(Vec<Activity>, Option<Record>)> {
    let console = owner.console.clone();
    let query = move |db: &_| {
        let number = |name| params.first(name).parse::<i64>().ok();
        let until_ms = number("until_ms");
        let since_ms = number("hours")
            .map(|hours| until_ms.unwrap_or_else(now_ms).saturating_sub(hours.saturating_mul(3_600_000)));
        let start = since_ms.map_or(Ok(0), |time| first_at(db, time))?;
        let end = until_ms.map_or(Ok(i64::MAX), |time| first_at(db, time))?.min(number("before").unwrap_or(i64::MAX));
        let search = Search::new(params.first("q"));
        let sandbox = params.first("sandbox");
        let is_shown = |entry: &Activity| match params.first("show") {
            "failures" => entry.outcome.tone == Tone::Failed,
            "changes" => entry.category != Category::Read,
            _ => true,
        };
        let mut entries = Vec::new();
        let last = console.reader(db).backwards(&(start..end), params.all("client").next(), MAX_READ, |entry| {
            if is_shown(&entry)
                && (sandbox.is_empty() || entry.workspaces.iter().any(|workspace| filter_of(workspace) == sandbox))
                && (search.is_empty() || search.is_in(&entry.texts()))
            {
                entries.push(entry);
            }
            if entries.len() == PAGE_SIZE { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        Ok((entries, last))
    };
    owner.console.services.store.search(query).await
}

fn form(params: &Params, mut clients: Vec<(String, String)>, sandboxes: BTreeSet<&str>) -> Markup {
    clients.push((params.first("client").into(), params.first("client").into()));
    let mut seen = BTreeSet::from([""]);
    let mut client_options: Vec<(&str, &str)> = vec![("", "All")];
    for (id, name) in &clients {
        if seen.insert(id) {
            client_options.push((id, if name.is_empty() { "You" } else { name }));
        }
    }
    let workspaces =
        [("", "All"), (HOST, "Host workspace")].into_iter().chain(sandboxes.into_iter().map(|name| (name, name)));
    let select = |name: &'static str, label: &str, options: &[(&str, &str)]| {
        html! {
            label.field { (label) select name=(name) {
                @for (value, text) in options { option value=(value) selected[*value == params.first(name)] { (text) } }
            } }
        }
    };
    let is_open = ["hours", "until", "client", "sandbox"].into_iter().any(|name| !params.first(name).is_empty());
    html! {
        form.filters role="search" {
            .search {
                input type="search" name="q" value=(params.first("q")) aria-label="Search" placeholder="Any text";
                button name="show" value=(params.first("show")) { "Search" }
            }
            .tabs {
                @for (value, label) in [("", "Everything"), ("changes", "No reads"), ("failures", "Failures")] {
                    button name="show" value=(value) aria-pressed=(value == params.first("show")) { (label) }
                }
            }
            details open[is_open] {
                summary { "Time, client and sandbox" }
                .fields {
                    (select("hours", "Period", &[("", "Any"), ("1", "An hour"), ("24", "A day"), ("168", "A week")]))
                    label.field { "Until" input type="datetime-local" name="until" value=(params.first("until")); }
                    input type="hidden" name="until_ms" value=(params.first("until_ms"));
                    (select("client", "Client", &client_options))
                    (select("sandbox", "Sandbox", &workspaces.collect::<Vec<_>>()))
                }
                .buttons { button name="show" value=(params.first("show")) { "Apply" } a.button href="/admin/activity" { "Clear" } }
            }
        }
    }
}

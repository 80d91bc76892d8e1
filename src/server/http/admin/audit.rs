//! The audit trail, newest first, with a search.

use axum::extract::{RawQuery, State};
use axum::http::StatusCode;
use axum::response::Response;
use maud::{Markup, html};
use serde_json::Value;

use super::layout::frame;
use super::session::Owner;
use crate::base::json::{text, unquoted};
use crate::base::text::one_line;
use crate::base::time::timestamp;
use crate::server::audit::chain::{self, Filter};
use crate::server::http::page::Problem;
use crate::server::http::state::Shared;
use crate::server::oauth::Params;

const PAGE: usize = 50;

pub async fn show(State(server): Shared, RawQuery(raw): RawQuery, owner: Owner) -> Result<Response, Problem> {
    let params = Params::parse(raw.unwrap_or_default().as_bytes());
    let search = params.first("q");
    let before = params.all("before").find_map(|id| id.parse().ok());
    let store = server.services.store.clone();
    let filter = Filter { text: Some(search.into()), ..Filter::default() };
    // A search may read the whole trail, so it gets a connection and a thread of its own.
    let found = tokio::task::spawn_blocking(move || {
        let db = store.connect()?;
        let range = chain::newest(&db, &filter, 0..before.unwrap_or(i64::MAX), PAGE as i64)?;
        chain::search(&db, &filter, range, PAGE as i64)
    })
    .await;
    let records = found.map_err(anyhow::Error::from)?.map_err(anyhow::Error::from)?;
    let content = html! {
        form.row role="search" {
            input type="search" name="q" value=(search) aria-label="Search" placeholder="Any text";
            button { "Search" }
        }
        @for record in records.iter().rev() {
            .row { div {
                @let detail: Value = serde_json::from_str(&record.detail).unwrap_or_default();
                strong { (record.event) " " (one_line(text(&detail, "/tool"), 64)) }
                div { (facts(&detail)) }
                small { (timestamp(record.time_ms / 1000)) " · " (one_line(&record.client, 100)) " · #" (record.id) }
            } }
        }
        @match records.first() {
            None => p.quiet { "No record matches." },
            Some(oldest) if records.len() == PAGE => p {
                a href={ "?before=" (oldest.id) "&" (query(search)) } { "Older" }
            },
            Some(_) => {}
        }
    };
    Ok(frame(&owner, StatusCode::OK, "Audit trail", content))
}

pub fn query(search: &str) -> String {
    url::form_urlencoded::Serializer::new(String::new()).append_pair("q", search).finish()
}

/// A record's members in a row. The tool is in the heading, and its arguments and outcome are spread out.
fn facts(detail: &Value) -> Markup {
    html! {
        @for (name, value) in detail.as_object().into_iter().flatten().filter(|(name, _)| *name != "tool") {
            @if matches!(name.as_str(), "arguments" | "outcome") && value.is_object() {
                (facts(value))
            } @else {
                span.quiet { (one_line(name, 64)) } " " code { (one_line(&unquoted(value), 4000)) } " "
            }
        }
    }
}

//! `/admin/audit`: the trail's records as they are, newest first, with a search.

use std::ops::ControlFlow;

use axum::response::Response;
use maud::{Markup, html};
use serde_json::Value;

use super::activity::{MAX_READ, PAGE_SIZE, older};
use super::layout::{Page, framed};
use super::reader::Names;
use super::search::Search;
use super::session::Owner;
use super::widgets::{list, time};
use crate::base::json::{text, unquoted};
use crate::base::text::one_line;
use crate::server::audit::chain::Record;
use crate::server::audit::lookup;
use crate::server::http::forms::{Params, Query};
use crate::server::http::page::Problem;

/// A record as it is shown.
struct Shown {
    title: String,
    facts: Vec<[String; 2]>,
    origin: String,
}

pub async fn show(owner: Owner, Query(params): Query) -> Response {
    framed(&owner, page(&owner, params)).await
}

async fn page(owner: &Owner, params: Params) -> Result<Page<'static>, Problem> {
    let typed = params.first("q");
    let search = Search::new(typed);
    let before = params.first("before").parse().unwrap_or(i64::MAX);
    let query = move |db: &_| {
        let names = Names::new(db);
        let mut rows = Vec::new();
        let last = lookup::backwards(db, &(0..before), MAX_READ, |record| {
            let shown = Shown::of(record, &names.of(&record.client));
            if search.is_empty() || search.is_in(&shown.texts()) {
                rows.push(shown.row(record));
            }
            Ok(if rows.len() == PAGE_SIZE { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok((rows, last))
    };
    let (rows, last) = owner.console.services.store.search(query).await?;
    let content = html! {
        form.filters role="search" { .search {
            input type="search" name="q" value=(typed) aria-label="Search" placeholder="Any text";
            button { "Search" }
        } }
        (list(&rows, if last.is_some() { "" } else { "No record matches." }))
        @if let Some(last) = &last { (older("/admin/audit", &[("q", typed)], last, rows.len())) }
    };
    Ok(Page { title: "Raw trail", content, ..Page::default() })
}

impl Shown {
    fn of(record: &Record, name: &str) -> Self {
        let detail = record.parsed_detail();
        let client = one_line(&record.client, 100);
        let name = if name.is_empty() || name == client { String::new() } else { format!("{name} · ") };
        Self {
            title: format!("{} {}", record.event, one_line(text(&detail, "/tool"), 64)),
            facts: facts(&detail),
            origin: format!("{name}{client} · #{}", record.id),
        }
    }

    fn texts(&self) -> Vec<String> {
        [&self.title].into_iter().chain(self.facts.iter().flatten()).chain([&self.origin]).cloned().collect()
    }

    fn row(&self, record: &Record) -> Markup {
        html! {
            li { div {
                strong { (self.title) }
                div { @for [name, value] in &self.facts { span.quiet { (name) } " " code { (value) } " " } }
                small data-seconds { (time(record.time_ms / 1000)) " · " bdi { (self.origin) } }
            } }
        }
    }
}

/// A record's fields as names and values. `arguments` and `outcome` are flattened, and `tool` is left to the title.
fn facts(detail: &Value) -> Vec<[String; 2]> {
    let members = detail.as_object().into_iter().flatten().filter(|(name, _)| *name != "tool");
    let spread = |(name, value): (&String, &Value)| match name.as_str() {
        "arguments" | "outcome" if value.is_object() => facts(value),
        _ => vec![[one_line(name, 64), one_line(&unquoted(value), 4000)]],
    };
    members.flat_map(spread).collect()
}

//! The small parts that several pages have.

use std::time::UNIX_EPOCH;

use maud::{Markup, html};

use crate::base::text::one_line;
use crate::base::time::{Time, timestamp};
use crate::server::audit::activity::{Outcome, Tone};

/// A time in UTC, which the page's script replaces with the local time.
pub fn time(time: Time) -> Markup {
    let text = timestamp(time);
    html! { time datetime=(text) { (text.replace('T', " ").replace('Z', " UTC")) } }
}

/// Shows an RFC 3339 time from a gate as any other time. Any other text is shown as it is.
pub fn gate_time(text: &str) -> Markup {
    let seconds = humantime::parse_rfc3339(text).ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    seconds.map_or_else(|| html! { (one_line(text, 40)) }, |seconds| time(seconds.as_secs() as Time))
}

/// A commit's id is cut to its start. Any other revision, such as an image's tag, stays whole.
pub fn revision(name: &str) -> Markup {
    let short = if name.len() == 40 { name.get(..8).unwrap_or(name) } else { name };
    html! { code { (one_line(short, 100)) } }
}

pub fn class(tone: Tone) -> &'static str {
    match tone {
        Tone::Plain => "plain",
        Tone::Good => "good",
        Tone::Failed => "failed",
        Tone::Running => "running",
        Tone::Waiting => "waiting",
    }
}

pub fn badge(outcome: &Outcome) -> Markup {
    html! { @if !outcome.label.is_empty() { span.badge.(class(outcome.tone)) { (outcome.label) } } }
}

/// A list item that reports a problem. Unless `path` is empty, its title links there.
pub fn alarm(path: &str, title: &str, detail: &str) -> Markup {
    html! {
        li.failed { div {
            .head { @if path.is_empty() { strong { (title) } } @else { a.title href=(path) { (title) } } }
            @if !detail.is_empty() { p.detail { (one_line(detail, 500)) } }
        } }
    }
}

/// A heading, the list items `rows` or else the text `empty`, and then `after`.
pub fn section(title: &str, rows: &[Markup], empty: &str, after: &Markup) -> Markup {
    html! { section aria-label=(title) { h2 { (title) } (list(rows, empty)) (after) } }
}

pub fn list(rows: &[Markup], empty: &str) -> Markup {
    html! {
        @if !rows.is_empty() {
            ul.cards { @for row in rows { (row) } }
        } @else if !empty.is_empty() {
            p.empty { (empty) }
        }
    }
}

/// A button that leads to an action's confirmation page.
pub fn action(action: &str, id: &str, label: &str) -> Markup {
    html! { a.button href=(url(&format!("/admin/do/{action}"), &[("id", id)])) { (label) "…" } }
}

/// `path` with a query string, from which empty values are left out.
pub fn url(path: &str, query: &[(&str, &str)]) -> String {
    let given = query.iter().filter(|(_, value)| !value.is_empty());
    match url::form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish() {
        query if query.is_empty() => path.into(),
        query => format!("{path}?{query}"),
    }
}

pub fn count(number: usize, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}

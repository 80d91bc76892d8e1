//! What surrounds each of the owner's pages: the navigation, the pause switch, and what the last action did.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Response;
use maud::{Markup, html};

use super::session::Owner;
use crate::server::http::page::{self, Problem, Scripts};

/// The refresh interval of a page that shows a running job, or awaits an answer.
pub const FAST_REFRESH: Duration = Duration::from_secs(1);
pub const SLOW_REFRESH: Duration = Duration::from_secs(4);

const TABS: [(&str, &str); 6] = [
    ("/admin", "Overview"),
    ("/admin/activity", "Activity"),
    ("/admin/production", "Production"),
    ("/admin/sandboxes", "Sandboxes"),
    ("/admin/links", "Links"),
    ("/admin/clients", "Clients"),
];

static SCRIPTS: Scripts = Scripts::new(&[include_str!("console.js"), include_str!("passkey.js")]);

#[derive(Default)]
pub struct Page<'a> {
    pub status: StatusCode,
    pub title: &'a str,
    /// How often the browser fetches the page again, and replaces the parts that have changed.
    pub refresh: Option<Duration>,
    pub content: Markup,
}

pub fn frame(owner: &Owner, Page { status, title, refresh, content }: Page) -> Response {
    let is_paused = owner.console.services.store.is_paused();
    let body = html! {
        a.skip href="#content" { "Skip to the page" }
        header {
            .brand { strong { "mcp-sandbox" } small { (owner.console.public.host()) } }
            #switch data-live {
                @if is_paused {
                    a.button href="/admin/do/resume" { "Resume…" }
                } @else {
                    form method="post" action="/admin/do/pause" { (owner.token_field()) button.danger { "Pause" } }
                }
            }
            nav aria-label="Pages" {
                @for (path, name) in TABS { a href=(path) aria-current=[(name == title).then_some("page")] { (name) } }
            }
        }
        main.console #content {
            @if let Some(said) = owner.take_message() { p.said role="status" { (said) } }
            p.notice #stale role="status" hidden { "The server does not answer, so this page may be out of date." }
            #page data-live data-refresh=[refresh.map(|after| after.as_millis())] {
                div {
                    @if is_paused {
                        p.problem { strong { "Agent access is paused." } " Every tool call and shared link is refused." }
                    }
                    h1 { (title) }
                }
                (content)
            }
        }
        footer {
            a href="/admin/audit" { "Raw trail" }
            a href="/admin/passkeys" { "Passkeys" }
            form method="post" action="/admin/sign-out" { (owner.token_field()) button.link { "Sign out" } }
        }
    };
    page::document(status, title, body, &SCRIPTS)
}

pub fn problem(owner: &Owner, Problem(status, text): Problem) -> Response {
    let refresh = (status.is_server_error() && owner.is_get).then_some(SLOW_REFRESH);
    frame(
        owner,
        Page { status, title: "That did not work", refresh, content: html! { p.problem role="alert" { (text) } } },
    )
}

/// Renders the page, or its error, with the navigation around it.
pub async fn framed(owner: &Owner, page: impl Future<Output = Result<Page<'_>, Problem>>) -> Response {
    match page.await {
        Ok(page) => frame(owner, page),
        Err(failure) => problem(owner, failure),
    }
}

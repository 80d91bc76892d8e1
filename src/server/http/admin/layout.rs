//! The navigation around each of the owner's pages.

use axum::http::StatusCode;
use axum::response::Response;
use maud::{Markup, html};

use super::session::Owner;
use crate::server::http::page;

pub fn frame(owner: &Owner, status: StatusCode, title: &str, content: Markup) -> Response {
    let content = html! {
        nav {
            a href="/admin" { "Overview" }
            a href="/admin/audit" { "Audit" }
            a href="/admin/passkeys" { "Passkeys" }
            form method="post" action="/admin/sign-out" { (owner.token_field()) button { "Sign out" } }
        }
        h1 { (title) }
        (content)
    };
    page::render(status, title, content)
}

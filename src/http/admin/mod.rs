//! `/admin`: the owner's pages, rendered on the server.

mod approval;
mod console;
mod session;
mod trail;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, post};
use maud::{Markup, html};

use super::{Server, page};
use session::Owner;
pub use session::Sessions;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/admin", get(console::overview))
        .route("/admin/do/{action}", post(console::act))
        .route("/admin/audit", get(trail::show))
        .route("/admin/sign-in", post(session::sign_in))
        .route("/admin/sign-out", post(session::sign_out))
        .route("/admin/passkeys", get(approval::enrol))
        .route("/admin/approve/{gateway}/{job}", get(approval::show).post(approval::decide))
}

fn frame(owner: &Owner, status: StatusCode, title: &str, content: Markup) -> Response {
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

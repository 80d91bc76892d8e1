//! `/admin`: the owner's pages, rendered on the server.
//!
//! One script shows local times, and refetches the page to replace the parts that have changed. A page waits only
//! briefly for production, and is filled in at its next refresh.

pub mod actions;
mod activity;
mod approval;
mod audit;
mod clients;
mod confirmation;
mod diff;
mod entries;
pub mod events;
mod given;
mod job;
mod layout;
mod links;
mod outcomes;
mod overview;
mod passkeys;
mod production;
pub mod reader;
mod sandboxes;
mod search;
mod session;
pub mod sessions;
pub mod state;
pub mod stops;
mod widgets;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::response::Redirect;
use axum::routing::{any, get, post};

use crate::server::http::page::Problem;
use session::Owner;
use state::Console;

pub fn routes(console: Arc<Console>) -> Router {
    let home = async || Redirect::to("/admin");
    let missing =
        async |owner: Owner| layout::problem(&owner, Problem(StatusCode::NOT_FOUND, "There is no such page.".into()));
    Router::new()
        .route("/admin", get(overview::show))
        .route("/admin/", get(home))
        .route("/admin/activity", get(activity::show))
        .route("/admin/audit", get(audit::show))
        .route("/admin/jobs/{job}", get(job::show))
        .route("/admin/production", get(production::show))
        .route("/admin/approve/{gateway}/{job}", get(approval::show).post(approval::decide))
        .route("/admin/sandboxes", get(sandboxes::show))
        .route("/admin/links", get(links::show))
        .route("/admin/clients", get(clients::show))
        .route("/admin/passkeys", get(passkeys::show))
        .route("/admin/do/{action}", get(confirmation::show).post(actions::act))
        .route("/admin/sign-in", get(session::return_to_page).post(session::sign_in))
        .route("/admin/sign-out", post(session::sign_out).get(home))
        .route("/admin/{*rest}", any(missing))
        .with_state(console)
}

//! `/admin`: the owner's pages, rendered on the server.

mod approval;
mod audit;
mod console;
mod diff;
mod layout;
mod session;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};

use super::state::Server;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/admin", get(console::overview))
        .route("/admin/do/{action}", post(console::act))
        .route("/admin/audit", get(audit::show))
        .route("/admin/sign-in", post(session::sign_in))
        .route("/admin/sign-out", post(session::sign_out))
        .route("/admin/passkeys", get(approval::enrol))
        .route("/admin/approve/{gateway}/{job}", get(approval::show).post(approval::decide))
}

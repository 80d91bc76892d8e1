//! What shared links lead to. Nothing of the agent's is ever shown on the server's own origin.

mod access;
mod connector;
mod download;
pub mod files;
pub mod origins;
pub mod preview;

use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::routing::get;

use crate::server::config::values::PublicUrl;
use crate::server::limits::semaphores::Semaphores;
use crate::server::links::state::Links;
use access::Site;
use preview::Previews;

/// Adds the routes of downloads and uploads, and takes every request for a preview's host name away from the router.
pub fn add_to(router: Router, links: Arc<Links>, public: &PublicUrl) -> Router {
    let site = Arc::new(Site {
        services: links.workspaces.services.clone(),
        links,
        public: public.clone(),
        transfers: Semaphores::default(),
    });
    let files = get(files::get).put(files::put).with_state(site.clone());
    router.route("/share/{token}", files).layer(from_fn_with_state(Previews::new(site), preview::intercept))
}

//! OAuth's routes.

mod consent;
mod metadata;
mod token;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};

use crate::server::oauth::authority::Authority;

/// The routes that clients call by themselves.
pub fn for_clients(authority: Arc<Authority>) -> Router {
    Router::new()
        .route("/.well-known/oauth-protected-resource", get(metadata::resource))
        .route("/.well-known/oauth-protected-resource/mcp", get(metadata::resource))
        .route("/.well-known/oauth-authorization-server", get(metadata::authorization_server))
        .route("/.well-known/oauth-authorization-server/mcp", get(metadata::authorization_server))
        .route("/register", post(token::register))
        .route("/token", post(token::token))
        .route("/revoke", post(token::revoke))
        .with_state(authority)
}

/// The consent page.
pub fn for_the_owner(authority: Arc<Authority>) -> Router {
    Router::new().route("/authorize", get(consent::show).post(consent::decide)).with_state(authority)
}

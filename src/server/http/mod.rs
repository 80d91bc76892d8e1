//! The routes. Handlers translate between HTTP and the modules that decide.

mod admin;
mod authentication;
mod body;
mod consent;
mod forms;
mod headers;
mod health;
mod home;
pub mod listen;
mod metadata;
mod oauth_reply;
mod page;
mod rest;
mod rights;
mod sessions;
pub mod share;
mod state;
mod status;
mod status_cache;
mod token;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderName, header};
use axum::routing::{any, get, post};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use crate::server::config::PublicUrl;
use crate::server::oauth::password::Password;
use crate::server::services::Services;
use share::preview::Previews;
use state::Server;

pub fn router(services: Arc<Services>, public: PublicUrl, password: Password) -> Router {
    let server = Arc::new(Server::new(services, public, password));

    // No cookie opens any of these routes, so any page may read what they answer.
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::any())
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([header::WWW_AUTHENTICATE, HeaderName::from_static("mcp-protocol-version")])
        .max_age(Duration::from_secs(7200));
    let allowed = server.clone();
    let known_origins = AllowOrigin::predicate(move |origin, _| authentication::is_allowed_origin(&allowed, origin));
    let oauth = Router::new()
        .route("/.well-known/oauth-protected-resource", get(metadata::resource))
        .route("/.well-known/oauth-protected-resource/mcp", get(metadata::resource))
        .route("/.well-known/oauth-authorization-server", get(metadata::authorization_server))
        .route("/.well-known/oauth-authorization-server/mcp", get(metadata::authorization_server))
        .route("/register", post(token::register))
        .route("/token", post(token::token))
        .route("/revoke", post(token::revoke));
    let with_forms = admin::routes()
        .route("/authorize", get(consent::show).post(consent::decide))
        .route_layer(axum::middleware::from_fn_with_state(server.clone(), forms::on_own_host));
    Router::new()
        .route("/mcp", any(authentication::mcp))
        .route("/mcp/", any(authentication::mcp))
        .layer(cors.clone().allow_origin(known_origins))
        .merge(oauth.layer(cors))
        .merge(with_forms)
        .route("/sandbox/create", post(rest::create))
        .route("/sandbox/{id}/run", post(rest::run))
        .route("/sandbox/{id}/stop", post(rest::stop))
        .route("/sandbox/{id}/status", get(rest::status))
        .route("/share/{token}", get(share::files::get).put(share::files::put))
        .route("/health", get(health::health))
        .route("/metrics", get(health::metrics))
        .route("/favicon.ico", get(home::favicon))
        .route("/", get(home::home))
        .fallback(home::not_found)
        .layer(axum::middleware::from_fn_with_state(Previews::new(server.clone()), share::preview::intercept))
        .with_state(server)
}

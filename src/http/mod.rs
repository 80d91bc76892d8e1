//! The routes. Handlers translate between HTTP and the modules that decide.

mod admin;
pub mod body;
mod consent;
mod guard;
pub mod listen;
mod metadata;
mod page;
mod scripts;
mod share;
mod token;
mod watch;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Json, Router};

use serde_json::json;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use crate::app::App;
use crate::config::PublicUrl;
use crate::mcp;
use crate::oauth::password::Password;
use crate::oauth::{Code, Error};
use crate::places::Places;
use crate::throttle::Throttle;

pub struct Server {
    app: Arc<App>,
    public: PublicUrl,
    password: Password,
    mcp: mcp::Http,
    bodies: body::Budget,
    /// Those under way, by link.
    transfers: Places,
    /// Registrations and document fetches, by source.
    newcomers: Throttle,
    sessions: admin::Sessions,
    started: Instant,
    health: watch::Health,
}

type Shared = State<Arc<Server>>;

pub fn router(app: Arc<App>, public: PublicUrl, password: Password) -> Router {
    let mcp = mcp::Http::new(app.clone());
    let server = Arc::new(Server {
        app,
        public,
        password,
        mcp,
        bodies: Default::default(),
        transfers: Places::default(),
        newcomers: Throttle::new(300, 60),
        sessions: Default::default(),
        started: Instant::now(),
        health: Default::default(),
    });

    // No cookie opens any of these routes, so any page may read what they answer.
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::any())
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([header::WWW_AUTHENTICATE, HeaderName::from_static("mcp-protocol-version")])
        .max_age(Duration::from_secs(7200));
    let allowed = server.clone();
    let known_origins = AllowOrigin::predicate(move |origin, _| guard::is_allowed_origin(&allowed, origin));
    let oauth = Router::new()
        .route("/.well-known/oauth-protected-resource", get(metadata::resource))
        .route("/.well-known/oauth-protected-resource/mcp", get(metadata::resource))
        .route("/.well-known/oauth-authorization-server", get(metadata::authorization_server))
        .route("/.well-known/oauth-authorization-server/mcp", get(metadata::authorization_server))
        .route("/register", post(token::register))
        .route("/token", post(token::token))
        .route("/revoke", post(token::revoke));
    Router::new()
        .route("/mcp", any(guard::mcp))
        .route("/mcp/", any(guard::mcp))
        .layer(cors.clone().allow_origin(known_origins))
        .merge(oauth.layer(cors))
        .merge(admin::routes())
        .route("/authorize", get(consent::show).post(consent::decide))
        .route("/sandbox/create", post(scripts::create))
        .route("/sandbox/{id}/run", post(scripts::run))
        .route("/sandbox/{id}/stop", post(scripts::stop))
        .route("/sandbox/{id}/status", get(scripts::status))
        .route("/share/{token}", get(share::get).put(share::put))
        .route("/health", get(watch::health))
        .route("/metrics", get(watch::metrics))
        .route("/", get(page::home))
        .fallback(page::not_found)
        .layer(axum::middleware::from_fn_with_state(server.clone(), share::preview::intercept))
        .with_state(server)
}

fn header_text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// The value of an `Authorization` header, if it has this scheme.
fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (named, value) = header_text(headers, header::AUTHORIZATION)?.split_once(' ')?;
    named.eq_ignore_ascii_case(scheme).then(|| value.trim())
}

/// JSON that no cache may keep.
fn private_json(status: StatusCode, body: serde_json::Value) -> Response {
    (status, [(header::CACHE_CONTROL, "no-store"), (header::PRAGMA, "no-cache")], Json(body)).into_response()
}

fn status_of(error: &Error) -> StatusCode {
    match error.code {
        Code::InvalidClient | Code::InvalidToken => StatusCode::UNAUTHORIZED,
        Code::TemporarilyUnavailable => StatusCode::TOO_MANY_REQUESTS,
        Code::ServerError => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut response =
            private_json(status_of(&self), json!({ "error": self.code, "error_description": self.description }));
        if self.code == Code::InvalidClient {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"mcp-sandbox\""));
        }
        response
    }
}

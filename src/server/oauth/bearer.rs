//! Authenticates a request: host, origin and bearer token, in that order, before any body is read.

use axum::Json;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use url::Url;

use super::authority::Authority;
use super::events::RouteRefused;
use super::grant::{self, Caller};
use super::scope::{Scope, Scopes};
use super::{Code, Error};
use crate::base::time::now;
use crate::server::config::values::is_loopback;
use crate::server::http::headers::{credentials, header_text};
use crate::server::http::listen::{Party, Peer};

const VENDOR_ORIGINS: [&str; 3] = ["https://claude.ai", "https://claude.com", "https://chatgpt.com"];

pub async fn admit(authority: &Authority, parts: &Parts) -> Result<Caller, Response> {
    if !header_text(&parts.headers, header::HOST).is_some_and(|host| is_own_host(authority, host)) {
        let reason = format!(
            "This server is {}. Use that URL, set public_url to the one you use, \
             or have the proxy pass the Host header on.",
            authority.public.origin
        );
        return Err(rpc_error(StatusCode::FORBIDDEN, &reason));
    }
    if parts.headers.get(header::ORIGIN).is_some_and(|origin| !is_allowed_origin(authority, origin)) {
        return Err(rpc_error(
            StatusCode::FORBIDDEN,
            "Pages of this origin may not call the server. The owner can add it to allowed_origins.",
        ));
    }
    let Some(token) = credentials(&parts.headers, "Bearer") else {
        let response = Code::InvalidToken.because("The request has no access token. Sign in first.").into_response();
        // RFC 6750 §3.1: a request without credentials gets no error code.
        return Err(challenge(authority, response, "", Scopes::all()));
    };
    let peer = parts.extensions.get::<Peer>();
    let store = &authority.services.store;
    let authenticated = store.read(|db| grant::authenticate(db, token, now())).map(|caller| match caller {
        Ok(caller) if store.is_being_revoked(&caller.client) => {
            Err(Code::InvalidToken.because("The access token is revoked: the owner revoked this client."))
        }
        other => other,
    });
    match authenticated {
        Ok(Ok(caller)) => {
            peer.inspect(|peer| peer.belongs_to(Party::Client(caller.client.clone())));
            Ok(caller)
        }
        Ok(Err(error)) => {
            RouteRefused::new("/mcp", peer, &error.description).note(&authority.services).await;
            let detail = format!("error=\"invalid_token\", error_description=\"{}\", ", error.description);
            Err(challenge(authority, error.into_response(), &detail, Scopes::all()))
        }
        Err(failure) => Err(Error::from(failure).into_response()),
    }
}

/// Names the scopes held as well, so that a client which asks again loses none.
pub fn lacks_scope(authority: &Authority, mut response: Response, held: Scopes, missing: Scope) -> Response {
    *response.status_mut() = StatusCode::FORBIDDEN;
    challenge(authority, response, "error=\"insufficient_scope\", ", held.iter().chain([missing]).collect())
}

/// Loopback pages, such as the Inspector's, still need a token.
pub fn is_allowed_origin(authority: &Authority, origin: &HeaderValue) -> bool {
    let origin = origin.to_str().unwrap_or_default();
    let configured = authority.services.config.allowed_origins.iter().map(|origin| origin.0.as_str());
    configured.chain(VENDOR_ORIGINS).chain([authority.public.origin.as_str()]).any(|allowed| allowed == origin)
        || Url::parse(origin).is_ok_and(|url| is_loopback(&url))
}

/// Stops DNS rebinding. Some proxies send the address that they connect to, so the server's own ones pass.
fn is_own_host(authority: &Authority, host: &str) -> bool {
    Url::parse(&format!("http://{host}")).is_ok_and(|url| {
        let is_listen_address = url.host_str().map(|host| host.trim_matches(['[', ']']))
            == Some(&authority.services.config.listen.0.ip().to_string());
        url.host_str() == Some(authority.public.host()) || is_loopback(&url) || is_listen_address
    })
}

fn challenge(authority: &Authority, mut response: Response, detail: &str, scopes: Scopes) -> Response {
    let origin = &authority.public.origin;
    let challenge = format!(
        "Bearer {detail}resource_metadata=\"{origin}/.well-known/oauth-protected-resource/mcp\", scope=\"{scopes}\""
    );
    response
        .headers_mut()
        .extend(HeaderValue::from_str(&challenge).map(|challenge| (header::WWW_AUTHENTICATE, challenge)));
    response
}

/// The body has not been read, so there is no id. MCP leaves it out then, where JSON-RPC would have null.
pub fn rpc_error(status: StatusCode, message: &str) -> Response {
    (status, Json(json!({ "jsonrpc": "2.0", "error": { "code": -32600, "message": message } }))).into_response()
}

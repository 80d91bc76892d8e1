//! The two transports.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Request, Response};
use axum::routing::any;
use bytes::Bytes;
use futures_util::TryStreamExt;
use rmcp::ServiceExt;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::Value;

use super::exchange::Exchange;
use super::handler::Handler;
use crate::server::call::dispatcher::Dispatcher;
use crate::server::call::endpoint::Endpoint;
use crate::server::call::extras::Extras;
use crate::server::http::body::MAX_BODY;
use crate::server::http::page::Problem;
use crate::server::limits::reservation::Reservation;
use crate::server::oauth::bearer::{admit, lacks_scope, rpc_error};
use crate::server::oauth::grant::Caller;
use crate::server::oauth::scope::Scope;

struct Http {
    endpoint: Arc<Endpoint>,
    service: StreamableHttpService<Handler, NeverSessionManager>,
}

pub fn routes(endpoint: Arc<Endpoint>, extras: Extras) -> Router {
    let http = Arc::new(Http::new(endpoint, extras));
    Router::new().route("/mcp", any(answer)).route("/mcp/", any(answer)).with_state(http)
}

/// Authenticates a request before it reads its body.
async fn answer(State(http): State<Arc<Http>>, request: Request<Body>) -> Response<Body> {
    let Endpoint { authority, bodies, .. } = &*http.endpoint;
    let (parts, body) = request.into_parts();
    let caller = match admit(authority, &parts).await {
        Ok(caller) => caller,
        Err(refusal) => return refusal,
    };
    let (body, reservation) = match bodies.read(&caller.client, &parts.headers, body).await {
        Ok(read) => read,
        Err(Problem(status, reason)) => return rpc_error(status, &reason),
    };
    let held = caller.scopes;
    match http.handle(caller, parts, body, reservation).await {
        (response, Some(missing)) => lacks_scope(authority, response, held, missing),
        (response, None) => response,
    }
}

impl Http {
    fn new(endpoint: Arc<Endpoint>, extras: Extras) -> Self {
        // Host and origin have been checked by then, ahead of authentication.
        let config = StreamableHttpServerConfig::default()
            .with_legacy_session_mode(false)
            .with_json_response(true)
            .with_max_request_body_bytes(MAX_BODY)
            .disable_allowed_hosts();
        let handler = Handler::new(endpoint.dispatcher.clone(), extras, None);
        Self { endpoint, service: StreamableHttpService::new(move || Ok(handler.clone()), Arc::default(), config) }
    }

    /// Returns the response, and the scope that a tool call was refused for, if any.
    async fn handle(
        &self,
        caller: Caller,
        mut parts: Parts,
        body: Bytes,
        reservation: Reservation,
    ) -> (Response<Body>, Option<Scope>) {
        repair(&mut parts, &body);
        let exchange = Exchange::new(caller, reservation);
        parts.extensions.insert(exchange.clone());
        let response = self.service.handle(Request::from_parts(parts, Body::from(body))).await;
        let missing = exchange.missing.get().copied();
        let body = |body| {
            if exchange.reservation.0.is_empty() {
                return Body::new(body);
            }
            let hold = move |piece| Bytes::from_owner(Unsent { piece, _exchange: exchange.clone() });
            Body::from_stream(Body::new(body).into_data_stream().map_ok(hold))
        };
        (response.map(body), missing)
    }
}

/// A reply can echo all of a large request, in its id. So the request's reservation is held until the reply has left.
struct Unsent {
    piece: Bytes,
    _exchange: Arc<Exchange>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.piece
    }
}

pub async fn serve_stdio(dispatcher: Arc<Dispatcher>, extras: Extras, caller: Caller) -> anyhow::Result<()> {
    let handler = Handler::new(dispatcher, extras, Some(Exchange::new(caller, Reservation::default())));
    match handler.serve(rmcp::transport::stdio()).await {
        Ok(service) => Ok(service.waiting().await.map(drop)?),
        Err(rmcp::service::ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Corrects what real clients send and rmcp would refuse.
fn repair(parts: &mut Parts, body: &[u8]) {
    let headers = &mut parts.headers;
    let accept = headers.get("accept").and_then(|value| value.to_str().ok()).unwrap_or("*/*");
    if accept.contains("*/*") || accept.contains("application/json") {
        headers.insert("accept", HeaderValue::from_static("application/json, text/event-stream"));
    }
    // claude.ai has been seen to send a 2026-07-28 body under the header of 2025-11-25.
    if headers.get("mcp-protocol-version").is_none_or(|version| version != "2025-11-25")
        || memchr::memmem::find(body, b"\"2026-07-28\"").is_none()
    {
        return;
    }
    let message: Value = serde_json::from_slice(body).unwrap_or_default();
    let header = |pointer| HeaderValue::from_str(message.pointer(pointer)?.as_str()?).ok();
    if let Some(version) =
        header("/params/_meta/io.modelcontextprotocol~1protocolVersion").filter(|version| version == "2026-07-28")
    {
        headers.insert("mcp-protocol-version", version);
        for (name, value) in [
            ("mcp-method", header("/method")),
            ("mcp-name", ["/params/name", "/params/uri", "/params/taskId"].into_iter().find_map(header)),
        ] {
            if let Some(value) = value {
                headers.entry(name).or_insert(value);
            }
        }
    }
}

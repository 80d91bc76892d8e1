//! The owner's forms and query strings: where a form may come from.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};

use super::body;
use super::headers::header_text;
use super::page::Problem;
use crate::server::config::values::PublicUrl;

/// A query string or form. Unknown parameters are ignored, and an empty one counts as absent (RFC 6749 §3.1).
#[derive(Clone, Default)]
pub struct Params(pub Vec<(String, String)>);

impl Params {
    pub fn parse(encoded: &[u8]) -> Self {
        Self(url::form_urlencoded::parse(encoded).into_owned().filter(|(_, value)| !value.is_empty()).collect())
    }

    pub fn all(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// Reads a field of the owner's own forms, where absent and empty are the same.
    pub fn first(&self, name: &'static str) -> &str {
        self.all(name).next().unwrap_or_default()
    }
}

/// Extracts the request's query string.
pub struct Query(pub Params);

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(Params::parse(parts.uri.query().unwrap_or_default().as_bytes())))
    }
}

/// Reads a form, unless another origin sent it. A sibling subdomain or another port is another origin.
pub async fn read_form(public: &PublicUrl, headers: &HeaderMap, body: Body) -> Result<Params, Problem> {
    let origin = &public.origin;
    if headers.get(header::ORIGIN).is_some_and(|sender| sender != origin) {
        return Err(Problem(
            StatusCode::FORBIDDEN,
            format!("This form was not sent from {origin}. Open the page there, or correct public_url."),
        ));
    }
    Ok(Params::parse(&body::small(headers, body).await?))
}

/// Sends a browser that has come by another name of this machine to the one from which forms are taken. Behind a proxy
/// the `Host` header may be the proxy's choice, so this is only for a local server.
pub async fn on_own_host(State(public): State<Arc<PublicUrl>>, request: Request, next: Next) -> Response {
    let host = header_text(request.headers(), header::HOST).and_then(|host| host.parse::<Authority>().ok());
    let is_other = host.is_some_and(|host| !host.host().eq_ignore_ascii_case(public.host()));
    match request.uri().path_and_query() {
        Some(path) if is_other && public.is_local() && request.method() == Method::GET => {
            Redirect::temporary(&format!("{}{path}", public.origin)).into_response()
        }
        _ => next.run(request).await,
    }
}

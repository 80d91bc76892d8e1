//! The owner's forms and query strings: where a form may come from, and the password in it.

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use serde_json::json;

use super::body;
use super::headers::header_text;
use super::listen::Peer;
use super::page::Problem;
use super::state::{Server, Shared};
use crate::base::time::now_ms;
use crate::server::oauth::Params;
use crate::server::oauth::password::Verdict;

/// Extracts the request's query string.
pub struct Query(pub Params);

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(Params::parse(parts.uri.query().unwrap_or_default().as_bytes())))
    }
}

/// Reads a form, unless another origin sent it. A sibling subdomain or another port is another origin.
pub async fn read_form(server: &Server, headers: &HeaderMap, body: Body) -> Result<Params, Problem> {
    let origin = &server.public.origin;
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
pub async fn on_own_host(State(server): Shared, request: Request, next: Next) -> Response {
    let host = header_text(request.headers(), header::HOST).and_then(|host| host.parse::<Authority>().ok());
    let is_other = host.is_some_and(|host| !host.host().eq_ignore_ascii_case(server.public.host()));
    match request.uri().path_and_query() {
        Some(path) if is_other && server.public.is_local() && request.method() == Method::GET => {
            Redirect::temporary(&format!("{}{path}", server.public.origin)).into_response()
        }
        _ => next.run(request).await,
    }
}

pub fn password_field(problem: Option<&Problem>) -> Markup {
    html! {
        label.field {
            "Admin password"
            input type="password" name="password" autocomplete="current-password" required autofocus[problem.is_some()];
        }
        @if let Some(problem) = problem { p.problem role="alert" { (problem.1) } }
    }
}

pub async fn check_password(server: &Server, peer: &Peer, form: &Params) -> Result<(), Problem> {
    let attempt = form.first("password");
    let (problem, reason) = match server.password.check(attempt, &peer.source, now_ms()).await? {
        Verdict::Right => return Ok(()),
        Verdict::Wrong => (Problem(StatusCode::UNAUTHORIZED, "The password is wrong.".into()), "wrong password"),
        Verdict::Wait(seconds) => {
            let message = format!(
                "There have been too many wrong guesses. Try again in {seconds} s, \
                 or get a one-time password on the server: mcp-sandbox password once"
            );
            (Problem(StatusCode::TOO_MANY_REQUESTS, message), "too many guesses")
        }
    };
    server.services.audit.refusal("-", json!({ "route": "sign-in", "source": peer.source, "reason": reason })).await;
    Err(problem)
}

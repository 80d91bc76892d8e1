//! What the HTML pages share: the frame, the security headers, and the password field.

use std::sync::LazyLock;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde_json::json;

use super::listen::Peer;
use super::{Server, Shared, body};
use crate::common::{now_ms, sha256};
use crate::oauth::Params;
use crate::oauth::password::Verdict;

const STYLE: &str = include_str!("page.css");
pub const PASSKEY_SCRIPT: &str = include_str!("admin/passkey.js");

/// There is no `form-action`, as browsers apply it to the redirect back to the client.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, passkey, upload] = [STYLE, PASSKEY_SCRIPT, super::share::UPLOAD_SCRIPT]
        .map(|text| base64::engine::general_purpose::STANDARD.encode(sha256(text)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{passkey}' 'sha256-{upload}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
});

/// What went wrong, to show to a person.
pub struct Problem(pub StatusCode, pub String);

pub fn render(status: StatusCode, title: &str, content: Markup) -> Response {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · mcp-sandbox" }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body { main { (content) } }
        }
    };
    let headers = [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CONTENT_SECURITY_POLICY, POLICY.as_str()),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // Under `no-referrer`, a browser would send its forms with `Origin: null`.
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (status, headers, page.into_string()).into_response()
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        render(self.0, "That did not work", html! { h1 { "That did not work" } p.problem { (self.1) } })
    }
}

impl From<Problem> for Response {
    fn from(problem: Problem) -> Self {
        problem.into_response()
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, crate::oauth::Error::from(error).description)
    }
}

/// A form from one of this server's own pages. A sibling subdomain or another port is not one.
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
    let problem = match server.password.check(attempt, &peer.source, now_ms()).await? {
        Verdict::Right => return Ok(()),
        Verdict::Wrong => Problem(StatusCode::UNAUTHORIZED, "The password is wrong.".into()),
        Verdict::Wait(seconds) => Problem(
            StatusCode::TOO_MANY_REQUESTS,
            format!(
                "There have been too many wrong guesses. Try again in {seconds} s, \
                 or get a one-time password on the server: mcp-sandbox password once"
            ),
        ),
    };
    let reason = if problem.0 == StatusCode::UNAUTHORIZED { "wrong password" } else { "too many guesses" };
    server.app.audit.refusal("-", json!({ "route": "sign-in", "source": peer.source, "reason": reason })).await;
    Err(problem)
}

pub async fn home(State(server): Shared) -> Response {
    let content = html! {
        h1 { "mcp-sandbox" }
        p { "Add this URL to your MCP client:" }
        pre { (server.public.resource()) }
        p { a href="/admin" { "Owner's sign-in" } }
    };
    render(StatusCode::OK, "Connect", content)
}

pub async fn not_found(State(server): Shared) -> Response {
    let reason = format!("There is nothing here. The MCP endpoint is {}", server.public.resource());
    (StatusCode::NOT_FOUND, axum::Json(json!({ "error": "not_found", "error_description": reason }))).into_response()
}

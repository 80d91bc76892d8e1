//! What the HTML pages share: the frame and the security headers.

use std::sync::OnceLock;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::status::status_for;
use crate::base::crypto::sha256;
use crate::base::text::clip;
use crate::protocol::error::Error;

const STYLE: &str = include_str!("page.css");

/// The scripts that a page runs. The browser is told to run no others.
pub struct Scripts {
    texts: &'static [&'static str],
    policy: OnceLock<String>,
}

static NO_SCRIPTS: Scripts = Scripts::new(&[]);

impl Scripts {
    pub const fn new(texts: &'static [&'static str]) -> Self {
        Self { texts, policy: OnceLock::new() }
    }

    /// There is no `form-action`, as browsers apply it to the redirect back to the client.
    fn policy(&self) -> &str {
        self.policy.get_or_init(|| {
            let hash =
                |text: &str| format!("'sha256-{}'", base64::engine::general_purpose::STANDARD.encode(sha256(text)));
            let scripts: Vec<String> = self.texts.iter().map(|text| hash(text)).collect();
            let scripts = if scripts.is_empty() { "'none'".into() } else { scripts.join(" ") };
            format!(
                "default-src 'none'; style-src {}; script-src {scripts}; \
                 connect-src 'self'; img-src 'self'; base-uri 'none'; frame-ancestors 'none'",
                hash(STYLE)
            )
        })
    }
}

/// An error page's status and message, which a person reads.
pub struct Problem(pub StatusCode, pub String);

/// A page that has only one box of content, without the console's navigation.
pub fn render(status: StatusCode, title: &str, content: Markup) -> Response {
    document(status, title, card(content), &NO_SCRIPTS)
}

pub fn card(content: Markup) -> Markup {
    html! { main.card { (content) } }
}

pub fn document(status: StatusCode, title: &str, body: Markup, scripts: &Scripts) -> Response {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · mcp-sandbox" }
                link rel="icon" href="/favicon.ico";
                style { (PreEscaped(STYLE)) }
            }
            body { (body) @for text in scripts.texts { script { (PreEscaped(text)) } } }
        }
    };
    let headers = [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CONTENT_SECURITY_POLICY, scripts.policy()),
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

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self(status_for(error.kind), clip(&error.message, 2000))
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        if error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) == Some(rusqlite::ErrorCode::DiskFull) {
            let text = "The disk is full, so that could not be stored. Free some space, and try again. \
                        Pause, revoke, stop and delete work without any.";
            return Self(StatusCode::INSUFFICIENT_STORAGE, text.into());
        }
        tracing::error!("{error:#}");
        Self(StatusCode::INTERNAL_SERVER_ERROR, "The server failed. Its log says why.".into())
    }
}

impl From<rusqlite::Error> for Problem {
    fn from(error: rusqlite::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

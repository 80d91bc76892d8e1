//! The owner's sign-in: a cookie that only this origin gets, and a token in every form.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use subtle::ConstantTimeEq;

use super::events::SignedIn;
use super::sessions::Session;
use super::state::{Console, Shared};
use super::widgets::url;
use crate::base::crypto::sha256;
use crate::base::encoding::base64url;
use crate::base::time::{Time, now};
use crate::server::audit::OWNER;
use crate::server::http::forms::{self, Params, Query};
use crate::server::http::headers::header_text;
use crate::server::http::listen::Peer;
use crate::server::http::page::{self, Problem};
use crate::server::oauth::new_secret;
use crate::server::oauth::password_form::{check_password, password_field};

/// Lax lets an approval link from a chat open signed in.
const ATTRIBUTES: &str = "Path=/; HttpOnly; SameSite=Lax";
const LIFETIME: Time = 12 * 3600;

/// Proof that the owner is signed in. Without it, a request gets the sign-in page.
pub struct Owner {
    pub console: Arc<Console>,
    /// The request is a GET, and so safe for the page's script to repeat.
    pub is_get: bool,
    /// Set when a page's script is refreshing it: the `data-state` that the page shows now.
    pub shown_state: Option<String>,
    hash: Vec<u8>,
    form_token: String,
}

/// A form that the signed-in owner sent from one of the console's pages.
pub struct OwnerForm(pub Owner, pub Params);

impl Owner {
    /// The hidden field against cross-site request forgery, which every form must have.
    pub fn token_field(&self) -> Markup {
        html! { input type="hidden" name="token" value=(self.form_token); }
    }

    /// Stores the result of an action, for the next page to show.
    pub fn set_message(&self, message: impl Into<String>) {
        self.console.sessions.replace_message(&self.hash, Some(message.into()));
    }

    pub fn take_message(&self) -> Option<String> {
        if self.shown_state.is_some() { None } else { self.console.sessions.replace_message(&self.hash, None) }
    }
}

impl FromRequestParts<Arc<Console>> for Owner {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, console: &Arc<Console>) -> Result<Self, Response> {
        let version = console.authority.password.version().map_err(Problem::from)?;
        let cookies = parts.headers.get_all(header::COOKIE).iter().filter_map(|value| value.to_str().ok());
        let secrets = cookies
            .flat_map(|line| line.split(';'))
            .filter_map(|cookie| cookie.trim().strip_prefix(cookie_name(console))?.strip_prefix('='));
        // Another cookie of that name, from whoever could plant one, neither signs anyone in nor signs the owner out.
        let mut hashed = secrets.map(|secret| (secret, sha256(secret)));
        if let Some((secret, hash)) = hashed.find(|(_, hash)| console.sessions.is_valid(hash, &version, now())) {
            return Ok(Self {
                console: console.clone(),
                is_get: parts.method == "GET",
                shown_state: header_text(&parts.headers, HeaderName::from_static("x-shown")).map(Into::into),
                form_token: base64url(sha256(format!("form {secret}"))),
                hash,
            });
        }
        if parts.method != "GET" {
            let problem = Problem(StatusCode::UNAUTHORIZED, "You were signed out, so nothing was done.".into());
            let from =
                header_text(&parts.headers, header::REFERER).and_then(|url| url.strip_prefix(&console.public.origin));
            return Err(sign_in_page(console, return_path(from), Some(problem)));
        }
        Err(sign_in_page(console, parts.uri.path_and_query().map_or("/admin", |here| here.as_str()), None))
    }
}

impl FromRequest<Arc<Console>> for OwnerForm {
    type Rejection = Response;

    async fn from_request(request: Request, console: &Arc<Console>) -> Result<Self, Response> {
        let (mut parts, body) = request.into_parts();
        let owner = Owner::from_request_parts(&mut parts, console).await?;
        let form = forms::read_form(&console.public, &parts.headers, body).await?;
        if !bool::from(form.first("token").as_bytes().ct_eq(owner.form_token.as_bytes())) {
            return Err(Problem(
                StatusCode::FORBIDDEN,
                "This form is not from your current sign-in. Load the page again.".into(),
            )
            .into());
        }
        Ok(Self(owner, form))
    }
}

pub async fn sign_in(
    State(console): Shared,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Response> {
    let form = forms::read_form(&console.public, &headers, body).await?;
    let next = return_path(form.all("next").next());
    check_password(&console.authority, &peer, &form)
        .await
        .map_err(|problem| sign_in_page(&console, next, Some(problem)))?;
    console.services.audit.note(OWNER, &SignedIn { source: peer.source.clone() }).await;
    let secret = new_secret("session");
    let session = Session {
        hash: sha256(&secret),
        expires: now() + LIFETIME,
        password_version: console.authority.password.version().map_err(Problem::from)?,
        message: None,
    };
    console.sessions.add(session);
    let back = Redirect::to(&format!("{}{next}", console.public.origin));
    Ok(([(header::SET_COOKIE, cookie(&console, &secret, LIFETIME))], back).into_response())
}

/// Answers a GET of the form's address, where a wrong password has left the browser.
pub async fn return_to_page(Query(params): Query) -> Redirect {
    Redirect::to(return_path(params.all("next").next()))
}

pub async fn sign_out(State(console): Shared, OwnerForm(owner, _): OwnerForm) -> Response {
    console.sessions.remove(&owner.hash);
    ([(header::SET_COOKIE, cookie(&console, "", 0))], Redirect::to("/admin")).into_response()
}

/// `__Host-` keeps a sibling subdomain from setting the cookie. It needs `Secure`, and Safari drops such a cookie over
/// plain HTTP even on loopback, which is the only place where that is allowed.
fn cookie_name(console: &Console) -> &'static str {
    if console.public.url.scheme() == "https" { "__Host-mcp-admin" } else { "mcp-admin" }
}

fn cookie(console: &Console, value: &str, seconds: Time) -> String {
    let secure = if console.public.url.scheme() == "https" { "; Secure" } else { "" };
    format!("{}={value}; Max-Age={seconds}; {ATTRIBUTES}{secure}", cookie_name(console))
}

/// Returns `path` if it is one of the console's, and otherwise the overview's.
fn return_path(path: Option<&str>) -> &str {
    path.filter(|path| path.starts_with("/admin") && path.bytes().all(|byte| byte.is_ascii_graphic()))
        .unwrap_or("/admin")
}

fn sign_in_page(console: &Console, next: &str, problem: Option<Problem>) -> Response {
    let content = html! {
        p.quiet { (console.public.host()) }
        h1 { "Sign in as the owner" }
        form method="post" action=(url("/admin/sign-in", &[("next", next)])) {
            input type="hidden" name="next" value=(next);
            (password_field(problem.as_ref()))
            .buttons { button.primary { "Sign in" } }
        }
    };
    page::render(problem.map_or(StatusCode::OK, |problem| problem.0), "Sign in", content)
}

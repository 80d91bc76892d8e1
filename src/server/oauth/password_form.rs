//! The admin password in a form.

use axum::http::StatusCode;
use maud::{Markup, html};

use super::authority::Authority;
use super::events::{RouteRefused, SIGN_IN};
use super::password::Verdict;
use crate::base::time::now_ms;
use crate::server::http::forms::Params;
use crate::server::http::listen::Peer;
use crate::server::http::page::Problem;

pub fn password_field(problem: Option<&Problem>) -> Markup {
    html! {
        label.field {
            "Admin password"
            input type="password" name="password" autocomplete="current-password" required autofocus[problem.is_some()];
        }
        @if let Some(problem) = problem { p.problem role="alert" { (problem.1) } }
    }
}

pub async fn check_password(authority: &Authority, peer: &Peer, form: &Params) -> Result<(), Problem> {
    let attempt = form.first("password");
    let (problem, reason) = match authority.password.check(attempt, &peer.source, now_ms()).await? {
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
    RouteRefused::new(SIGN_IN, Some(peer), reason).note(&authority.services).await;
    Err(problem)
}

//! `/authorize`: the page on which the owner lets a client in.
//!
//! Nothing is stored between showing the page and deciding: the form carries the request, which is
//! checked again. It needs the password each time, so there is no session to forge a request with.

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use maud::html;

use crate::base::time::{now, now_ms};
use crate::server::config::values::is_loopback;
use crate::server::http::forms::{self, Params, Query};
use crate::server::http::listen::Peer;
use crate::server::http::page::{self, Problem};
use crate::server::notify::Message;
use crate::server::oauth::authority::{Authority, Shared};
use crate::server::oauth::authorize::{Callback, Request};
use crate::server::oauth::client::Client;
use crate::server::oauth::events::{Consent, RouteRefused};
use crate::server::oauth::password_form::{check_password, password_field};
use crate::server::oauth::reply::status_of;
use crate::server::oauth::scope::Scopes;
use crate::server::oauth::{Code, Error, document, grant, redirect, rights};

/// The parameters that the form carries over.
const CARRIED: [&str; 8] = [
    "response_type",
    "client_id",
    "redirect_uri",
    "state",
    "scope",
    "resource",
    "code_challenge",
    "code_challenge_method",
];

/// An authorization request that has been checked, and awaits the owner's decision.
struct Pending {
    client: Client,
    callback: Callback,
    request: Request,
    params: Params,
    /// What the client's earlier sign-ins allow.
    held: Scopes,
}

pub async fn show(
    State(authority): Shared,
    Extension(peer): Extension<Peer>,
    Query(params): Query,
) -> Result<Response, Response> {
    let pending = check(&authority, &peer, params).await?;
    let withheld = authority.services.store.read(|db| Client::withheld(db, &pending.client.id));
    let withheld = withheld.map_err(|failure| error_page(&failure.into(), None))?;
    let ticked = Scopes::all().within(pending.request.scopes).iter().filter(|&scope| !withheld.contains(scope));
    Ok(form(&authority, &pending, ticked.collect(), true, None))
}

pub async fn decide(
    State(authority): Shared,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Response> {
    let pending = check(&authority, &peer, forms::read_form(&authority.public, &headers, body).await?).await?;
    let answer = |answer| Redirect::to(pending.callback.with(answer, &authority.public).as_str()).into_response();
    let id = &pending.client.id;
    let host = pending.callback.url.host_str();
    if pending.params.all("decision").any(|decision| decision == "deny") {
        let mut refused = RouteRefused::new("/authorize", None, "denied");
        refused.client = Some(id.clone());
        refused.note(&authority.services).await;
        return Ok(answer(Err(&Code::AccessDenied.because("The owner denied the request."))));
    }
    let scopes = rights::ticked(&pending.params).within(pending.request.scopes);
    let narrows = !pending.params.first("narrow").is_empty();
    let again = |problem| form(&authority, &pending, scopes, narrows, Some(problem));
    if scopes.is_empty() {
        return Err(again(Problem(
            StatusCode::BAD_REQUEST,
            "Tick at least one permission, or deny the request.".into(),
        )));
    }
    check_password(&authority, &peer, &pending.params).await.map_err(again)?;

    let consent = Consent {
        name: pending.client.name.clone(),
        redirect_host: host.map(Into::into),
        scopes: scopes.to_string(),
        narrows_earlier: narrows,
        source: peer.source.clone(),
    };
    authority.services.audit.note(id, &consent).await;
    let client = pending.client.clone();
    let request = pending.request.clone();
    let uri = pending.callback.uri.clone();
    let offered = authority.available.within(request.scopes);
    let grant = move |db: &_| {
        if narrows {
            Client::narrow(db, &client.id, scopes)?;
        }
        let code = grant::consent(db, &client, &request, scopes, &uri, now())?;
        Client::decide(db, &client.id, offered, scopes).map(|()| code)
    };
    let code = authority.services.store.write(grant).await.map_err(|failure| error_page(&failure.into(), None))?;
    if scopes.within(pending.held) != scopes {
        // The client chose its name, and a phone makes a link of whatever looks like one.
        let name = pending.client.name.replace(|c: char| !c.is_alphanumeric(), " ");
        let rights = scopes.titles();
        let text = format!("“{name}” was authorized on {}. Its permissions: {rights}.", authority.public.host());
        authority.services.notifier.send(Message {
            title: "A client was authorized",
            text,
            path: "/admin/clients".into(),
        });
    }
    Ok(answer(Ok(&code)))
}

async fn check(authority: &Authority, peer: &Peer, params: Params) -> Result<Pending, Response> {
    let identified = async {
        let id = params.require("client_id")?;
        let may_fetch = || authority.registrations.take(&peer.source, now_ms());
        let client =
            document::identify(&authority.services.store, &authority.services.config.oauth, id, may_fetch, now())
                .await?;
        Ok((Callback::of(&client, &params)?, client))
    };
    let (callback, client) = identified.await.map_err(|error| error_page(&error, None))?;
    match Request::of(&params, &authority.public) {
        Ok(request) => {
            let held = authority.services.store.read(|db| Client::scopes(db, &client.id, now()));
            let held = held.map_err(|failure| error_page(&failure.into(), None))?;
            Ok(Pending { client, callback, request, params, held })
        }
        Err(error) => {
            let back = callback.with(Err(&error), &authority.public);
            let trusted = client.authorized.is_some() || redirect::is_well_known(&callback.url);
            Err(if trusted { Redirect::to(back.as_str()).into_response() } else { error_page(&error, Some(&back)) })
        }
    }
}

/// Shows an error that must not redirect to the client. `back` is offered as a link, which the owner may click.
fn error_page(error: &Error, back: Option<&url::Url>) -> Response {
    let status = if error.code == Code::InvalidClient { StatusCode::BAD_REQUEST } else { status_of(error) };
    let content = html! {
        h1 { "This sign-in cannot go on" }
        p.problem { (error.description) }
        p {
            "Remove this server from the client, add it again, and sign in anew. That makes the client register again."
        }
        p.quiet { "Error code: " code { (error.code.name()) } }
        @if let Some(back) = back {
            p { a href=(back.as_str()) { "Tell the client at " (back.host_str().unwrap_or_default()) } }
        }
    };
    page::render(status, "Sign-in failed", content)
}

fn form(authority: &Authority, pending: &Pending, ticked: Scopes, narrows: bool, problem: Option<Problem>) -> Response {
    let Pending { client, callback, request, params, held } = pending;
    let publisher = document::url_of(&client.id).and_then(|url| url.host_str().map(str::to_owned));
    let caution = "Go on only if you have just started this sign-in yourself.";
    let offered = authority.available.within(request.scopes);
    let content = html! {
        p.quiet { (authority.public.host()) }
        h1 { "Let " bdi { "“" (client.name) "”" } " in?" }
        dl {
            dt { "Name" }
            dd { "Unverified: the client chose it itself" }
            @if let Some(publisher) = publisher {
                dt { "Described by" }
                dd { strong { (publisher) } }
            }
            dt { "Returns to" }
            dd { strong {
                @if callback.url.scheme() == "cursor" { "cursor://" }
                (callback.url.host_str().unwrap_or_default())
            } }
        }
        @if is_loopback(&callback.url) {
            p.notice {
                "That is a program on the device you are using, and any program there can claim this name. " (caution)
            }
        } @else {
            p.quiet { "Whoever runs that site gets the access below. " (caution) }
        }
        form method="post" action="/authorize" {
            @for (name, value) in params.0.iter().filter(|(name, _)| CARRIED.contains(&name.as_str())) {
                input type="hidden" name=(name) value=(value);
            }
            @if offered.is_empty() {
                p.problem { "It asks only for what is not set up on this server: " (request.scopes.titles()) "." }
            } @else {
                (rights::choices("It may", offered, ticked))
            }
            @if !held.is_empty() {
                .notice {
                    "From an earlier sign-in, it may already: " (held.titles()) "."
                    label.choice {
                        input type="checkbox" name="narrow" value="yes" checked[narrows];
                        span { "Take away whatever is not ticked above, wherever this client is signed in" }
                    }
                }
            }
            (password_field(problem.as_ref()))
            .buttons {
                button.primary name="decision" value="allow" { "Allow" }
                button name="decision" value="deny" formnovalidate { "Deny" }
            }
        }
    };
    page::render(problem.map_or(StatusCode::OK, |problem| problem.0), "Let a client in", content)
}

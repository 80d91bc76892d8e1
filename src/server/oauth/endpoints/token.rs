//! The endpoints that clients call by themselves: `/register`, `/token` and `/revoke`.

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use bytes::Bytes;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::base::time::{now, now_ms};
use crate::server::http::body;
use crate::server::http::forms::Params;
use crate::server::http::headers::credentials;
use crate::server::http::listen::Peer;
use crate::server::http::page::Problem;
use crate::server::oauth::authority::{Authority, Shared};
use crate::server::oauth::client::Client;
use crate::server::oauth::events::{Revoked, RouteRefused, TokenIssued};
use crate::server::oauth::grant::{self, Exchange, Tokens};
use crate::server::oauth::reply::private_json;
use crate::server::oauth::{Code, Error};

pub async fn register(
    State(authority): Shared,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Response> {
    let body = small_body(&headers, body).await?;
    registration(&authority, &peer, &body)
        .await
        .map(|reply| private_json(StatusCode::CREATED, reply))
        .map_err(IntoResponse::into_response)
}

pub async fn token(
    State(authority): Shared,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Response> {
    let params = Params::parse(&small_body(&headers, body).await?);
    match issue(&authority, &headers, params).await {
        Ok(tokens) => {
            let reply = json!({
                "access_token": tokens.access,
                "token_type": "Bearer",
                "expires_in": authority.services.config.oauth.access_token_seconds.0,
                "refresh_token": tokens.refresh,
                "scope": tokens.scopes.to_string(),
            });
            Ok(private_json(StatusCode::OK, reply))
        }
        Err(error) => {
            RouteRefused::new("/token", Some(&peer), &error.description).note(&authority.services).await;
            Err(error.into_response())
        }
    }
}

pub async fn revoke(State(authority): Shared, headers: HeaderMap, body: Body) -> Result<Response, Response> {
    let params = Params::parse(&small_body(&headers, body).await?);
    let revoked = async {
        let client = authenticate(&authority, &headers, &params)?;
        let token = params.require("token")?.to_owned();
        let id = client.id.clone();
        if authority.services.store.write(move |db| grant::revoke(db, &client, &token)).await? {
            authority.services.audit.note(&id, &Revoked::Client).await;
        }
        Ok::<_, Error>(private_json(StatusCode::OK, json!({})))
    };
    revoked.await.map_err(IntoResponse::into_response)
}

async fn registration(authority: &Authority, peer: &Peer, body: &[u8]) -> Result<Value, Error> {
    let (client, reply) = Client::register(body, now())?;
    authority.registrations.take(&peer.source, now_ms()).map_err(|seconds| {
        Code::TemporarilyUnavailable.because(format!("Too many registrations. Try again in {seconds} s."))
    })?;
    authority.services.store.write(move |db| client.save(db, now())).await?;
    Ok(reply)
}

async fn issue(authority: &Authority, headers: &HeaderMap, params: Params) -> Result<Tokens, Error> {
    let grant_type = params.require("grant_type")?.to_owned();
    if !["authorization_code", "refresh_token"].contains(&grant_type.as_str()) {
        return Err(Code::UnsupportedGrantType.because("grant_type must be authorization_code or refresh_token."));
    }
    let client = authenticate(authority, headers, &params)?;
    params.check_resource(&authority.public)?;
    let id = client.id.clone();
    let config = authority.services.config.clone();
    let store = &authority.services.store;
    let owned = |value: Option<&str>| value.map(str::to_owned);
    let tokens = if grant_type == "refresh_token" {
        let token = params.require("refresh_token")?.to_owned();
        let scope = owned(params.get("scope")?);
        store.write(move |db| grant::refresh(db, &client, &token, scope.as_deref(), &config.oauth, now())).await??
    } else {
        let exchange = Exchange {
            code: params.require("code")?.into(),
            verifier: params.require("code_verifier")?.into(),
            redirect_uri: owned(params.get("redirect_uri")?),
        };
        store.write(move |db| grant::exchange(db, &client, &exchange, &config.oauth, now())).await??
    };
    authority.services.audit.note(&id, &TokenIssued { grant: grant_type, scopes: tokens.scopes.to_string() }).await;
    Ok(tokens)
}

/// Identifies the client. Its id and secret may be in the `Authorization` header or in the form.
fn authenticate(authority: &Authority, headers: &HeaderMap, params: &Params) -> Result<Client, Error> {
    let basic = credentials(headers, "Basic").and_then(|encoded| {
        let pair = String::from_utf8(base64::engine::general_purpose::STANDARD.decode(encoded).ok()?).ok()?;
        // An id that is a URL has a colon of its own, and not every client encodes it.
        let (id, secret) = pair.rsplit_once(':')?;
        Some([id, secret].map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()))
    });
    let (id, secret) = match &basic {
        Some([id, secret]) => (Some(id.as_str()), Some(secret.as_str())),
        None => (params.get("client_id")?, params.get("client_secret")?),
    };
    let id = id.ok_or_else(|| Code::InvalidClient.because("client_id is missing."))?;
    let client = authority
        .services
        .store
        .read(|db| Client::find(db, id))?
        .ok_or_else(|| Code::InvalidClient.because("This client is not known. Register again."))?;
    client.authenticate(secret).map(|()| client)
}

async fn small_body(headers: &HeaderMap, body: Body) -> Result<Bytes, Response> {
    let read = body::small(headers, body).await;
    read.map_err(|Problem(status, reason)| (status, Code::InvalidRequest.because(reason)).into_response())
}

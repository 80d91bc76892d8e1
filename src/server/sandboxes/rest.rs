//! `/sandbox/…`: four routes for scripts. Each is a tool call, with the same tokens, quotas and trail.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Map, Value, json};

use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::json::unquoted;
use crate::server::call::dispatcher::Trail;
use crate::server::call::endpoint::Endpoint;
use crate::server::call::toolbox::Refusal;
use crate::server::http::page::Problem;
use crate::server::http::status::failure;
use crate::server::oauth::bearer::{admit, lacks_scope};

type Object = Map<String, Value>;
type Shared = State<Arc<Endpoint>>;

pub fn routes(endpoint: &Arc<Endpoint>) -> Router {
    Router::new()
        .route("/sandbox/create", post(create))
        .route("/sandbox/{id}/run", post(run))
        .route("/sandbox/{id}/stop", post(stop))
        .route("/sandbox/{id}/status", get(status))
        .with_state(endpoint.clone())
}

async fn create(State(endpoint): Shared, request: Request) -> Result<Json<Value>, Response> {
    let mut facts = tool(&endpoint, request, "sandbox_create", None, |arguments| {
        arguments.entry("name").or_insert(hex(&random::<6>()).into());
    })
    .await?;
    facts.insert("id".into(), facts.get("name").cloned().unwrap_or_default());
    Ok(Json(facts.into()))
}

async fn run(State(endpoint): Shared, Path(id): Path<String>, request: Request) -> Result<Json<Value>, Response> {
    let translate = |arguments: &mut Object| {
        let manifest = arguments
            .remove("packageJson")
            .filter(|manifest| !manifest.is_null())
            .map(|manifest| unquoted(manifest).into());
        let timeout = arguments.remove("timeoutMs").map(|ms| ms.as_f64().map_or(ms, |ms| json!(ms / 1000.0)));
        let given = [("package_json", manifest), ("timeout_seconds", timeout)];
        arguments.extend(given.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
    };
    let facts = tool(&endpoint, request, "run_code", Some(&id), translate).await?;
    let names = [
        ("stdout", "stdout"),
        ("stderr", "stderr"),
        ("exitCode", "exit_code"),
        ("installLog", "install_log"),
        ("elapsedMs", "elapsed_ms"),
        ("status", "status"),
        ("reason", "reason"),
        ("job", "job"),
        ("files", "files"),
    ];
    Ok(Json(names.into_iter().map(|(theirs, ours)| (theirs, facts.get(ours).cloned().unwrap_or_default())).collect()))
}

async fn stop(State(endpoint): Shared, Path(id): Path<String>, request: Request) -> Result<Json<Object>, Response> {
    let delete = |arguments: &mut Object| {
        arguments.insert("delete".into(), true.into());
    };
    tool(&endpoint, request, "sandbox_stop", Some(&id), delete).await.map(Json)
}

async fn status(State(endpoint): Shared, Path(id): Path<String>, request: Request) -> Result<Json<Object>, Response> {
    tool(&endpoint, request, "sandbox_status", Some(&id), |_| {}).await.map(Json)
}

/// `id` names the sandbox that the call is about.
async fn tool(
    endpoint: &Endpoint,
    request: Request,
    name: &'static str,
    id: Option<&str>,
    translate: impl FnOnce(&mut Object),
) -> Result<Object, Response> {
    let error = |status: StatusCode, reason: &str| (status, Json(json!({ "error": reason }))).into_response();
    let (parts, body) = request.into_parts();
    let caller = admit(&endpoint.authority, &parts).await?;
    // To a tool, an empty name means that none was given.
    if id == Some("") {
        return Err(error(StatusCode::NOT_FOUND, "The sandbox's id is missing from the path."));
    }
    let read = endpoint.bodies.read(&caller.client, &parts.headers, body).await;
    let (body, reservation) = read.map_err(|Problem(status, reason)| error(status, &reason))?;
    let mut arguments: Object = serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
        .map_err(|_| error(StatusCode::BAD_REQUEST, "The body must be a JSON object."))?;
    translate(&mut arguments);
    arguments.extend(id.map(|id| ("sandbox".into(), id.into())));
    // In a task of its own, the call ends and is recorded even if the script hangs up.
    let dispatcher = endpoint.dispatcher.clone();
    let scopes = caller.scopes;
    let task = tokio::spawn(async move {
        let _reservation = reservation;
        dispatcher.call(&caller, name, arguments, Trail::Record).await
    });
    let reply = match task.await.map_err(|_| error(StatusCode::INTERNAL_SERVER_ERROR, "The server failed."))? {
        Ok(reply) => reply,
        Err(refusal @ Refusal::Scope(missing)) => {
            let response = error(StatusCode::FORBIDDEN, &refusal.error().message);
            return Err(lacks_scope(&endpoint.authority, response, scopes, missing));
        }
        Err(refusal) => refusal.error().into(),
    };
    match (reply.failure, &reply.structured) {
        (Some(kind), _) => Err(failure(kind, Json(json!({ "error": reply.text() })))),
        (None, facts) => Ok(facts.as_ref().and_then(Value::as_object).cloned().unwrap_or_default()),
    }
}

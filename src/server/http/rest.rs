//! `/sandbox/…`: four routes for scripts. Each is a tool call, with the same tokens, quotas and trail.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Map, Value, json};

use super::authentication;
use super::page::Problem;
use super::state::{Server, Shared};
use super::status::failure;
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::json::unquoted;
use crate::server::call::Trail;
use crate::server::tools::Refusal;

type Object = Map<String, Value>;

pub async fn create(State(server): Shared, request: Request) -> Result<Json<Value>, Response> {
    let mut facts = tool(&server, request, "sandbox_create", None, |arguments| {
        arguments.entry("name").or_insert(hex(&random::<6>()).into());
    })
    .await?;
    facts.insert("id".into(), facts.get("name").cloned().unwrap_or_default());
    Ok(Json(facts.into()))
}

pub async fn run(State(server): Shared, Path(id): Path<String>, request: Request) -> Result<Json<Value>, Response> {
    let translate = |arguments: &mut Object| {
        let manifest = arguments
            .remove("packageJson")
            .filter(|manifest| !manifest.is_null())
            .map(|manifest| unquoted(manifest).into());
        let timeout = arguments.remove("timeoutMs").map(|ms| ms.as_f64().map_or(ms, |ms| json!(ms / 1000.0)));
        let given = [("package_json", manifest), ("timeout_seconds", timeout)];
        arguments.extend(given.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
    };
    let facts = tool(&server, request, "run_code", Some(&id), translate).await?;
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

pub async fn stop(State(server): Shared, Path(id): Path<String>, request: Request) -> Result<Json<Object>, Response> {
    let delete = |arguments: &mut Object| {
        arguments.insert("delete".into(), true.into());
    };
    tool(&server, request, "sandbox_stop", Some(&id), delete).await.map(Json)
}

pub async fn status(State(server): Shared, Path(id): Path<String>, request: Request) -> Result<Json<Object>, Response> {
    tool(&server, request, "sandbox_status", Some(&id), |_| {}).await.map(Json)
}

/// `id` names the sandbox that the call is about.
async fn tool(
    server: &Server,
    request: Request,
    name: &'static str,
    id: Option<&str>,
    translate: impl FnOnce(&mut Object),
) -> Result<Object, Response> {
    let error = |status: StatusCode, reason: &str| (status, Json(json!({ "error": reason }))).into_response();
    let (parts, body) = request.into_parts();
    let caller = authentication::admit(server, &parts).await?;
    // To a tool, an empty name means that none was given.
    if id == Some("") {
        return Err(error(StatusCode::NOT_FOUND, "The sandbox's id is missing from the path."));
    }
    let read = server.bodies.read(&caller.client, &parts.headers, body).await;
    let (body, reservation) = read.map_err(|Problem(status, reason)| error(status, &reason))?;
    let mut arguments: Object = serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
        .map_err(|_| error(StatusCode::BAD_REQUEST, "The body must be a JSON object."))?;
    translate(&mut arguments);
    arguments.extend(id.map(|id| ("sandbox".into(), id.into())));
    // In a task of its own, the call ends and is recorded even if the script hangs up.
    let (dispatcher, scopes) = (server.dispatcher.clone(), caller.scopes);
    let task = tokio::spawn(async move {
        let _reservation = reservation;
        dispatcher.call(&caller, name, arguments, Trail::Record).await
    });
    let reply = match task.await.map_err(|_| error(StatusCode::INTERNAL_SERVER_ERROR, "The server failed."))? {
        Ok(reply) => reply,
        Err(refusal @ Refusal::Scope(missing)) => {
            let response = error(StatusCode::FORBIDDEN, &refusal.error().message);
            return Err(authentication::lacks_scope(server, response, scopes, missing));
        }
        Err(refusal) => refusal.error().into(),
    };
    match (reply.failure, &reply.structured) {
        (Some(kind), _) => Err(failure(kind, Json(json!({ "error": reply.text() })))),
        (None, facts) => Ok(facts.as_ref().and_then(Value::as_object).cloned().unwrap_or_default()),
    }
}

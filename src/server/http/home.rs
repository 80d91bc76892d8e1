//! The front page, the icon, and what an unknown path gets.

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use maud::html;
use serde_json::json;

use super::page::render;
use super::state::Shared;

pub async fn home(State(server): Shared) -> Response {
    let content = html! {
        h1 { "mcp-sandbox" }
        p { "Add this URL to your MCP client:" }
        pre { (server.public.resource()) }
        p { a href="/admin" { "Owner's sign-in" } }
    };
    render(StatusCode::OK, "Connect", content)
}

/// claude.ai shows it beside the connector.
pub async fn favicon() -> Response {
    let headers = [(header::CONTENT_TYPE, "image/x-icon"), (header::CACHE_CONTROL, "max-age=86400")];
    (headers, include_bytes!("favicon.ico").as_slice()).into_response()
}

pub async fn not_found(State(server): Shared) -> Response {
    let reason = format!("There is nothing here. The MCP endpoint is {}", server.public.resource());
    (StatusCode::NOT_FOUND, axum::Json(json!({ "error": "not_found", "error_description": reason }))).into_response()
}

//! The front page, the icon, and what an unknown path gets.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use maud::html;
use serde_json::json;

use crate::server::config::values::PublicUrl;
use crate::server::http::page::render;

pub async fn home(State(public): State<Arc<PublicUrl>>) -> Response {
    let content = html! {
        h1 { "mcp-sandbox" }
        p { "Add this URL to your MCP client:" }
        pre { (public.resource()) }
        p { a href="/admin" { "Owner's sign-in" } }
    };
    render(StatusCode::OK, "Connect", content)
}

/// claude.ai shows it beside the connector.
pub async fn favicon() -> Response {
    let headers = [(header::CONTENT_TYPE, "image/x-icon"), (header::CACHE_CONTROL, "max-age=86400")];
    (headers, include_bytes!("favicon.ico").as_slice()).into_response()
}

pub async fn not_found(State(public): State<Arc<PublicUrl>>) -> Response {
    let reason = format!("There is nothing here. The MCP endpoint is {}", public.resource());
    (StatusCode::NOT_FOUND, axum::Json(json!({ "error": "not_found", "error_description": reason }))).into_response()
}

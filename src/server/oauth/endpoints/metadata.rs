//! The two discovery documents.

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::server::oauth::authority::Shared;
use crate::server::oauth::client::AUTH_METHODS;
use crate::server::oauth::scope::Scope;

/// RFC 9728.
pub async fn resource(State(authority): Shared) -> Json<Value> {
    Json(json!({
        "resource": authority.public.resource(),
        "resource_name": "mcp-sandbox",
        "authorization_servers": [authority.public.origin],
        "scopes_supported": Scope::ALL.map(Scope::name),
        "bearer_methods_supported": ["header"],
    }))
}

/// RFC 8414.
pub async fn authorization_server(State(authority): Shared) -> Json<Value> {
    let origin = &authority.public.origin;
    Json(json!({
        "issuer": origin,
        "authorization_endpoint": format!("{origin}/authorize"),
        "token_endpoint": format!("{origin}/token"),
        "registration_endpoint": format!("{origin}/register"),
        "revocation_endpoint": format!("{origin}/revoke"),
        "scopes_supported": Scope::ALL.map(Scope::name).into_iter().chain(["offline_access"]).collect::<Vec<_>>(),
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "grant_types_supported": ["authorization_code", "refresh_token"],
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": AUTH_METHODS,
        "revocation_endpoint_auth_methods_supported": AUTH_METHODS,
        "client_id_metadata_document_supported": true,
        "authorization_response_iss_parameter_supported": true,
    }))
}

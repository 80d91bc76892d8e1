//! The HTTP status of each kind of error.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::protocol::error::Kind;

pub fn status_for(kind: Kind) -> StatusCode {
    match kind {
        Kind::NotFound => StatusCode::NOT_FOUND,
        Kind::Invalid | Kind::Limit { retry_after_seconds: None } => StatusCode::BAD_REQUEST,
        Kind::Limit { retry_after_seconds: Some(_) } => StatusCode::TOO_MANY_REQUESTS,
        Kind::Unavailable | Kind::Unsent => StatusCode::SERVICE_UNAVAILABLE,
        Kind::OutcomeUnknown => StatusCode::BAD_GATEWAY,
        Kind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// `body` with the status of `kind`, and with `Retry-After` if waiting helps.
pub fn failure(kind: Kind, body: impl IntoResponse) -> Response {
    let mut response = (status_for(kind), body).into_response();
    if let Kind::Limit { retry_after_seconds: Some(seconds) } = kind {
        response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
    }
    response
}

//! What a route needs to take tool calls over HTTP.

use std::sync::Arc;

use super::dispatcher::Dispatcher;
use crate::server::http::body::Budget;
use crate::server::oauth::authority::Authority;

pub struct Endpoint {
    pub authority: Arc<Authority>,
    pub dispatcher: Arc<Dispatcher>,
    pub bodies: Budget,
}

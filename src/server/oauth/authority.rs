//! The state of the OAuth server.

use std::sync::Arc;

use axum::extract::State;

use super::password::Password;
use super::scope::Scopes;
use crate::server::config::values::PublicUrl;
use crate::server::limits::throttle::Throttle;
use crate::server::services::Services;

pub type Shared = State<Arc<Authority>>;

pub struct Authority {
    pub services: Arc<Services>,
    pub public: PublicUrl,
    pub password: Password,
    /// The scopes whose features are set up on this server.
    pub available: Scopes,
    /// Registrations and document fetches, by source.
    pub registrations: Throttle,
}

impl Authority {
    pub fn new(services: Arc<Services>, public: PublicUrl, password: Password, available: Scopes) -> Self {
        Self { services, public, password, available, registrations: Throttle::new(300, 60) }
    }
}

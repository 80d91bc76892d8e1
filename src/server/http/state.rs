//! What the handlers share.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::State;

use super::body::Budget;
use super::sessions::Sessions;
use super::status_cache::StatusCache;
use crate::server::call::Dispatcher;
use crate::server::config::PublicUrl;
use crate::server::limits::semaphores::Semaphores;
use crate::server::limits::throttle::Throttle;
use crate::server::mcp;
use crate::server::oauth::password::Password;
use crate::server::services::Services;

pub type Shared = State<Arc<Server>>;

pub struct Server {
    pub services: Arc<Services>,
    pub dispatcher: Arc<Dispatcher>,
    pub public: PublicUrl,
    pub password: Password,
    pub mcp: mcp::Http,
    pub bodies: Budget,
    /// Those under way, by link.
    pub transfers: Semaphores,
    /// Registrations and document fetches, by source.
    pub registrations: Throttle,
    pub sessions: Sessions,
    pub production: StatusCache,
    pub started: Instant,
}

impl Server {
    pub fn new(services: Arc<Services>, public: PublicUrl, password: Password) -> Self {
        let dispatcher = Dispatcher::new(services.clone());
        Self {
            mcp: mcp::Http::new(dispatcher.clone()),
            dispatcher,
            services,
            public,
            password,
            bodies: Budget::default(),
            transfers: Semaphores::default(),
            registrations: Throttle::new(300, 60),
            sessions: Sessions::default(),
            production: StatusCache::default(),
            started: Instant::now(),
        }
    }
}

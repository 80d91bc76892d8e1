//! The state of production's tools, and of its pages in the console.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::gateway::Gateway;
use super::status_cache::StatusCache;
use crate::server::services::Services;

pub struct Production {
    pub services: Arc<Services>,
    pub gateways: BTreeMap<String, Arc<Gateway>>,
    pub statuses: StatusCache,
}

//! What the owner's pages share.

use std::sync::Arc;

use axum::extract::State;
use rusqlite::Connection;

use super::reader::{Describers, Reader};
use super::sessions::Sessions;
use crate::server::config::values::PublicUrl;
use crate::server::oauth::authority::Authority;
use crate::server::production::state::Production;
use crate::server::sandboxes::state::Sandboxes;
use crate::server::services::Services;
use crate::server::workspaces::state::Workspaces;

pub type Shared = State<Arc<Console>>;

pub struct Console {
    pub services: Arc<Services>,
    pub public: PublicUrl,
    pub authority: Arc<Authority>,
    pub workspaces: Arc<Workspaces>,
    pub sandboxes: Arc<Sandboxes>,
    pub production: Arc<Production>,
    pub describers: Describers,
    pub sessions: Sessions,
}

impl Console {
    pub fn reader<'a>(&'a self, db: &'a Connection) -> Reader<'a> {
        Reader::new(db, &self.services.jobs, &self.describers)
    }
}

//! What the features add to the server as they start.

use std::sync::Arc;

use axum::Router;
use axum::http::Extensions;

use crate::server::audit::event::{Event, EventReader};
use crate::server::call::endpoint::Endpoint;
use crate::server::call::extras::Extras;
use crate::server::call::tool::Entry;
use crate::server::call::toolbox::ToolSource;
use crate::server::oauth::scope::Scope;

#[derive(Default)]
pub struct Parts {
    /// The tools, in the order in which clients get them.
    pub tools: Vec<Entry>,
    pub tool_sources: Vec<Arc<dyn ToolSource>>,
    pub extras: Extras,
    /// The scopes that the consent page offers.
    pub scopes: Vec<Scope>,
    pub events: Vec<EventReader>,
    pub routes: Vec<Routes>,
    /// Each is put around all routes, and so sees every request first.
    pub layers: Vec<Layer>,
    /// Each is called once the agent's isolation has been proved, before the server takes calls.
    pub when_ready: Vec<Box<dyn FnOnce()>>,
    /// Features' states, by type, for `app` to give to the console or to another feature.
    pub states: Extensions,
}

pub type Routes = Box<dyn FnOnce(&Arc<Endpoint>) -> Router>;
pub type Layer = Box<dyn FnOnce(&Arc<Endpoint>, Router) -> Router>;

impl Parts {
    /// Lets the activity page show this event, as its [`Event::activity`] describes it.
    pub fn add_event<E: Event>(&mut self) {
        self.events.push(EventReader::of::<E>());
    }

    /// Runs this beside the server, from when that is ready.
    pub fn add_task(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        self.when_ready.push(Box::new(|| drop(tokio::spawn(task))));
    }
}

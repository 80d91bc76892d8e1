//! The tools: what each is called, what it takes, which scope it needs, and what it does.

mod files;
mod gateway;
mod job_text;
mod params;
mod shell;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::app::App;
use crate::common::clip;
use crate::config::Config;
use crate::oauth::grant::Caller;
use crate::oauth::scope::{Scope, Scopes};
use crate::wire::work::{Block, Content};
use params::Param;

pub struct Tool {
    pub name: String,
    title: String,
    description: String,
    params: Vec<Param>,
    effect: Effect,
    action: Action,
}

/// What the hints say of a tool.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    /// Can overwrite or delete.
    Changes,
    /// Can do anything, the network included.
    Runs,
    /// Changes production. Clients that can are told to ask the user each time.
    Deploys,
}

enum Action {
    Shell(shell::Action),
    File(files::Action),
    Gate { gateway: String, action: String },
}

#[derive(Default)]
pub struct Reply {
    pub content: Content,
    pub structured: Option<Value>,
    pub is_error: bool,
}

pub struct Toolbox {
    /// All but the owner's own actions, which production can change at any time.
    fixed: Vec<Arc<Tool>>,
}

impl Toolbox {
    pub fn new(config: &Config) -> Self {
        let gateways = config.gateways.keys().flat_map(|name| gateway::standard(&name.0));
        Self { fixed: shell::tools(config).into_iter().chain(files::tools()).chain(gateways).map(Arc::new).collect() }
    }

    /// The tools that these scopes cover, in a stable order.
    pub async fn list(&self, app: &App, scopes: Scopes) -> Vec<Arc<Tool>> {
        let gateways = app.gateways.values().filter(|_| scopes.allows(Scope::ProdRead));
        let actions = join_all(gateways.map(gateway::actions)).await.into_iter().flatten().map(Arc::new);
        self.fixed.iter().cloned().chain(actions).filter(|tool| scopes.allows(tool.least_scope())).collect()
    }

    pub async fn find(&self, app: &App, name: &str) -> Option<Arc<Tool>> {
        if let Some(tool) = self.fixed.iter().find(|tool| tool.name == name) {
            return Some(tool.clone());
        }
        let gateway = app.gateways.get(name.split_once("_action_")?.0)?;
        gateway::actions(gateway).await.into_iter().find(|tool| tool.name == name).map(Arc::new)
    }
}

impl Tool {
    fn new(name: &str, title: &str, effect: Effect, action: Action, description: &str, params: Vec<Param>) -> Self {
        Self { name: name.into(), title: title.into(), description: description.into(), params, effect, action }
    }

    /// The tool as `tools/list` shows it.
    pub fn definition(&self) -> Value {
        let reads = self.effect == Effect::Reads;
        let hints = json!({ "title": self.title, "readOnlyHint": reads, "destructiveHint": !reads, "idempotentHint": reads, "openWorldHint": self.effect == Effect::Runs });
        let mut definition = json!({ "name": self.name, "title": self.title, "description": self.description, "inputSchema": params::schema(&self.params), "annotations": hints });
        if let Some(definition) = definition.as_object_mut().filter(|_| self.effect == Effect::Deploys) {
            definition.insert("_meta".into(), json!({ "anthropic/requiresUserInteraction": true }));
        }
        definition
    }

    /// The scope without which no call of this tool can pass.
    fn least_scope(&self) -> Scope {
        match self.action {
            Action::Shell(_) | Action::File(_) => Scope::Host,
            Action::Gate { .. } if self.effect == Effect::Reads => Scope::ProdRead,
            Action::Gate { .. } => Scope::ProdWrite,
        }
    }

    /// The scope of what this call would touch.
    pub fn scope(&self, _arguments: &Map<String, Value>) -> Scope {
        self.least_scope()
    }

    pub fn check(&self, arguments: Map<String, Value>) -> Result<Map<String, Value>, String> {
        params::check(&self.params, arguments)
    }

    pub async fn act(&self, app: &App, _caller: &Caller, arguments: Map<String, Value>) -> Result<Reply, String> {
        match &self.action {
            Action::Shell(action) => shell::act(app, *action, arguments).await,
            Action::File(action) => files::act(app, *action, arguments).await,
            Action::Gate { gateway, action } => gateway::act(app, gateway, action, arguments).await,
        }
    }
}

impl Reply {
    pub fn error(reason: String) -> Self {
        Self { content: vec![Block::Text(reason)], structured: None, is_error: true }
    }

    /// Some clients show the model only the text, and some only the structure. Each has the whole result.
    fn both(text: String, structured: Value) -> Self {
        Self { content: vec![Block::Text(text)], structured: Some(structured), is_error: false }
    }

    /// What the audit trail keeps of a reply.
    pub fn outcome(&self) -> Value {
        let facts = ["job", "status", "exit_code", "reason", "revision", "live_revision"];
        let fact = |name: &str| {
            Some((name.to_owned(), self.structured.as_ref()?.get(name).filter(|value| !value.is_null())?.clone()))
        };
        let mut outcome: Map<String, Value> =
            facts.into_iter().filter_map(fact).filter(|(_, value)| value.to_string().len() < 200).collect();
        outcome.insert("ok".into(), (!self.is_error).into());
        // Only its first line: the rest may quote a file.
        if let Some(Block::Text(text)) = self.content.first().filter(|_| self.is_error) {
            outcome.insert("error".into(), clip(text.lines().next().unwrap_or_default(), 300).into());
        }
        outcome.into()
    }
}

/// Checked arguments as a struct.
fn typed<T: DeserializeOwned>(arguments: Map<String, Value>) -> Result<T, String> {
    serde_json::from_value(arguments.into()).map_err(|error| format!("The arguments do not fit: {error}"))
}

/// A longer wait than the limit is shortened, not refused.
fn wait_of(config: &Config, seconds: Option<f64>) -> Duration {
    let max = config.limits.max_wait_seconds.0 as f64;
    Duration::from_secs_f64(seconds.unwrap_or(max).min(max))
}

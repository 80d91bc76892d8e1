//! The tools: what each is called, what it takes, which scope it needs, and what it does.

mod files;
mod gateway;
mod github;
pub mod job_text;
mod params;
pub mod sandbox;
mod shell;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::app::App;
use crate::call::Refusal;
use crate::common::{clip, is_name, one_line};
use crate::config::Config;
use crate::json::with;
use crate::oauth::grant::Caller;
use crate::oauth::scope::{Scope, Scopes};
use crate::wire::work::{Block, Content};
use crate::workspace::Place;
use params::Param;

pub struct Tool {
    pub name: String,
    title: String,
    description: String,
    params: Vec<Param>,
    effect: Effect,
    action: Action,
}

/// Gives a tool its hints. For a gateway's tool, it also decides between `prod:read` and `prod:write`.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    /// Makes something new, and harms nothing.
    Adds,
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
    Sandbox(sandbox::Action),
    GitHub(github::Action),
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
    pub fixed: Vec<Arc<Tool>>,
}

impl Toolbox {
    pub fn new(config: &Config) -> Self {
        let gateways = config.gateways.keys().flat_map(|name| gateway::standard(&name.0));
        Self {
            fixed: shell::tools(config)
                .into_iter()
                .chain(files::tools())
                .chain(sandbox::tools(config))
                .chain(github::tools(config))
                .chain(gateways)
                .map(Arc::new)
                .collect(),
        }
    }

    /// The tools that these scopes cover, in a stable order.
    pub async fn list(&self, app: &App, scopes: Scopes) -> Vec<Arc<Tool>> {
        let gateways = app.gateways.values().filter(|_| scopes.allows(Scope::ProdRead));
        let actions =
            join_all(gateways.map(gateway::actions)).await.into_iter().flat_map(|(tools, _)| tools).map(Arc::new);
        self.fixed
            .iter()
            .filter(|tool| !matches!(tool.action, Action::Sandbox(sandbox::Action::Status)))
            .cloned()
            .chain(actions)
            .filter(|tool| tool.needs(None).all(|scope| scopes.allows(scope)))
            .collect()
    }

    pub async fn find(&self, app: &App, name: &str, scopes: Scopes) -> Result<Arc<Tool>, Refusal> {
        if let Some(tool) = self.fixed.iter().find(|tool| tool.name == name) {
            return Ok(tool.clone());
        }
        let unknown = || Refusal::UnknownTool(one_line(name, 64));
        let gateway =
            name.split_once("_action_").and_then(|(gateway, _)| app.gateways.get(gateway)).ok_or_else(unknown)?;
        if !scopes.allows(Scope::ProdRead) {
            return Err(Refusal::Scope(Scope::ProdRead));
        }
        let (actions, current) = gateway::actions(gateway).await;
        // The gate knows no scopes, and an action may have stopped being read-only.
        if !current && !scopes.allows(Scope::ProdWrite) {
            return Err(Refusal::Busy(format!(
                "Production does not answer, so nothing was sent. {}_status says why.",
                gateway.name
            )));
        }
        actions.into_iter().find(|tool| tool.name == name).map(Arc::new).ok_or_else(unknown)
    }
}

impl Tool {
    fn new(name: &str, title: &str, effect: Effect, action: Action, description: &str, params: Vec<Param>) -> Self {
        Self { name: name.into(), title: title.into(), description: description.into(), params, effect, action }
    }

    /// The tool as `tools/list` shows it.
    pub fn definition(&self) -> Value {
        let reads = self.effect == Effect::Reads;
        let definition = json!({
            "name": self.name,
            "title": self.title,
            "description": self.description,
            "inputSchema": params::schema(&self.params),
            "annotations": {
                "title": self.title,
                "readOnlyHint": reads,
                "destructiveHint": !reads && self.effect != Effect::Adds,
                "idempotentHint": reads,
                "openWorldHint": self.effect == Effect::Runs,
            },
        });
        let meta = (self.effect == Effect::Deploys).then(|| json!({ "anthropic/requiresUserInteraction": true }));
        with(definition, json!({ "_meta": meta }))
    }

    /// The scopes of all that a call would touch. Without arguments: the least with which any call can pass.
    pub fn needs(&self, arguments: Option<&Map<String, Value>>) -> impl Iterator<Item = Scope> + use<> {
        let has = |name| arguments.is_some_and(|arguments| arguments.get(name).is_some_and(|value| value != ""));
        let place = if arguments.is_some_and(|arguments| place_of(arguments) == Ok(Place::Host)) {
            Scope::Host
        } else {
            Scope::Sandbox
        };
        let (own, of_place) = match self.action {
            Action::Gate { .. } if self.effect == Effect::Reads => (Scope::ProdRead, None),
            Action::Gate { .. } => (Scope::ProdWrite, None),
            Action::GitHub(action) => {
                (Scope::Github, (action == github::Action::Checkout || has("paths")).then_some(place))
            }
            // Without a job, it lists those that the caller may see.
            Action::Shell(shell::Action::Read) if !has("job") => (Scope::Sandbox, None),
            Action::Shell(_) | Action::File(_) | Action::Sandbox(sandbox::Action::Share) => (place, None),
            Action::Sandbox(_) => (Scope::Sandbox, None),
        };
        [own].into_iter().chain(of_place)
    }

    pub fn check(&self, arguments: Map<String, Value>) -> Result<Map<String, Value>, String> {
        params::check(&self.params, arguments)
    }

    pub async fn act(&self, app: &App, caller: &Caller, arguments: Map<String, Value>) -> Result<Reply, String> {
        match &self.action {
            Action::Shell(action) => shell::act(app, caller, *action, place_of(&arguments)?, arguments).await,
            Action::File(action) => files::act(app, *action, place_of(&arguments)?, arguments).await,
            Action::Sandbox(action) => {
                Box::pin(sandbox::act(app, caller, *action, place_of(&arguments)?, arguments)).await
            }
            Action::GitHub(action) => Box::pin(github::act(app, *action, place_of(&arguments)?, arguments)).await,
            Action::Gate { gateway, action } => Box::pin(gateway::act(app, gateway, action, arguments)).await,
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

    /// The first block's.
    pub fn text(&self) -> &str {
        if let Some(Block::Text(text)) = self.content.first() { text } else { "" }
    }

    /// What the audit trail keeps of a reply.
    pub fn outcome(&self) -> Value {
        let facts = ["job", "status", "exit_code", "reason", "revision", "live_revision", "commit"];
        let fact = |name: &str| {
            Some((name.to_owned(), self.structured.as_ref()?.get(name).filter(|value| !value.is_null())?.clone()))
        };
        let mut outcome: Map<String, Value> =
            facts.into_iter().filter_map(fact).filter(|(_, value)| value.to_string().len() < 200).collect();
        outcome.insert("ok".into(), (!self.is_error).into());
        // Only its first line: the rest may quote a file.
        if self.is_error {
            outcome.insert("error".into(), clip(self.text().lines().next().unwrap_or_default(), 300).into());
        }
        outcome.into()
    }
}

fn sandbox_param() -> Param {
    params::optional("sandbox", params::Type::Text, "Default: the host workspace")
}

/// Where a call acts. The check of the scope and the action both go by this one answer.
fn place_of(arguments: &Map<String, Value>) -> Result<Place, String> {
    let text = |name| arguments.get(name).and_then(Value::as_str).filter(|text| !text.is_empty());
    match (text("job"), text("sandbox")) {
        (Some(job), _) => Place::of_job(job).map(|(place, _)| place).ok_or_else(|| {
            format!("There is no job `{}`. Call read_job without a job to list them.", one_line(job, 80))
        }),
        (_, Some(name)) if is_name(name, 64) => Ok(Place::Sandbox(name.into())),
        (_, Some(name)) => Err(format!("There is no sandbox `{}`. sandbox_list shows them.", one_line(name, 64))),
        (None, None) => Ok(Place::Host),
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

//! How a tool is declared.
//!
//! A tool is a struct of its arguments. The struct's doc comment is the description that clients get, and each field's
//! is that argument's. So those comments are part of the interface, and `{name}` in them is filled in by the toolbox.
//! The fields' types give the schema and the check, and `x-audit` says what the audit trail may keep of each.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::context::Context;
use super::params::{self, Param};
use super::reply::Reply;
use super::schema::{self, Placeholders};
use crate::base::json::with;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::SandboxName;
use crate::server::oauth::scope::Scope;
use crate::server::workspace::{JobName, Workspace};

/// Gemini CLI adds it to every tool, orders its calls by it, and then sends it along.
const GEMINI_ARGUMENT: &str = "wait_for_previous";

pub trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &'static str;
    const TITLE: &'static str;
    const EFFECT: Effect;
    /// The least scope with which any call can pass. Its target may need another.
    const SCOPE: Scope;
    /// Clients that load a tool only once their model has searched for it are told to load this one at the start.
    const ALWAYS_LOADED: bool = false;
    /// Binds every result that is no error to have a structure that fits.
    const OUTPUT_SCHEMA: Option<fn() -> Value> = None;
    /// The arguments that decide what a job does. The owner's pages show them in full.
    const INPUTS: &'static [&'static str] = &[];

    type Target: Target;

    /// Whether this call only ends or deletes something. It then runs even if the trail cannot be written.
    fn is_stop(&self) -> bool {
        false
    }

    /// Where this call acts. The check of the scope and [`Self::run`] both go by this one answer.
    fn target(&self) -> Result<Self::Target>;

    fn run(self, target: Self::Target, context: &Context) -> impl Future<Output = Result<Reply>> + Send;
}

/// Gives a tool its hints.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Reads,
    /// Makes something new, and harms nothing.
    Adds,
    /// Can overwrite or delete.
    Changes,
    /// Can do anything, the network included.
    Runs,
    /// Changes production.
    Deploys,
    /// Takes back a request to change production.
    Withdraws,
}

pub trait Target: Send + 'static {
    /// What a caller needs to act there.
    fn scope(&self) -> Option<Scope>;
}

/// For a tool that touches no existing workspace.
impl Target for () {
    fn scope(&self) -> Option<Scope> {
        None
    }
}

impl Target for SandboxName {
    fn scope(&self) -> Option<Scope> {
        Some(Scope::Sandbox)
    }
}

impl Target for Workspace {
    fn scope(&self) -> Option<Scope> {
        match self {
            Self::Host => Some(Scope::Host),
            Self::Sandbox(name) => name.scope(),
        }
    }
}

/// The scope `host` includes `sandbox`, so one covers both.
impl Target for (Workspace, Workspace) {
    fn scope(&self) -> Option<Scope> {
        if self.0 == Workspace::Host { self.0.scope() } else { self.1.scope() }
    }
}

impl Target for JobName {
    fn scope(&self) -> Option<Scope> {
        self.workspace.scope()
    }
}

impl<T: Target> Target for Option<T> {
    fn scope(&self) -> Option<Scope> {
        self.as_ref()?.scope()
    }
}

/// A tool as the toolbox keeps it, without its type.
pub struct Entry {
    pub name: String,
    pub title: String,
    pub description: String,
    pub params: Vec<Param>,
    pub effect: Effect,
    pub scope: Scope,
    pub output_schema: Option<fn() -> Value>,
    pub inputs: &'static [&'static str],
    pub(super) always_loaded: bool,
    /// Clients that can are told to ask their user before each call.
    pub(super) needs_user: bool,
    pub(super) bind: Box<dyn Fn(Map<String, Value>) -> Result<Invocation> + Send + Sync>,
}

/// A call whose arguments have been checked, and that has yet to run.
pub struct Invocation {
    /// What its target needs.
    pub scope: Option<Scope>,
    pub is_stop: bool,
    run: Box<dyn FnOnce(Context) -> BoxFuture<'static, Result<Reply>> + Send>,
}

impl Entry {
    pub fn of<T: Tool>(placeholders: &Placeholders) -> Self {
        let (description, params) = schema::describe::<T>(placeholders);
        let bind = |arguments| {
            let tool: T = parse(arguments)?;
            let target = tool.target()?;
            let is_stop = tool.is_stop();
            Ok(Invocation::new(target.scope(), |context| async move { tool.run(target, &context).await })
                .stop_if(is_stop))
        };
        Self {
            name: T::NAME.into(),
            title: T::TITLE.into(),
            description,
            params,
            effect: T::EFFECT,
            scope: T::SCOPE,
            output_schema: T::OUTPUT_SCHEMA,
            inputs: T::INPUTS,
            always_loaded: T::ALWAYS_LOADED,
            needs_user: false,
            bind: Box::new(bind),
        }
    }

    pub fn has_param(&self, name: &str) -> bool {
        self.params.iter().any(|param| param.name == name)
    }

    pub fn check(&self, mut arguments: Map<String, Value>) -> Result<Invocation> {
        if !self.has_param(GEMINI_ARGUMENT) {
            arguments.remove(GEMINI_ARGUMENT);
        }
        (self.bind)(params::check(&self.params, arguments).map_err(Error::invalid)?)
    }

    /// The tool as `tools/list` shows it. `idempotentHint` is left to its default, which is right for every tool that writes.
    /// Neither it nor `destructiveHint` has a meaning for one that only reads.
    pub fn definition(&self, with_output_schema: bool) -> Value {
        let reads = self.effect == Effect::Reads;
        let destroys = !matches!(self.effect, Effect::Adds | Effect::Withdraws);
        let hints = json!({ "title": self.title, "readOnlyHint": reads, "openWorldHint": self.effect == Effect::Runs });
        let definition = json!({
            "name": self.name,
            "title": self.title,
            "description": self.description,
            "inputSchema": params::schema(&self.params),
            "annotations": with(hints, json!({ "destructiveHint": (!reads).then_some(destroys) })),
        });
        let flags =
            [("anthropic/alwaysLoad", self.always_loaded), ("anthropic/requiresUserInteraction", self.needs_user)];
        let meta: Map<_, _> =
            flags.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| (name.into(), true.into())).collect();
        let output_schema = self.output_schema.filter(|_| with_output_schema).map(|schema| schema());
        with(definition, json!({ "outputSchema": output_schema, "_meta": Some(meta).filter(|meta| !meta.is_empty()) }))
    }
}

impl Invocation {
    pub(super) fn new<F>(scope: Option<Scope>, run: impl FnOnce(Context) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Reply>> + Send + 'static,
    {
        Self { scope, is_stop: false, run: Box::new(|context| run(context).boxed()) }
    }

    pub(super) fn stop_if(self, is_stop: bool) -> Self {
        Self { is_stop, ..self }
    }

    pub async fn run(self, context: Context) -> Result<Reply> {
        (self.run)(context).await
    }
}

/// Checked arguments as their struct.
pub fn parse<T: DeserializeOwned>(arguments: Map<String, Value>) -> Result<T> {
    serde_json::from_value(arguments.into())
        .map_err(|error| Error::invalid(format!("The arguments do not fit: {error}")))
}

/// Models send an empty string for what they mean to leave out.
pub fn non_empty(text: String) -> Option<String> {
    if text.is_empty() { None } else { Some(text) }
}

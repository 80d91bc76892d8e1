//! How a tool is declared.
//!
//! A tool is a struct of its arguments. The struct's doc comment is the description that clients get, and each field's
//! is that argument's. So those comments are part of the interface, and `{name}` in them is filled in by its feature.
//! The fields' types give the schema and the check, and `x-audit` says what the audit trail may keep of each.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::context::Context;
use super::description::Description;
use super::params::{self, Param};
use super::reply::Reply;
use super::schema::{self, Placeholders};
use super::target::Target;
use crate::base::json::with;
use crate::protocol::error::{Error, Result};
use crate::server::names::JobName;
use crate::server::oauth::scope::Scope;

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

    /// The state of its feature, which it gets as `context.feature`.
    type Feature: Send + Sync + 'static;
    /// Where a call acts: a `Workspace`, a `SandboxName`, a `JobName`, or `()` for a tool that needs no workspace.
    type Target: Target;

    /// Whether this call only ends or deletes something. It then runs even if the trail cannot be written.
    fn is_stop(&self) -> bool {
        false
    }

    /// Where this call acts. The check of the scope and [`Self::run`] both go by this one answer.
    fn target(&self) -> Result<Self::Target>;

    /// The call's entry on the owner's activity page.
    fn describe(&self) -> Description;

    fn run(self, target: Self::Target, context: &Context<Self::Feature>) -> impl Future<Output = Result<Reply>> + Send;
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
    pub always_loaded: bool,
    /// Clients that can are told to ask their user before each call.
    pub needs_user: bool,
    pub availability: Availability,
    /// Checks a call's arguments, which have the types of `params` by then.
    pub bind: Box<dyn Fn(Map<String, Value>) -> Result<Invocation> + Send + Sync>,
    /// Describes a call from its arguments. A tool of a [`super::toolbox::ToolSource`] leaves that to its source.
    pub describe: fn(Map<String, Value>) -> Option<Description>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Availability {
    Listed,
    /// The tool can be called, but would only lengthen the list.
    Unlisted,
    /// The tool's feature is not set up, so it only describes the calls that the trail has from before.
    Off,
}

/// A call whose arguments have been checked, and that has yet to run.
pub struct Invocation {
    /// What its target needs.
    pub scope: Option<Scope>,
    pub is_stop: bool,
    /// The job that it is about.
    pub job: Option<JobName>,
    run: Box<dyn FnOnce(Context<()>) -> BoxFuture<'static, Result<Reply>> + Send>,
}

impl Entry {
    /// Each of the `placeholders` is a `{name}` in the tool's doc comments, with the text to put there.
    pub fn of<T: Tool>(feature: &Arc<T::Feature>, placeholders: &Placeholders) -> Self {
        let (description, params) = schema::describe::<T>(placeholders);
        let feature = feature.clone();
        let bind = move |arguments| {
            let tool: T = parse(arguments)?;
            let target = tool.target()?;
            let feature = feature.clone();
            Ok(Invocation {
                scope: target.scope(),
                is_stop: tool.is_stop(),
                job: target.job().cloned(),
                run: Box::new(|context| async move { tool.run(target, &context.with(feature)).await }.boxed()),
            })
        };
        let describe = |arguments| {
            let tool: T = parse(arguments).ok()?;
            Some(tool.describe().with_target(&tool.target().ok()))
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
            availability: Availability::Listed,
            bind: Box::new(bind),
            describe,
        }
    }

    pub fn unlisted(self) -> Self {
        Self { availability: Availability::Unlisted, ..self }
    }

    pub fn offered_if(self, is_set_up: bool) -> Self {
        if is_set_up { self } else { Self { availability: Availability::Off, ..self } }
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
    /// Prepares a call that acts in no workspace.
    pub fn new<F>(is_stop: bool, run: impl FnOnce(Context<()>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Reply>> + Send + 'static,
    {
        Self { scope: None, is_stop, job: None, run: Box::new(|context| run(context).boxed()) }
    }

    pub async fn run(self, context: Context<()>) -> Result<Reply> {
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

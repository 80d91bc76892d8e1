//! A tool for each of the owner's own actions, as the gate's catalogue describes them.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::carry::{invocation, needs_user, scope};
use crate::base::json::unquoted;
use crate::base::text::{clip, is_name};
use crate::protocol::gate::request::Action;
use crate::protocol::gate::{ActionEntry, ParamEntry, RequestKind};
use crate::server::gate_client::{Gateway, Request};
use crate::server::tools::params::{Audit, Param, Type};
use crate::server::tools::tool::{Effect, Entry};

pub struct Actions {
    pub tools: Vec<Entry>,
    /// They come from an answer that the gate has just given, and not from the stored catalogue.
    pub are_current: bool,
}

pub async fn actions(gateway: &Arc<Gateway>) -> Actions {
    let (catalogue, are_current) = gateway.catalogue().await;
    let tools = catalogue.actions.iter().filter(|action| is_usable(action)).map(|action| action_entry(gateway, action));
    Actions { tools: tools.collect(), are_current }
}

/// A client that rejects one name drops the whole tool list. And an action named like one of the gate's own requests
/// would reach it under another scope.
fn is_usable(action: &ActionEntry) -> bool {
    is_name(&action.name, 32)
        && RequestKind::parse(&action.name).is_none()
        && action.params.keys().all(|name| is_name(name, 32))
}

fn action_entry(gateway: &Arc<Gateway>, action: &ActionEntry) -> Entry {
    let effect = if action.read_only { Effect::Reads } else { Effect::Deploys };
    let bound = gateway.clone();
    let name = action.name.clone();
    let bind = move |arguments: Map<String, Value>| {
        let params = arguments.into_iter().map(|(name, value)| (name, unquoted(value)));
        let params = params.chain([("wait_seconds".into(), "0".into())]).collect();
        Ok(invocation(&bound, None, Request::Action(Action { name: name.clone(), params })))
    };
    Entry {
        name: format!("{}_action_{}", gateway.name, action.name),
        title: format!("{}: {}", gateway.name, action.name),
        description: clip(&action.description, 1000),
        params: action.params.iter().map(|(name, entry)| action_param(name, entry)).collect(),
        effect,
        scope: scope(effect),
        output_schema: None,
        inputs: &[],
        always_loaded: false,
        needs_user: needs_user(gateway, effect),
        bind: Box::new(bind),
    }
}

fn action_param(name: &str, entry: &ParamEntry) -> Param {
    let kind = match (&entry.one_of, entry.min, entry.max) {
        (Some(choices), ..) => Type::Choice(choices.clone()),
        (_, Some(min), Some(max)) => Type::Integer(min, max),
        _ => Type::Text,
    };
    let pattern = entry.pattern.as_ref().map(|pattern| format!("Must match {pattern}"));
    let default = entry.default.as_ref().map(|default| format!("Default: {default}"));
    let sentences: Vec<String> = [entry.description.clone(), pattern, default].into_iter().flatten().collect();
    Param {
        name: name.into(),
        kind,
        description: clip(&sentences.join(". "), 500),
        required: entry.default.is_none(),
        zero_is_absent: false,
        takes_empty: false,
        audit: Audit::Value,
    }
}

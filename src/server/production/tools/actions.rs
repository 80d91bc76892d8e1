//! A tool for each of the owner's own actions, as the gate's catalogue describes them.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use serde_json::{Map, Value};

use super::carry::{invocation, needs_user, scope};
use super::standard::{self, Standard};
use crate::base::json::unquoted;
use crate::base::text::{clip, is_name};
use crate::protocol::error::Error;
use crate::protocol::gate::request::Action;
use crate::protocol::gate::{ActionEntry, Catalogue, ParamEntry, Request, RequestKind};
use crate::server::audit::activity::Category;
use crate::server::call::description::Description;
use crate::server::call::events::Call;
use crate::server::call::params::{Audit, Param, Type};
use crate::server::call::summary::restore;
use crate::server::call::tool::{Availability, Effect, Entry};
use crate::server::call::toolbox::{Refusal, ToolSource};
use crate::server::oauth::scope::{Scope, Scopes};
use crate::server::production::gateway::Gateway;
use crate::server::production::state::Production;

/// Stands between the names of the gateway and of the action.
const INFIX: &str = "_action_";

/// Production can change its actions at any time.
pub struct ActionTools {
    production: Arc<Production>,
    /// The standard tools describe their own old calls, whose gateway may be gone.
    standard: [Standard; 9],
}

impl ActionTools {
    pub fn new(production: Arc<Production>) -> Self {
        Self { production, standard: standard::all() }
    }
}

#[async_trait]
impl ToolSource for ActionTools {
    async fn list(&self, scopes: Scopes) -> Vec<Entry> {
        if !scopes.allows(Scope::ProdRead) {
            return Vec::new();
        }
        let gateways = self.production.gateways.values();
        let catalogues = join_all(gateways.clone().map(|gateway| gateway.catalogue())).await;
        gateways.zip(catalogues).flat_map(|(gateway, (catalogue, _))| entries(gateway, &catalogue)).collect()
    }

    async fn find(&self, name: &str, scopes: Scopes) -> Option<Result<Entry, Refusal>> {
        let (prefix, _) = name.split_once(INFIX)?;
        let gateway = self.production.gateways.get(prefix)?;
        if !scopes.allows(Scope::ProdRead) {
            return Some(Err(Refusal::Scope(Scope::ProdRead)));
        }
        let (catalogue, is_current) = gateway.catalogue().await;
        // The gate knows no scopes, and an action may have stopped being read-only.
        if !is_current && !scopes.allows(Scope::ProdWrite) {
            let reason = format!("Production does not answer, so nothing was sent. {prefix}_status says why.");
            return Some(Err(Refusal::Other(Error::unavailable(reason))));
        }
        entries(gateway, &catalogue).into_iter().find(|tool| tool.name == name).map(Ok)
    }

    fn describe(&self, call: &Call) -> Option<Description> {
        if let Some((gateway, action)) = call.tool.split_once(INFIX) {
            let description = Description::titled(Category::Other, format!("The action {action} on {gateway}"));
            return is_name(gateway, 64).then(|| description.on_gateway(gateway).listing_arguments_except(&[]));
        }
        self.standard.iter().find_map(|tool| {
            let gateway =
                call.tool.strip_suffix(tool.request.name())?.strip_suffix('_').filter(|name| is_name(name, 64))?;
            Some((tool.describe)(gateway, restore(&tool.params, &call.arguments))?.on_gateway(gateway))
        })
    }
}

fn entries(gateway: &Arc<Gateway>, catalogue: &Catalogue) -> Vec<Entry> {
    catalogue.actions.iter().filter(|action| is_usable(action)).map(|action| action_entry(gateway, action)).collect()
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
        name: format!("{}{INFIX}{}", gateway.name, action.name),
        title: format!("{}: {}", gateway.name, action.name),
        description: clip(&action.description, 1000),
        params: action.params.iter().map(|(name, entry)| action_param(name, entry)).collect(),
        effect,
        scope: scope(effect),
        output_schema: None,
        inputs: &[],
        always_loaded: false,
        needs_user: needs_user(gateway, effect),
        availability: Availability::Listed,
        bind: Box::new(bind),
        describe: |_| None,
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

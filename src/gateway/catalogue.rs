//! What a gate says it offers. The two hosts upgrade separately, so unknown fields are ignored.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::common::is_name;
use crate::gate::request::BUILT_IN;

#[derive(Default, Deserialize)]
pub struct Catalogue {
    pub protocol: u32,
    #[serde(default)]
    pub projects: Vec<Value>,
    #[serde(default)]
    pub actions: Vec<ActionEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ActionEntry {
    pub name: String,
    pub description: String,
    pub read_only: bool,
    pub params: BTreeMap<String, ParamEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ParamEntry {
    pub description: Option<String>,
    pub one_of: Option<Vec<String>>,
    pub min: Option<i64>,
    pub max: Option<i64>,
    pub pattern: Option<String>,
    pub default: Option<Value>,
}

impl ActionEntry {
    /// One name that a client cannot take would hide every tool. And an action named like one of the gate's own
    /// requests would reach it under another scope.
    pub fn is_usable(&self) -> bool {
        is_name(&self.name, 32)
            && !BUILT_IN.contains(&self.name.as_str())
            && self.params.keys().all(|name| is_name(name, 32))
    }
}

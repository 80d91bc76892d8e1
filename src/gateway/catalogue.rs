//! What a gate says it offers. The two hosts upgrade separately, so unknown fields are ignored.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::common::is_name;

pub const PROTOCOL: u32 = 1;
/// The gate's own requests. An action of that name would reach them under another scope.
const STANDARD: [&str; 8] = ["status", "logs", "read_file", "job", "deploy", "restart", "rollback", "passkey"];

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
    /// One name that a client cannot take would hide every tool.
    pub fn is_usable(&self) -> bool {
        is_name(&self.name, 32)
            && !STANDARD.contains(&self.name.as_str())
            && self.params.keys().all(|name| is_name(name, 32))
    }
}

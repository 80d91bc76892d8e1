//! A call's arguments as the audit trail keeps them.
//!
//! A value is kept only where its parameter allows that and it has that parameter's shape. Whatever was sent under a
//! wrong name or in a wrong shape could be anything, so only its size is kept.

use serde_json::{Map, Value, json};

use super::params::{Audit, Param, Type};
use crate::base::crypto::sha256;
use crate::base::encoding::hex;
use crate::base::json::{parse, unquoted};
use crate::base::text::clip;

const MAX_TEXT: usize = 2000;
const MAX_ITEMS: usize = 50;
const MAX_UNKNOWN: usize = 16;

pub fn summarize(params: &[Param], arguments: &Map<String, Value>) -> Map<String, Value> {
    let mut summary = Map::new();
    let mut unknown = 0;
    for (name, value) in arguments {
        match params.iter().find(|param| param.name == *name) {
            // Each has its own share of the record, so that padding one cannot hide another.
            Some(param) => summary.insert(name.clone(), bounded(of_kind(&param.kind, param.audit, value))),
            None if unknown < MAX_UNKNOWN => {
                unknown += 1;
                summary.insert(clip(name, 64), size(value))
            }
            None => None,
        };
    }
    summary
}

/// The arguments of these names as text, if the summary lacks any part of them.
pub fn inputs(names: &[&str], arguments: &Map<String, Value>, summary: &Map<String, Value>) -> Vec<(String, String)> {
    let as_text = |value: &Value| match value {
        Value::Null => String::new(),
        Value::Object(members) => members.iter().map(|(name, value)| format!("{name}={}\n", unquoted(value))).collect(),
        other => unquoted(other),
    };
    let given = names.iter().filter_map(|&name| Some((name, arguments.get(name)?)));
    let lacking = given.filter(|(name, value)| summary.get(*name) != Some(value));
    lacking.map(|(name, value)| (name.to_owned(), as_text(value))).filter(|(_, text)| !text.is_empty()).collect()
}

/// Turns a summary into arguments that fit the parameters, however the call's own did not. That is only for showing them.
pub fn restore(params: &[Param], summary: &Map<String, Value>) -> Map<String, Value> {
    let argument = |param: &Param| {
        let kept = summary.get(&param.name).and_then(|value| restore_value(&param.kind, value));
        Some((param.name.clone(), kept.or_else(|| param.required.then(|| blank(&param.kind)))?))
    };
    params.iter().filter_map(argument).collect()
}

/// A long list or map was kept as the start of its text, which becomes its only item.
fn restore_value(kind: &Type, value: &Value) -> Option<Value> {
    match (kind, value) {
        (_, Value::Null) => None,
        (Type::Text, Value::Object(size)) => Some(format!("{} bytes", size.get("bytes")?).into()),
        (Type::Map, Value::Object(members)) => Some(members.keys().map(|name| (name.clone(), "")).collect()),
        (Type::Map, Value::String(start)) => Some(Value::from_iter([(start.clone(), "")])),
        (Type::List(item, _), Value::Array(items)) => {
            Some(items.iter().filter_map(|value| restore_value(item, value)).collect())
        }
        (Type::List(item, _), Value::String(_)) => Some(restore_value(item, value).into_iter().collect()),
        (Type::Object(params), Value::Object(members)) => Some(restore(params, members).into()),
        (Type::Object(params), Value::String(_)) => {
            Some(restore(params, &Map::from_iter([(params.first()?.name.clone(), value.clone())])).into())
        }
        _ => kind.coerce(value.clone()).ok(),
    }
}

/// Stands for a required argument that a call lacked.
fn blank(kind: &Type) -> Value {
    match kind {
        Type::Text => "".into(),
        Type::Choice(choices) => choices.first().cloned().into(),
        Type::Integer(min, _) => (*min).into(),
        Type::Seconds => 0.into(),
        Type::Boolean => false.into(),
        Type::Map => Map::new().into(),
        Type::List(..) => Value::Array(Vec::new()),
        Type::Object(params) => restore(params, &Map::new()).into(),
    }
}

fn of_kind(kind: &Type, audit: Audit, value: &Value) -> Value {
    match (kind, audit, value) {
        (_, _, Value::Null) => Value::Null,
        // Models send lists and objects as strings too.
        (Type::Map | Type::List(..) | Type::Object(_), _, Value::String(text)) => match parse(text) {
            Ok(parsed @ (Value::Array(_) | Value::Object(_))) => of_kind(kind, audit, &parsed),
            _ => size(value),
        },
        (Type::Map, _, Value::Object(members)) => members
            .iter()
            .take(MAX_ITEMS)
            .map(|(name, value)| (clip(name, 64), of_kind(&Type::Text, audit, value)))
            .collect(),
        (Type::List(item, _), _, Value::Array(items)) => {
            items.iter().take(MAX_ITEMS).map(|value| of_kind(item, audit, value)).collect()
        }
        (Type::Object(params), _, Value::Object(members)) => summarize(params, members).into(),
        (Type::Text, Audit::Digest, Value::String(text)) => {
            json!({ "bytes": text.len(), "sha256": hex(&sha256(text)) })
        }
        (Type::Text, Audit::Value, Value::String(text)) => clip(text, MAX_TEXT).into(),
        (_, Audit::Value, Value::Number(_) | Value::Bool(_)) => value.clone(),
        (_, Audit::Value, Value::String(text)) if text.len() < MAX_TEXT => {
            kind.coerce(value.clone()).unwrap_or_else(|_| size(value))
        }
        _ => size(value),
    }
}

fn size(value: &Value) -> Value {
    json!({ "bytes": value.as_str().map_or_else(|| unquoted(value).len(), str::len) })
}

fn bounded(value: Value) -> Value {
    if !value.is_array() && !value.is_object() {
        return value;
    }
    let text = value.to_string();
    if text.len() > MAX_TEXT { clip(&text, MAX_TEXT).into() } else { value }
}

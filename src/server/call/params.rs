//! A tool's parameters. One description gives both the flat schema and the check of the arguments.

use serde_json::{Map, Value, json};

use crate::base::text::{list, one_line};

const MAX_QUOTED: usize = 16;

#[derive(Clone)]
pub struct Param {
    pub name: String,
    pub kind: Type,
    pub description: String,
    pub required: bool,
    /// 0 is out of its range, and is what a model that fills in every field sends to leave it out.
    pub zero_is_absent: bool,
    /// An empty list says something, and is not taken for one that was left out.
    pub takes_empty: bool,
    pub audit: Audit,
}

#[derive(Clone)]
pub enum Type {
    Text,
    Choice(Vec<String>),
    Integer(i64, i64),
    /// A number that is not negative, and may have a fraction.
    Seconds,
    Boolean,
    /// Names to strings.
    Map,
    /// One to this many.
    List(Box<Type>, usize),
    Object(Vec<Param>),
}

/// What the audit trail keeps of an argument.
#[derive(Clone, Copy)]
pub enum Audit {
    Value,
    /// The trail keeps the value's size and hash, as for a file's content.
    Digest,
    /// The trail keeps only the value's size, as for what may be a short secret.
    Size,
}

pub fn schema(params: &[Param]) -> Value {
    let property = |param: &Param| {
        let mut schema = param.kind.schema();
        if !param.description.is_empty()
            && let Some(schema) = schema.as_object_mut()
        {
            schema.insert("description".into(), param.description.as_str().into());
        }
        (param.name.clone(), schema)
    };
    let mut schema = Map::from_iter([
        ("type".into(), "object".into()),
        ("properties".into(), params.iter().map(property).collect()),
    ]);
    let required: Vec<&str> = params.iter().filter(|param| param.required).map(|param| param.name.as_str()).collect();
    if !required.is_empty() {
        schema.insert("required".into(), required.into());
    }
    schema.into()
}

/// Returns the arguments in their proper types. Models send numbers, booleans and even lists as
/// strings, and `null` for what they mean to leave out.
pub fn check(params: &[Param], mut arguments: Map<String, Value>) -> Result<Map<String, Value>, String> {
    let known = || list(params.iter().map(|param| &param.name));
    if let Some(unknown) = arguments.keys().find(|name| params.iter().all(|param| param.name != **name)) {
        return Err(format!("Unknown argument `{}`. The known ones are: {}.", one_line(unknown, 64), known()));
    }
    let mut checked = Map::new();
    for param in params {
        let Param { name, kind, required, .. } = param;
        match arguments.remove(name).filter(|value| !param.is_left_out(value)) {
            Some(value) if param.takes_empty && (value == "[]" || value == json!([])) => {
                checked.insert(name.clone(), json!([]));
            }
            Some(value) => {
                checked.insert(name.clone(), kind.coerce(value).map_err(|problem| format!("`{name}`: {problem}"))?);
            }
            None if *required => return Err(format!("`{name}` is missing. The arguments are: {}.", known())),
            None => {}
        }
    }
    Ok(checked)
}

impl Param {
    fn is_left_out(&self, value: &Value) -> bool {
        match value {
            Value::Null => true,
            _ if self.required => false,
            _ if self.takes_empty => value == "",
            Value::Array(items) => items.is_empty(),
            Value::String(text) if text == "[]" => matches!(self.kind, Type::List(..)),
            Value::String(text) if text.is_empty() => !matches!(self.kind, Type::Text),
            _ => self.zero_is_absent && (value.as_f64() == Some(0.0) || value == "0"),
        }
    }
}

impl Type {
    fn schema(&self) -> Value {
        match self {
            Self::Text => json!({ "type": "string" }),
            Self::Choice(choices) => json!({ "type": "string", "enum": choices }),
            Self::Integer(i64::MIN, i64::MAX) => json!({ "type": "integer" }),
            Self::Integer(min, i64::MAX) => json!({ "type": "integer", "minimum": min }),
            Self::Integer(min, max) => json!({ "type": "integer", "minimum": min, "maximum": max }),
            Self::Seconds => json!({ "type": "number" }),
            Self::Boolean => json!({ "type": "boolean" }),
            Self::Map => json!({ "type": "object", "additionalProperties": { "type": "string" } }),
            Self::List(item, _) => json!({ "type": "array", "items": item.schema() }),
            Self::Object(params) => schema(params),
        }
    }

    /// The error goes into the audit trail, so it quotes no text but a near miss of a choice.
    pub fn coerce(&self, value: Value) -> Result<Value, String> {
        let value = match (self, value) {
            (Self::Text | Self::Choice(_), value @ (Value::Number(_) | Value::Bool(_))) => value.to_string().into(),
            (Self::Boolean, Value::String(text)) => {
                text.trim().to_lowercase().parse::<bool>().map_or(text.into(), Value::from)
            }
            (Self::Text | Self::Choice(_), value) => value,
            (_, Value::String(text)) => crate::base::json::parse(&text).unwrap_or(text.into()),
            (_, value) => value,
        };
        let whole =
            value.as_i64().or(value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64));
        match (self, value, whole) {
            (Self::Text, value @ Value::String(_), _) | (Self::Boolean, value @ Value::Bool(_), _) => Ok(value),
            (Self::Choice(choices), Value::String(text), _) if choices.contains(&text) => Ok(text.into()),
            (&Self::Integer(min, max), _, Some(number)) if (min..=max).contains(&number) => Ok(number.into()),
            (Self::Seconds, value, _) if value.as_f64().is_some_and(|seconds| seconds >= 0.0) => Ok(value),
            (Self::Map, Value::Object(members), _) => {
                let given = members.into_iter().filter(|(_, value)| !value.is_null());
                given.map(|(name, value)| Ok((name, Self::Text.coerce(value)?))).collect()
            }
            (Self::List(item, max), Value::Array(items), _) if (1..=*max).contains(&items.len()) => {
                items.into_iter().map(|value| item.coerce(value)).collect()
            }
            (Self::Object(params), Value::Object(members), _) => check(params, members).map(Value::Object),
            (Self::Choice(_), Value::String(text), _) if text.len() <= MAX_QUOTED => {
                Err(format!("expected {}, but got `{}`.", self.expected(), one_line(&text, MAX_QUOTED)))
            }
            (_, value, _) => Err(format!("expected {}, but got {}.", self.expected(), shape(&value))),
        }
    }

    fn expected(&self) -> String {
        match self {
            Self::Text => "a string".into(),
            Self::Choice(choices) => format!("one of {}", list(choices)),
            Self::Integer(i64::MIN, i64::MAX) => "a whole number".into(),
            Self::Integer(min, i64::MAX) => format!("a whole number of {min} or more"),
            Self::Integer(min, max) => format!("a whole number from {min} to {max}"),
            Self::Seconds => "a number of seconds, 0 or more".into(),
            Self::Boolean => "true or false".into(),
            Self::Map => "an object of strings".into(),
            Self::List(item, max) => format!("a list of 1 to {max} items, each {}", item.expected()),
            Self::Object(params) => format!("an object with {}", list(params.iter().map(|param| &param.name))),
        }
    }
}

fn shape(value: &Value) -> String {
    match value {
        Value::String(text) => format!("a string of {} bytes", text.len()),
        Value::Array(items) => format!("a list of {}", items.len()),
        Value::Object(_) => "an object".into(),
        Value::Null | Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}

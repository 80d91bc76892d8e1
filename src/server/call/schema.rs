//! Reads a tool's description and parameters from the type of its arguments.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::Value;

use super::params::{Audit, Param, Type};
use crate::base::json::{text, unquoted};

/// Each `{name}` in a description, and what stands there instead.
pub type Placeholders = [(&'static str, String)];

pub fn describe<T: JsonSchema>(placeholders: &Placeholders) -> (String, Vec<Param>) {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    (description(&schema, placeholders), params(&schema, placeholders))
}

fn description(schema: &Value, placeholders: &Placeholders) -> String {
    let comment = text(schema, "/description").replace('\n', " ");
    placeholders.iter().fold(comment, |text, (name, value)| text.replace(&format!("{{{name}}}"), value))
}

fn params(object: &Value, placeholders: &Placeholders) -> Vec<Param> {
    let param = |(name, schema): (&String, &Value)| {
        let required = items(object, "required").any(|required| required == name);
        let kind = kind(schema, placeholders);
        Param {
            name: name.clone(),
            zero_is_absent: !required && matches!(kind, Type::Integer(1.., _)),
            takes_empty: schema.get("minItems").is_some_and(|least| least == 0),
            kind,
            description: description(schema, placeholders),
            required,
            audit: match text(schema, "/x-audit") {
                "" => Audit::Value,
                "digest" => Audit::Digest,
                _ => Audit::Size,
            },
        }
    };
    object.get("properties").and_then(Value::as_object).into_iter().flatten().map(param).collect()
}

/// Clients differ in what they take, so only the plainest forms are used: no null, reference or alternative.
fn kind(schema: &Value, placeholders: &Placeholders) -> Type {
    let bound = |name| schema.get(name).and_then(Value::as_i64);
    // An optional field's type is a list, with null last.
    let name = schema.pointer("/type/0").or(schema.get("type")).and_then(Value::as_str);
    match name.unwrap_or_default() {
        "integer" => Type::Integer(bound("minimum").unwrap_or(i64::MIN), bound("maximum").unwrap_or(i64::MAX)),
        "number" => Type::Seconds,
        "boolean" => Type::Boolean,
        "array" => {
            let item = kind(schema.get("items").unwrap_or(&Value::Null), placeholders);
            Type::List(Box::new(item), bound("maxItems").unwrap_or(100) as usize)
        }
        "object" if schema.get("properties").is_some() => Type::Object(params(schema, placeholders)),
        "object" => Type::Map,
        _ if schema.get("enum").is_some() => {
            Type::Choice(items(schema, "enum").filter(|choice| !choice.is_null()).map(unquoted).collect())
        }
        _ => Type::Text,
    }
}

fn items<'a>(schema: &'a Value, name: &str) -> impl Iterator<Item = &'a Value> {
    schema.get(name).and_then(Value::as_array).into_iter().flatten()
}

//! Small pieces for JSON whose shape is not fixed.

use serde::Serialize;
use serde_json::Value;

/// A parsed value takes fifty times the two bytes that can spell it, so a limit on bytes is not enough.
pub const MAX_VALUES: usize = 100_000;

/// No fewer than the keys and values that parsing `json` would make. It allocates nothing.
pub fn count_values(mut json: &[u8]) -> usize {
    let mut count = 1;
    while let Some((byte, rest)) = json.split_first() {
        count += usize::from(matches!(byte, b'[' | b'{' | b',' | b':'));
        json = if *byte == b'"' { after_string(rest) } else { rest };
    }
    count
}

fn after_string(mut json: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', json) {
        match json.split_at(at).1 {
            [b'\\', _, rest @ ..] => json = rest,
            [_, rest @ ..] => return rest,
            [] => break,
        }
    }
    &[]
}

/// Parses JSON that a client sent inside a string.
pub fn parse(text: &str) -> Result<Value, String> {
    if count_values(text.as_bytes()) > MAX_VALUES {
        return Err(format!("it has over {MAX_VALUES} values"));
    }
    serde_json::from_str(text).map_err(|error| error.to_string())
}

/// The string at a JSON pointer, or nothing.
pub fn text<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// A string without its quotes, and anything else as JSON. For an enum, that is its variant's name.
pub fn unquoted(value: impl Serialize) -> String {
    match serde_json::json!(value) {
        Value::String(text) => text,
        other => other.to_string(),
    }
}

/// `object`, with those members of `more` that are not null.
pub fn with(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more.into_iter().filter(|(_, value)| !value.is_null()));
    }
    object
}

pub fn without_nulls(object: Value) -> Value {
    with(serde_json::json!({}), object)
}

pub fn each_string(value: &mut Value, change: &impl Fn(&mut String)) {
    match value {
        Value::String(text) => change(text),
        Value::Array(items) => items.iter_mut().for_each(|item| each_string(item, change)),
        Value::Object(members) => members.values_mut().for_each(|member| each_string(member, change)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn punctuation_inside_strings_is_not_counted() {
        for (json, count) in [("1", 1), (r#"{"a":[1,2]}"#, 5), (r#"["a,\",[b","\\",3]"#, 4), (r#"["open,\"#, 2)] {
            assert_eq!(count_values(json.as_bytes()), count, "{json}");
        }
    }
}

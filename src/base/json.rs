//! Small pieces for JSON whose shape is not fixed.

use serde::Serialize;
use serde_json::Value;

/// A parsed value takes fifty times the two bytes that can spell it, so a limit on bytes is not enough.
const MAX_VALUES: usize = 100_000;
/// serde_json parses the string under this key as JSON again, past the count here and past its own limit on depth.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// Refuses JSON that would be costly to parse. Otherwise, returns no fewer than its keys and values.
pub fn count_values(mut json: &[u8]) -> Result<usize, String> {
    let mut count = 1;
    let mut last_string: &[u8] = &[];
    while let Some((&byte, mut rest)) = json.split_first() {
        match byte {
            b'"' => (last_string, rest) = json.split_at(string_length(json)),
            b':' if is_reserved(std::mem::take(&mut last_string)) => {
                return Err(format!("it has the key {RESERVED_KEY}"));
            }
            b'[' | b'{' | b',' | b':' => count += 1,
            _ => {}
        }
        json = rest;
    }
    if count > MAX_VALUES { Err(format!("it has over {MAX_VALUES} values")) } else { Ok(count) }
}

/// The length of the string at the start of `json`, with its quotes.
fn string_length(json: &[u8]) -> usize {
    let mut length = 1;
    while let Some(at) = json.get(length..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if json.get(length + at) == Some(&b'"') {
            return length + at + 1;
        }
        length += at + 2;
    }
    json.len()
}

fn is_reserved(quoted: &[u8]) -> bool {
    // Any of its letters may be written as an escape of six bytes.
    (RESERVED_KEY.len()..=7 * RESERVED_KEY.len()).contains(&quoted.len())
        && serde_json::from_slice::<String>(quoted).is_ok_and(|key| key == RESERVED_KEY)
}

/// Parses JSON that a stranger, a client or a gate wrote.
pub fn parse(json: impl AsRef<[u8]>) -> Result<Value, String> {
    count_values(json.as_ref())?;
    serde_json::from_slice(json.as_ref()).map_err(|error| error.to_string())
}

/// The string at a JSON pointer, or nothing.
pub fn text<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// One of this program's own types as JSON. That could fail only for a map whose keys are no strings, and none has one.
pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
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
            assert_eq!(count_values(json.as_bytes()), Ok(count), "{json}");
        }
    }

    #[test]
    fn json_cannot_be_hidden_in_a_string() {
        let hidden = r#"{"\u0024serde_json::private::RawValue" : "[0,0]"}"#;
        assert_eq!(serde_json::from_str::<Value>(hidden).unwrap(), serde_json::json!([0, 0]));
        assert_eq!(parse(hidden), Err(format!("it has the key {RESERVED_KEY}")));
        assert!(parse(format!(r#"{{"text":"{RESERVED_KEY}","more":1}}"#)).is_ok());
    }
}

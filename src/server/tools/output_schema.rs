//! The output schemas. Each costs room in the tool list, so they name only the fields that a program goes by.
//!
//! No field is required: a refusal, or a result that is too large, has other ones.

use serde_json::{Value, json};

pub fn job() -> Value {
    let text = json!({ "type": "string" });
    object(json!({
        "job": text,
        "status": { "type": "string", "enum": ["running", "exited", "killed"] },
        // Clients differ in how they take a choice of types. A bound holds only for numbers, and so lets null pass.
        "exit_code": { "minimum": 0 },
        "stdout": text,
        "stderr": text,
        "cursor": text,
        "note": text,
    }))
}

pub fn production_job() -> Value {
    let text = json!({ "type": "string" });
    object(json!({ "job": text, "status": text, "output": text, "approval_url": text, "error": text }))
}

fn object(properties: Value) -> Value {
    json!({ "type": "object", "properties": properties })
}

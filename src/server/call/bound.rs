//! Keeps secrets out of a reply, and the reply within its size.

use serde_json::{Value, json};

use super::reply::Reply;
use crate::base::json::each_string;
use crate::protocol::worker::Block;
use crate::server::redact::Redactor;

/// Characters in a reply's text, and in each string of its structured form.
const MAX_REPLY: usize = 30_000;
const MAX_STRUCTURED: usize = 36_000;

/// Masks first: a secret that has been cut in two would no longer be recognised.
pub fn bound(redactor: &Redactor, mut reply: Reply, has_schema: bool) -> Reply {
    let fit = |text: &mut String| {
        redactor.text(text);
        if text.len() > MAX_REPLY
            && let Some((cut, _)) = text.char_indices().nth(MAX_REPLY)
        {
            text.truncate(cut);
            text.push_str("\n[Cut: the reply was over its limit.]");
        }
    };
    reply.content.truncate(12);
    for block in &mut reply.content {
        if let Block::Text(text) = block {
            fit(text);
        }
    }
    if let Some(structured) = &mut reply.structured {
        each_string(structured, &fit);
    }
    drop_large_structure(&mut reply, has_schema);
    reply
}

/// Every client can read the text instead, which has been cut to size. A tool with an output schema must return some
/// structure, and some clients show their model nothing else, so there the text becomes its note.
fn drop_large_structure(reply: &mut Reply, has_schema: bool) {
    if reply.structured.take_if(|structured| size(structured) > MAX_STRUCTURED).is_some() && has_schema {
        reply.structured = Some(json!({ "note": reply.text() }));
    }
}

fn size(value: &Value) -> usize {
    match value {
        Value::String(text) => text.chars().count() + 2,
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(members) => members.iter().map(|(name, value)| name.len() + 4 + size(value)).sum(),
        _ => 8,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_with_a_schema_keeps_a_structure_however_large_its_result() {
        for (has_schema, expected) in [(false, None), (true, Some(json!({ "note": "the text" })))] {
            let mut reply = Reply::both("the text".into(), json!({ "jobs": vec!["job"; MAX_STRUCTURED] }));
            drop_large_structure(&mut reply, has_schema);
            assert_eq!(reply.structured, expected);
        }
    }
}

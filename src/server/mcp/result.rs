//! Turns this server's values into rmcp's.

use rmcp::ErrorData;
use rmcp::model::{CallToolResult, ContentBlock, MetaObject, RequestMetaObject};
use serde_json::{Map, Value, json};

use crate::protocol::error::Kind;
use crate::protocol::worker::Block;
use crate::server::call::reply::Reply;

pub fn typed<T: serde::de::DeserializeOwned>(value: Value) -> Result<T, ErrorData> {
    serde_json::from_value(value).map_err(|error| ErrorData::internal_error(error.to_string(), None))
}

/// `meta` is the request's.
pub fn tool_result(reply: Reply, meta: &RequestMetaObject) -> CallToolResult {
    let has_image = reply.content.iter().any(|block| matches!(block, Block::Image { .. }));
    let content = reply.content.into_iter().map(|block| match block {
        Block::Text(text) => ContentBlock::text(text),
        Block::Image { mime, base64 } => ContentBlock::image(base64, mime),
    });
    let content = content.collect();
    let mut result =
        if reply.failure.is_some() { CallToolResult::error(content) } else { CallToolResult::success(content) };
    result.meta = reply.failure.map(error_meta);
    if !(has_image && is_from_codexs_model(meta)) {
        result.structured_content = reply.structured;
    }
    result
}

/// Lets a program branch on a failure without reading its message.
fn error_meta(kind: Kind) -> MetaObject {
    let name: &str = kind.into();
    let error = match kind {
        Kind::Limit { retry_after_seconds: Some(seconds) } => json!({ "kind": name, "retry_after_seconds": seconds }),
        _ => json!({ "kind": name }),
    };
    MetaObject(Map::from_iter([("mcp-sandbox/error".into(), error)]))
}

/// Codex gives its model the structure in place of all content, images too. JavaScript that the model runs gets both,
/// and the ids of its calls start with `exec-`.
fn is_from_codexs_model(meta: &RequestMetaObject) -> bool {
    let call_id = meta.get("callId").and_then(Value::as_str).unwrap_or_default();
    meta.contains_key("x-codex-turn-metadata") && !call_id.starts_with("exec-")
}

//! The one path that every tool call takes, whatever the transport.

use std::panic::AssertUnwindSafe;
use std::time::Instant;

use futures_util::FutureExt;
use serde_json::{Map, Value, json};

use crate::app::App;
use crate::audit::{elapsed_ms, summarize};
use crate::common::{clip, now_ms, one_line};
use crate::json::each_string;
use crate::oauth::grant::Caller;
use crate::oauth::scope::Scope;
use crate::tools::Reply;
use crate::wire::work::Block;

/// Characters in a reply's text, and in each string of its structured form.
const MAX_REPLY: usize = 30_000;
const MAX_STRUCTURED: usize = 36_000;

pub const PAUSED: &str = "The owner has paused all agent access. Stop, and tell the user.";

/// A call that was turned away before it acted.
pub enum Refusal {
    UnknownTool(String),
    Scope(Scope),
    /// Worth trying again later.
    Busy(String),
    Other(String),
}

/// A [`Caller`] is proof that authentication has passed.
pub async fn call(app: &App, caller: &Caller, name: &str, arguments: Map<String, Value>) -> Result<Reply, Refusal> {
    let began = Instant::now();
    let mut record = json!({ "tool": one_line(name, 64), "arguments": summarize(&arguments) });
    each_string(&mut record, &|text| app.redactor.text(text));

    let admitted = async {
        if app.is_paused() {
            return Err(Refusal::Other(PAUSED.into()));
        }
        app.quotas.calls.take(&caller.client, now_ms()).map_err(|seconds| {
            let limit = app.config.limits.calls_per_minute;
            Refusal::Busy(format!("This client is over its {limit} calls a minute. Try again in {seconds} s."))
        })?;
        let place = app
            .quotas
            .begin_call(&caller.client)
            .ok_or_else(|| Refusal::Busy("Too many calls are under way. Try again in a moment.".into()))?;
        let tool = app.tools.find(app, name, caller.scopes).await?;
        let checked = tool.check(arguments);
        if let Some(scope) = tool.needs(checked.as_ref().ok()).find(|&scope| !caller.scopes.allows(scope)) {
            return Err(Refusal::Scope(scope));
        }
        Ok((tool, checked.map_err(Refusal::Other)?, place))
    };
    let (tool, arguments, _place) = match admitted.await {
        Ok(admitted) => admitted,
        Err(refusal) => {
            app.metrics.refused();
            let mut reason = refusal.to_string();
            app.redactor.text(&mut reason);
            app.audit.refusal(&caller.client, json!({ "call": record, "reason": clip(&reason, 300) })).await;
            return Err(if matches!(refusal, Refusal::Other(_)) { Refusal::Other(reason) } else { refusal });
        }
    };

    let recorded = app.audit.record(&caller.client, "call", record).await;
    let number =
        recorded.map_err(|error| Refusal::Other(format!("Nothing was done, because {error}. Tell the owner.")))?;

    let acted = AssertUnwindSafe(tool.act(app, caller, arguments)).catch_unwind().await;
    let acted = acted.unwrap_or_else(|_| {
        Err("The server failed in mid-call; its log has the cause. Check what happened before you repeat this.".into())
    });
    let reply = bound(app, acted.unwrap_or_else(Reply::error));

    app.metrics.answered(&tool.name, reply.is_error, began.elapsed().as_secs_f64());
    let outcome = json!({ "call": number, "tool": tool.name, "ms": elapsed_ms(began), "outcome": reply.outcome() });
    app.audit.note(&caller.client, "result", outcome).await;
    Ok(reply)
}

/// Masks first: a secret that has been cut in two would no longer be recognised.
fn bound(app: &App, mut reply: Reply) -> Reply {
    let fit = |text: &mut String| {
        app.redactor.text(text);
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
    // Every client can read the text instead, which has been cut to size.
    reply.structured.take_if(|structured| size(structured) > MAX_STRUCTURED);
    reply
}

fn size(value: &Value) -> usize {
    match value {
        Value::String(text) => text.chars().count() + 2,
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(members) => members.iter().map(|(name, value)| name.len() + 4 + size(value)).sum(),
        _ => 8,
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::UnknownTool(name) => write!(f, "There is no tool `{name}`. List the tools again."),
            Self::Scope(scope) => write!(
                f,
                "This call needs the scope `{}`, which this token lacks. The owner can grant it by connecting again.",
                scope.name()
            ),
            Self::Busy(reason) | Self::Other(reason) => f.write_str(reason),
        }
    }
}

//! The one path that every tool call takes, whatever the transport.

use std::panic::AssertUnwindSafe;
use std::time::Instant;

use futures_util::FutureExt;
use serde_json::{Map, Value, json};

use crate::app::App;
use crate::audit::{elapsed_ms, summarize};
use crate::common::{clip, now_ms, one_line};
use crate::oauth::grant::Caller;
use crate::oauth::scope::Scope;
use crate::redact::each_string;
use crate::tools::Reply;
use crate::wire::work::Block;

/// Characters in a reply's text, and in each string of its structured form.
const MAX_REPLY: usize = 30_000;

/// A call that was turned away before it acted.
pub enum Refusal {
    UnknownTool(String),
    Scope(Scope),
    Other(String),
}

/// A [`Caller`] is proof that authentication has passed.
pub async fn call(app: &App, caller: &Caller, name: &str, arguments: Map<String, Value>) -> Result<Reply, Refusal> {
    let began = Instant::now();
    let mut record = json!({ "tool": one_line(name, 64), "arguments": summarize(&arguments) });
    each_string(&mut record, &|text| app.redactor.text(text));

    let admitted = async {
        let tool = app.tools.find(app, name).await.ok_or_else(|| Refusal::UnknownTool(one_line(name, 64)))?;
        let scope = tool.scope(&arguments);
        if !caller.scopes.allows(scope) {
            return Err(Refusal::Scope(scope));
        }
        app.call_quota.take(&caller.client, now_ms()).map_err(|seconds| {
            let limit = app.config.limits.calls_per_minute;
            Refusal::Other(format!("This client is over its {limit} calls a minute. Try again in {seconds} s."))
        })?;
        let place = app
            .calls
            .try_acquire()
            .map_err(|_| Refusal::Other("Too many calls are under way. Try again in a moment.".into()))?;
        let arguments = tool.check(arguments).map_err(Refusal::Other)?;
        Ok((tool, arguments, place))
    };
    let (tool, arguments, _place) = match admitted.await {
        Ok(admitted) => admitted,
        Err(refusal) => {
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

    let outcome = json!({ "call": number, "tool": tool.name, "ms": elapsed_ms(began), "outcome": reply.outcome() });
    app.audit.note(&caller.client, "result", outcome).await;
    Ok(reply)
}

/// Masks first: a secret that has been cut in two would no longer be recognised.
fn bound(app: &App, mut reply: Reply) -> Reply {
    let fit = |text: &mut String| {
        app.redactor.text(text);
        if let Some((cut, _)) = text.char_indices().nth(MAX_REPLY).filter(|_| text.len() > MAX_REPLY) {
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
    reply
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
            Self::Other(reason) => f.write_str(reason),
        }
    }
}

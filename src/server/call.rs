//! The one path that every tool call takes, whatever the transport.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use serde_json::{Map, Value, json};

use crate::base::json::{each_string, with};
use crate::base::text::{clip, one_line};
use crate::protocol::error::{Error, Kind};
use crate::protocol::worker::Block;
use crate::server::audit::{Change, Outcome, elapsed_ms, inputs};
use crate::server::deadline::Deadline;
use crate::server::job_watch;
use crate::server::oauth::grant::Caller;
use crate::server::oauth::scope::Scope;
use crate::server::services::Services;
use crate::server::tools::summary::{self, summarize};
use crate::server::tools::{Context, Entry, Refusal, Reply, Toolbox, crowding};
use crate::server::workspace::JobName;

/// Characters in a reply's text, and in each string of its structured form.
const MAX_REPLY: usize = 30_000;
const MAX_STRUCTURED: usize = 36_000;

pub struct Dispatcher {
    pub services: Arc<Services>,
    pub tools: Toolbox,
}

/// Whether the audit trail gets a call. It gets every refusal.
#[derive(Clone, Copy, PartialEq)]
pub enum Trail {
    Record,
    /// Only for a read that the server makes itself, and whose result it does not pass on.
    Skip,
}

impl Dispatcher {
    pub fn new(services: Arc<Services>) -> Arc<Self> {
        let tools = Toolbox::new(&services.config, services.gateways.values().cloned().collect());
        Arc::new(Self { services, tools })
    }

    /// A [`Caller`] is proof that authentication has passed.
    pub async fn call(
        &self,
        caller: &Caller,
        name: &str,
        arguments: Map<String, Value>,
        trail: Trail,
    ) -> Result<Reply, Refusal> {
        let services = &self.services;
        let (began, deadline) = (Instant::now(), Deadline::usual());

        let admitted = async {
            services.check_not_paused()?;
            services.take_call(&caller.client)?;
            let permits = services.quotas.begin_call(&caller.client);
            let permits = permits.ok_or_else(|| Error::retry_after(1, "Too many calls are under way."))?;
            Ok((permits, self.tools.find(name, caller.scopes).await?))
        };
        let (_permits, tool) = match admitted.await {
            Ok(admitted) => admitted,
            Err(refusal) => {
                let record = self.record(name, self.tools.find_fixed(name).as_deref(), &arguments);
                return Err(self.refuse(caller, record, refusal).await);
            }
        };

        let mut record = self.record(name, Some(&tool), &arguments);
        let input = self.input(&tool, &arguments, &record);
        let checked = tool.check(arguments);
        // The target's scope comes first, as it may include the tool's, and a client then asks for both at once.
        let target_scope = checked.as_ref().ok().and_then(|invocation| invocation.scope);
        let allowed = target_scope.into_iter().chain([tool.scope]).try_for_each(|scope| require(caller, &tool, scope));
        let invocation = match allowed.and(checked.map_err(Refusal::Other)) {
            Ok(invocation) => invocation,
            Err(refusal) => return Err(self.refuse(caller, record, refusal).await),
        };

        let (hash, keep_input) = input.unzip();
        record = with(record, json!({ "input": hash }));
        let (mut number, mut unrecorded) = (None, None);
        if trail == Trail::Record {
            let copy = invocation.is_stop.then(|| record.clone());
            match services.record(&caller.client, "call", record, keep_input).await {
                Ok(recorded) => number = Some(recorded),
                Err(error) => unrecorded = Some(copy.ok_or(error)?),
            }
        }

        let _under_way = number.map(|number| services.jobs.begin_call(number));

        let context = Context { services: services.clone(), caller: caller.clone(), deadline, call: number };
        let reply = match deadline.limit(AssertUnwindSafe(invocation.run(context)).catch_unwind()).await {
            Some(Ok(Ok(reply))) => reply,
            Some(Ok(Err(error))) => Box::pin(crowding::explain_error(services, caller, error)).await.into(),
            Some(Err(_)) => Error::internal(
                "The server failed in mid-call; its log has the cause. Check what happened before you repeat this.",
            )
            .into(),
            None => Error::outcome_unknown(
                "That took too long, and the outcome is unknown. Check before you repeat this call.",
            )
            .into(),
        };
        let reply = bound(services, reply, tool.output_schema.is_some());

        if trail == Trail::Record {
            services.metrics.answered(&tool.name, reply.failure.is_some(), began.elapsed().as_secs_f64());
            let detail = json!({ "tool": tool.name, "ms": elapsed_ms(began), "outcome": reply.outcome() });
            let outcome = Outcome { event: "result", refers_by: "call", detail };
            match (number, unrecorded) {
                (Some(number), _) => self.record_outcome(caller, number, outcome, &reply, hash).await,
                (None, record) => services.audit.note_late(&caller.client, "call", record.unwrap_or_default(), outcome),
            }
        }
        Ok(reply)
    }

    /// With it goes the job that the call has started in a workspace, or else the failure of the `input` with this hash.
    async fn record_outcome(&self, caller: &Caller, call: i64, outcome: Outcome, reply: &Reply, input: Option<String>) {
        let (services, facts) = (&self.services, reply.structured.as_ref().unwrap_or(&Value::Null));
        let may_have_run = facts.get("job").is_some() || reply.failure.is_none_or(|kind| kind == Kind::OutcomeUnknown);
        let started = services.jobs.of_call_under_way(call).filter(|_| may_have_run);
        let change = started.map(|job| job_watch::started(services, job, facts));
        let failed_input = input.filter(|_| reply.failure.is_some());
        let change = change.or_else(|| Some(inputs::mark_failed(failed_input?, reply.text())));
        services.audit.note_outcome(&caller.client, call, outcome, change).await;
    }

    /// What the call gives a job to run, where its record lacks some of that: the hash, and the change that keeps it.
    fn input(&self, tool: &Entry, arguments: &Map<String, Value>, record: &Value) -> Option<(String, Change)> {
        let lacking = summary::inputs(tool.inputs, arguments, record.get("arguments")?);
        let masked = lacking.into_iter().map(|(name, mut text)| {
            self.services.redactor.text(&mut text);
            inputs::Argument::new(&name, &text)
        });
        let masked: Vec<_> = masked.collect();
        let job = arguments.get("job").and_then(|job| JobName::parse(job.as_str()?).ok());
        // The reserve is for records. A text may be a thousand times their size.
        let has_room = || self.services.store.reserve.has_plenty();
        (!masked.is_empty()).then(|| inputs::prepare(masked, job.map(|job| job.to_string()), has_room()))
    }

    /// What the trail keeps of a call. Of an unknown tool's arguments, that is only their names and sizes.
    fn record(&self, name: &str, tool: Option<&Entry>, arguments: &Map<String, Value>) -> Value {
        let params = tool.map(|tool| tool.params.as_slice()).unwrap_or_default();
        let mut record = json!({ "tool": one_line(name, 64), "arguments": summarize(params, arguments) });
        each_string(&mut record, &|text| self.services.redactor.text(text));
        record
    }

    async fn refuse(&self, caller: &Caller, record: Value, mut refusal: Refusal) -> Refusal {
        self.services.metrics.refused();
        if let Refusal::Other(Error { message, .. }) | Refusal::UnknownTool(message) = &mut refusal {
            self.services.redactor.text(message);
        }
        let reason = clip(&refusal.error().message, 300);
        self.services.audit.refusal(&caller.client, json!({ "call": record, "reason": reason })).await;
        refusal
    }
}

/// A call that leaves out `sandbox` more likely forgot it than wants the host, and a model can fix that itself.
fn require(caller: &Caller, tool: &Entry, scope: Scope) -> Result<(), Refusal> {
    if caller.scopes.allows(scope) {
        return Ok(());
    }
    let names = ["sandbox", "from_sandbox", "to_sandbox"].into_iter().filter(|name| tool.has_param(name));
    let arguments: Vec<String> = names.map(|name| format!("`{name}`")).collect();
    // A job's name says where it is.
    let can_name_a_sandbox = caller.scopes.allows(Scope::Sandbox) && !arguments.is_empty() && !tool.has_param("job");
    if scope == Scope::Host && can_name_a_sandbox && caller.scopes.allows(tool.scope) {
        return Err(Refusal::Other(Error::invalid(format!(
            "This token can work only in sandboxes, as it lacks the scope `host`. Name one in {}. \
             sandbox_list shows those that exist, and sandbox_create makes one.",
            arguments.join(" and ")
        ))));
    }
    Err(Refusal::Scope(scope))
}

/// Masks first: a secret that has been cut in two would no longer be recognised.
fn bound(services: &Services, mut reply: Reply, has_schema: bool) -> Reply {
    let fit = |text: &mut String| {
        services.redactor.text(text);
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

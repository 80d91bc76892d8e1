//! The one path that every tool call takes, whatever the transport.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use futures_util::FutureExt;
use serde_json::{Map, Value};

use super::bound::bound;
use super::context::Context;
use super::events::{Call, CallRefused, CallResult, record_intent};
use super::metrics::Metrics;
use super::reply::Reply;
use super::slots::Slots;
use super::summary;
use super::tool::{Entry, Invocation};
use super::toolbox::{Refusal, Toolbox};
use crate::base::json::each_string;
use crate::base::text::{clip, one_line};
use crate::protocol::error::{Error, Kind};
use crate::server::audit::event::Draft;
use crate::server::audit::job_facts::JobStatus;
use crate::server::audit::jobs::Job;
use crate::server::audit::{Begun, Change, inputs};
use crate::server::limits::deadline::Deadline;
use crate::server::names::JobName;
use crate::server::oauth::grant::Caller;
use crate::server::oauth::scope::Scope;
use crate::server::services::Services;

pub struct Dispatcher {
    pub services: Arc<Services>,
    pub tools: Toolbox,
    pub metrics: Metrics,
    adviser: Arc<dyn Adviser>,
    slots: Slots,
}

/// Tells a model what to do about an error. That takes knowing the tools, which the core does not.
#[async_trait]
pub trait Adviser: Send + Sync {
    /// Puts the error's hint into words.
    async fn explain(&self, caller: &Caller, error: Error) -> Error;

    /// How the caller can do without a scope that this call lacks, if it can.
    fn without_scope(&self, caller: &Caller, tool: &Entry, missing: Scope) -> Option<Error>;
}

/// Whether the audit trail gets a call. It gets every refusal.
#[derive(Clone, Copy, PartialEq)]
pub enum Trail {
    Record,
    /// The call is not recorded. This is only for a read that the server makes itself, and whose result it does not
    /// pass on.
    Skip,
}

impl Dispatcher {
    pub fn new(services: Arc<Services>, tools: Toolbox, adviser: Arc<dyn Adviser>) -> Arc<Self> {
        Arc::new(Self { services, tools, metrics: Metrics::default(), adviser, slots: Slots::default() })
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
        let began = Instant::now();
        let deadline = Deadline::usual();

        let admitted = async {
            services.check_not_paused()?;
            services.take_call(&caller.client)?;
            let permits = self.slots.take(&caller.client);
            let permits = permits.ok_or_else(|| Error::retry_after(1, "Too many calls are under way."))?;
            Ok((permits, self.tools.find(name, caller.scopes).await?))
        };
        let (_permits, tool) = match admitted.await {
            Ok(admitted) => admitted,
            Err(refusal) => {
                let call = self.summarize(name, self.tools.find_fixed(name).as_deref(), &arguments);
                return Err(self.refuse(caller, call, refusal).await);
            }
        };

        let mut call = self.summarize(name, Some(&tool), &arguments);
        let unsummarized = self.unsummarized_inputs(&tool, &arguments, &call);
        let invocation = match self.authorize(caller, &tool, tool.check(arguments)) {
            Ok(invocation) => invocation,
            Err(refusal) => return Err(self.refuse(caller, call, refusal).await),
        };

        let begun = match trail {
            Trail::Record => {
                let keep_input = self.keep_input(&mut call, unsummarized, invocation.job.as_ref());
                match record_intent(services, &caller.client, &call, keep_input).await {
                    Ok(number) => Some(Begun::Recorded(number)),
                    Err(_) if invocation.is_stop => Some(Begun::Unrecorded(Draft::of(&call))),
                    Err(error) => return Err(error.into()),
                }
            }
            Trail::Skip => None,
        };
        let number = begun.as_ref().and_then(Begun::number);
        let _under_way = number.map(|number| services.jobs.begin_call(number));

        let context = Context {
            feature: Arc::new(()),
            services: services.clone(),
            caller: caller.clone(),
            deadline,
            call: number,
        };
        let reply = match run(invocation, context).await {
            Ok(reply) => reply,
            Err(error) => self.adviser.explain(caller, error).await.into(),
        };
        let reply = bound(&services.redactor, reply, tool.output_schema.is_some());

        if let Some(begun) = begun {
            self.metrics.answered(&tool.name, reply.failure.is_some(), began.elapsed().as_secs_f64());
            let change = number.and_then(|number| self.change_after(number, &call, &reply));
            let ms = began.elapsed().as_millis() as i64;
            let outcome = reply.outcome();
            let result = move |number| CallResult { call: number, tool: call.tool, ms, outcome };
            services.audit.complete(&caller.client, begun, result, change).await;
        }
        Ok(reply)
    }

    /// What the trail keeps of a call. Of an unknown tool's arguments, that is only their names and sizes.
    fn summarize(&self, name: &str, tool: Option<&Entry>, arguments: &Map<String, Value>) -> Call {
        let mask = |text: &mut String| self.services.redactor.text(text);
        let params = tool.map(|tool| tool.params.as_slice()).unwrap_or_default();
        let mut call = Call { tool: one_line(name, 64), arguments: summary::summarize(params, arguments), input: None };
        mask(&mut call.tool);
        call.arguments.values_mut().for_each(|value| each_string(value, &mask));
        call
    }

    /// What the call gives a job to run, where its summary lacks some of that.
    fn unsummarized_inputs(&self, tool: &Entry, arguments: &Map<String, Value>, call: &Call) -> Vec<inputs::Argument> {
        let masked = |(name, mut text): (String, String)| {
            self.services.redactor.text(&mut text);
            inputs::Argument::new(&name, &text)
        };
        summary::inputs(tool.inputs, arguments, &call.arguments).into_iter().map(masked).collect()
    }

    /// A missing scope is reported before a wrong argument.
    fn authorize(
        &self,
        caller: &Caller,
        tool: &Entry,
        checked: Result<Invocation, Error>,
    ) -> Result<Invocation, Refusal> {
        // The target's scope comes first, as it may include the tool's, and a client then asks for both at once.
        let target_scope = checked.as_ref().ok().and_then(|invocation| invocation.scope);
        match target_scope.into_iter().chain([tool.scope]).find(|&scope| !caller.scopes.allows(scope)) {
            Some(missing) => {
                Err(self.adviser.without_scope(caller, tool, missing).map_or(Refusal::Scope(missing), Refusal::Other))
            }
            None => Ok(checked?),
        }
    }

    /// Gives the call the hash of these inputs, and returns the change that keeps them. `job` is what they are typed into.
    fn keep_input(
        &self,
        call: &mut Call,
        unsummarized: Vec<inputs::Argument>,
        job: Option<&JobName>,
    ) -> Option<Change> {
        if unsummarized.is_empty() {
            return None;
        }
        // The reserve is for records. A text may be a thousand times their size.
        let has_room = self.services.store.reserve.has_plenty();
        let (hash, change) = inputs::prepare(unsummarized, job.map(ToString::to_string), has_room);
        call.input = Some(hash);
        Some(change)
    }

    /// What is stored with a call's outcome: the job that it has started in a workspace, or else that its input failed.
    fn change_after(&self, number: i64, call: &Call, reply: &Reply) -> Option<Change> {
        let may_have_run = reply.facts.job.is_some() || reply.failure.is_none_or(|kind| kind == Kind::OutcomeUnknown);
        if let Some(job) = self.services.jobs.of_call_under_way(number).filter(|_| may_have_run) {
            let job = Job { status: reply.facts.status.unwrap_or(JobStatus::Running), ..job };
            let output = reply.kept_output.clone();
            return Some(Arc::new(move |db| job.save(db, output.as_deref())));
        }
        reply.failure?;
        Some(inputs::mark_failed(call.input.clone()?, reply.text()))
    }

    async fn refuse(&self, caller: &Caller, call: Call, mut refusal: Refusal) -> Refusal {
        self.metrics.refused();
        if let Refusal::Other(Error { message, .. }) | Refusal::UnknownTool(message) = &mut refusal {
            self.services.redactor.text(message);
        }
        let reason = clip(&refusal.error().message, 300);
        self.services.audit.note_limited(&caller.client, &CallRefused { call, reason }).await;
        match refusal {
            Refusal::Other(error) => Refusal::Other(self.adviser.explain(caller, error).await),
            other => other,
        }
    }
}

/// Runs the tool within the call's deadline. A panic becomes an error.
async fn run(invocation: Invocation, context: Context<()>) -> Result<Reply, Error> {
    match context.deadline.limit(AssertUnwindSafe(invocation.run(context)).catch_unwind()).await {
        Some(Ok(result)) => result,
        Some(Err(_)) => Err(Error::internal(
            "The server failed in mid-call; its log has the cause. Check what happened before you repeat this.",
        )),
        None => Err(Error::outcome_unknown(
            "That took too long, and the outcome is unknown. Check before you repeat this call.",
        )),
    }
}

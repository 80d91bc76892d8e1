//! Lets a client wait for a job in its model's place: as a task, and with the approval link as a URL elicitation.
//!
//! Nothing is stored. A task's id names the job, and so does an elicitation's `requestState`. Each use of one is a call
//! of the tool that reads the job, with the caller's own scopes. So it needs no signature, and outlasts a restart.

use std::collections::BTreeMap;
use std::fmt;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CreateTaskResult, DetailedTask, GetTaskResult, InputRequiredResult,
    InputResponses, ProtocolVersion, Task, TaskPayload, TaskStatus,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer};
use serde_json::{Map, Value, json};

use super::exchange::Exchange;
use super::result::{tool_result, typed};
use crate::base::crypto::sha256;
use crate::base::encoding::hex;
use crate::base::json::{text, to_json};
use crate::base::time::{Time, now, timestamp};
use crate::protocol::error::Kind;
use crate::server::call::dispatcher::{Dispatcher, Trail};
use crate::server::call::extras::{JobFinder, JobHandle};
use crate::server::call::reply::{Reply, Unfinished};
use crate::server::call::toolbox::Refusal;

/// The name of the one thing that the user is ever asked.
const APPROVAL: &str = "approval";
/// Starts the id of a task whose user has the link.
const HAS_LINK: &str = "shown:";
/// After this long, a client may give up a task. Its job runs on.
const TTL_MS: u64 = 7 * 86_400_000;

/// The task side of one request.
pub struct Tasks<'a> {
    pub dispatcher: &'a Dispatcher,
    pub job_finders: &'a [JobFinder],
    pub exchange: &'a Exchange,
    pub context: &'a RequestContext<RoleServer>,
}

struct TaskId {
    job: JobHandle,
    created: Time,
    /// The user has been given the link at which the job is approved. A model sees nothing of a task until it ends.
    has_link: bool,
}

enum Progress {
    /// The task goes on. The fields are what to tell the user.
    Working {
        status: String,
        needs_approval: bool,
    },
    Finished(Reply),
}

impl Tasks<'_> {
    pub async fn call_tool(&self, request: CallToolRequestParams) -> Result<CallToolResponse, ErrorData> {
        let arguments = request.arguments.unwrap_or_default();
        if let Some(state) = &request.request_state {
            let id = state.strip_prefix(&digest(&request.name, &arguments)).ok_or_else(|| {
                let message = "This requestState is not for this tool and these arguments. Leave it out of a new call.";
                ErrorData::invalid_params(message, None)
            })?;
            return Box::pin(self.resume(id, request.input_responses)).await;
        }
        let call_digest = self.client_opens_urls().then(|| digest(&request.name, &arguments));
        match self.exchange.call(self.dispatcher, &request.name, arguments, Trail::Record).await {
            Err(refusal @ Refusal::UnknownTool(_)) => Err(ErrorData::invalid_params(refusal.error().message, None)),
            outcome => self.respond(outcome.unwrap_or_else(|refusal| refusal.error().into()), call_digest),
        }
    }

    /// A tool's reply, in the best form that this client has declared. Only one that opens links has a `call_digest`.
    fn respond(&self, reply: Reply, call_digest: Option<String>) -> Result<CallToolResponse, ErrorData> {
        if let Some(unfinished) = reply.unfinished.as_ref().filter(|unfinished| unfinished.is_awaited) {
            let id = TaskId { job: unfinished.job.clone(), created: now(), has_link: false };
            if let (Some(url), Some(call_digest)) = (&unfinished.approval_url, call_digest) {
                let id = TaskId { has_link: true, ..id };
                let message =
                    format!("Job {} waits for the owner's approval. This page shows the request.", id.job.name);
                let params = json!({ "mode": "url", "url": url, "message": message });
                let requests = typed(json!({ APPROVAL: { "method": "elicitation/create", "params": params } }))?;
                return Ok(CallToolResponse::InputRequired(InputRequiredResult::new(
                    Some(requests),
                    Some(format!("{call_digest}{id}")),
                )));
            }
            if self.client_follows_tasks() && unfinished.approval_url.is_none() {
                return Ok(CallToolResponse::Task(CreateTaskResult::new(
                    id.task().with_status_message(status(unfinished)),
                )));
            }
        }
        Ok(tool_result(reply, &self.context.meta).into())
    }

    /// A client repeats its call with the user's answer. That goes on with the job, and never starts another.
    async fn resume(&self, id: &str, answers: Option<InputResponses>) -> Result<CallToolResponse, ErrorData> {
        let id = self.parse(id)?;
        let answer = answers.and_then(|mut answers| answers.remove(APPROVAL)).unwrap_or_default();
        // Unless the user has opened the page, the model gets the link at once, to pass on.
        let is_opened = text(&answer, "/action") == "accept";
        let as_task = is_opened && self.client_follows_tasks();
        let read = self.read(&id.job, is_opened && !as_task, Trail::Record).await;
        let reply = read.unwrap_or_else(|refusal| refusal.error().into());
        Ok(match reply.unfinished.as_ref().filter(|_| as_task) {
            Some(unfinished) => {
                CallToolResponse::Task(CreateTaskResult::new(id.task().with_status_message(status(unfinished))))
            }
            None => tool_result(reply, &self.context.meta).into(),
        })
    }

    pub async fn get(&self, id: &str) -> Result<GetTaskResult, ErrorData> {
        let id = self.parse(id)?;
        // A poll shows nothing but that the job runs. The read that gives its result is recorded.
        let progress = match self.progress(&id.job, id.has_link, Trail::Skip).await? {
            Progress::Finished(_) => self.progress(&id.job, id.has_link, Trail::Record).await?,
            working => working,
        };
        Ok(GetTaskResult::new(match progress {
            Progress::Working { status, .. } => {
                DetailedTask::new(id.task().with_status_message(status), TaskPayload::Working)
            }
            Progress::Finished(reply) => {
                let result = typed(json!(tool_result(reply, &self.context.meta)))?;
                DetailedTask::new(id.task(), TaskPayload::Completed { result })
            }
        }))
    }

    /// No task asks for input, so there is only the id to check.
    pub async fn update(&self, id: &str) -> Result<(), ErrorData> {
        self.progress(&self.parse(id)?.job, true, Trail::Skip).await.map(drop)
    }

    /// Stops a job that can be stopped, and withdraws a request for approval.
    pub async fn cancel(&self, id: &str) -> Result<(), ErrorData> {
        let TaskId { job, .. } = self.parse(id)?;
        let Progress::Working { needs_approval, .. } = self.progress(&job, true, Trail::Skip).await? else {
            return Ok(());
        };
        if job.runs_to_its_end && !needs_approval {
            return Ok(());
        }
        let mut arguments = Map::from_iter([("job".into(), job.name.into())]);
        arguments.extend(job.cancel_arguments);
        match self.exchange.call(self.dispatcher, &job.cancel_tool, arguments, Trail::Record).await {
            Ok(reply) if reply.failure.is_none() => Ok(()),
            Ok(reply) => Err(ErrorData::internal_error(reply.text().to_owned(), None)),
            Err(refusal) => Err(ErrorData::internal_error(refusal.error().message, None)),
        }
    }

    /// A deploy can come to need approval after its task was made. Unless the user `has_link`, the task ends with that.
    async fn progress(&self, job: &JobHandle, has_link: bool, trail: Trail) -> Result<Progress, ErrorData> {
        let reply = self.read(job, false, trail).await.unwrap_or_else(|refusal| refusal.error().into());
        let names_a_job = reply.facts.job.is_some();
        match (reply.unfinished.as_deref(), reply.failure) {
            (Some(Unfinished { approval_url: Some(_), .. }), _) if !has_link => Ok(Progress::Finished(reply)),
            (Some(unfinished), _) => {
                Ok(Progress::Working { status: status(unfinished), needs_approval: unfinished.approval_url.is_some() })
            }
            (None, None) => Ok(Progress::Finished(reply)),
            (None, Some(_)) if names_a_job => Ok(Progress::Finished(reply)),
            (None, Some(Kind::NotFound | Kind::Invalid)) => {
                Err(ErrorData::invalid_params(reply.text().to_owned(), None))
            }
            // An error would end the task, although its job may well run on.
            (None, Some(_)) => Ok(Progress::Working {
                status: format!("Job {} cannot be read just now. {}", job.name, reply.text()),
                needs_approval: false,
            }),
        }
    }

    async fn read(&self, job: &JobHandle, waits: bool, trail: Trail) -> Result<Reply, Refusal> {
        let mut arguments = Map::from_iter([("job".into(), job.name.as_str().into())]);
        if !waits {
            arguments.insert("wait_seconds".into(), Value::from(0));
        }
        self.exchange.call(self.dispatcher, &job.read_tool, arguments, trail).await
    }

    fn parse(&self, id: &str) -> Result<TaskId, ErrorData> {
        let (has_link, id) = id.strip_prefix(HAS_LINK).map_or((false, id), |rest| (true, rest));
        let parsed = || {
            let (id, created) = id.rsplit_once(':')?;
            let job = self.job_finders.iter().find_map(|find| find(id))?;
            Some(TaskId { job, created: created.parse().ok()?, has_link })
        };
        parsed().ok_or_else(|| ErrorData::invalid_params("This server gave out no such task id or requestState.", None))
    }

    fn client_follows_tasks(&self) -> bool {
        self.is_modern() && self.context.client_capabilities().is_some_and(|declared| declared.supports_tasks())
    }

    fn client_opens_urls(&self) -> bool {
        let elicitation = self.context.client_capabilities().and_then(|declared| declared.elicitation);
        self.is_modern() && elicitation.is_some_and(|modes| modes.url.is_some())
    }

    /// Earlier revisions have other designs for both, which need a session.
    fn is_modern(&self) -> bool {
        self.context.protocol_version() == Some(ProtocolVersion::V_2026_07_28)
    }
}

impl TaskId {
    fn task(&self) -> Task {
        Task::new(self.to_string(), TaskStatus::Working, timestamp(self.created), timestamp(now()))
            .with_ttl_ms(TTL_MS)
            .with_poll_interval_ms(self.job.poll_ms)
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}:{}", if self.has_link { HAS_LINK } else { "" }, self.job.id, self.created)
    }
}

/// Starts a `requestState`, so that one call never gets the result of another.
fn digest(tool: &str, arguments: &Map<String, Value>) -> String {
    let sorted: BTreeMap<_, _> = arguments.iter().collect();
    hex(&sha256(to_json(&(tool, sorted))))
}

fn status(Unfinished { job, approval_url, .. }: &Unfinished) -> String {
    match approval_url {
        Some(url) => format!("Job {} waits for the owner's approval at {url}", job.name),
        None => job.running_note.clone(),
    }
}

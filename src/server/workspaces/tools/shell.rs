//! `run_command`, `read_job` and `control_job`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{job_notes, job_text};
use crate::base::time::now_ms;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::JobId;
use crate::protocol::worker::{self, Cursor, JobReport, Reason, Run, Wait, Work};
use crate::server::audit::activity::Category;
use crate::server::call::context::Context;
use crate::server::call::description::{Description, list_or_nothing};
use crate::server::call::reply::Reply;
use crate::server::call::tool::{Effect, Tool, non_empty};
use crate::server::names::{JobName, Workspace};
use crate::server::oauth::scope::Scope;
use crate::server::workspaces::job_watch;
use crate::server::workspaces::jobs::{all_jobs, jobs_of};
use crate::server::workspaces::state::Workspaces;

/// Longer timeouts are as good as none, and would overflow a clock.
const MAX_TIMEOUT_SECONDS: f64 = 365.0 * 86_400.0;

/// Run a command in a fresh bash: cd and variables do not carry over, files do. Past wait_seconds it runs on as a job:
/// use read_job, do not rerun it. Start a server in the foreground, with wait_for set to its ready line.
#[derive(Deserialize, JsonSchema)]
pub struct RunCommand {
    command: String,
    cwd: Option<String>,
    /// In an image. Default: root
    #[serde(default)]
    user: String,
    #[serde(default)]
    #[schemars(extend("x-audit" = "size"))]
    env: BTreeMap<String, String>,
    /// An empty string keeps it open for control_job
    #[schemars(extend("x-audit" = "digest"))]
    stdin: Option<String>,
    /// For prompts: set wait_for, then type with control_job
    #[serde(default)]
    tty: bool,
    /// At most {max_wait_seconds}
    wait_seconds: Option<f64>,
    /// Text or regex in the output
    wait_for: Option<String>,
    /// Kill it after this. Default: never
    timeout_seconds: Option<f64>,
    /// Omit for the host
    #[serde(default)]
    sandbox: String,
}

impl Tool for RunCommand {
    const NAME: &str = "run_command";
    const TITLE: &str = "Run a command";
    const EFFECT: Effect = Effect::Runs;
    const SCOPE: Scope = Scope::Sandbox;
    const ALWAYS_LOADED: bool = true;
    const INPUTS: &[&str] = &["command", "env", "stdin"];
    const OUTPUT_SCHEMA: Option<fn() -> Value> = Some(job_text::output_schema);
    type Feature = Workspaces;
    type Target = Workspace;

    fn target(&self) -> Result<Workspace> {
        Workspace::sandbox_or_host(&self.sandbox)
    }

    fn describe(&self) -> Description {
        Description::new(Category::Command, "Ran", "run", "a command")
            .subject(&self.command)
            .input("Directory", self.cwd.as_deref().unwrap_or_default())
            .input("User", &self.user)
            .input("Variables", &list_or_nothing(self.env.keys()))
            .input("Standard input", self.stdin.as_deref().unwrap_or_default())
    }

    async fn run(self, workspace: Workspace, context: &Context<Workspaces>) -> Result<Reply> {
        let job = workspace.job(JobId::random());
        let is_awaited = self.wants_the_end(context);
        let run = Run {
            job: job.id,
            command: self.command,
            cwd: self.cwd,
            user: non_empty(self.user),
            env: self.env,
            stdin: self.stdin,
            tty: self.tty,
            timeout_ms: timeout_ms(self.timeout_seconds),
            wait: wait(context, self.wait_seconds, self.wait_for),
            label: None,
            unlisted: false,
            git: context.feature.git_route(&context.caller, &job),
        };
        let report = start(context, &job, &run).await?;
        let mut reply = reply(context, &job, report, Vec::new()).await;
        if let Some(unfinished) = &mut reply.unfinished {
            unfinished.is_awaited = is_awaited;
        }
        Ok(reply)
    }
}

impl RunCommand {
    /// A server, a prompt or a short wait is meant to return while the job runs.
    fn wants_the_end(&self, context: &Context<Workspaces>) -> bool {
        let longest = context.services.config.limits.max_wait_seconds.0 as f64;
        let takes_input = self.tty || self.stdin.as_deref() == Some("");
        !takes_input
            && self.wait_for.as_deref().is_none_or(str::is_empty)
            && self.wait_seconds.is_none_or(|seconds| seconds >= longest)
    }
}

/// Wait for a run_command or run_code job and read its output. Without job, list the jobs, even of earlier chats.
#[derive(Deserialize, JsonSchema)]
pub struct ReadJob {
    #[serde(default)]
    job: String,
    /// From an earlier reply, or 0, to page from there
    #[serde(default)]
    cursor: String,
    /// At most {max_wait_seconds}
    wait_seconds: Option<f64>,
    /// Text or regex in the output
    wait_for: Option<String>,
    /// List only its jobs
    #[serde(default)]
    sandbox: String,
}

impl Tool for ReadJob {
    const NAME: &str = "read_job";
    const TITLE: &str = "Read a job";
    const EFFECT: Effect = Effect::Reads;
    const SCOPE: Scope = Scope::Sandbox;
    const OUTPUT_SCHEMA: Option<fn() -> Value> = Some(job_text::output_schema);
    type Feature = Workspaces;
    type Target = Option<JobName>;

    fn target(&self) -> Result<Option<JobName>> {
        if self.job.is_empty() { Ok(None) } else { JobName::parse(&self.job).map(Some) }
    }

    fn describe(&self) -> Description {
        let description = if self.job.is_empty() {
            Description::new(Category::Read, "Listed", "list", "the jobs")
        } else {
            Description::new(Category::Read, "Read", "read", "a job's output")
        };
        description.sandbox(&self.sandbox)
    }

    async fn run(self, job: Option<JobName>, context: &Context<Workspaces>) -> Result<Reply> {
        let Some(job) = job else { return self.list(context).await };
        let cursor = parse_cursor(&self.cursor)?;
        let read = worker::ReadJob { job: job.id, cursor, wait: wait(context, self.wait_seconds, self.wait_for) };
        let report = wait_for(context, &job, &read, cursor).await?;
        Ok(later_reply(context, &job, report).await)
    }
}

impl ReadJob {
    async fn list(&self, context: &Context<Workspaces>) -> Result<Reply> {
        let Context { caller, deadline, .. } = context;
        let skip = if self.cursor.is_empty() { Ok(0) } else { self.cursor.parse() };
        let skip =
            skip.map_err(|_| Error::invalid("That is no cursor of the list of jobs. To read a job, name it in job."))?;
        let has_host = context.feature.setup.admits_to_host(caller.scopes.rights());
        let jobs = match Workspace::sandbox_or_host(&self.sandbox)? {
            Workspace::Host => all_jobs(&context.runner(), has_host, *deadline).await?,
            sandbox => jobs_of(&context.runner(), &sandbox, *deadline).await?,
        };
        Ok(job_text::list(jobs, skip))
    }
}

/// Type into a job, close its input, or signal all of its processes.
#[derive(Deserialize, JsonSchema)]
pub struct ControlJob {
    job: String,
    /// Sent as it is: end a line with \n. On a terminal, \u0003 is Ctrl-C
    // It is often a password, which a hash would give away to guessing.
    #[schemars(extend("x-audit" = "size"))]
    input: Option<String>,
    #[serde(default)]
    eof: bool,
    /// Such as TERM or KILL
    #[serde(default)]
    signal: String,
}

impl Tool for ControlJob {
    const NAME: &str = "control_job";
    const TITLE: &str = "Control a job";
    const EFFECT: Effect = Effect::Runs;
    const SCOPE: Scope = Scope::Sandbox;
    const OUTPUT_SCHEMA: Option<fn() -> Value> = Some(job_text::output_schema);
    const INPUTS: &[&str] = &["input"];
    type Feature = Workspaces;
    type Target = JobName;

    fn is_stop(&self) -> bool {
        let signal = self.signal.trim().to_uppercase();
        let ends =
            ["KILL", "TERM", "INT", "9", "15", "2"].contains(&signal.trim_start_matches('-').trim_start_matches("SIG"));
        ends && self.input.as_deref().is_none_or(str::is_empty)
    }

    fn target(&self) -> Result<JobName> {
        JobName::parse(&self.job)
    }

    fn describe(&self) -> Description {
        if self.signal.is_empty() {
            Description::new(Category::Other, "Typed", "type", "into a job")
        } else {
            Description::new(Category::Other, "Sent", "send", format!("{} to a job", self.signal))
        }
    }

    async fn run(self, job: JobName, context: &Context<Workspaces>) -> Result<Reply> {
        let Self { input, eof, signal, .. } = self;
        if input.is_none() && !eof && signal.is_empty() {
            return Err(Error::invalid("Give input, eof or signal. To stop the job: signal=TERM."));
        }
        let control = worker::ControlJob { job: job.id, input, eof, signal: non_empty(signal), reason: Reason::Signal };
        let report = context.work(&job.workspace, &control).await?;
        Ok(later_reply(context, &job, report).await)
    }
}

/// Starts a job on the caller's account of run time.
pub async fn start(
    context: &Context<Workspaces>,
    job: &JobName,
    run: &impl Work<Reply = JobReport>,
) -> Result<JobReport> {
    let Context { services, caller, .. } = context;
    // The call may have spent a while on making a sandbox since it was admitted.
    if job.workspace != Workspace::Host {
        services.check_not_paused()?;
    }
    let run_time = &context.feature.run_time;
    let began = now_ms();
    run_time.check(&caller.client, began)?;
    context.starts_job(job);
    let report = wait_for(context, job, run, None).await?;
    run_time.charge(&caller.client, now_ms() - began, began);
    if report.is_alive() || report.outcome.as_ref().is_some_and(|outcome| outcome.began_session) {
        run_time.runs_on(job.clone(), &caller.client, now_ms());
    }
    Ok(report)
}

pub async fn reply(context: &Context<Workspaces>, job: &JobName, report: JobReport, mut notes: Vec<String>) -> Reply {
    notes.extend(job_notes::notes(context, job, &report).await);
    let kept_output = job_watch::kept_output(&context.services.redactor, job, &report);
    Reply { kept_output, ..job_text::report(job, report, notes) }
}

/// The reply about a job that an earlier call has started.
async fn later_reply(context: &Context<Workspaces>, job: &JobName, report: JobReport) -> Reply {
    if report.ending.status != worker::Status::Running {
        Box::pin(job_watch::found_ended(&context.feature, job, &report, context.deadline)).await;
    }
    reply(context, job, report, Vec::new()).await
}

pub fn timeout_ms(seconds: Option<f64>) -> Option<u64> {
    seconds.filter(|&seconds| seconds > 0.0 && seconds < MAX_TIMEOUT_SECONDS).map(|seconds| (seconds * 1000.0) as u64)
}

fn wait(context: &Context<Workspaces>, seconds: Option<f64>, pattern: Option<String>) -> Wait {
    Wait { ms: context.wait(seconds).as_millis() as u64, pattern }
}

/// A server that is stopping hands the job back, so that the client can read on after the restart.
async fn wait_for(
    context: &Context<Workspaces>,
    job: &JobName,
    work: &impl Work<Reply = JobReport>,
    cursor: Option<Cursor>,
) -> Result<JobReport> {
    tokio::select! {
        biased;
        report = context.work(&job.workspace, work) => report,
        () = context.services.stopping.cancelled() => {
            let at_once = worker::ReadJob { job: job.id, cursor, wait: Wait::default() };
            Box::pin(context.work(&job.workspace, &at_once)).await
        }
    }
}

fn parse_cursor(text: &str) -> Result<Option<Cursor>> {
    let offsets = text.split_once(':').and_then(|(out, err)| Some([out.parse().ok()?, err.parse().ok()?]));
    match (text, offsets) {
        ("", _) => Ok(None),
        ("0", _) => Ok(Some([0, 0])),
        (_, Some(cursor)) => Ok(Some(cursor)),
        _ => {
            Err(Error::invalid("That is not a cursor. Use one from an earlier reply for this job, or 0 for the start."))
        }
    }
}

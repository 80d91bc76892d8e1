//! `run_command`, `read_job` and `control_job`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::params::Type::{self, Boolean, Seconds, Text};
use super::params::{optional, required};
use super::{Effect, Reply, Tool, job_text, typed, wait_of};
use crate::app::App;
use crate::common::now_ms;
use crate::config::Config;
use crate::oauth::grant::Caller;
use crate::oauth::scope::Scope;
use crate::wire::work::{ControlJob, Cursor, JobId, JobReport, ReadJob, Run, Wait, Work};
use crate::workspace::Place;

/// Longer timeouts are as good as none, and would overflow a clock.
const MAX_TIMEOUT_SECONDS: f64 = 365.0 * 86_400.0;

#[derive(Clone, Copy)]
pub enum Action {
    Run,
    Read,
    Control,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    command: String,
    cwd: Option<String>,
    env: BTreeMap<String, String>,
    stdin: Option<String>,
    tty: bool,
    timeout_seconds: Option<f64>,
    wait_seconds: Option<f64>,
    wait_for: Option<String>,
    job: String,
    cursor: String,
    input: Option<String>,
    eof: bool,
    signal: Option<String>,
}

pub fn tools(config: &Config) -> [Tool; 3] {
    let max = config.limits.max_wait_seconds.0;
    let wait_seconds = || {
        optional(
            "wait_seconds",
            Seconds,
            &format!("How long to wait for the end. Default and most: {max}. 0 returns at once"),
        )
    };
    let wait_for = || optional("wait_for", Text, "Return as soon as the output has this text or regular expression");
    [
        Tool::new(
            "run_command",
            "Run a command",
            Effect::Runs,
            super::Action::Shell(Action::Run),
            "Run a command in a fresh bash: cd and variables do not carry over, files do. \
             Returns its output and exit code. One that outlasts wait_seconds runs on as a job: \
             follow it with read_job, do not start it again. Start a server in the foreground, \
             with wait_for set to its ready line. Long output is cut in the middle, and read_job has the rest.",
            vec![
                required("command", Text, ""),
                optional("cwd", Text, "Default: the workspace"),
                optional("env", Type::Map, "Extra environment variables"),
                optional(
                    "stdin",
                    Text,
                    "Input, followed by end of file. An empty string keeps stdin open for control_job",
                ),
                optional(
                    "tty",
                    Boolean,
                    "Use a terminal, for REPLs and prompts. Set wait_for to the prompt, then type with control_job",
                ),
                wait_seconds(),
                wait_for(),
                optional("timeout_seconds", Seconds, "Kill it and all that it started after this long. Default: never"),
                super::sandbox_param(),
            ],
        ),
        Tool::new(
            "read_job",
            "Read a job",
            Effect::Reads,
            super::Action::Shell(Action::Read),
            "Wait for a job and read its output. Without job, list the jobs and what they left running. \
             Jobs outlive the conversation.",
            vec![
                optional("job", Text, ""),
                optional(
                    "cursor",
                    Text,
                    "From an earlier reply, or 0: gives the next page from there. \
                     Without it: the start and end of all output",
                ),
                wait_seconds(),
                wait_for(),
            ],
        ),
        Tool::new(
            "control_job",
            "Type into or stop a job",
            Effect::Runs,
            super::Action::Shell(Action::Control),
            "Type into a job, close its input, or signal all of its processes, background ones too. \
             Returns the output that follows.",
            vec![
                required("job", Text, ""),
                optional("input", Text, "Sent as it is: end a line with \\n. On a terminal, \\u0003 is Ctrl-C"),
                optional("eof", Boolean, "Close its input"),
                optional("signal", Text, "TERM to stop it, KILL if that fails, INT, or any other"),
            ],
        ),
    ]
}

pub async fn act(
    app: &App,
    caller: &Caller,
    action: Action,
    place: Place,
    arguments: Map<String, Value>,
) -> Result<Reply, String> {
    let arguments: Arguments = typed(arguments)?;
    let wait =
        Wait { ms: wait_of(&app.config, arguments.wait_seconds).as_millis() as u64, pattern: arguments.wait_for };
    let cursor = parse_cursor(&arguments.cursor)?;
    let signal = arguments.signal.filter(|signal| !signal.is_empty());
    let (job, report) = match (action, Place::of_job(&arguments.job)) {
        (Action::Run, _) => {
            let Arguments { command, cwd, env, stdin, tty, timeout_seconds, .. } = arguments;
            let run = Run {
                job: JobId::random(),
                command,
                cwd,
                env,
                stdin,
                tty,
                timeout_ms: timeout_ms(timeout_seconds),
                wait,
                label: None,
                unlisted: false,
            };
            (run.job, start(app, caller, &place, run).await?)
        }
        (Action::Read, None) => {
            return Ok(job_text::list(app.workspaces.jobs(caller.scopes.allows(Scope::Host)).await?));
        }
        (Action::Read, Some((_, job))) => {
            (job, wait_for(app, &place, Work::ReadJob(ReadJob { job, cursor, wait }), job, cursor).await?)
        }
        (Action::Control, Some((_, job))) if arguments.input.is_some() || arguments.eof || signal.is_some() => {
            let control = ControlJob { job, input: arguments.input, eof: arguments.eof, signal };
            (job, app.workspaces.work(&place, &Work::ControlJob(control)).await?)
        }
        (Action::Control, _) => return Err("Give input, eof or signal, and the job. To stop it: signal=TERM.".into()),
    };
    Ok(reply(app, &place, job, report, Vec::new()).await)
}

/// Starts a job on the caller's account of run time.
pub async fn start(app: &App, caller: &Caller, place: &Place, run: Run) -> Result<JobReport, String> {
    // The call may have spent a while on packages since it was admitted.
    if place.sandbox().is_some() && app.is_paused() {
        return Err(crate::call::PAUSED.into());
    }
    let (run_time, job, began) = (&app.quotas.run_time, run.job, now_ms());
    run_time.check(&caller.client, began).map_err(|seconds| {
        format!(
            "This client has used its {} minutes of run time for today. Try again in {seconds} s.",
            app.config.limits.run_minutes_per_day
        )
    })?;
    let report = wait_for(app, place, Work::Run(run), job, None).await?;
    run_time.charge(&caller.client, now_ms() - began, began);
    if report.is_alive() {
        run_time.runs_on(place.job_name(job), &caller.client, now_ms());
    }
    Ok(report)
}

pub async fn reply(app: &App, place: &Place, job: JobId, report: JobReport, mut notes: Vec<String>) -> Reply {
    if let Some(sandbox) = place.sandbox() {
        notes.extend(app.workspaces.notices(sandbox).await);
    }
    job_text::report(&place.job_name(job), report, notes)
}

pub fn timeout_ms(seconds: Option<f64>) -> Option<u64> {
    seconds.filter(|&seconds| seconds > 0.0 && seconds < MAX_TIMEOUT_SECONDS).map(|seconds| (seconds * 1000.0) as u64)
}

/// A server that is stopping hands the job back, so that the client can read on after the restart.
async fn wait_for(
    app: &App,
    place: &Place,
    work: Work,
    job: JobId,
    cursor: Option<Cursor>,
) -> Result<JobReport, String> {
    tokio::select! {
        biased;
        report = app.workspaces.work(place, &work) => report,
        () = app.stopping.cancelled() => {
            let at_once = Work::ReadJob(ReadJob { job, cursor, wait: Wait::default() });
            Box::pin(app.workspaces.work(place, &at_once)).await
        }
    }
}

fn parse_cursor(text: &str) -> Result<Option<Cursor>, String> {
    let offsets = text.split_once(':').and_then(|(out, err)| Some([out.parse().ok()?, err.parse().ok()?]));
    match (text, offsets) {
        ("", _) => Ok(None),
        ("0", _) => Ok(Some([0, 0])),
        (_, Some(cursor)) => Ok(Some(cursor)),
        _ => Err("That is not a cursor. Use one from an earlier reply for this job, or 0 for the start.".into()),
    }
}

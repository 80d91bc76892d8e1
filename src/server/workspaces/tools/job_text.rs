//! A job's state as a reply: readable text, and the same facts as a structure.

use serde_json::{Map, Value, json};

use crate::base::json::with;
use crate::base::text::{clip, list as join, one_line};
use crate::base::time::timestamp;
use crate::protocol::code::{Outcome, Stage};
use crate::protocol::error::{Error, Hint};
use crate::protocol::names::SandboxName;
use crate::protocol::worker::{Cursor, Ending, JobReport, JobSummary, Process, Reason, Status};
use crate::server::audit::job_facts::Facts;
use crate::server::call::extras::JobHandle;
use crate::server::call::reply::{Reply, Unfinished};
use crate::server::names::JobName;
use crate::server::workspaces::jobs::AllJobs;

const MAX_LISTED: usize = 100;
/// The most finished jobs on the first page, which is mostly all that a caller wants.
const MAX_FIRST_FINISHED: usize = 20;

pub fn report(job: &JobName, report: JobReport, mut notes: Vec<String>) -> Reply {
    let cursor = |[out, err]: Cursor| format!("{out}:{err}");
    let JobReport { ending, stdout, stderr, matched, .. } = &report;
    match ending.reason {
        Some(Reason::Idle) => notes.push(
            "Nothing in the sandbox had printed, computed or transferred anything, and no call had used it. \
             For work that waits in silence, raise auto_stop_minutes with sandbox_update, or follow the job with read_job."
                .into(),
        ),
        Some(Reason::Owner) => notes.push("Ask the user before you start it again.".into()),
        _ => {}
    }
    notes.extend(report.outcome.iter().flat_map(|outcome| outcome_notes(job, ending, outcome)));
    match matched {
        Some(true) => notes.push("wait_for matched.".to_owned()),
        Some(false) => notes.push("wait_for has not matched.".to_owned()),
        None => {}
    }
    if let Some((bytes, from)) = report.omitted {
        notes.push(format!("{bytes} bytes are omitted. Read them with read_job and cursor={}.", cursor(from)));
    }
    if report.remaining > 0 {
        notes.push(format!(
            "{} more bytes follow. Read on with cursor={}, or leave cursor out to see the end.",
            report.remaining,
            cursor(report.cursor)
        ));
    } else if ending.status == Status::Running {
        notes.push(format!("Read on with read_job and cursor={}, or stop it with control_job.", cursor(report.cursor)));
    }
    if !report.background.is_empty() {
        notes.push(format!("Still running: {}. control_job can stop them.", processes(&report.background)));
    }

    let line_end = |text: &str| if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    let mut text = format!("{stdout}{}", line_end(stdout));
    if !stderr.is_empty() {
        text += &format!("[stderr]\n{stderr}{}", line_end(stderr));
    }
    let value = report.outcome.as_ref().and_then(|outcome| outcome.value.as_ref());
    if let Some(value) = value {
        text += &format!("[value]\n{value}{}", line_end(value));
    }
    let note = notes.join(" ");
    text += format!("[Job {job} {}. {note}", state(ending)).trim_end();
    text.push(']');

    let always = json!({
        "job": job.to_string(),
        "status": ending.status,
        "exit_code": ending.exit_code,
        "reason": ending.reason,
        "stdout": stdout,
        "stderr": stderr,
        "cursor": cursor(report.cursor),
        "elapsed_ms": report.elapsed_ms,
    });
    let sometimes = json!({
        "value": value,
        "signal": ending.signal,
        "matched": matched,
        "omitted_bytes": report.omitted.map(|(bytes, _)| bytes),
        "omitted_cursor": report.omitted.map(|(_, from)| cursor(from)),
        "remaining_bytes": Some(report.remaining).filter(|&bytes| bytes > 0),
        "background": Some(&report.background).filter(|processes| !processes.is_empty()),
        "note": Some(note).filter(|note| !note.is_empty()),
    });
    let unfinished = (ending.status == Status::Running)
        .then(|| Box::new(Unfinished { job: handle(job), is_awaited: false, approval_url: None }));
    Reply { unfinished, ..Reply::both(text, with(always, sometimes)).with_facts(Facts::of_command(job, ending)) }
}

/// Each output schema costs room in the tool list, so this names only the fields that a program goes by. None is
/// required: a refusal, or a result that is too large, has other ones.
pub fn output_schema() -> Value {
    let text = json!({ "type": "string" });
    let properties = json!({
        "job": text,
        "status": { "type": "string", "enum": ["running", "exited", "killed"] },
        // Clients differ in how they take a choice of types. A bound holds only for numbers, and so lets null pass.
        "exit_code": { "minimum": 0 },
        "stdout": text,
        "stderr": text,
        "cursor": text,
        "note": text,
    });
    json!({ "type": "object", "properties": properties })
}

pub fn find_handle(id: &str) -> Option<JobHandle> {
    JobName::parse(id.strip_prefix("job:")?).ok().as_ref().map(handle)
}

fn handle(job: &JobName) -> JobHandle {
    JobHandle {
        id: format!("job:{job}"),
        name: job.to_string(),
        read_tool: "read_job".into(),
        cancel_tool: "control_job".into(),
        cancel_arguments: Map::from_iter([("signal".into(), "TERM".into())]),
        runs_to_its_end: false,
        running_note: format!("Job {job} is running. read_job shows its output so far."),
        poll_ms: 2000,
    }
}

fn outcome_notes(job: &JobName, ending: &Ending, Outcome { stage, made, notes, .. }: &Outcome) -> Vec<String> {
    let waiting = match stage {
        _ if ending.status != Status::Running => None,
        Stage::Queued(cell) => Some(format!("It waits for the session's earlier cell, {}.", job.workspace.job(*cell))),
        Stage::Installing => Some("Its packages are still being installed.".into()),
        Stage::Starting | Stage::Running { .. } => None,
    };
    let paths: Vec<String> =
        made.charts.iter().chain(made.files.iter().map(|(path, _)| path)).map(|path| one_line(path, 200)).collect();
    let files = (!paths.is_empty()).then(|| format!("It made these, for read_file or share: {}.", join(paths)));
    notes.iter().cloned().chain(waiting).chain(files).collect()
}

/// One page of the list, from the job at `skip`. Jobs that have a process come first.
pub fn list(AllJobs { mut jobs, silent, not_asked }: AllJobs, skip: usize) -> Reply {
    jobs.sort_by_key(|(_, job)| (!job.is_alive(), std::cmp::Reverse(job.started_ms)));
    let alive = jobs.iter().filter(|(_, job)| job.is_alive()).count();
    let max_listed = if skip == 0 { MAX_LISTED.min(alive + MAX_FIRST_FINISHED) } else { MAX_LISTED };
    let mut text = String::new();
    let mut facts = Vec::<Value>::new();
    for (job, JobSummary { command, started_ms, ending, background, .. }) in jobs.iter().skip(skip).take(max_listed) {
        if text.len() > 16_000 {
            break;
        }
        let command = one_line(command, 120);
        let started = timestamp(started_ms / 1000);
        text += &format!("{job}\t{started}\t{}\t{command}\n", state(ending));
        if !background.is_empty() {
            text += &format!("\tstill running: {}\n", processes(background));
        }
        facts.push(json!({
            "job": job.to_string(), "status": ending.status, "exit_code": ending.exit_code, "reason": ending.reason,
            "started": started, "command": command, "background": background,
        }));
    }
    let not_shown = jobs.len().saturating_sub(skip + facts.len());
    let cursor = (not_shown > 0).then(|| (skip + facts.len()).to_string());
    let mut notes: Vec<String> =
        silent.iter().map(|silent| format!("The jobs of {silent} are not shown: it did not answer.")).collect();
    notes.extend(cursor.iter().map(|cursor| format!("{not_shown} older jobs follow. List them with cursor={cursor}.")));
    if !not_asked.is_empty() {
        let names = clip(&join(not_asked.iter().map(SandboxName::as_str)), 2000);
        notes.push(format!("For the jobs of these stopped sandboxes, name one in sandbox: {names}."));
    }
    let note = (!notes.is_empty()).then(|| notes.join(" "));
    match &note {
        Some(note) => text += &format!("[{note}]"),
        None if jobs.is_empty() => text += "There are no jobs.",
        None => {}
    }
    Reply::both(text, with(json!({ "jobs": facts, "not_shown": not_shown }), json!({ "cursor": cursor, "note": note })))
}

pub fn state(ending: &Ending) -> String {
    match (ending.status, ending.reason) {
        (Status::Running, _) => "is still running".into(),
        (_, None) => ending.exit_code.map_or("exited".into(), |code| format!("exited with code {code}")),
        (_, Some(Reason::Timeout)) => "was killed at its timeout".into(),
        (_, Some(Reason::Memory)) => "was killed for lack of memory".into(),
        (_, Some(Reason::Signal)) => format!("was killed by signal {}", ending.signal.as_deref().unwrap_or("?")),
        (_, Some(Reason::WorkerLost)) => "was killed when its worker was lost".into(),
        (_, Some(Reason::Idle)) => "was killed when its sandbox stopped for being idle".into(),
        (_, Some(Reason::Stopped)) => "was killed when its sandbox was stopped".into(),
        (_, Some(Reason::Disk)) => "was killed because its workspace took too much disk".into(),
        (_, Some(Reason::Evicted)) => "was killed when the cluster evicted its sandbox's pod".into(),
        (_, Some(Reason::Owner)) => "was stopped by the owner".into(),
    }
}

/// The error of a job that was a step of a call: `text`, and the fix if there is one.
pub fn failure(ending: &Ending, text: String) -> Error {
    let error = Error::unavailable(text);
    if ending.reason == Some(Reason::Disk) { error.hint(Hint::FreeDisk) } else { error }
}

fn processes(processes: &[Process]) -> String {
    join(processes.iter().map(|process| format!("{} (pid {})", process.command, process.pid)))
}

//! A commit's checks, and the end of each failed one's log.

use std::collections::{HashSet, VecDeque};

use serde::Serialize;
use serde_json::Value;

use super::api::{Api, ApiError, Pages};
use crate::base::json::text;
use crate::base::text::{clip, without_escapes};
use crate::protocol::error::{Error, Result};

const MAX_LOGS: usize = 4;
/// How many bytes are kept of the end of each log.
const TAIL: usize = 3000;
const MAX_LINE: usize = 1000;
const MAX_RUNS: usize = 30;
/// Actions marks a step's failure so. What follows it is the job's clean-up.
const ERROR_MARK: &str = "##[error]";

#[derive(Default)]
pub struct Checks {
    /// The failed ones first, and then those that have not ended.
    pub all: Vec<Check>,
    /// Why there may be more.
    pub gaps: Vec<String>,
}

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    /// GitHub's word, such as `success`, `in_progress` or `timed_out`.
    pub state: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    /// The job that has its log, if it ran in Actions.
    #[serde(skip)]
    job: Option<u64>,
    /// What another service has reported.
    #[serde(skip)]
    summary: String,
    /// The check suite of a job in Actions. Each run of a workflow has its own.
    #[serde(skip)]
    suite: Option<u64>,
}

/// One run of a workflow.
struct Run {
    id: u64,
    /// The workflow and the event. Of the runs that share these, only the newest counts, as in `gh`.
    kind: (Option<u64>, String),
    suite: Option<u64>,
    check: Check,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Failure,
    Pending,
    Success,
}

/// The end of a log, as it streams by.
#[derive(Default)]
struct Tail {
    line: Vec<u8>,
    lines: VecDeque<String>,
    size: usize,
    up_to_error: Option<String>,
}

impl Api {
    pub async fn checks(&self, commit: &str) -> Result<Checks> {
        let mut checks = Checks::default();
        let path = format!("/commits/{commit}/check-runs");
        let runs = self.pages(&path, "/check_runs", |run| check(run, text(run, "/app/slug") == "github-actions"));
        match runs.await {
            // No fine-grained token can read a private repository's check runs.
            Err(ApiError { is_forbidden: true, .. }) => {
                checks.gaps.push("The token cannot read the checks of apps other than Actions.".into());
                checks.add(self.jobs(commit).await, "Actions")?;
            }
            runs => {
                checks.add(runs, "Checks")?;
                self.drop_superseded(commit, &mut checks).await?;
            }
        }
        checks.add(self.pages(&format!("/commits/{commit}/status"), "/statuses", status).await, "Commit statuses")?;
        checks.all.sort_by_key(Check::verdict);
        for (index, check) in checks.all.iter_mut().enumerate() {
            if check.verdict() != Verdict::Failure {
                check.url = None;
                continue;
            }
            check.log = Some(match check.job {
                _ if index >= MAX_LOGS => format!("[Only the first {MAX_LOGS} failed checks have their logs here.]"),
                Some(job) => self.log(job).await.unwrap_or_else(|error| format!("[Its log cannot be read. {error}]")),
                None => std::mem::take(&mut check.summary),
            });
        }
        Ok(checks)
    }

    /// A commit keeps the checks of every run, even when a later run of the same workflow has replaced them.
    async fn drop_superseded(&self, commit: &str, checks: &mut Checks) -> Result<()> {
        if checks.all.iter().filter_map(|check| check.suite).collect::<HashSet<_>>().len() < 2 {
            return Ok(());
        }
        match self.runs(commit).await {
            Ok(Pages { items, .. }) => {
                let superseded: HashSet<u64> = items.iter().filter(|run| run.is_superseded(&items)).filter_map(|run| run.suite).collect();
                checks.all.retain(|check| check.suite.is_none_or(|suite| !superseded.contains(&suite)));
            }
            Err(ApiError { is_forbidden: true, .. }) => checks.gaps.push(
                "Checks of runs that were later repeated may be listed: the owner can give the token read access to Actions.".into(),
            ),
            Err(failure) => return Err(failure.error),
        }
        Ok(())
    }

    async fn runs(&self, commit: &str) -> std::result::Result<Pages<Run>, ApiError> {
        let run = |found: &Value| Run {
            id: id(found).unwrap_or(0),
            kind: (found.get("workflow_id").and_then(Value::as_u64), text(found, "/event").into()),
            suite: found.get("check_suite_id").and_then(Value::as_u64),
            check: check(found, false),
        };
        self.pages(&format!("/actions/runs?head_sha={commit}"), "/workflow_runs", run).await
    }

    async fn jobs(&self, commit: &str) -> std::result::Result<Pages<Check>, ApiError> {
        let Pages { items: mut runs, is_whole } = self.runs(commit).await?;
        let newest: HashSet<u64> = runs.iter().filter(|run| !run.is_superseded(&runs)).map(|run| run.id).collect();
        runs.retain(|run| newest.contains(&run.id));
        let mut all = Pages { items: Vec::new(), is_whole: is_whole && runs.len() <= MAX_RUNS };
        for Run { id, check: run, .. } in runs.into_iter().take(MAX_RUNS) {
            let path = format!("/actions/runs/{id}/jobs");
            let jobs = self.pages(&path, "/jobs", |job| check(job, true)).await?;
            all.is_whole &= jobs.is_whole;
            // A run that waits, or could not start, has no job to show that.
            if jobs.items.iter().all(|job| job.verdict() > run.verdict()) {
                all.items.push(run);
            }
            all.items.extend(jobs.items);
        }
        Ok(all)
    }

    async fn log(&self, job: u64) -> Result<String> {
        let mut download = self.download(&format!("/actions/jobs/{job}/logs")).await?;
        let mut tail = Tail::default();
        while let Some(bytes) =
            download.chunk().await.map_err(|_| Error::unavailable("It broke off, or is too large."))?
        {
            for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                tail.line.extend(piece.iter().take(MAX_LINE.saturating_sub(tail.line.len())));
                if piece.ends_with(b"\n") {
                    tail.end_line();
                }
            }
        }
        tail.end_line();
        Ok(tail.up_to_error.unwrap_or_else(|| tail.lines.into_iter().collect()))
    }
}

impl Checks {
    fn add(&mut self, pages: std::result::Result<Pages<Check>, ApiError>, permission: &str) -> Result<()> {
        match pages {
            Ok(Pages { items, is_whole }) => {
                self.all.extend(items);
                if !is_whole {
                    self.gaps.push("There are too many checks to read them all.".into());
                }
            }
            Err(ApiError { is_forbidden: true, .. }) => {
                self.gaps
                    .push(format!("Checks may be missing: the owner can give the token read access to {permission}."));
            }
            Err(failure) => return Err(failure.error),
        }
        Ok(())
    }
}

impl Run {
    fn is_superseded(&self, all: &[Self]) -> bool {
        all.iter().any(|other| other.kind == self.kind && other.id > self.id)
    }
}

impl Check {
    pub fn verdict(&self) -> Verdict {
        match self.state.as_str() {
            "success" | "neutral" | "skipped" => Verdict::Success,
            "queued" | "in_progress" | "waiting" | "requested" | "pending" => Verdict::Pending,
            _ => Verdict::Failure,
        }
    }
}

impl Tail {
    fn end_line(&mut self) {
        let whole = String::from_utf8_lossy(&without_escapes(&std::mem::take(&mut self.line))).into_owned();
        let is_time = |word: &str| word.ends_with('Z') && word.contains('T') && word.contains(':');
        let line = whole.split_once(' ').filter(|(first, _)| is_time(first)).map_or(whole.as_str(), |(_, rest)| rest);
        let line = format!("{}\n", line.trim_end());
        let is_error = line.starts_with(ERROR_MARK);
        self.size += line.len();
        self.lines.push_back(line);
        while self.size > TAIL
            && let Some(oldest) = self.lines.pop_front()
        {
            self.size -= oldest.len();
        }
        if is_error {
            self.up_to_error = Some(self.lines.iter().map(String::as_str).collect());
        }
    }
}

/// A check run, a job and a workflow run have the same fields. A job's id is also that of its check run.
fn check(found: &Value, is_job: bool) -> Check {
    let summary = ["/output/title", "/output/summary", "/output/text"].map(|pointer| text(found, pointer)).join("\n");
    let conclusion = Some(text(found, "/conclusion")).filter(|conclusion| !conclusion.is_empty());
    Check {
        name: clip(text(found, "/name"), 200),
        state: conclusion.unwrap_or(text(found, "/status")).into(),
        url: Some(clip(text(found, "/html_url"), 300)),
        log: None,
        job: if is_job { id(found) } else { None },
        summary: clip(summary.trim(), TAIL),
        suite: found.pointer("/check_suite/id").and_then(Value::as_u64).filter(|_| is_job),
    }
}

fn status(found: &Value) -> Check {
    Check {
        name: clip(text(found, "/context"), 200),
        state: text(found, "/state").into(),
        url: Some(clip(text(found, "/target_url"), 300)),
        log: None,
        job: None,
        summary: clip(text(found, "/description"), TAIL),
        suite: None,
    }
}

fn id(found: &Value) -> Option<u64> {
    found.get("id")?.as_u64()
}

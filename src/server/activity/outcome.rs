//! How something went, in a word or two.

use serde_json::Value;

use crate::base::json::text;
use crate::base::text::one_line;
use crate::protocol::gate::Status;

#[derive(Clone, Default)]
pub struct Outcome {
    pub tone: Tone,
    /// Empty if all went as usual.
    pub label: String,
    pub detail: String,
    /// How long it ran, if that was long enough to notice.
    pub took: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Tone {
    #[default]
    Plain,
    Good,
    Failed,
    Running,
    /// It waits for the owner.
    Waiting,
}

impl Outcome {
    pub fn new(tone: Tone, label: impl Into<String>, detail: &str) -> Self {
        Self { tone, label: label.into(), detail: one_line(detail, 500), took: String::new() }
    }

    pub fn failed(detail: &str) -> Self {
        Self::new(Tone::Failed, "Failed", detail)
    }

    pub fn refused(reason: &str) -> Self {
        Self::new(Tone::Failed, "Refused", reason)
    }

    /// From a job's outcome as the trail records it, for a job in a workspace or on production.
    pub fn of_job(facts: &Value) -> Self {
        let code = facts.get("exit_code").and_then(Value::as_i64);
        match (text(facts, "/status"), code) {
            ("exited", Some(0)) => Self::new(Tone::Good, "Done", ""),
            ("exited", Some(code)) => Self::new(Tone::Failed, format!("Exit code {code}"), ""),
            ("exited", None) => Self::failed(""),
            ("killed", _) => Self::of_kill(text(facts, "/reason"), text(facts, "/signal")),
            ("expired", _) if text(facts, "/reason") == "timeout" => {
                Self::new(Tone::Failed, "Expired", "Nobody approved it in time, so nothing ran.")
            }
            ("expired", _) if text(facts, "/reason") == "superseded" => {
                Self::new(Tone::Plain, "Void", "Another change went live while it waited for approval, so nothing ran.")
            }
            (status, _) => Self::of_status(status),
        }
    }

    pub fn of_gate_job(status: Status) -> Self {
        Self::of_status(&status.to_string())
    }

    /// From a status as the trail and the job table store it.
    pub fn of_status(status: &str) -> Self {
        let (tone, label, detail) = match status {
            "running" => (Tone::Running, "Running", ""),
            "pending_approval" => (Tone::Waiting, "Needs approval", ""),
            "succeeded" => (Tone::Good, "Succeeded", ""),
            "denied" => (Tone::Plain, "Denied or withdrawn", ""),
            "expired" => (
                Tone::Failed,
                "Expired",
                "Its time for approval ran out, or another change went live first. Nothing ran.",
            ),
            "failed" => (Tone::Failed, "Failed", ""),
            "rolled_back" => (Tone::Failed, "Rolled back", "It failed, and the revision before it was put back."),
            "rollback_failed" => (Tone::Failed, "Rollback failed", "It failed, and so did going back."),
            "interrupted" => (Tone::Failed, "Interrupted", "It broke off on production."),
            _ => (Tone::Plain, "Ended", "How it ended was not seen."),
        };
        Self::new(tone, label, detail)
    }

    /// A job that somebody has stopped has not failed.
    fn of_kill(reason: &str, signal: &str) -> Self {
        let (tone, label, detail) = match (reason, signal) {
            ("timeout", _) => (Tone::Failed, "Timed out", ""),
            ("memory", _) => (Tone::Failed, "Out of memory", ""),
            ("disk", _) => (Tone::Failed, "Out of disk", "Its workspace was stopped for that."),
            ("worker_lost", _) => (Tone::Failed, "Lost", "Its workspace crashed or was restarted."),
            ("evicted", _) => (Tone::Failed, "Evicted", "The cluster took its pod away."),
            ("owner", _) => (Tone::Plain, "Stopped by you", ""),
            ("idle", _) => (Tone::Plain, "Stopped", "Its sandbox was idle."),
            ("stopped", _) => (Tone::Plain, "Stopped", "Its sandbox was stopped."),
            (_, "" | "TERM" | "INT" | "HUP" | "KILL") => (Tone::Plain, "Stopped", ""),
            (_, signal) => return Self::new(Tone::Failed, "Crashed", &format!("It died of the signal {signal}.")),
        };
        Self::new(tone, label, detail)
    }

    pub fn with_duration(self, ms: Option<i64>) -> Self {
        Self { took: ms.filter(|ms| *ms >= 1000).map(duration).unwrap_or_default(), ..self }
    }
}

pub fn duration(ms: i64) -> String {
    match ms / 1000 {
        ..1 => format!("{ms} ms"),
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

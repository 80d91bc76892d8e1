//! How a job went, in a word or two.

use crate::protocol::gate::Expiry;
use crate::protocol::worker::Reason;
use crate::server::audit::activity::{Outcome, Tone};
use crate::server::audit::job_facts::{Cause, Facts, JobStatus};

impl Outcome {
    /// The outcome of a job in a workspace or on production.
    pub fn of_job(facts: &Facts) -> Self {
        match (facts.status.unwrap_or(JobStatus::Unknown), facts.reason) {
            (JobStatus::Exited, _) => match facts.exit_code {
                Some(0) => Self::new(Tone::Good, "Done", ""),
                Some(code) => Self::new(Tone::Failed, format!("Exit code {code}"), ""),
                None => Self::failed(""),
            },
            (JobStatus::Killed, Some(Cause::Killed(reason))) => Self::of_kill(reason, facts.signal.as_deref()),
            (JobStatus::Killed, _) => Self::of_kill(Reason::Signal, facts.signal.as_deref()),
            (JobStatus::Expired, Some(Cause::Expired(Expiry::Superseded))) => {
                Self::new(Tone::Plain, "Void", "Another change went live while it waited for approval, so nothing ran.")
            }
            (JobStatus::Expired, Some(_)) => {
                Self::new(Tone::Failed, "Expired", "Nobody approved it in time, so nothing ran.")
            }
            (status, _) => Self::of_status(status),
        }
    }

    pub fn of_status(status: JobStatus) -> Self {
        let (tone, label, detail) = match status {
            JobStatus::Running => (Tone::Running, "Running", ""),
            JobStatus::PendingApproval => (Tone::Waiting, "Needs approval", ""),
            JobStatus::Succeeded => (Tone::Good, "Succeeded", ""),
            JobStatus::Denied => (Tone::Plain, "Denied or withdrawn", ""),
            JobStatus::Expired => (
                Tone::Failed,
                "Expired",
                "Its time for approval ran out, or another change went live first. Nothing ran.",
            ),
            JobStatus::Failed => (Tone::Failed, "Failed", ""),
            JobStatus::RolledBack => {
                (Tone::Failed, "Rolled back", "It failed, and the revision before it was put back.")
            }
            JobStatus::RollbackFailed => (Tone::Failed, "Rollback failed", "It failed, and so did going back."),
            JobStatus::Interrupted => (Tone::Failed, "Interrupted", "It broke off on production."),
            JobStatus::Exited | JobStatus::Killed | JobStatus::Unknown => {
                (Tone::Plain, "Ended", "How it ended was not seen.")
            }
        };
        Self::new(tone, label, detail)
    }

    /// A job that somebody has stopped has not failed.
    fn of_kill(reason: Reason, signal: Option<&str>) -> Self {
        let (tone, label, detail) = match (reason, signal.unwrap_or_default()) {
            (Reason::Timeout, _) => (Tone::Failed, "Timed out", ""),
            (Reason::Memory, _) => (Tone::Failed, "Out of memory", ""),
            (Reason::Disk, _) => (Tone::Failed, "Out of disk", "Its workspace was stopped for that."),
            (Reason::WorkerLost, _) => (Tone::Failed, "Lost", "Its workspace crashed or was restarted."),
            (Reason::Evicted, _) => (Tone::Failed, "Evicted", "The cluster took its pod away."),
            (Reason::Owner, _) => (Tone::Plain, "Stopped by you", ""),
            (Reason::Idle, _) => (Tone::Plain, "Stopped", "Its sandbox was idle."),
            (Reason::Stopped, _) => (Tone::Plain, "Stopped", "Its sandbox was stopped."),
            (Reason::Signal, "" | "TERM" | "INT" | "HUP" | "KILL") => (Tone::Plain, "Stopped", ""),
            (Reason::Signal, signal) => {
                return Self::new(Tone::Failed, "Crashed", &format!("It died of the signal {signal}."));
            }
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

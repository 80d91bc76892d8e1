//! What the trail keeps of a job, wherever it has run.

use serde::{Deserialize, Serialize};

use super::event::Event;
use crate::protocol::{gate, worker};
use crate::server::names::JobName;

/// A longer name or revision is left out of the trail.
const MAX_TEXT: usize = 200;

/// What says how a job or a call went, without any of its output.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Facts {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<JobStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live_revision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobStatus {
    Running,
    Exited,
    Killed,
    PendingApproval,
    Denied,
    Expired,
    Succeeded,
    Failed,
    RolledBack,
    RollbackFailed,
    Interrupted,
    /// The job or its record went before its ending had been seen.
    #[serde(other)]
    Unknown,
}

/// Why a job was killed, or has expired. `timeout` is a reason for both, and is read back as the first.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Cause {
    Killed(worker::Reason),
    Expired(gate::Expiry),
}

/// A job has ended after its call had returned.
#[derive(Serialize, Deserialize)]
pub struct JobEnded {
    pub job: String,
    /// The number of that call's record.
    pub call: i64,
    /// How long it ran, if that is known.
    pub ms: Option<i64>,
    pub outcome: Facts,
}

impl Event for JobEnded {
    const NAME: &str = "job";
}

impl Facts {
    /// The facts of a job of which only the name is known.
    pub fn of_job(name: Option<String>) -> Self {
        Self { job: name, ..Self::default() }
    }

    pub fn of_command(job: &JobName, ending: &worker::Ending) -> Self {
        Self {
            job: Some(job.to_string()),
            status: Some(ending.status.into()),
            exit_code: ending.exit_code,
            reason: ending.reason.map(Cause::Killed),
            signal: ending.signal.clone(),
            ..Self::default()
        }
    }

    pub fn of_gate_job(report: &gate::JobReport) -> Self {
        Self {
            job: Some(report.job.clone()),
            status: Some(report.status.into()),
            reason: report.reason.map(Cause::Expired),
            revision: report.revision.clone(),
            live_revision: report.live_revision.clone(),
            ..Self::default()
        }
    }

    /// Leaves out each text that is too long. A worker or a gate wrote them, and neither is trusted.
    pub fn bounded(mut self) -> Self {
        for text in [&mut self.job, &mut self.signal, &mut self.revision, &mut self.live_revision, &mut self.commit] {
            text.take_if(|text| text.len() >= MAX_TEXT);
        }
        self
    }
}

impl JobStatus {
    /// Whether the job has yet to end.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Running | Self::PendingApproval)
    }
}

impl From<worker::Status> for JobStatus {
    fn from(status: worker::Status) -> Self {
        match status {
            worker::Status::Running => Self::Running,
            worker::Status::Exited => Self::Exited,
            worker::Status::Killed => Self::Killed,
        }
    }
}

impl From<gate::Status> for JobStatus {
    fn from(status: gate::Status) -> Self {
        match status {
            gate::Status::PendingApproval => Self::PendingApproval,
            gate::Status::Denied => Self::Denied,
            gate::Status::Expired => Self::Expired,
            gate::Status::Running => Self::Running,
            gate::Status::Succeeded => Self::Succeeded,
            gate::Status::Failed => Self::Failed,
            gate::Status::RolledBack => Self::RolledBack,
            gate::Status::RollbackFailed => Self::RollbackFailed,
            gate::Status::Interrupted => Self::Interrupted,
            gate::Status::Unknown => Self::Unknown,
        }
    }
}

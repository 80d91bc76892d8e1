//! A job, as the ledger stores it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::uptime::Uptime;
use crate::base::crypto::sha256;
use crate::base::encoding::base64url;
use crate::base::time::{Time, now};
use crate::protocol::gate::request::Decision;
use crate::protocol::gate::{Expiry, JobKind, Status};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub id: String,
    /// Rises with each job of its project or action. It orders them, whatever the clock has done.
    pub number: u64,
    pub action: JobKind,
    /// The full name of the ref.
    pub name: Option<String>,
    pub revision: Option<String>,
    pub subject: Option<String>,
    pub params: BTreeMap<String, String>,
    pub status: Status,
    pub message: String,
    pub requested: Time,
    pub finished: Option<Time>,
    /// When it was requested, began to wait for approval, or finished: whichever was last.
    pub changed: Option<Uptime>,
    /// Why it has expired.
    pub reason: Option<Expiry>,
    /// When its wait for approval ends.
    pub expires: Option<Time>,
    /// Makes its approval's challenge unpredictable.
    pub nonce: String,
    pub decided_by: Option<String>,
    /// What was live when it was taken. Its approval holds only while that is so.
    pub base: Option<String>,
    pub notes: Vec<String>,
    /// Set until its ref is resolved to a commit.
    pub fetch: Option<Fetch>,
    /// After its fetch, the job turned out to be impossible. Nothing ran.
    pub is_refused: bool,
    /// After its fetch, the job turned out to ask for the same as this earlier job.
    pub repeat_of: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Fetch {
    /// The full names that the request may mean.
    pub refs: Vec<String>,
    /// The deploy that was open when this one was asked for. A slow fetch must not turn its repeat into a second try.
    pub earlier: Option<String>,
}

impl Job {
    /// Whether it has yet to end.
    pub fn is_open(&self) -> bool {
        matches!(self.status, Status::PendingApproval | Status::Running)
    }

    /// How long ago it finished. After a reboot only the clock can say, and it may then put that in the future.
    pub fn seconds_since_end(&self) -> Option<Time> {
        let by_clock = now() - self.finished?;
        Some(self.changed.as_ref().and_then(Uptime::elapsed).unwrap_or(by_clock))
    }

    /// Whether its wait for approval is over. A clock that is set back does not lengthen that.
    pub fn has_waited_too_long(&self, max_seconds: Time) -> bool {
        self.expires <= Some(now()) || self.changed.as_ref().and_then(Uptime::elapsed) > Some(max_seconds)
    }

    /// Binds a signature to this decision on this job, and to all that the job would do.
    pub fn challenge(&self, decision: Decision) -> String {
        let Self { nonce, id, action, revision, params, .. } = self;
        let signed = serde_json::json!(["mcp-sandbox approval", nonce, id, decision, action, revision, params]);
        base64url(sha256(signed.to_string()))
    }

    pub fn finish(&mut self, status: Status, message: impl Into<String>) {
        self.status = status;
        self.message = message.into();
        self.finished = Some(now());
        self.changed = Some(Uptime::now());
        self.fetch = None;
        tracing::info!("job {} {}: {}", self.id, status, self.message);
    }

    pub fn refuse(&mut self, reason: impl Into<String>) {
        self.is_refused = true;
        self.finish(Status::Failed, reason);
    }
}

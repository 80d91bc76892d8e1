//! What is stored of a job, beside its output.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::log::Extent;
use crate::base::text::clip;
use crate::base::time::now_ms;
use crate::protocol::code::Outcome;
use crate::protocol::names::JobId;
use crate::protocol::worker::{Ending, Reason, Status};
use crate::worker::files;

/// The last whole line of the file `<id>.json`. The first is written before the shell starts, so a lost job is never
/// taken for one that never ran.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub command: String,
    pub started_ms: i64,
    pub ended_ms: Option<i64>,
    pub ending: Ending,
    pub tty: bool,
    pub unlisted: bool,
    /// The extents are final.
    pub closed: bool,
    pub extents: [Extent; 2],
    #[serde(default, rename = "missed_proxy", skip_serializing_if = "std::ops::Not::not")]
    pub has_lost_packets: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_used_network: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Box<Outcome>>,
}

impl Record {
    pub fn new(command: &str, tty: bool, unlisted: bool) -> Self {
        Self {
            command: clip(command, 200),
            started_ms: now_ms(),
            ended_ms: None,
            ending: Ending::default(),
            tty,
            unlisted,
            closed: false,
            extents: Default::default(),
            has_lost_packets: false,
            has_used_network: false,
            outcome: None,
        }
    }

    /// Reads what an earlier worker left. A job that was still running has lost that worker.
    pub fn load(id: JobId, lost_for: Option<Reason>) -> Option<Self> {
        // Only a very long command has such a file.
        let _ = std::fs::remove_file(file(id, "sh"));
        // Jobs can write to this directory, and what they leave must not keep a worker from starting.
        let mut bytes = Vec::new();
        files::open(&file(id, "json")).ok()?.0.take(1 << 20).read_to_end(&mut bytes).ok()?;
        let mut record: Self =
            bytes.rsplit(|&byte| byte == b'\n').find_map(|line| serde_json::from_slice(line).ok())?;
        if record.ending.status == Status::Running {
            let reason = lost_for.or(Some(Reason::WorkerLost));
            record.ending = Ending { status: Status::Killed, reason, ..Ending::default() };
            // A later worker is told of another loss. On a full disk, this job then shares that one's reason.
            let _ = record.append(id);
        }
        Some(record)
    }

    pub fn append(&self, id: JobId) -> io::Result<()> {
        let mut line = serde_json::to_vec(self)?;
        line.push(b'\n');
        std::fs::File::options().create(true).append(true).open(file(id, "json"))?.write_all(&line)
    }

    pub fn remove(id: JobId) {
        // On a full disk it was never written. One that stays is loaded, and removed, by the next worker.
        let _ = std::fs::remove_file(file(id, "json"));
    }
}

pub fn file(id: JobId, extension: &str) -> PathBuf {
    format!("{id}.{extension}").into()
}

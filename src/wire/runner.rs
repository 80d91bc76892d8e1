//! What a runner can be asked, and what it answers.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The server fills `W` with a [`super::work::Work`]. The runner passes it on unread.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request<W> {
    /// Opens every connection. Answers a [`Welcome`].
    Hello { version: u32, settings: Settings },
    /// Answers whatever the host workspace's worker answers.
    Host(W),
}

/// The part of the owner's configuration that shapes workers. It holds no secret.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// A worker's whole environment, but for `HOME`.
    pub env: BTreeMap<String, String>,
    /// Shown read-only beside the system's directories.
    pub read_only: Vec<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Welcome {
    pub workspace: PathBuf,
    /// The host workspace is a bubblewrap view.
    pub view: bool,
    /// The runner's program file.
    pub program: PathBuf,
    /// The host workspace's worker was started with other settings.
    pub outdated: bool,
}

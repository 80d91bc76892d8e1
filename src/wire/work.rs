//! What a worker can be asked, and what it answers.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Bytes of a file's text in one reply.
pub const PAGE: usize = 28_000;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// Answers the number of jobs whose shell is running.
    Ping,
    /// Ends every job. Answers how many had a process.
    KillAll,
    /// Answers [`Content`].
    Browse(Browse),
    /// Answers whether there is anything at a path.
    Exists(String),
    /// Answers an [`Opened`].
    Open(Source),
    Stream(u64, StreamWork),
    /// Answers a [`JobReport`]. Sent again with the same id, it reads the job and starts nothing,
    /// unless the disk was too full for the job's record. Then it is refused.
    Run(Run),
    /// Answers a [`JobReport`].
    ReadJob(ReadJob),
    /// Answers a [`JobReport`].
    ControlJob(ControlJob),
    /// Answers a list of [`JobSummary`], newest first.
    ListJobs,
    /// Answers [`Content`], as the other file requests do.
    ReadFile(ReadFile),
    WriteFile(WriteFile),
    EditFile(EditFile),
    ListDirectory(ListDirectory),
    /// Answers those of the paths that the worker can read or change.
    Probe {
        unreadable: Vec<PathBuf>,
        unchangeable: Vec<PathBuf>,
    },
}

impl Work {
    /// Looking at the jobs, or closing a stream, must not undo a stop or keep a sandbox awake.
    pub fn wakes(&self) -> bool {
        !matches!(self, Self::ListJobs | Self::Stream(..))
    }

    /// Whether it is safe to send again when its reply was lost.
    pub fn repeatable(&self) -> bool {
        match self {
            Self::WriteFile(write) => !write.append,
            Self::ControlJob(_) | Self::EditFile(_) | Self::Stream(..) | Self::Browse(_) => false,
            _ => true,
        }
    }
}

/// 48 random bits, written as 12 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct JobId(pub u64);

impl JobId {
    pub fn random() -> Self {
        Self(u64::from_be_bytes(crate::common::random()) >> 16)
    }

    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 12).map(Self)
    }
}

impl std::fmt::Display for JobId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

/// Byte offsets into standard output and standard error.
pub type Cursor = [u64; 2];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Wait {
    pub ms: u64,
    pub pattern: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub job: JobId,
    pub command: String,
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
    pub stdin: Option<String>,
    pub tty: bool,
    pub timeout_ms: Option<u64>,
    pub wait: Wait,
    /// What lists show in place of the command.
    pub label: Option<String>,
    /// The server's own errand, which lists leave out.
    pub unlisted: bool,
}

impl Run {
    pub fn script(command: &str, wait: std::time::Duration) -> Self {
        Self {
            job: JobId::random(),
            command: command.into(),
            cwd: None,
            env: BTreeMap::new(),
            stdin: None,
            tty: false,
            timeout_ms: None,
            wait: Wait { ms: wait.as_millis() as u64, pattern: None },
            label: None,
            unlisted: false,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct ReadJob {
    pub job: JobId,
    /// With a cursor, the reply is the next page. Without, it is the head and the tail.
    pub cursor: Option<Cursor>,
    pub wait: Wait,
}

#[derive(Serialize, Deserialize)]
pub struct ControlJob {
    pub job: JobId,
    pub input: Option<String>,
    pub eof: bool,
    pub signal: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Running,
    Exited,
    Killed,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Timeout,
    Memory,
    Signal,
    WorkerLost,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ending {
    pub status: Status,
    pub exit_code: Option<i32>,
    pub reason: Option<Reason>,
    pub signal: Option<String>,
}

impl Ending {
    pub fn is_failure(&self) -> bool {
        self.status != Status::Running && self.exit_code != Some(0)
    }
}

#[derive(Serialize, Deserialize)]
pub struct JobReport {
    pub ending: Ending,
    pub elapsed_ms: i64,
    pub stdout: String,
    pub stderr: String,
    pub cursor: Cursor,
    /// Bytes after `cursor`.
    pub remaining: u64,
    /// Bytes left out between the head and the tail, and where they start.
    pub omitted: Option<(u64, Cursor)>,
    pub matched: Option<bool>,
    /// What is still alive although the shell has ended.
    pub background: Vec<Process>,
}

impl JobReport {
    pub fn is_alive(&self) -> bool {
        self.ending.status == Status::Running || !self.background.is_empty()
    }
}

#[derive(Serialize, Deserialize)]
pub struct JobSummary {
    pub job: JobId,
    pub command: String,
    pub started_ms: i64,
    pub ending: Ending,
    pub background: Vec<Process>,
}

impl JobSummary {
    pub fn is_alive(&self) -> bool {
        self.ending.status == Status::Running || !self.background.is_empty()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    pub command: String,
}

#[derive(Serialize, Deserialize)]
pub struct ReadFile {
    pub path: String,
    pub offset: Option<i64>,
    pub limit: Option<u64>,
    pub byte_offset: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct WriteFile {
    pub path: String,
    pub content: String,
    pub encoding: Option<String>,
    #[serde(default)]
    pub append: bool,
}

#[derive(Serialize, Deserialize)]
pub struct EditFile {
    pub path: String,
    pub edits: Vec<Edit>,
}

#[derive(Serialize, Deserialize)]
pub struct Edit {
    pub old: String,
    pub new: String,
    #[serde(default)]
    pub all: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ListDirectory {
    pub path: Option<String>,
    pub depth: Option<usize>,
    pub glob: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Browse {
    pub url: String,
    pub wait_ms: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Port(u16),
    File(String),
    NewFile(String),
}

#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub id: u64,
    pub size: u64,
    pub executable: bool,
}

/// Bytes travel as base64.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StreamWork {
    Read,
    Write(String),
    Close { keep: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Block {
    Text(String),
    Image { mime: String, base64: String },
}

pub type Content = Vec<Block>;

/// Notices get a block of their own, so that they cannot be taken for a part of the text.
pub fn with_notices(text: String, notices: &[String]) -> Content {
    let notice = (!notices.is_empty()).then(|| format!("[{}]", notices.join(" ")));
    [text].into_iter().chain(notice).map(Block::Text).collect()
}

//! What a worker can be asked, and what it answers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::browser::{Browse, Browsed};
use super::code::{InstallProject, Outcome, RunCode};
use super::git::{GitRoute, GiveRepositories};
use super::names::JobId;
use super::packages::{Fetch, Fetched, ServeIndex, TidyCache};
use super::request::{Request, requests};

/// Bytes of a file's text in one reply.
pub const PAGE: usize = 28_000;
/// A request that lost its worker is sent to the new one within this time.
pub const RESENT: std::time::Duration = std::time::Duration::from_secs(1);
/// How long a server has to save its data, when its sandbox stops.
pub const TERMINATE_TIME: std::time::Duration = std::time::Duration::from_secs(10);

/// A request for a worker.
pub trait Work: Request {
    fn access(&self) -> Access;
}

/// Adds each request's [`Access`] to the table of [`requests`].
macro_rules! work {
    ($($request:ident($this:pat) -> $reply:ty { repeatable: $repeatable:expr, access: $access:expr })*) => {
        requests! {
            /// The first message on a stream that the runner opens.
            WorkerRequest { $($request($this) -> $reply { repeatable: $repeatable })* }
        }

        $(impl Work for $request {
            fn access(&self) -> Access {
                let $this = self;
                $access
            }
        })*
    };
}

work! {
    Ping(_) -> Pong { repeatable: true, access: Access::POLL }
    MeasureActivity(_) -> Activity { repeatable: true, access: Access::POLL }
    MeasureDeleted(_) -> u64 { repeatable: true, access: Access::POLL }
    CountTasks(_) -> TaskCount { repeatable: true, access: Access::POLL }
    IsAlone(_) -> bool { repeatable: true, access: Access::POLL }
    TerminateAll(_) -> () { repeatable: true, access: Access::POLL }
    KillAll(_) -> () { repeatable: true, access: Access::POLL }
    Probe(_) -> Vec<PathBuf> { repeatable: true, access: Access::USE }
    GiveRepositories(_) -> () { repeatable: true, access: Access::POLL }

    Run(_run) -> JobReport { repeatable: true, access: if _run.unlisted { Access::STORED } else { Access::USE } }
    ReadJob(_) -> JobReport { repeatable: true, access: Access::STORED }
    ControlJob(_) -> JobReport { repeatable: false, access: Access::STORED }
    LatestOutput(_) -> String { repeatable: true, access: Access::POLL }
    IsRunning(_) -> bool { repeatable: true, access: Access::IF_RUNNING }
    ListJobs(_list) -> Vec<JobSummary> { repeatable: true, access: if _list.even_if_stopped { Access::PEEK } else { Access::POLL } }
    Endings(_) -> Vec<Option<Ending>> { repeatable: true, access: Access::PEEK }
    PeekJob(_) -> Peeked { repeatable: true, access: Access::PEEK }

    RunCode(_) -> JobReport { repeatable: true, access: Access::USE }
    InstallProject(_) -> JobReport { repeatable: true, access: Access::USE }
    Fetch(_) -> Option<Fetched> { repeatable: true, access: Access::USE }
    ServeIndex(_) -> () { repeatable: true, access: Access::TRANSFER }
    TidyCache(_) -> () { repeatable: true, access: Access::IF_RUNNING }

    ReadFile(_) -> Content { repeatable: true, access: Access::USE }
    WriteFile(_write) -> Content { repeatable: !_write.append, access: Access::USE }
    EditFile(_) -> Content { repeatable: false, access: Access::USE }
    ListDirectory(_) -> Content { repeatable: true, access: Access::USE }
    Exists(_) -> bool { repeatable: true, access: Access::USE }
    CheckWritable(_) -> () { repeatable: true, access: Access::STORED }
    IsDirectory(_) -> bool { repeatable: true, access: Access::STORED }
    Browse(_) -> Browsed { repeatable: false, access: Access::USE }

    Download(_) -> FileInfo { repeatable: true, access: Access::TRANSFER }
    Upload(_) -> () { repeatable: true, access: Access::TRANSFER }
    Pack(_) -> Packed { repeatable: true, access: Access::TRANSFER }
    Unpack(_) -> PathBuf { repeatable: false, access: Access { is_stream: true, ..Access::USE } }
    Connect(_) -> () { repeatable: true, access: Access::PORT }
}

/// What the runner has to know of a request that it passes on unread.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Access {
    /// The request keeps a sandbox from stopping for being idle, for as long as it lasts.
    pub is_use: bool,
    pub when_stopped: WhenStopped,
    /// Raw bytes follow the reply.
    pub is_stream: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum WhenStopped {
    Start,
    /// A worker is started for just this, and the sandbox still counts as stopped.
    Borrow,
    Refuse,
}

impl Access {
    /// The access for the agent's work, which starts a stopped sandbox.
    pub const USE: Self = Self { is_use: true, when_stopped: WhenStopped::Start, is_stream: false };
    /// The access for reading what a sandbox has stored. Looking at that does not undo a stop.
    pub const STORED: Self = Self { when_stopped: WhenStopped::Borrow, ..Self::USE };
    /// The access for housekeeping, which neither starts a sandbox nor keeps it running.
    pub const POLL: Self = Self { is_use: false, when_stopped: WhenStopped::Refuse, is_stream: false };
    /// The access that keeps a running sandbox from stopping, but starts none.
    pub const IF_RUNNING: Self = Self { is_use: true, ..Self::POLL };
    /// The access for the owner, whose looking keeps no sandbox from stopping or from growing old.
    const PEEK: Self = Self { is_use: false, ..Self::STORED };
    const TRANSFER: Self = Self { is_stream: true, ..Self::STORED };
    const PORT: Self = Self { when_stopped: WhenStopped::Refuse, ..Self::TRANSFER };
}

/// The first message on a stream that a worker opens.
#[derive(Clone, Serialize, Deserialize)]
pub enum Outbound {
    /// A program wants a TCP connection to this name or address. The reply says whether there is one, and its bytes follow.
    Connect { host: String, port: u16 },
    /// A program wants this name's address. The reply says only whether it may have one.
    Lookup(String),
    /// What follows is what a program has sent to the workspace's HTTP proxy.
    Proxy,
    /// What follows is an HTTP connection from git, for the server. See [`GitRoute`].
    Git,
    /// What follows is a [`Fetch`], for the installer.
    Fetch,
    /// What follows is an HTTP connection from pip or npm, for the installer. See [`ServeIndex`].
    Index,
}

#[derive(Serialize, Deserialize)]
pub struct Ping;

#[derive(Serialize, Deserialize)]
pub struct Pong {
    /// Jobs whose shell is running.
    pub running_jobs: usize,
}

#[derive(Serialize, Deserialize)]
pub struct MeasureActivity;

/// Totals of all jobs since the worker started.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Activity {
    pub output_bytes: u64,
    pub cpu_ms: u64,
}

/// The bytes on disk of files that have no name any more, and that a job still has open.
#[derive(Serialize, Deserialize)]
pub struct MeasureDeleted;

#[derive(Serialize, Deserialize)]
pub struct CountTasks;

/// Whether the workspace has no process but its worker, not even one that has cleared its mark.
#[derive(Serialize, Deserialize)]
pub struct IsAlone;

/// The processes and threads of a workspace's jobs.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TaskCount {
    pub count: u64,
    /// The limit that the worker was told to set, where no cgroup does.
    pub limit: Option<u64>,
}

/// Asks every job to end, and starts no further one. The reply comes once they have, or after [`TERMINATE_TIME`].
#[derive(Serialize, Deserialize)]
pub struct TerminateAll(pub Reason);

/// Ends every job and transfer. The reply comes once the jobs' records have the reason.
#[derive(Serialize, Deserialize)]
pub struct KillAll {
    pub reason: Reason,
    /// The worker is about to be stopped, and starts no further job.
    pub is_final: bool,
}

/// Returns those of the paths that the worker can read or change.
#[derive(Serialize, Deserialize)]
pub struct Probe {
    pub unreadable: Vec<PathBuf>,
    pub unchangeable: Vec<PathBuf>,
}

/// The start and end of the newest job's output.
#[derive(Serialize, Deserialize)]
pub struct LatestOutput;

/// Whether a job's shell has yet to end.
#[derive(Serialize, Deserialize)]
pub struct IsRunning(pub JobId);

/// Asks for every job that has a process, and the latest that have none. The newest is first.
#[derive(Default, Serialize, Deserialize)]
pub struct ListJobs {
    pub max_finished: usize,
    pub even_if_stopped: bool,
}

/// One for each job. A job that is not known has none.
#[derive(Serialize, Deserialize)]
pub struct Endings(pub Vec<JobId>);

/// Reads a job as [`ReadJob`] does, without a wait.
#[derive(Serialize, Deserialize)]
pub struct PeekJob {
    pub job: JobId,
    pub cursor: Option<Cursor>,
}

#[derive(Serialize, Deserialize)]
pub struct Peeked {
    /// The start of the command, as lists show it.
    pub command: String,
    pub report: JobReport,
}

/// Byte offsets into standard output and standard error.
pub type Cursor = [u64; 2];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Wait {
    pub ms: u64,
    pub pattern: Option<String>,
}

/// Sent again with the same id, it reads the job and starts nothing, unless the disk was too full for the job's record.
/// Then it is refused.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub job: JobId,
    pub command: String,
    pub cwd: Option<String>,
    /// As an image names its user: `USER` or `USER:GROUP`, each a name or an id.
    pub user: Option<String>,
    pub env: BTreeMap<String, String>,
    pub stdin: Option<String>,
    pub tty: bool,
    pub timeout_ms: Option<u64>,
    pub wait: Wait,
    /// What lists show in place of the command.
    pub label: Option<String>,
    /// The server's own command, which lists leave out.
    pub unlisted: bool,
    pub git: Option<GitRoute>,
}

impl Run {
    pub fn script(command: &str, wait: std::time::Duration) -> Self {
        Self {
            job: JobId::random(),
            command: command.into(),
            cwd: None,
            user: None,
            env: BTreeMap::new(),
            stdin: None,
            tty: false,
            timeout_ms: None,
            wait: Wait { ms: wait.as_millis() as u64, pattern: None },
            label: None,
            unlisted: false,
            git: None,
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
    /// What the job's record says if the signal ends it.
    pub reason: Reason,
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
    /// The job's sandbox was stopped for being idle.
    Idle,
    /// A client stopped its sandbox.
    Stopped,
    /// The owner stopped it or its sandbox, or paused all access.
    Owner,
    /// The job's workspace was stopped for the disk space that it took.
    Disk,
    /// The cluster took its sandbox's pod away.
    Evicted,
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
    pub started_ms: i64,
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
    /// The job failed, and while it ran, its workspace sent packets that had no way out.
    pub has_lost_packets: bool,
    /// While it ran, its workspace asked the runner for a name or a connection.
    pub has_used_network: bool,
    /// The result of a job that the worker carries out in steps.
    pub outcome: Option<Box<Outcome>>,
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
    /// If the job is a session's process, this is the cell that started it, and on whose account it runs.
    pub first_cell: Option<JobId>,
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
    pub is_base64: bool,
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
    pub all: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ListDirectory {
    pub path: Option<String>,
    pub depth: Option<usize>,
    pub glob: Option<String>,
}

/// Whether there is anything at a path.
#[derive(Serialize, Deserialize)]
pub struct Exists(pub String);

/// Links are followed.
#[derive(Serialize, Deserialize)]
pub struct IsDirectory(pub String);

/// Fails as an [`Upload`] to this path would at its start, and changes nothing.
#[derive(Serialize, Deserialize)]
pub struct CheckWritable(pub String);

/// The file's bytes follow the reply.
#[derive(Serialize, Deserialize)]
pub struct Download {
    pub path: String,
    /// The value of HTTP's `Range` header. One that is malformed, or has several parts, asks for the whole file.
    pub range: Option<String>,
    /// The range is wanted only if the file still has this version.
    pub if_version: Option<String>,
}

impl Download {
    pub fn whole(path: String) -> Self {
        Self { path, range: None, if_version: None }
    }
}

#[derive(Serialize, Deserialize)]
pub struct FileInfo {
    pub size: u64,
    pub executable: bool,
    /// Changes whenever the file does.
    pub version: String,
    /// What follows, if that is not the whole file. It is empty if the range lies past the end.
    pub part: Option<Range<u64>>,
}

/// After the reply, the caller sends the file's bytes. The file takes its place only if they end cleanly, and a second
/// reply says whether it has.
#[derive(Serialize, Deserialize)]
pub struct Upload {
    pub path: String,
    /// The version of the file that may be replaced. Any other file at that path stays, and the upload fails.
    pub replaces: Option<String>,
}

/// A tar archive of a file, a link or a tree follows the reply. No link in it is followed. It is whole only if the
/// stream ends cleanly.
#[derive(Serialize, Deserialize)]
pub struct Pack {
    pub path: String,
    /// The archive is for a person: it is compressed, and its top entry has the directory's own name. Otherwise it is
    /// for [`Unpack`].
    pub is_download: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Packed {
    /// The last part of the path.
    pub name: String,
    pub files: u64,
    pub directories: u64,
    pub links: u64,
    pub bytes: u64,
    /// Sockets, pipes and devices.
    pub skipped: u64,
}

/// After the reply, which is where it will be, the caller sends what [`Pack`] gave it. A job puts that in its place,
/// once all of it has arrived. The stream ends when the job has.
#[derive(Serialize, Deserialize)]
pub struct Unpack {
    pub job: JobId,
    pub label: String,
    pub path: String,
    pub packed: Packed,
}

/// After the reply, the stream is a connection to this port on the workspace's loopback.
#[derive(Serialize, Deserialize)]
pub struct Connect(pub u16);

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

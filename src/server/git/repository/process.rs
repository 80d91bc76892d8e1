//! Runs git, or ssh, with none of the host's settings.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use lazy_regex::regex_is_match;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use crate::base::child::{Child, Deadline};
use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};

const MAX_OUTPUT: usize = 32 << 20;
const CHUNK: usize = 64 << 10;
/// How many of the last lines of standard error are kept.
const MAX_LINES: usize = 12;
const MAX_LINE: usize = 16 << 10;
/// When memory runs out, the kernel is to kill git, as it would a job, and not the server.
const OOM_SCORE: &str = "500";
/// The time limit for work on this host, during which git may print nothing.
const LOCAL_TIME: Duration = Duration::from_secs(600);

/// The time limit for a process that keeps printing. Its callers have shorter limits of their own.
const MAX_TIME: Duration = Duration::from_secs(86_400);

/// The `PATH` in which the server finds git and ssh. None of it is the agent's to write.
#[derive(Clone)]
pub struct Programs(pub String);

pub struct Process {
    name: &'static str,
    command: Command,
    setting_count: usize,
    input: Vec<u8>,
    idle_timeout: Duration,
}

pub struct Finished {
    /// `None` if it was killed, as it is when it stays silent for too long.
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    /// The end of its standard error, without progress reports.
    pub messages: Vec<String>,
}

/// Dropping it kills the process with all its children, unless it has ended by itself.
struct Running {
    _child: Child,
    ended: oneshot::Receiver<Option<ExitStatus>>,
}

enum Output {
    Stdout(Bytes),
    Stderr(Bytes),
}

impl Programs {
    /// git, in a bare repository.
    pub fn git(&self, directory: &Path) -> Process {
        self.program("git")
            .env("GIT_DIR", directory)
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .env("GIT_TERMINAL_PROMPT", "0")
            .setting("core.hooksPath", "/dev/null")
            .setting("core.fsync", "all")
            .setting("pack.windowMemory", "64m")
            .setting("pack.threads", "2")
    }

    pub fn program(&self, name: &'static str) -> Process {
        let mut command = Command::new(which::which_in(name, Some(&self.0), "/").unwrap_or(name.into()));
        command.env_clear().env("PATH", &self.0).current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Process { name, command, setting_count: 0, input: Vec::new(), idle_timeout: LOCAL_TIME }
    }
}

impl Process {
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// Makes the repository. Its formats are named, since git 3 has other defaults. An older git ignores the variable.
    pub fn init(self) -> Self {
        self.env("GIT_DEFAULT_REF_FORMAT", "files").args([
            "init",
            "--bare",
            "--template=",
            "--initial-branch=main",
            "--object-format=sha1",
        ])
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// One of git's settings. It goes in the environment, since every local user can read a command line.
    pub fn setting(mut self, key: &str, value: impl AsRef<OsStr>) -> Self {
        let index = self.setting_count;
        self.setting_count += 1;
        self.env(&format!("GIT_CONFIG_KEY_{index}"), key)
            .env(&format!("GIT_CONFIG_VALUE_{index}"), value)
            .env("GIT_CONFIG_COUNT", (index + 1).to_string())
    }

    pub fn input(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.input = bytes.into();
        self
    }

    pub fn stdin(mut self, file: std::fs::File) -> Self {
        self.command.stdin(file);
        self
    }

    /// The process is killed once it has printed nothing for this long.
    pub fn idle_timeout(mut self, time: Duration) -> Self {
        self.idle_timeout = time;
        self
    }

    /// Runs it to its end, whatever its exit code. Fails only if it cannot start, or prints too much.
    pub async fn finish(self) -> Result<Finished> {
        let idle_timeout = self.idle_timeout;
        let (mut running, mut output) = self.start()?;
        let mut stdout = Vec::new();
        let mut messages = Messages::default();
        let code = loop {
            match timeout(idle_timeout, output.next()).await {
                Ok(Some(Output::Stdout(bytes))) if stdout.len() + bytes.len() > MAX_OUTPUT => {
                    return Err(Error::limit(format!("git's answer is over {} MiB.", MAX_OUTPUT >> 20)));
                }
                Ok(Some(Output::Stdout(bytes))) => stdout.extend(bytes),
                Ok(Some(Output::Stderr(bytes))) => messages.push(&bytes),
                Ok(None) => {
                    break timeout(idle_timeout, &mut running.ended).await.ok().and_then(|status| status.ok()??.code());
                }
                Err(_) => break None,
            }
        };
        messages.end_line();
        Ok(Finished { code, stdout, messages: messages.lines.into() })
    }

    /// Returns the standard output of a git that works on this host alone, and has to succeed.
    pub async fn output(self) -> Result<Vec<u8>> {
        let finished = self.finish().await?;
        if finished.code == Some(0) { Ok(finished.stdout) } else { Err(finished.local_error()) }
    }

    /// Runs the process, and returns its output as text without the last line break.
    pub async fn text(self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.output().await?).trim_end_matches('\n').into())
    }

    /// Returns the process's standard output as it comes. Dropping the stream ends the process.
    pub fn stream(self) -> Result<impl Stream<Item = Bytes> + Send + 'static> {
        let (running, output) = self.start()?;
        Ok(output.filter_map(move |output| {
            // The stream owns the process.
            let _running = &running;
            std::future::ready(if let Output::Stdout(bytes) = output { Some(bytes) } else { None })
        }))
    }

    fn start(mut self) -> Result<(Running, impl Stream<Item = Output> + Send + Unpin + 'static)> {
        let name = self.name;
        let (on_end, ended) = oneshot::channel();
        // Nobody waits for the end of a stream's process.
        let on_end = move |status| on_end.send(status).unwrap_or_default();
        let mut child =
            Child::start(&mut self.command, &Deadline::after(MAX_TIME), on_end).map_err(|error| {
                match error.kind() {
                    std::io::ErrorKind::NotFound => Error::unavailable(format!(
                        "The server cannot find {name} on its PATH. The owner must install it."
                    )),
                    _ => Error::unavailable(format!("The server cannot start {name}: {error}")),
                }
            })?;
        if let Err(error) = std::fs::write(format!("/proc/{}/oom_score_adj", child.id()), OOM_SCORE) {
            tracing::debug!("{name} keeps the server's OOM score: {error}");
        }
        let unusable = |error| Error::internal(format!("The pipes to {name} cannot be used: {error}"));
        if let Some(stdin) = child.stdin.take() {
            let mut stdin = ChildStdin::from_std(stdin).map_err(unusable)?;
            // If the write fails, the process has ended early, and its exit code and messages report why.
            tokio::spawn(async move { stdin.write_all(&self.input).await });
        }
        let (stdout, stderr) =
            child.stdout.take().zip(child.stderr.take()).ok_or(Error::internal("It has no pipes."))?;
        let stdout = ChildStdout::from_std(stdout).map_err(unusable)?;
        let stderr = ChildStderr::from_std(stderr).map_err(unusable)?;
        let stdout = ReaderStream::with_capacity(stdout, CHUNK).map(|bytes| Output::Stdout(bytes.unwrap_or_default()));
        let stderr = ReaderStream::new(stderr).map(|bytes| Output::Stderr(bytes.unwrap_or_default()));
        Ok((Running { _child: child, ended }, stream::select(stdout, stderr)))
    }
}

impl Finished {
    pub fn stderr_contains(&self, text: &str) -> bool {
        self.messages.iter().any(|line| line.contains(text))
    }

    /// Like [`Self::stderr_contains`], without what the other side has printed, and without quoted names and URLs.
    pub fn own_words_contain(&self, text: &str) -> bool {
        let mut own = self.messages.iter().filter(|line| !line.starts_with("remote: "));
        own.any(|line| lazy_regex::regex!("'[^']*'").replace_all(line, "''").contains(text))
    }

    pub fn local_error(&self) -> Error {
        if self.stderr_contains("No space left on device") || self.stderr_contains("Out of diskspace") {
            return full_disk();
        }
        match self.code {
            Some(_) => {
                Error::internal(format!("git failed on the server: {}", one_line(&self.messages.join(" "), 600)))
            }
            None => Error::limit("git took too much time or memory on the server."),
        }
    }
}

#[derive(Default)]
struct Messages {
    lines: VecDeque<String>,
    line: Vec<u8>,
}

impl Messages {
    fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            match byte {
                b'\r' | b'\n' => self.end_line(),
                _ if self.line.len() < MAX_LINE => self.line.push(byte),
                _ => {}
            }
        }
    }

    fn end_line(&mut self) {
        let line = String::from_utf8_lossy(&std::mem::take(&mut self.line)).trim().to_owned();
        let is_progress = regex_is_match!(
            r"^(remote: )?([A-Z][a-z]+ (objects|deltas): +\d+(% \(|, done|$)|Delta compression using |Total \d+ \(delta )",
            &line
        );
        if !is_progress && !["", "remote:", "remote: error:"].contains(&line.as_str()) {
            self.lines.push_back(line);
        }
        if self.lines.len() > MAX_LINES {
            self.lines.pop_front();
        }
    }
}

fn full_disk() -> Error {
    Error::limit("The server's disk is full. Free some space there, and try again.")
}

/// The error for a failure with the server's own files.
pub fn file_error(error: std::io::Error) -> Error {
    match error.kind() {
        std::io::ErrorKind::StorageFull => full_disk(),
        _ => Error::internal(format!("The server cannot use its directory for git: {error}")),
    }
}

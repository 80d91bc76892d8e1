//! Runs one program within a time limit, and passes its output on.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{SendError, SyncSender, sync_channel};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::child::{Child, Deadline};
use crate::gate::config::Config;
use crate::gate::leftovers;

/// How long to collect output after the exit, should a daemon still hold the pipe.
const DRAIN: Duration = Duration::from_millis(200);

/// How a command ended. A failure's text completes a sentence such as "The command …".
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Succeeded,
    /// Such as "exited with status 3".
    Failed(String),
    /// The command did not start, so it cannot have changed anything.
    NotStarted(String),
    /// A deploy failed on a full disk.
    NoRoom {
        how: String,
        has_changed: bool,
    },
    /// The command's helper gave no result, so its processes may still run. No helper sends this.
    #[serde(skip)]
    BrokeOff(String),
}

impl Ending {
    pub fn not_started(cause: impl std::fmt::Display) -> Self {
        Self::NotStarted(format!("could not be started ({cause})"))
    }

    pub fn has_changed_nothing(&self) -> bool {
        matches!(self, Self::NotStarted(_) | Self::NoRoom { has_changed: false, .. })
    }

    pub fn failure(&self) -> Option<&str> {
        match self {
            Self::Succeeded => None,
            Self::Failed(how) | Self::NotStarted(how) | Self::NoRoom { how, .. } | Self::BrokeOff(how) => Some(how),
        }
    }
}

enum Event {
    Output(Vec<u8>),
    Closed,
    /// The command has ended, or, without a status, its time has run out.
    Ended(Option<ExitStatus>),
    Abandoned,
}

/// Runs a program, and returns how it ended with the last `max_bytes` of its output.
pub fn capture(command: Command, limit: Duration, max_bytes: usize) -> (Ending, String) {
    let mut printed = Tail::new(max_bytes);
    let ending = run(command, limit, None::<io::Empty>, &mut |bytes| printed.push(bytes));
    (ending, printed.text())
}

/// `caller` is a connection to whoever records the outcome. If it closes, the program is killed.
pub fn run(
    mut command: Command,
    limit: Duration,
    caller: Option<impl Read + Send + 'static>,
    output: &mut dyn FnMut(&[u8]),
) -> Ending {
    let program = command.get_program().to_string_lossy().into_owned();
    let (sender, events) = sync_channel(16);
    let for_end = sender.clone();
    let on_end = move |status| for_end.send(Event::Ended(status)).unwrap_or_default();
    let started = io::pipe().and_then(|(reader, writer)| {
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let child = Child::start(&mut command, &Deadline::after(limit), on_end);
        // The command holds the pipe's writing end, which would keep the reader from seeing it close.
        drop(command);
        Ok((child?, reader.try_clone()?, reader))
    });
    let (_child, reader, for_daemon) = match started {
        Ok(started) => started,
        Err(error) if error.raw_os_error() == Some(rustix::io::Errno::NOEXEC.raw_os_error()) => {
            return Ending::not_started(format!(
                "{program} is not a program. A script needs a first line such as #!/bin/sh"
            ));
        }
        Err(error) => return Ending::not_started(format!("{program}: {error}")),
    };
    let for_output = sender.clone();
    std::thread::spawn(move || forward_output(reader, &for_output));
    if let Some(mut caller) = caller {
        std::thread::spawn(move || {
            // An error and the end of the file both mean that the other side has gone.
            let _ = io::copy(&mut caller, &mut io::sink());
            sender.send(Event::Abandoned)
        });
    }

    let mut is_closed = false;
    let status = loop {
        match events.recv() {
            Ok(Event::Output(bytes)) => output(&bytes),
            Ok(Event::Closed) => is_closed = true,
            Ok(Event::Ended(status)) => break status,
            Ok(Event::Abandoned) | Err(_) => break None,
        }
    };
    let Some(status) = status else { return Ending::Failed(format!("did not finish in {} s", limit.as_secs())) };

    let drained = Deadline::after(DRAIN);
    while !is_closed && !drained.remaining().is_zero() {
        match events.recv_timeout(drained.remaining()) {
            Ok(Event::Output(bytes)) => output(&bytes),
            Ok(Event::Closed) => is_closed = true,
            _ => break,
        }
    }
    if !status.success() {
        return Ending::Failed(
            status.code().map_or_else(|| format!("ended by {status}"), |code| format!("exited with status {code}")),
        );
    }
    if !is_closed && leftovers::unit_cgroup().is_none() {
        discard_output(for_daemon);
    }
    Ending::Succeeded
}

/// Reads and drops the output of a process that a command has left in the background. Without a reader, it would die of
/// its next line.
fn discard_output(pipe: io::PipeReader) {
    let mut reader = with_clean_env("/proc/self/exe");
    reader.arg0("mcp-sandbox-gate").arg("discard").stdin(pipe).stdout(Stdio::null()).stderr(Stdio::null());
    if let Err(error) = reader.process_group(0).spawn() {
        tracing::warn!("a process in the background will be killed when it prints: {error}");
    }
}

/// Sends what it reads as events, until the pipe closes or nobody listens.
fn forward_output(mut reader: impl Read, events: &SyncSender<Event>) -> Result<(), SendError<Event>> {
    let mut buffer = [0; 16 << 10];
    while let Ok(count @ 1..) = reader.read(&mut buffer) {
        events.send(Event::Output(buffer.split_at(count).0.to_vec()))?;
    }
    events.send(Event::Closed)
}

/// The last bytes of some output.
pub struct Tail {
    bytes: Vec<u8>,
    max: usize,
    cut: bool,
}

impl Tail {
    pub fn new(max: usize) -> Self {
        Self { bytes: Vec::new(), max, cut: false }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        let excess = self.bytes.len().saturating_sub(self.max);
        self.cut |= excess > 0;
        self.bytes.drain(..excess);
    }

    pub fn text(&self) -> String {
        let text = String::from_utf8_lossy(&self.bytes);
        if !self.cut {
            return text.into();
        }
        // The first line may have lost its start, so it is left out unless it is the only one.
        let whole_lines = match text.split_once('\n') {
            Some((_, rest)) if !rest.is_empty() => rest,
            _ => &text,
        };
        format!("[… earlier output is cut …]\n{whole_lines}")
    }
}

impl Write for Tail {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// This program again, with nothing of the SSH client's environment.
pub fn own_program(config: &Config) -> Command {
    let mut command = with_clean_env("/proc/self/exe");
    command.arg0("mcp-sandbox-gate").arg("--config").arg(&config.file).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// Starts one of this program's own commands, which outlives the request.
pub fn detach(config: &Config, arguments: &[&str]) -> io::Result<()> {
    own_program(config).args(arguments).stdin(Stdio::null()).spawn().map(drop)
}

/// A command that inherits only `PATH` from this process's environment.
pub fn with_clean_env(program: &str) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .current_dir("/")
        .env("LANG", "C.UTF-8")
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    if let Ok(Some(user)) = nix::unistd::User::from_uid(nix::unistd::geteuid()) {
        command.env("HOME", user.dir).env("USER", user.name);
    }
    command
}

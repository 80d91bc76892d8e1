//! The scripts in `drivers/`, which run code inside an interpreter, and what the worker says to them.
//!
//! A driver reads one line of JSON for each cell from descriptor 3, and writes one back. A line on descriptor 4 tells
//! Node's to interrupt a cell, since a busy Node takes no signal.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use command_fds::{CommandFdExt, FdMapping};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::Command;
use tokio_util::codec::{FramedRead, LinesCodec};

use crate::base::fs::replace_file;
use crate::base::text::clip;
use crate::protocol::code::Language;
use crate::protocol::error::{Error, Result};
use crate::protocol::packages::Ecosystem;
use crate::worker::jobs::{Shell, Task};
use crate::worker::packages::{Environment, Interpreter};
use crate::worker::{files, scratch};

const MAX_REPLY: usize = 100_000;
const MAX_VALUE: usize = 6000;
/// Lets the drivers use the JavaScript parser that is built into Node.
const INTERNALS: &str = "--expose-internals";

macro_rules! scripts {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("drivers/", $name)))),*]
    };
}
const PYTHON: &[(&str, &str)] = scripts!("driver.py");
const NODE: &[(&str, &str)] = scripts!("program.cjs", "session.cjs", "source.cjs", "imports.cjs", "watchdog.cjs");

#[derive(Serialize)]
pub struct Cell<'a> {
    pub id: String,
    pub language: Language,
    pub code: &'a str,
    /// Where a program's code is saved, without the extension. It is in the workspace, so that relative imports work.
    pub file: PathBuf,
    /// The prefix of the path of each image that the code displays.
    pub charts: PathBuf,
    pub packages: Environment,
    /// Environment variables for this cell alone.
    pub env: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub struct Reply {
    pub exit_code: u8,
    #[serde(default)]
    pub was_interrupted: bool,
    value: Option<String>,
}

pub struct Driver {
    pub process: Shell,
    pub requests: OwnedWriteHalf,
    pub replies: Replies,
    pub interrupts: UnixStream,
}

pub struct Replies(FramedRead<OwnedReadHalf, LinesCodec>);

impl Driver {
    pub fn start(task: &Task, interpreter: &Interpreter, root: &Path, is_session: bool) -> Result<Self> {
        let mut command = Command::new(&interpreter.program);
        match interpreter.ecosystem {
            Ecosystem::Python => command.arg(save(PYTHON)?.join("driver.py")).args(is_session.then_some("session")),
            // With its checks of async hooks, Node would abort after a callback has been interrupted.
            Ecosystem::Node if is_session => {
                command.args([INTERNALS, "--no-force-async-hooks-checks"]).arg(save(NODE)?.join("session.cjs"))
            }
            Ecosystem::Node => command.arg(INTERNALS).arg(save(NODE)?.join("program.cjs")),
        };
        let mut connect = || {
            let ((control, far_control), (interrupts, far_interrupts)) = (pair()?, pair()?);
            let mappings =
                [(3, far_control), (4, far_interrupts)].map(|(child_fd, parent_fd)| FdMapping { parent_fd, child_fd });
            command.fd_mappings(mappings.into()).map_err(io::Error::other)?;
            io::Result::Ok((control.into_split(), interrupts))
        };
        let ((replies, requests), interrupts) =
            connect().map_err(|error| Error::limit(format!("The code cannot be started: {error}")))?;
        command.current_dir(root).env("PWD", root).env("MPLBACKEND", "Agg");
        let replies = Replies(FramedRead::new(replies, LinesCodec::new_with_max_length(MAX_REPLY)));
        Ok(Self { process: task.spawn(command)?, requests, replies, interrupts })
    }
}

impl Cell<'_> {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut line =
            serde_json::to_vec(self).map_err(|error| Error::internal(format!("The code cannot be sent: {error}")))?;
        line.push(b'\n');
        Ok(line)
    }
}

impl Reply {
    pub fn record(&self, task: &Task) {
        task.update(|outcome| outcome.value = self.value.as_ref().map(|value| clip(value, MAX_VALUE)));
    }
}

impl Replies {
    /// `None` if the driver has gone, or the code has written something else there.
    pub async fn next(&mut self) -> Option<Reply> {
        serde_json::from_str(&self.0.next().await?.ok()?).ok()
    }
}

/// A socket pair: the worker's end, and the driver's, which is blocking.
fn pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (near, far) = std::os::unix::net::UnixStream::pair()?;
    near.set_nonblocking(true)?;
    Ok((UnixStream::from_std(near)?, far.into()))
}

/// Writes the scripts to disk, and returns their directory. Those that another release left there are replaced.
fn save(scripts: &[(&str, &str)]) -> Result<PathBuf> {
    let directory = scratch::path("drivers").map_err(|error| files::explain("write", "drivers".as_ref(), &error))?;
    for (name, text) in scripts {
        let path = directory.join(name);
        if files::open(&path).ok().and_then(|(file, _)| io::read_to_string(file).ok()).as_deref() != Some(text) {
            let saved = std::fs::create_dir_all(&directory).and_then(|()| replace_file(&path, text.as_bytes()));
            saved.map_err(|error| files::explain("write", &path, &error))?;
        }
    }
    Ok(directory)
}

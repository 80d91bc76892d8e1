//! Every step runs in a helper, `mcp-sandbox-gate step`, at the other end of a socket.
//!
//! If the configuration names a socket, systemd starts the helper as the project's user, so deployed code
//! never runs as the gate's account, and the gate needs no privilege. If not, it is a child process.
//!
//! The gate sends a JSON line, then the commit's archive if there is one. The helper sends frames:
//! a kind, a 4-byte length, and output or the ending.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::command::{self, Ending};
use super::config::Config;
use super::read_file;
use super::step::Step;
use crate::base::crypto::random;
use crate::base::encoding::hex;
use crate::base::remove_tree::remove_tree;
use crate::base::time::now_ms;

const OUTPUT: u8 = b'o';
const ENDING: u8 = b'e';
const MAX_FRAME: u32 = 1 << 20;
/// Unpacked commits that stay, so that `deploy` may link to `{source}` instead of copying it.
const KEPT_SOURCES: usize = 3;
/// Beyond the step's own limit: for starting a unit, and for unpacking.
const SLACK: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Order {
    target: String,
    step: Step,
    archive_bytes: u64,
}

pub fn run(config: &Config, target: &str, step: &Step, archive: Option<File>, output: &mut dyn FnMut(&[u8])) -> Ending {
    let (socket, child) = match connect(config, target, step) {
        Ok(connected) => connected,
        Err(error) => return Ending::NotStarted(format!("could not be started ({error:#})")),
    };
    let limit = step.plan(config, target, Path::new("")).map_or(Duration::ZERO, |plan| plan.limit);
    let order = Order {
        target: target.into(),
        step: step.clone(),
        archive_bytes: archive.as_ref().and_then(|file| file.metadata().ok()).map_or(0, |file| file.len()),
    };
    // A helper that refuses stops reading, and still has something to say.
    let _ = send(&socket, &order, archive);
    let ending = receive(&socket, Instant::now() + limit + SLACK, output);
    drop(socket);
    if let Some(mut child) = child {
        let ended = if ending.is_ok() { child.wait().map(drop) } else { child.kill() };
        if let Err(error) = ended {
            tracing::warn!("the helper may still run: {error}");
        }
    }
    ending.unwrap_or_else(|error| Ending::Failed(format!("broke off without a result ({error})")))
}

fn connect(config: &Config, target: &str, step: &Step) -> anyhow::Result<(UnixStream, Option<Child>)> {
    let (name, socket) = step.helper(config, target);
    if let Some(socket) = socket {
        return Ok((
            UnixStream::connect(socket).map_err(|error| anyhow::anyhow!("{}: {error}", socket.display()))?,
            None,
        ));
    }
    let directory = config.state()?.join("work").join(target);
    std::fs::DirBuilder::new().recursive(true).mode(0o711).create(&directory)?;
    let (near, far) = UnixStream::pair()?;
    Ok((
        near,
        Some(command::own_program(config).args(["step", &name]).arg(directory).stdin(OwnedFd::from(far)).spawn()?),
    ))
}

fn send(mut socket: &UnixStream, order: &Order, archive: Option<File>) -> io::Result<()> {
    socket.set_write_timeout(Some(SLACK))?;
    socket.write_all(&[serde_json::to_vec(order)?, b"\n".to_vec()].concat())?;
    archive.map_or(Ok(()), |mut archive| io::copy(&mut archive, &mut socket).map(drop))
}

/// Deployed code can take its helper over, so nothing that arrives is trusted to be short or to end.
fn receive(socket: &UnixStream, deadline: Instant, output: &mut dyn FnMut(&[u8])) -> io::Result<Ending> {
    struct Timed<'a>(&'a UnixStream, Instant);
    impl Read for Timed<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.set_read_timeout(Some(
                self.1.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?,
            ))?;
            self.0.read(buffer)
        }
    }
    let mut socket = BufReader::new(Timed(socket, deadline));
    loop {
        let mut header = [0; 5];
        socket.read_exact(&mut header)?;
        let [kind, length @ ..] = header;
        let mut body = vec![0; u32::from_be_bytes(length).min(MAX_FRAME) as usize];
        socket.read_exact(&mut body)?;
        if kind == ENDING {
            return Ok(serde_json::from_slice(body.get(..2000).unwrap_or(&body))?);
        }
        output(&body);
    }
}

/// The helper's side. It runs one step, and only if the configuration gives that step to `serves`.
pub fn serve(config: &Config, serves: &str, directory: &Path) -> anyhow::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut reader = BufReader::new(socket.try_clone()?);
    let mut line = String::new();
    reader.by_ref().take(MAX_FRAME.into()).read_line(&mut line)?;
    let order: Order = serde_json::from_str(&line)?;
    let frame =
        |kind: u8, body: &[u8]| (&socket).write_all(&[&[kind][..], &(body.len() as u32).to_be_bytes(), body].concat());
    let mut output = |bytes: &[u8]| {
        // If the gate has gone, the command is ended through its lifeline.
        let _ = frame(OUTPUT, bytes);
    };
    let ending = perform(config, serves, directory, &order, reader, &mut output);
    Ok(frame(ENDING, &serde_json::to_vec(&ending.unwrap_or_else(Ending::NotStarted))?)?)
}

fn perform(
    config: &Config,
    serves: &str,
    directory: &Path,
    order: &Order,
    mut socket: BufReader<UnixStream>,
    output: &mut dyn FnMut(&[u8]),
) -> Result<Ending, String> {
    let unlisted = || "is not on this helper's list".to_owned();
    let Order { target, step, archive_bytes } = order;
    if step.helper(config, target).0 != serves {
        return Err(unlisted());
    }
    if let Step::ReadFile { path, offset } = step {
        let readable = config.project(target).and_then(|project| project.readable.as_deref()).ok_or_else(unlisted)?;
        output(serde_json::json!(read_file::read(readable, path, *offset)?).to_string().as_bytes());
        return Ok(Ending::Succeeded);
    }
    let sources = directory.join("sources");
    // Named so that they sort by age, and cannot be guessed.
    let source = sources.join(format!("{:014}-{}", now_ms(), hex(&random::<8>())));
    let plan = step.plan(config, target, &source).ok_or_else(unlisted)?;
    let (program, arguments) = plan.argv.split_first().ok_or_else(unlisted)?;
    let mut command = Command::new(program);
    command.args(arguments).envs(plan.env).current_dir(directory);
    if *archive_bytes > 0 {
        unpack(socket.by_ref().take(*archive_bytes), &source).map_err(|error| {
            remove_source(&source);
            format!("could not be started (unpacking the commit: {error})")
        })?;
        command.current_dir(&source);
    }
    let ending = command::run(command, plan.limit, Some(socket), output);
    if *archive_bytes > 0 {
        // After a failure, an older directory may still be the one in use.
        let mut all: Vec<PathBuf> =
            sources.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        all.sort();
        let excess = all.len().saturating_sub(KEPT_SOURCES);
        let stale = if ending.failure().is_none() { all.get(..excess) } else { all.get(KEPT_SOURCES..excess) };
        for old in stale.unwrap_or_default() {
            remove_source(old);
        }
    }
    Ok(ending)
}

fn remove_source(source: &Path) {
    if let Err(error) = remove_tree(source) {
        eprintln!("mcp-sandbox-gate: {} cannot be removed: {error}", source.display());
    }
}

fn unpack(mut archive: impl Read, source: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o711).create(source.parent().unwrap_or(source))?;
    std::fs::create_dir(source)?;
    tar::Archive::new(&mut archive).unpack(source)?;
    io::copy(&mut archive, &mut io::sink()).map(drop)
}

//! The gate's side of a helper.
//!
//! Deployed code can take its helper over, so nothing that arrives is trusted to be short or to end.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Cursor, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use parking_lot::Mutex;

use super::filter::Filter;
use super::order::{ENDED, ENDING, MAX_FRAME, Order};
use crate::base::text::one_line;
use crate::gate::command::{self, Ending, Tail};
use crate::gate::config::Config;
use crate::gate::leftovers::Family;
use crate::gate::step::{HelperAddress, Step};

/// Beyond the step's own limit: for starting a unit, for unpacking, and for clearing up.
const SLACK: Duration = Duration::from_secs(30);
/// How long a helper that gave no result has to exit, before it is killed.
const GRACE: Duration = Duration::from_secs(3);
const SECRETS_TIME: Duration = Duration::from_secs(5);
const MAX_ENDING: usize = 4000;

/// Runs a step that has no input.
pub fn run(config: &Config, target: &str, step: &Step, output: &mut dyn FnMut(&[u8])) -> Ending {
    match Call::start(config, target, step) {
        Ok(call) => call.finish(output),
        Err(ending) => ending,
    }
}

/// Runs a step, and returns how it ended with the last `max_bytes` of its output.
pub fn capture(config: &Config, target: &str, step: &Step, max_bytes: usize) -> (Ending, String) {
    let mut printed = Tail::new(max_bytes);
    let ending = run(config, target, step, &mut |bytes| printed.push(bytes));
    (ending, printed.text())
}

/// One step in one helper. Reading it gives the step's output. Dropping it ends the step.
pub struct Call {
    socket: BufReader<TimedSocket>,
    child: Option<Child>,
    limit: Duration,
    frame: Cursor<Vec<u8>>,
    ending: Option<Ending>,
    filter: Filter,
    ended_processes: Option<String>,
}

struct TimedSocket {
    socket: UnixStream,
    deadline: Instant,
}

impl Call {
    pub fn start(config: &Config, target: &str, step: &Step) -> Result<Self, Ending> {
        let mut call = Self::connect(config, target, step)?;
        call.send(&Order::new(target, step.clone()), |_| Ok(()));
        Ok(call)
    }

    /// Nothing runs until [`Self::send`].
    pub fn connect(config: &Config, target: &str, step: &Step) -> Result<Self, Ending> {
        let filter = Filter::of(config, target, step, |project| secrets_of(config, project))?;
        let (socket, child) = open(config, target, step).map_err(|error| Ending::not_started(format!("{error:#}")))?;
        let limit = step.plan(config, target, Path::new("")).map_or(Duration::ZERO, |plan| plan.limit) + SLACK;
        let socket = BufReader::new(TimedSocket { socket, deadline: Instant::now() + limit });
        Ok(Self { socket, child, limit, frame: Cursor::default(), ending: None, filter, ended_processes: None })
    }

    /// A new family for the step's processes.
    pub fn family(&self) -> Family {
        Family::new(self.child.as_ref().map(|child| child.id() as i32))
    }

    pub fn send(&mut self, order: &Order, input: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>) {
        let mut socket = &self.socket.get_ref().socket;
        let sent = (|| {
            socket.set_write_timeout(Some(SLACK))?;
            socket.write_all(&[serde_json::to_vec(order)?, b"\n".to_vec()].concat())?;
            input(&mut socket)
        })();
        // A failed write is not the result: a helper that refuses stops reading, and then sends its reason. One that
        // still reads must see the input end.
        if sent.is_err() && socket.shutdown(std::net::Shutdown::Write).is_err() {
            tracing::warn!("a helper went away before it had its order");
        }
        self.set_deadline(Instant::now() + self.limit);
    }

    pub fn set_deadline(&mut self, deadline: Instant) {
        self.socket.get_mut().deadline = deadline;
    }

    /// A copy of the socket, which another thread can shut down to end the step.
    pub fn socket(&self) -> io::Result<UnixStream> {
        self.socket.get_ref().socket.try_clone()
    }

    /// Passes the rest of the output on.
    pub fn finish(self, output: &mut dyn FnMut(&[u8])) -> Ending {
        self.finish_and_name(output, &mut None)
    }

    /// Like [`Self::finish`]. If the step has left processes that were then ended, `ended` gets their names.
    pub fn finish_and_name(mut self, output: &mut dyn FnMut(&[u8]), ended: &mut Option<String>) -> Ending {
        let mut buffer = [0; 16 << 10];
        while let Ok(count @ 1..) = self.read(&mut buffer) {
            output(buffer.split_at(count).0);
        }
        let ending = self.ending.unwrap_or(Ending::BrokeOff("broke off without a result".into()));
        *ended = self.ended_processes;
        drop(self.socket);
        if let Some(child) = self.child
            && let Err(error) = reap(child, matches!(ending, Ending::BrokeOff(_)))
        {
            tracing::warn!("the helper may still run: {error}");
        }
        ending
    }

    fn next_frame(&mut self) -> io::Result<()> {
        let mut header = [0; 5];
        self.socket.read_exact(&mut header)?;
        let [kind, length @ ..] = header;
        let mut body = vec![0; u32::from_be_bytes(length).min(MAX_FRAME) as usize];
        self.socket.read_exact(&mut body)?;
        let start = body.get(..MAX_ENDING).unwrap_or(&body);
        match kind {
            ENDING => {
                self.ending = Some(serde_json::from_slice(start)?);
                self.frame = Cursor::new(self.filter.finish());
            }
            ENDED => self.ended_processes = Some(one_line(&String::from_utf8_lossy(start), 300)),
            _ => self.frame = Cursor::new(self.filter.push(body)),
        }
        Ok(())
    }
}

/// Asks a project's helper, once in each process. An error completes "Its helper …".
fn secrets_of(config: &Config, project: &str) -> Result<Vec<String>, String> {
    static KNOWN: Mutex<BTreeMap<String, Result<Vec<String>, String>>> = Mutex::new(BTreeMap::new());
    let ask = || {
        let failure = |ending: &Ending| ending.failure().unwrap_or("gave no answer").to_owned();
        let mut call = Call::start(config, project, &Step::Secrets).map_err(|ending| failure(&ending))?;
        call.set_deadline(Instant::now() + SECRETS_TIME);
        let mut printed = Tail::new(MAX_FRAME as usize);
        let ending = call.finish(&mut |bytes| printed.push(bytes));
        serde_json::from_str(&printed.text()).map_err(|_| failure(&ending))
    };
    KNOWN.lock().entry(project.into()).or_insert_with(ask).clone()
}

impl Read for Call {
    /// Never fails: [`Call::finish`] tells how the step ended.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.frame.read(buffer)?;
            if count > 0 || buffer.is_empty() || self.ending.is_some() {
                return Ok(count);
            }
            if let Err(error) = self.next_frame() {
                let cause = match error.kind() {
                    io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => "its time ran out".into(),
                    io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => "its helper has gone".into(),
                    _ => error.to_string(),
                };
                self.ending = Some(Ending::BrokeOff(format!("broke off without a result ({cause})")));
            }
        }
    }
}

impl Read for TimedSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
        self.socket.set_read_timeout(Some(left))?;
        self.socket.read(buffer)
    }
}

/// Waits for a helper to exit. One that gave no result is killed, but first gets a moment to end its own command.
fn reap(mut helper: Child, has_broken_off: bool) -> io::Result<()> {
    let began = Instant::now();
    while has_broken_off && helper.try_wait()?.is_none() {
        if began.elapsed() > GRACE {
            helper.kill()?;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    helper.wait().map(drop)
}

/// Connects to the helper's unit, or without one, starts the helper as a child process.
fn open(config: &Config, target: &str, step: &Step) -> anyhow::Result<(UnixStream, Option<Child>)> {
    let HelperAddress { name, socket } = step.helper(config, target);
    if let Some(socket) = socket {
        if let Some(cure) = config.lacks_helper(target) {
            bail!("{cure}");
        }
        return Ok((UnixStream::connect(socket).with_context(|| socket.display().to_string())?, None));
    }
    let directory = config.ensure_state_dir()?.join("work").join(target);
    std::fs::DirBuilder::new().recursive(true).mode(0o711).create(&directory)?;
    let (near, far) = UnixStream::pair()?;
    let child = command::own_program(config).args(["step", &name]).arg(directory).stdin(OwnedFd::from(far)).spawn()?;
    Ok((near, Some(child)))
}

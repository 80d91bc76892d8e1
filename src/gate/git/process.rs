//! A running git, whose output is read as it comes.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::gate::command::{Tail, signal};

const MAX_OUTPUT: u64 = 64 << 20;
/// How long to wait for git's error messages, should an SSH master connection still hold the pipe.
const DRAIN: Duration = Duration::from_secs(1);
const WATCHDOG_INTERVAL: Duration = Duration::from_millis(200);

/// A time limit that another thread can cut short. Clones share it.
#[derive(Clone)]
pub struct Deadline {
    time: Instant,
    has_ended_early: Arc<AtomicBool>,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self { time: Instant::now() + limit, has_ended_early: Arc::default() }
    }

    pub fn remaining(&self) -> Duration {
        if self.has_ended_early.load(Ordering::Relaxed) {
            Duration::ZERO
        } else {
            self.time.saturating_duration_since(Instant::now())
        }
    }

    pub fn end_now(&self) {
        self.has_ended_early.store(true, Ordering::Relaxed);
    }
}

/// It is killed at its deadline, or when this is dropped.
pub struct Process {
    pub stdout: BufReader<ChildStdout>,
    child: Child,
    messages: Receiver<String>,
    deadline: Deadline,
    _watchdog: Sender<()>,
}

impl Process {
    pub fn start(mut git: Command, input: Vec<u8>, deadline: &Deadline) -> anyhow::Result<Self> {
        git.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = git.spawn().context("git could not be started. Install it on production")?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut stdin, stdout), mut stderr) = pipes.context("git has no pipes")?;
        std::thread::spawn(move || stdin.write_all(&input));
        let (sender, messages) = channel();
        std::thread::spawn(move || {
            let mut tail = Tail::new(4000);
            // After a failed read, the messages so far are all that there is to show.
            let _ = io::copy(&mut stderr, &mut tail);
            sender.send(tail.text())
        });
        let (watchdog, ended) = channel();
        let (group, watched) = (Pid::from_raw(child.id() as i32), deadline.clone());
        std::thread::spawn(move || {
            while ended.recv_timeout(WATCHDOG_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if watched.remaining().is_zero() {
                    return signal(group, Signal::SIGKILL);
                }
            }
        });
        Ok(Self { stdout: BufReader::new(stdout), child, messages, deadline: deadline.clone(), _watchdog: watchdog })
    }

    pub fn output(mut self) -> anyhow::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stdout.by_ref().take(MAX_OUTPUT).read_to_end(&mut bytes)?;
        ensure!((bytes.len() as u64) < MAX_OUTPUT, "git printed over {} MB", MAX_OUTPUT >> 20);
        self.finish().map(|()| bytes)
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        io::copy(&mut self.stdout, &mut io::sink())?;
        let status = self.child.wait()?;
        if status.success() {
            return Ok(());
        }
        ensure!(!self.deadline.remaining().is_zero(), "git did not finish in time");
        let messages = self.messages.recv_timeout(DRAIN).unwrap_or_default();
        ensure!(!messages.trim().is_empty(), "git ended with {status}");
        bail!(messages.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            signal(Pid::from_raw(self.child.id() as i32), Signal::SIGKILL);
            // Only to reap it.
            let _ = self.child.wait();
        }
    }
}

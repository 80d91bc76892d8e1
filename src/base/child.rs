//! Runs a program, with all that it starts, until a deadline.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{ChildStderr, ChildStdin, ChildStdout, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

/// Between SIGTERM and SIGKILL, for a program that does not exit.
const GRACE: Duration = Duration::from_secs(2);
/// Between its exit at SIGTERM and SIGKILL, for the processes that it has started.
const SHORT_GRACE: Duration = Duration::from_millis(200);
/// How soon a deadline that has been cut short is noticed.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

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

/// A program in a process group of its own. If it is still running when this is dropped, the group is killed.
pub struct Child {
    pub stdin: Option<ChildStdin>,
    pub stdout: Option<ChildStdout>,
    pub stderr: Option<ChildStderr>,
    group: Pid,
    has_exited: Arc<AtomicBool>,
    watcher: Sender<News>,
}

enum News {
    Exited(io::Result<ExitStatus>),
    Dropped,
}

impl Child {
    /// `on_end` is called once, on another thread: with the exit status, or with `None` if the deadline came first. A
    /// process of another user cannot be killed, and may still run then.
    pub fn start(
        command: &mut Command,
        deadline: &Deadline,
        on_end: impl FnOnce(Option<ExitStatus>) + Send + 'static,
    ) -> io::Result<Self> {
        let mut process = command.process_group(0).spawn()?;
        let (watcher, news) = channel();
        let child = Self {
            stdin: process.stdin.take(),
            stdout: process.stdout.take(),
            stderr: process.stderr.take(),
            group: Pid::from_child(&process),
            has_exited: Arc::default(),
            watcher: watcher.clone(),
        };
        let has_exited = child.has_exited.clone();
        std::thread::Builder::new().spawn(move || {
            let status = process.wait();
            has_exited.store(true, Ordering::Relaxed);
            watcher.send(News::Exited(status))
        })?;
        let group = child.group;
        let deadline = deadline.clone();
        std::thread::Builder::new().spawn(move || watch(group, &deadline, &news, on_end))?;
        Ok(child)
    }

    #[cfg(feature = "server")]
    pub fn id(&self) -> i32 {
        self.group.as_raw_pid()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.has_exited.load(Ordering::Relaxed) {
            // The watcher has gone already if the deadline has passed.
            let _ = self.watcher.send(News::Dropped);
        } else {
            signal(self.group, Signal::KILL);
        }
    }
}

fn watch(group: Pid, deadline: &Deadline, news: &Receiver<News>, on_end: impl FnOnce(Option<ExitStatus>)) {
    let mut on_end = Some(on_end);
    // The watch goes on after the exit, since a process that the program has left may hold its pipes open.
    while !deadline.remaining().is_zero() {
        match news.recv_timeout(deadline.remaining().min(WATCH_INTERVAL)) {
            Ok(News::Exited(status)) => {
                on_end.take().into_iter().for_each(|on_end| on_end(status.as_ref().ok().copied()))
            }
            Ok(News::Dropped) if on_end.is_none() => return,
            Err(RecvTimeoutError::Disconnected) => return,
            Ok(News::Dropped) | Err(RecvTimeoutError::Timeout) => {}
        }
    }
    signal(group, Signal::TERM);
    if on_end.is_none() || news.recv_timeout(GRACE).is_ok() {
        std::thread::sleep(SHORT_GRACE);
    }
    signal(group, Signal::KILL);
    on_end.into_iter().for_each(|on_end| on_end(None));
}

fn signal(group: Pid, signal: Signal) {
    // The group has just ended, or belongs to another user through `sudo`, as the manual warns.
    let _ = kill_process_group(group, signal);
}

//! One job: its state, its input, and waiting for it.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard};
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::log::{Extent, Log};
use super::output::{BUDGET, Output};
use super::record::{Record, file};
use super::spawn::Input;
use crate::base::time::now_ms;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::JobId;
use crate::protocol::worker::{ControlJob, Cursor, Ending, JobReport, Reason, Status, Wait};
use crate::worker::counters::Counters;
use crate::worker::processes;

/// Between the TERM and the KILL of a timeout, and how long a signal is given to work.
const GRACE: Duration = Duration::from_secs(2);
/// A silence of this length ends the answer to some input.
const PAUSE: Duration = Duration::from_millis(300);
const INPUT_QUEUE: usize = 8;
const ENDING_SIGNALS: [Signal; 5] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGKILL];

pub struct Job {
    pub id: JobId,
    state: Mutex<State>,
    changed: watch::Sender<()>,
}

pub struct State {
    pub record: Record,
    pub output: Output,
    /// Why the worker itself signalled the job.
    stopping: Option<(Reason, Signal)>,
    input: Option<mpsc::Sender<Vec<u8>>>,
    /// The shell, until it has been reaped.
    pub shell: Option<Pid>,
    /// The shell's process group or its output outlived it.
    pub left_processes: bool,
    /// The counters as they were at the job's start.
    pub counters: Counters,
    /// While the worker carries the job out itself, this tells it of a signal that asks it to end.
    pub asked_to_end: Option<watch::Sender<Option<Signal>>>,
}

impl Job {
    pub fn create(id: JobId, record: Record) -> Self {
        Self::new(id, record, Log::new, true)
    }

    /// Opens the record that an earlier worker left.
    pub fn load(id: JobId, lost_for: Option<Reason>) -> Option<Self> {
        let record = Record::load(id, lost_for)?;
        let open = if record.closed { Log::new } else { Log::recover };
        Some(Self::new(id, record, open, false))
    }

    fn new(id: JobId, record: Record, log: fn(PathBuf, Extent) -> Log, open: bool) -> Self {
        let logs = [log(file(id, "out"), record.extents[0]), log(file(id, "err"), record.extents[1])];
        let output = Output { logs, tty: record.tty, open };
        let state = State {
            record,
            output,
            stopping: None,
            input: None,
            shell: None,
            left_processes: false,
            counters: Counters::default(),
            asked_to_end: None,
        };
        Self { id, state: Mutex::new(state), changed: watch::Sender::new(()) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Says whether the record was written. A full disk must not stop the command that would clean it up.
    pub fn save(&self) -> bool {
        let mut state = self.state();
        state.record.extents = state.output.logs.each_ref().map(|log| log.extent);
        state.record.closed = !state.output.open;
        state.record.append(self.id).is_ok()
    }

    pub fn remove(&self) {
        self.state().output.logs.iter().for_each(Log::remove);
        Record::remove(self.id);
    }

    pub fn notify(&self) {
        self.changed.send_replace(());
    }

    /// Feeds the job from a task of its own, so that a program that reads nothing holds nobody up.
    pub fn attach_input(&self, mut input: Input, first: Option<String>, keep_open: bool) {
        let (sender, mut queue) = mpsc::channel::<Vec<u8>>(INPUT_QUEUE);
        self.state().input = keep_open.then_some(sender);
        // It ends with an error if the job closes its input, and a later `send` then says so.
        tokio::spawn(async move {
            input.write_all(first.unwrap_or_default().as_bytes()).await?;
            while let Some(bytes) = queue.recv().await {
                input.write_all(&bytes).await?;
            }
            std::io::Result::Ok(())
        });
    }

    pub fn close_output(&self) {
        let mut state = self.state();
        state.output.open = false;
        state.output.logs.iter_mut().for_each(Log::close);
        state.input = None;
    }

    pub fn end(&self, status: Option<ExitStatus>) {
        let mut state = self.state();
        let code = status.and_then(|status| status.code());
        let died_of = status.and_then(|status| status.signal());
        // A shell reports a child's death by signal N as exit code 128 + N.
        let by_kill = died_of == Some(9) || code == Some(137);
        let (reason, signal) = match state.stopping {
            Some((reason @ (Reason::Timeout | Reason::Idle | Reason::Stopped), signal)) => {
                (Some(reason), Some(signal as i32))
            }
            Some((reason, signal)) if died_of == Some(signal as i32) || code == Some(128 + signal as i32) => {
                (Some(reason), Some(signal as i32))
            }
            _ if by_kill && state.counters.has_killed_for_memory() => (Some(Reason::Memory), Some(9)),
            _ => (died_of.map(|_| Reason::Signal), None),
        };
        let signal = died_of.or(signal).and_then(|number| Signal::try_from(number).ok());
        state.record.ended_ms = Some(now_ms());
        state.record.ending = Ending {
            status: if reason.is_some() { Status::Killed } else { Status::Exited },
            exit_code: if reason.is_some() { None } else { code },
            reason,
            signal: signal.map(|signal| signal.as_str().trim_start_matches("SIG").to_owned()),
        };
        state.record.has_lost_packets = state.record.ending.is_failure() && state.counters.has_lost_packets();
        state.record.has_used_network = state.counters.has_used_network();
        state.asked_to_end = None;
    }

    /// Ends the job, background and all, once `limit` has passed.
    pub async fn enforce(self: Arc<Self>, limit: Duration) {
        let deadline = Instant::now() + limit;
        self.until(deadline, |state| !state.running()).await;
        self.look_for_processes();
        let done = self.until(deadline, |state| !state.running() && !state.left_processes).await;
        if !done && self.signal(Reason::Timeout, Signal::SIGTERM) && !self.gone_within(GRACE).await {
            self.signal(Reason::Timeout, Signal::SIGKILL);
        }
    }

    /// Waits for the end or the pattern, then reports. With a cursor, a full page ends the wait too.
    pub async fn read(&self, cursor: Option<Cursor>, wait: &Wait, pattern: Option<Pattern>) -> Result<JobReport> {
        let from = cursor.unwrap_or_default();
        let deadline = Instant::now() + Duration::from_millis(wait.ms);
        if self.state().output.end().iter().zip(from).any(|(&end, from)| from > end) {
            return Err(Error::invalid(
                "That cursor is past the end of this job's output. Use one that this job returned, or \"0\".",
            ));
        }
        let matched = match pattern {
            Some(pattern) => Some(self.find(from, &pattern, deadline).await),
            None => {
                let full = |state: &State| cursor.is_some() && state.output.after(from).iter().sum::<u64>() > BUDGET;
                self.until(deadline, |state| !state.running() || full(state)).await;
                None
            }
        };
        self.report(from, cursor.is_some(), matched)
    }

    /// Types, closes or signals, then reports what the job printed in answer.
    pub async fn control(&self, control: ControlJob) -> Result<JobReport> {
        let signal = control.signal.as_deref().map(processes::parse_signal).transpose()?;
        let from = self.state().output.end();
        let input = control.input.unwrap_or_default();
        // Input that is closed already is no reason to withhold a signal.
        let only_signals = signal.is_some() && input.is_empty() && (!control.eof || self.state().input.is_none());
        if !only_signals {
            self.state().send(input, control.eof)?;
        }
        match signal {
            Some(signal) => {
                if self.signal(control.reason, signal) {
                    self.gone_within(GRACE).await;
                }
            }
            None => self.wait_for_answer(from).await,
        }
        self.look_for_processes();
        self.report(from, false, None)
    }

    /// An answer has begun when there is output after `seen`, and is over when that pauses.
    async fn wait_for_answer(&self, mut seen: Cursor) {
        let deadline = Instant::now() + GRACE;
        let mut quiet_at = deadline;
        while self.until(quiet_at, |state| !state.output.open || state.output.end() != seen).await {
            if !self.state().output.open || Instant::now() >= deadline {
                break;
            }
            seen = self.state().output.end();
            quiet_at = deadline.min(Instant::now() + PAUSE);
        }
    }

    pub fn look_for_processes(&self) {
        let left = !processes::of(self.id).is_empty();
        self.state().left_processes = left;
    }

    /// Says whether the job had any process.
    pub fn signal(&self, reason: Reason, signal: Signal) -> bool {
        let mut state = self.state();
        state.stopping = Some((reason, signal));
        // A shell that has changed its own limits has lost the mark, but still leads its process group.
        let unmarked = state.shell.filter(|shell| !processes::of(self.id).contains(&shell.as_raw()));
        let reached_group = unmarked.is_some_and(|shell| killpg(shell, signal).is_ok());
        let steps = state.asked_to_end.as_ref().filter(|_| ENDING_SIGNALS.contains(&signal));
        let reached_steps = steps.is_some_and(|steps| steps.send(Some(signal)).is_ok());
        processes::signal(self.id, signal) || reached_group || reached_steps
    }

    async fn gone_within(&self, limit: Duration) -> bool {
        let gone = async {
            while self.state().running() || !processes::of(self.id).is_empty() {
                sleep(Duration::from_millis(20)).await;
            }
        };
        timeout(limit, gone).await.is_ok()
    }

    /// Says whether the condition came true before the deadline.
    async fn until(&self, deadline: Instant, condition: impl Fn(&State) -> bool) -> bool {
        let mut changes = self.changed.subscribe();
        while !condition(&self.state()) {
            if Instant::now() >= deadline || timeout_at(deadline, changes.changed()).await.is_err() {
                return false;
            }
        }
        true
    }

    async fn find(&self, mut from: Cursor, pattern: &Pattern, deadline: Instant) -> bool {
        loop {
            let (found, seen, over) = {
                let state = self.state();
                // What the shell left in the background may yet print it.
                let over = !state.running() && !state.output.open;
                (state.output.find(&mut from, |text| pattern.is_in(text)), state.output.end(), over)
            };
            let news = |state: &State| state.output.end() != seen || (!state.running() && !state.output.open);
            match found {
                Some(true) => return true,
                _ if Instant::now() > deadline + GRACE => return false,
                None => tokio::task::yield_now().await,
                Some(false) if over || Instant::now() >= deadline || !self.until(deadline, news).await => return false,
                Some(false) => {}
            }
        }
    }

    fn report(&self, from: Cursor, paged: bool, matched: Option<bool>) -> Result<JobReport> {
        let state = self.state();
        let excerpt = state
            .output
            .excerpt(from, paged)
            .map_err(|error| Error::internal(format!("This job's stored output cannot be read: {error}")))?;
        let [stdout, stderr] = excerpt.text;
        let left = if state.left_processes && !state.running() { processes::of(self.id) } else { Vec::new() };
        let lost = state.record.ending.reason == Some(Reason::WorkerLost);
        Ok(JobReport {
            ending: state.record.ending.clone(),
            started_ms: state.record.started_ms,
            elapsed_ms: if lost { 0 } else { state.record.ended_ms.unwrap_or_else(now_ms) - state.record.started_ms },
            stdout,
            stderr,
            cursor: excerpt.cursor,
            remaining: excerpt.remaining,
            omitted: excerpt.omitted,
            matched,
            background: processes::describe(&left),
            has_lost_packets: state.record.has_lost_packets,
            has_used_network: if state.running() {
                state.counters.has_used_network()
            } else {
                state.record.has_used_network
            },
            outcome: state.record.outcome.clone(),
        })
    }
}

impl State {
    pub fn running(&self) -> bool {
        self.record.ending.status == Status::Running
    }

    pub fn stored(&self) -> u64 {
        self.output.logs.iter().map(Log::stored).sum()
    }

    pub fn stop_reason(&self) -> Option<Reason> {
        self.stopping.map(|(reason, _)| reason)
    }

    fn send(&mut self, input: String, eof: bool) -> Result<()> {
        const CLOSED: &str = "This job takes no input: it has ended, or its stdin is closed. \
                              To type into a command, start it with tty=true, or with stdin=\"\" for a pipe.";
        let mut bytes = input.into_bytes();
        if eof && self.output.tty {
            // Ctrl-D ends a terminal's input only at the start of a line. Elsewhere it sends the line.
            let mid_line = bytes.last().is_some_and(|&last| last != b'\n');
            bytes.extend(std::iter::repeat_n(4, 1 + usize::from(mid_line)));
        }
        self.input.as_ref().ok_or_else(|| Error::invalid(CLOSED))?.try_send(bytes).map_err(|error| match error {
            mpsc::error::TrySendError::Full(_) => {
                Error::limit("This job has not read its earlier input yet. Nothing was sent.")
            }
            mpsc::error::TrySendError::Closed(_) => Error::invalid(CLOSED),
        })?;
        if eof && !self.output.tty {
            self.input = None;
        }
        Ok(())
    }
}

/// Found where it stands as plain text, or where it matches as a regular expression: models write both.
pub struct Pattern(String, Option<regex::Regex>);

impl Pattern {
    pub fn of(wait: &Wait) -> Option<Self> {
        let text = wait.pattern.clone().filter(|text| !text.is_empty())?;
        let regex = regex::RegexBuilder::new(&text).multi_line(true).crlf(true).size_limit(1 << 20).build();
        Some(Self(text, regex.ok()))
    }

    fn is_in(&self, text: &str) -> bool {
        !text.is_empty() && (text.contains(&self.0) || self.1.as_ref().is_some_and(|regex| regex.is_match(text)))
    }
}

//! A job that the worker carries out itself, in steps, some of which may be programs.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::process::Command;
use tokio::sync::watch;

use super::job::Job;
use super::record::Record;
use super::spawn::{Event, Shell, cannot_start, with_pipes};
use super::table::{DRAIN, Jobs};
use crate::protocol::code::Outcome;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::JobId;
use crate::protocol::worker::Reason;
use crate::worker::counters::Counters;
use crate::worker::processes;

/// Bytes that are kept of the end of a step's output.
const MAX_STEP_OUTPUT: usize = 4000;

/// If it is dropped before it has ended, it ends as a failure.
pub struct Task {
    jobs: Arc<Jobs>,
    job: Arc<Job>,
    /// The latest signal that has asked it to end.
    pub signals: watch::Receiver<Option<Signal>>,
}

impl Task {
    /// `None` if there is a job with this id already.
    pub fn begin(jobs: &Arc<Jobs>, id: JobId, label: &str) -> Result<Option<Self>> {
        if jobs.find(id).is_some() { Ok(None) } else { Self::with_id(jobs, id, label).map(Some) }
    }

    pub fn new(jobs: &Arc<Jobs>, label: &str) -> Result<Self> {
        Self::with_id(jobs, JobId::random(), label)
    }

    fn with_id(jobs: &Arc<Jobs>, id: JobId, label: &str) -> Result<Self> {
        let job = jobs.admit(id, Record::new(label, false, false))?;
        let (sender, signals) = watch::channel(None);
        job.state().asked_to_end = Some(sender);
        job.state().counters = Counters::before_start().completed();
        jobs.insert(job.clone());
        Ok(Self { jobs: jobs.clone(), job, signals })
    }

    pub fn id(&self) -> JobId {
        self.job.id
    }

    /// Whether no other job runs, or has left a process.
    pub fn is_alone(&self) -> bool {
        self.jobs.running() == 1 && self.jobs.with_processes().len() == 1
    }

    pub fn update(&self, change: impl FnOnce(&mut Outcome)) {
        change(self.job.state().record.outcome.get_or_insert_default());
    }

    pub fn note(&self, text: impl Into<String>) {
        self.update(|outcome| outcome.notes.push(text.into()));
    }

    /// Stores an event of a program's as the job's own.
    pub fn take(&self, event: Event) {
        self.jobs.take(&self.job, event);
    }

    pub fn print(&self, stderr: bool, text: &str) {
        self.take(Event::Output { stderr, bytes: text.to_owned().into() });
    }

    /// Sets its timeout, from now on.
    pub fn limit(&self, time: Duration) {
        tokio::spawn(self.job.clone().enforce(time));
    }

    /// Fails if a signal has asked the job to end.
    pub fn check_not_ended(&self) -> Result<()> {
        if self.signals.borrow().is_some() {
            return Err(self.ended_early());
        }
        Ok(())
    }

    /// Drops `work` if a signal asks the job to end.
    pub async fn unless_ended<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let mut signals = self.signals.clone();
        tokio::select! {
            biased;
            _ = signals.wait_for(Option::is_some) => {}
            done = work => return Ok(done),
        }
        Err(self.ended_early())
    }

    /// Starts a program as the job's own. [`Self::follow`] or [`Self::drain`] must see it end.
    pub fn spawn(&self, mut command: Command) -> Result<Shell> {
        self.check_not_ended()?;
        let name = command.stdin(Stdio::null()).as_std().get_program().to_string_lossy().into_owned();
        let started = processes::marked(self.id(), || with_pipes(command));
        let (program, _) = started.map_err(|error| cannot_start(&name, &error))?;
        self.jobs.adopt(&self.job, &program);
        Ok(program)
    }

    /// Runs a program, and returns the end of its output. If it exits with an error, that is the message, and the kind is
    /// `Invalid`.
    pub async fn step(&self, command: Command) -> Result<String> {
        let mut program = self.spawn(command)?;
        let mut output = Vec::new();
        let keep = |event| {
            if let Event::Output { bytes, .. } = event {
                output.extend(bytes);
                output.drain(..output.len().saturating_sub(MAX_STEP_OUTPUT));
            }
        };
        let status = self.jobs.until_exit(&self.job, &mut program, keep).await;
        let output = String::from_utf8_lossy(&output).into_owned();
        self.check_not_ended()?;
        match status.and_then(|status| status.code()) {
            Some(0) => Ok(output),
            Some(_) => Err(Error::invalid(output)),
            None if self.job.state().counters.has_killed_for_memory() => {
                Err(Error::unavailable(format!("The installing program was killed for lack of memory.\n{output}")))
            }
            None => Err(Error::unavailable(format!("The installing program was killed. Try again.\n{output}"))),
        }
    }

    /// Stores a program's output as the job's, until it ends.
    pub async fn follow(&self, program: &mut Shell) -> Option<ExitStatus> {
        self.jobs.until_exit(&self.job, program, |event| self.take(event)).await
    }

    /// Hands `take` the rest of the output of a program that the caller has seen end.
    pub async fn drain(&self, program: &mut Shell, take: impl FnMut(Event)) {
        self.jobs.release(&self.job);
        program.drain(DRAIN, take).await;
    }

    /// Ends the job as its program has ended. Returns once nothing in the background prints any more.
    pub async fn end_with(&self, program: Shell, status: Option<ExitStatus>) {
        self.jobs.finish_with(&self.job, program, status).await;
    }

    /// Kills the programs of a step that was dropped while they ran.
    pub fn kill_programs(&self) {
        processes::signal(self.id(), Signal::SIGKILL);
        self.jobs.release(&self.job);
    }

    pub fn end(&self, status: Option<ExitStatus>) {
        if self.job.state().running() {
            self.job.close_output();
            self.jobs.finish(&self.job, status);
        }
    }

    /// Ends the job with this error, or as killed if it was asked to end.
    pub fn fail(&self, error: Error) {
        let signal = *self.signals.borrow();
        if signal.is_none() {
            self.print(true, &format!("{}\n", error.message.trim_end()));
            self.update(|outcome| outcome.failure = Some(error));
        }
        self.end(signal.map_or(exited(1), killed));
    }

    fn ended_early(&self) -> Error {
        Error::unavailable(match self.job.state().stop_reason() {
            Some(Reason::Timeout) => "That took too long, and was stopped.",
            Some(Reason::Owner) => "That was stopped by the owner.",
            _ => "That was stopped.",
        })
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if self.job.state().running() {
            self.kill_programs();
            self.fail(Error::internal("The worker broke this job off."));
        }
    }
}

pub fn exited(code: u8) -> Option<ExitStatus> {
    Some(ExitStatus::from_raw(i32::from(code) << 8))
}

pub fn killed(signal: Signal) -> Option<ExitStatus> {
    Some(ExitStatus::from_raw(signal as i32))
}

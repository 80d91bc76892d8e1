//! The table of a workspace's jobs: starts them, collects their output, and keeps it all bounded.

use std::collections::{HashSet, VecDeque};
use std::path::Path;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::job::{Job, Pattern};
use super::record::Record;
use super::spawn::{Event, Shell, spawn};
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::names::JobId;
use crate::protocol::worker::{
    Activity, ControlJob, Ending, JobReport, JobSummary, PeekJob, Peeked, RESENT, ReadJob, Reason, Run, TERMINATE_TIME,
    Wait,
};
use crate::worker::counters::Counters;
use crate::worker::processes;

const MAX_RUNNING: usize = 256;
/// Jobs are removed a hundred at a time, so that one look at the processes serves them all.
const MIN_KEPT: usize = 1000;
const MAX_KEPT: usize = 1100;
const MAX_STORED: u64 = 1 << 30;
/// After the shell ends, how long to collect output if something else still holds the pipes.
pub(super) const DRAIN: Duration = Duration::from_millis(50);

/// How long killed jobs get to end.
const STOP_TIME: Duration = Duration::from_secs(1);

pub struct Jobs {
    root: Arc<Path>,
    /// Oldest first.
    table: Mutex<VecDeque<Arc<Job>>>,
    /// Shells whose exit status tokio has yet to collect.
    shells: Mutex<HashSet<i32>>,
    shell_collected: Notify,
    running: AtomicUsize,
    stored: AtomicU64,
    /// Bytes of output since the worker started.
    printed: AtomicU64,
    stopping: AtomicBool,
    stop_count: AtomicU64,
    started: Instant,
}

impl Jobs {
    /// Takes over what an earlier worker left, and ends the processes that lost their worker.
    pub fn load(root: Arc<Path>, lost_for: Option<Reason>) -> Self {
        let names = std::fs::read_dir(".").into_iter().flatten().flatten().map(|entry| entry.file_name());
        let mut table: Vec<Job> = names
            .filter_map(|name| Job::load(JobId::parse(name.to_str()?.strip_suffix(".json")?)?, lost_for))
            .collect();
        table.sort_by_key(|job| job.state().record.started_ms);
        let stored = AtomicU64::new(table.iter().map(|job| job.state().stored()).sum());
        let table = Mutex::new(table.into_iter().map(Arc::new).collect());
        let jobs = Self {
            root,
            table,
            shells: Mutex::default(),
            shell_collected: Notify::new(),
            running: AtomicUsize::new(0),
            stored,
            printed: AtomicU64::new(0),
            stopping: AtomicBool::new(false),
            stop_count: AtomicU64::new(0),
            started: Instant::now(),
        };
        jobs.kill_all();
        jobs
    }

    pub async fn run(self: &Arc<Self>, run: Run) -> Result<JobReport> {
        let wait = run.wait.clone();
        let job = match self.find(run.job) {
            Some(job) => job,
            None => self.clone().start(run)?,
        };
        job.read(None, &wait, Pattern::of(&wait)).await
    }

    pub async fn read(&self, read: ReadJob) -> Result<JobReport> {
        let job = self.get(read.job)?;
        job.look_for_processes();
        job.read(read.cursor, &read.wait, Pattern::of(&read.wait)).await
    }

    /// Waits for a job that has just begun.
    pub async fn wait(&self, id: JobId, ms: u64) -> Result<JobReport> {
        self.get(id)?.read(None, &Wait { ms, pattern: None }, None).await
    }

    pub async fn control(&self, control: ControlJob) -> Result<JobReport> {
        self.get(control.job)?.control(control).await
    }

    pub async fn latest_output(&self) -> Result<String> {
        let latest = self.table.lock().iter().rfind(|job| !job.state().record.unlisted).cloned();
        let Some(job) = latest else { return Ok(String::new()) };
        let report = job.read(None, &Wait::default(), None).await?;
        Ok(report.stdout + &report.stderr)
    }

    /// Every job that has a process, and the latest that have none.
    pub fn list(&self, max_finished: usize) -> Vec<JobSummary> {
        let alive = processes::by_job();
        let mut finished = 0;
        let table = self.table.lock();
        let summaries = table.iter().rev().filter(|job| !job.state().record.unlisted).filter_map(|job| {
            let state = job.state();
            let pids = if state.running() { None } else { alive.get(&job.id) };
            let is_finished = !state.running() && pids.is_none();
            finished += usize::from(is_finished);
            (!is_finished || finished <= max_finished).then(|| JobSummary {
                job: job.id,
                command: state.record.command.clone(),
                started_ms: state.record.started_ms,
                ending: state.record.ending.clone(),
                background: pids.map(|pids| processes::describe(pids)).unwrap_or_default(),
                first_cell: state.record.outcome.as_ref().and_then(|outcome| outcome.first_cell),
            })
        });
        summaries.collect()
    }

    pub async fn peek(&self, PeekJob { job, cursor }: PeekJob) -> Result<Peeked> {
        let command = self.get(job)?.state().record.command.clone();
        Ok(Peeked { command, report: self.read(ReadJob { job, cursor, wait: Wait::default() }).await? })
    }

    pub fn ending(&self, id: JobId) -> Option<Ending> {
        self.find(id).map(|job| job.state().record.ending.clone())
    }

    pub fn is_running(&self, id: JobId) -> bool {
        self.find(id).is_some_and(|job| {
            let state = job.state();
            state.shell.is_some() || state.asked_to_end.is_some()
        })
    }

    pub fn running(&self) -> usize {
        self.running.load(Relaxed)
    }

    pub fn activity(&self) -> Activity {
        Activity { output_bytes: self.printed.load(Relaxed), cpu_ms: processes::cpu_ms() }
    }

    /// Kills every job's processes, and records no reason: their worker is going, or has gone.
    pub fn kill_all(&self) {
        for job in self.with_processes() {
            processes::signal(job.id, Signal::SIGKILL);
        }
    }

    /// How often all jobs have been stopped.
    pub fn stop_count(&self) -> u64 {
        self.stop_count.load(Relaxed)
    }

    /// Sends TERM to every job, and waits for the processes that heed it.
    pub async fn terminate_all(&self, reason: Reason) {
        self.stopping.store(true, Relaxed);
        for job in self.with_processes() {
            job.signal(reason, Signal::SIGTERM);
        }
        let deadline = Instant::now() + TERMINATE_TIME;
        while processes::any_heeds(Signal::SIGTERM) && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Kills every job, and returns once their records say why.
    pub async fn stop_all(&self, reason: Reason, is_final: bool) {
        self.stopping.fetch_or(is_final, Relaxed);
        self.stop_count.fetch_add(1, Relaxed);
        let jobs = self.with_processes();
        for job in &jobs {
            job.signal(reason, Signal::SIGKILL);
        }
        let deadline = Instant::now() + STOP_TIME;
        let is_open = |job: &Arc<Job>| job.state().running() || job.state().output.open;
        // Polled, so that the calls which wait for these jobs are answered first.
        while jobs.iter().any(is_open) && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Collects the exit status of orphans, and leaves that of the shells to tokio.
    pub async fn reap_orphans(self: Arc<Self>) -> std::io::Result<()> {
        let mut deaths = signal(SignalKind::child())?;
        loop {
            let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
            while let Some(pid) = waitid(Id::All, peek).ok().and_then(|status| status.pid())
                && !self.shells.lock().contains(&pid.as_raw())
            {
                // The orphan has just been seen to be dead, and nobody asks how it ended.
                let _ = waitpid(pid, Some(WaitPidFlag::WNOHANG));
            }
            tokio::select! {
                _ = deaths.recv() => {}
                () = self.shell_collected.notified() => {}
            }
        }
    }

    pub(super) fn with_processes(&self) -> Vec<Arc<Job>> {
        let table = self.table.lock();
        let alive = if table.is_empty() { Default::default() } else { processes::by_job() };
        table.iter().filter(|job| job.state().running() || alive.contains_key(&job.id)).cloned().collect()
    }

    pub(super) fn find(&self, id: JobId) -> Option<Arc<Job>> {
        self.table.lock().iter().rev().find(|job| job.id == id).cloned()
    }

    fn get(&self, id: JobId) -> Result<Arc<Job>> {
        self.find(id).ok_or_else(|| {
            Error::not_found(format!(
                "There is no job {id}; old ones are removed, and one that ran on a full disk may not be kept."
            ))
            .hint(Hint::ListJobs)
        })
    }

    fn start(self: Arc<Self>, run: Run) -> Result<Arc<Job>> {
        let job =
            self.admit(run.job, Record::new(run.label.as_ref().unwrap_or(&run.command), run.tty, run.unlisted))?;
        let counters = Counters::before_start();
        job.state().counters = counters;
        let (mut shell, input) = spawn(&self.root, &run).inspect_err(|_| job.remove())?;
        if let Some(input) = input {
            let keep_open = run.tty || run.stdin.as_deref() == Some("");
            job.attach_input(input, run.stdin, keep_open);
        }
        if let Some(ms) = run.timeout_ms {
            tokio::spawn(job.clone().enforce(Duration::from_millis(ms)));
        }
        self.adopt(&job, &shell);
        self.insert(job.clone());
        let started = job.clone();
        tokio::spawn(async move {
            job.state().counters = counters.completed();
            let status = self.until_exit(&job, &mut shell, |event| self.take(&job, event)).await;
            self.finish_with(&job, shell, status).await;
        });
        Ok(started)
    }

    /// Makes a job's record, if another job may start.
    pub(super) fn admit(&self, id: JobId, record: Record) -> Result<Arc<Job>> {
        if self.stopping.load(Relaxed) {
            return Err(Error::unavailable("The workspace is being stopped, so the command did not run."));
        }
        if self.running() >= MAX_RUNNING {
            return Err(
                Error::limit(format!("{MAX_RUNNING} jobs are running, which is the limit.")).hint(Hint::StopJob)
            );
        }
        // With no room for records, a job that the last worker started cannot be told from a new one.
        let job = Arc::new(Job::create(id, record));
        if !job.save() && self.started.elapsed() < RESENT {
            job.remove();
            return Err(Error::limit(
                "The disk is full, and the workspace has just restarted, so this command may have run already. \
                 Check whether it has.",
            )
            .hint(Hint::JustStarted));
        }
        Ok(job)
    }

    /// The job counts as running until [`Self::finish`].
    pub(super) fn insert(&self, job: Arc<Job>) {
        self.running.fetch_add(1, Relaxed);
        self.table.lock().push_back(job);
        self.make_room();
    }

    /// Keeps the reaper from a job's shell until [`Self::release`].
    pub(super) fn adopt(&self, job: &Job, shell: &Shell) {
        job.state().shell = Some(Pid::from_raw(shell.pid));
        self.shells.lock().insert(shell.pid);
    }

    pub(super) fn release(&self, job: &Job) {
        if let Some(shell) = job.state().shell.take() {
            self.shells.lock().remove(&shell.as_raw());
            self.shell_collected.notify_one();
        }
    }

    /// Hands `take` all that a shell prints before it ends.
    pub(super) async fn until_exit(
        &self,
        job: &Job,
        shell: &mut Shell,
        mut take: impl FnMut(Event),
    ) -> Option<ExitStatus> {
        let status = loop {
            match shell.next().await {
                Some(Event::Exited(status)) => break status.ok(),
                Some(event) => take(event),
                None => break None,
            }
        };
        self.release(job);
        shell.drain(DRAIN, take).await;
        status
    }

    pub(super) fn finish(&self, job: &Job, status: Option<ExitStatus>) {
        self.running.fetch_sub(1, Relaxed);
        job.end(status);
        job.notify();
        job.save();
    }

    /// Finishes a job whose shell has ended, and then collects what its background prints.
    pub(super) async fn finish_with(&self, job: &Job, mut shell: Shell, status: Option<ExitStatus>) {
        let open = job.state().output.open;
        job.state().left_processes = open || killpg(Pid::from_raw(shell.pid), None).is_ok();
        self.finish(job, status);
        drop(shell.script.take());
        if open {
            while let Some(event) = shell.next().await {
                self.take(job, event);
            }
            job.save();
        }
    }

    pub(super) fn take(&self, job: &Job, event: Event) {
        match event {
            Event::Output { stderr, bytes } => {
                self.printed.fetch_add(bytes.len() as u64, Relaxed);
                let full = self.stored.load(Relaxed) > MAX_STORED && !self.make_room();
                let mut state = job.state();
                let before = state.stored();
                let [out, err] = &mut state.output.logs;
                let log = if stderr { err } else { out };
                let capacity = log.capacity();
                if full {
                    log.stop_growing();
                }
                log.append(&bytes);
                let resized = log.capacity() != capacity;
                self.stored.fetch_add(state.stored() - before, Relaxed);
                drop(state);
                if resized {
                    job.save();
                }
            }
            Event::Closed | Event::Exited(_) => job.close_output(),
        }
        job.notify();
    }

    /// Removes the oldest finished jobs while a limit is passed. Says whether all are now met.
    fn make_room(&self) -> bool {
        let mut table = self.table.lock();
        let over = |count: usize, limit: usize| count > limit || self.stored.load(Relaxed) > MAX_STORED;
        let finished = |job: &Job| !job.state().running() && !job.state().output.open;
        if over(table.len(), MAX_KEPT) && table.iter().any(|job| finished(job)) {
            let alive = processes::by_job();
            let mut count = table.len();
            table.retain(|job| {
                let goes = over(count, MIN_KEPT) && finished(job) && !alive.contains_key(&job.id);
                if goes {
                    job.remove();
                    self.stored.fetch_sub(job.state().stored(), Relaxed);
                    count -= 1;
                }
                !goes
            });
        }
        !over(table.len(), MAX_KEPT)
    }
}

//! The table of a workspace's jobs: starts them, collects their output, and keeps it all bounded.

use std::collections::{HashSet, VecDeque};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::job::{Job, Pattern};
use super::spawn::{Event, Shell, spawn};
use crate::base::sync::lock;
use crate::protocol::error::{Error, Hint, Result};
use crate::protocol::names::JobId;
use crate::protocol::worker::{Activity, ControlJob, JobReport, JobSummary, ReadJob, Reason, Run, Wait};
use crate::worker::processes;

const MAX_RUNNING: usize = 256;
/// Jobs are removed a hundred at a time, so that one look at the processes serves them all.
const MIN_KEPT: usize = 1000;
const MAX_KEPT: usize = 1100;
const MAX_STORED: u64 = 1 << 30;
const MAX_LISTED_FINISHED: usize = 20;
/// After the shell ends, how long to collect output if something else still holds the pipes.
const DRAIN: Duration = Duration::from_millis(50);

/// How long killed jobs get to end.
const STOP_TIME: Duration = Duration::from_secs(1);
/// A request that lost its worker is sent to the new one within this time.
const RESENT: Duration = Duration::from_secs(1);

pub struct Jobs {
    root: Arc<Path>,
    /// Oldest first.
    table: Mutex<VecDeque<Arc<Job>>>,
    /// Shells whose exit status tokio has yet to collect.
    shells: Mutex<HashSet<i32>>,
    shell_collected: Notify,
    stored: AtomicU64,
    /// Bytes of output since the worker started.
    printed: AtomicU64,
    stopping: AtomicBool,
    started: Instant,
}

impl Jobs {
    /// Takes over what an earlier worker left, and ends the processes that lost their worker.
    pub fn load(root: Arc<Path>) -> Self {
        let names = std::fs::read_dir(".").into_iter().flatten().flatten().map(|entry| entry.file_name());
        let mut table: Vec<Job> =
            names.filter_map(|name| Job::load(JobId::parse(name.to_str()?.strip_suffix(".json")?)?)).collect();
        table.sort_by_key(|job| job.state().record.started_ms);
        let stored = AtomicU64::new(table.iter().map(|job| job.state().stored()).sum());
        let table = Mutex::new(table.into_iter().map(Arc::new).collect());
        let jobs = Self {
            root,
            table,
            shells: Mutex::default(),
            shell_collected: Notify::new(),
            stored,
            printed: AtomicU64::new(0),
            stopping: AtomicBool::new(false),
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

    pub async fn control(&self, control: ControlJob) -> Result<JobReport> {
        self.get(control.job)?.control(control).await
    }

    pub async fn latest_output(&self) -> Result<String> {
        let latest = lock(&self.table).iter().rfind(|job| !job.state().record.unlisted).cloned();
        let Some(job) = latest else { return Ok(String::new()) };
        let report = job.read(None, &Wait::default(), None).await?;
        Ok(report.stdout + &report.stderr)
    }

    /// Every job that has a process, and the latest that have none.
    pub fn list(&self) -> Vec<JobSummary> {
        let (alive, mut finished) = (processes::by_job(), 0);
        let table = lock(&self.table);
        let summaries = table.iter().rev().filter(|job| !job.state().record.unlisted).filter_map(|job| {
            let state = job.state();
            let pids = if state.running() { None } else { alive.get(&job.id) };
            let is_finished = !state.running() && pids.is_none();
            finished += usize::from(is_finished);
            (!is_finished || finished <= MAX_LISTED_FINISHED).then(|| JobSummary {
                job: job.id,
                command: state.record.command.clone(),
                started_ms: state.record.started_ms,
                ending: state.record.ending.clone(),
                background: pids.map(|pids| processes::describe(pids)).unwrap_or_default(),
            })
        });
        summaries.collect()
    }

    pub fn is_running(&self, id: JobId) -> bool {
        self.find(id).is_some_and(|job| job.state().shell.is_some())
    }

    pub fn running(&self) -> usize {
        lock(&self.shells).len()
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

    /// Kills every job, and returns once their records say why.
    pub async fn stop_all(&self, reason: Reason, is_final: bool) {
        self.stopping.fetch_or(is_final, Relaxed);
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
                && !lock(&self.shells).contains(&pid.as_raw())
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

    fn with_processes(&self) -> Vec<Arc<Job>> {
        let table = lock(&self.table);
        let alive = if table.is_empty() { Default::default() } else { processes::by_job() };
        table.iter().filter(|job| job.state().running() || alive.contains_key(&job.id)).cloned().collect()
    }

    fn find(&self, id: JobId) -> Option<Arc<Job>> {
        lock(&self.table).iter().rev().find(|job| job.id == id).cloned()
    }

    fn get(&self, id: JobId) -> Result<Arc<Job>> {
        self.find(id).ok_or_else(|| {
            Error::not_found(format!("There is no job {id}; old ones are removed.")).hint(Hint::ListJobs)
        })
    }

    fn start(self: Arc<Self>, run: Run) -> Result<Arc<Job>> {
        if self.stopping.load(Relaxed) {
            return Err(Error::unavailable("The workspace is being stopped, so the command did not run."));
        }
        if lock(&self.shells).len() >= MAX_RUNNING {
            return Err(
                Error::limit(format!("{MAX_RUNNING} jobs are running, which is the limit.")).hint(Hint::StopJob)
            );
        }
        // With no room for records, a job that the last worker started cannot be told from a new one.
        let job = Arc::new(Job::create(&run));
        if !job.save() && self.started.elapsed() < RESENT {
            job.remove();
            return Err(Error::limit(
                "The disk is full, and the workspace has just restarted, so this command may have run already. \
                 Check, then send it again.",
            ));
        }

        let (shell, input) = spawn(&self.root, &run).inspect_err(|_| job.remove())?;
        if let Some(input) = input {
            let keep_open = run.tty || run.stdin.as_deref() == Some("");
            job.attach_input(input, run.stdin, keep_open);
        }
        if let Some(ms) = run.timeout_ms {
            tokio::spawn(job.clone().enforce(Duration::from_millis(ms)));
        }
        job.state().shell = Some(Pid::from_raw(shell.pid));
        lock(&self.shells).insert(shell.pid);
        lock(&self.table).push_back(job.clone());
        self.make_room();
        tokio::spawn(self.follow(job.clone(), shell));
        Ok(job)
    }

    async fn follow(self: Arc<Self>, job: Arc<Job>, mut shell: Shell) {
        // Counted while the shell is still starting.
        let memory_kills = processes::memory_kills();
        let status = loop {
            match shell.next().await {
                Some(Event::Exited(status)) => break status.ok(),
                Some(event) => self.take(&job, event),
                None => break None,
            }
        };
        job.state().shell = None;
        lock(&self.shells).remove(&shell.pid);
        self.shell_collected.notify_one();

        // All that the shell printed is in the pipes by now. Collect it before the end is known.
        let deadline = Instant::now() + DRAIN;
        let mut after_deadline = 0;
        while let Ok(Some(event)) = timeout_at(deadline, tokio::task::unconstrained(shell.next())).await {
            self.take(&job, event);
            // A pipe holds at most 256 chunks. More than that comes from the background.
            after_deadline += usize::from(Instant::now() > deadline);
            if after_deadline > 512 {
                break;
            }
        }
        let open = job.state().output.open;
        job.state().left_processes = open || killpg(Pid::from_raw(shell.pid), None).is_ok();
        job.end(status, memory_kills);
        job.notify();
        job.save();
        drop(shell.script.take());

        if open {
            while let Some(event) = shell.next().await {
                self.take(&job, event);
            }
            job.save();
        }
    }

    fn take(&self, job: &Job, event: Event) {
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
        let mut table = lock(&self.table);
        let over = |count: usize, limit: usize| count > limit || self.stored.load(Relaxed) > MAX_STORED;
        let finished = |job: &Job| !job.state().running() && !job.state().output.open;
        if over(table.len(), MAX_KEPT) && table.iter().any(|job| finished(job)) {
            let (alive, mut count) = (processes::by_job(), table.len());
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

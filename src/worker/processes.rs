//! Finds and signals every process of a job.
//!
//! Process groups, sessions and environment variables are all lost when a program daemonizes. So
//! a job's id is put in the soft `RLIMIT_LOCKS`, which Linux has not enforced since 2.4, which
//! survives `fork`, `exec` and `setsid`, and which `/proc` shows. This is bookkeeping, not a
//! boundary: a process that clears the mark on purpose is still inside the workspace.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::common::one_line;
use crate::wire::work::{JobId, Process};

const MAX_LISTED: usize = 20;

/// Runs `spawn` so that its child carries the job's mark from its first instruction.
pub fn marked<T>(job: JobId, spawn: impl FnOnce() -> T) -> T {
    let usual = getrlimit(Resource::Locks);
    let _ = setrlimit(Resource::Locks, Rlimit { current: Some(job.0), ..usual });
    let child = spawn();
    let _ = setrlimit(Resource::Locks, usual);
    child
}

/// The living processes of every job.
pub fn by_job() -> HashMap<JobId, Vec<i32>> {
    let mut jobs: HashMap<JobId, Vec<i32>> = HashMap::new();
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        if let Some(job) = mark_of(pid).filter(|_| is_alive(pid)) {
            jobs.entry(job).or_default().push(pid);
        }
    }
    jobs
}

pub fn of(job: JobId) -> Vec<i32> {
    by_job().remove(&job).unwrap_or_default()
}

pub fn describe(pids: &[i32]) -> Vec<Process> {
    let describe = |&pid| {
        let command = String::from_utf8_lossy(&proc_file(pid, "cmdline")).replace('\0', " ");
        Process { pid, command: one_line(command.trim_end(), 120) }
    };
    pids.iter().take(MAX_LISTED).map(describe).collect()
}

/// Signals each of the job's processes once, and says whether there was any.
pub fn signal(job: JobId, signal: Signal) -> bool {
    let send = |signal| {
        let pids = of(job);
        pids.iter().filter(|&&pid| kill(Pid::from_raw(pid), signal).is_ok()).count()
    };
    if !matches!(signal, Signal::SIGKILL | Signal::SIGTERM) {
        return send(signal) > 0;
    }
    // Stopped first, a process cannot fork a child that the signal would miss.
    let mut stopped = 0;
    for _ in 0..20 {
        if std::mem::replace(&mut stopped, send(Signal::SIGSTOP)) == stopped {
            break;
        }
    }
    send(signal);
    send(Signal::SIGCONT);
    stopped > 0
}

pub fn parse_signal(name: &str) -> Result<Signal, String> {
    let name = name.trim().trim_start_matches('-').to_uppercase();
    let by_number = name.parse::<i32>().ok().and_then(|number| Signal::try_from(number).ok());
    by_number.or_else(|| format!("SIG{}", name.trim_start_matches("SIG")).parse().ok()).ok_or_else(|| {
        format!(
            "`{}` is not a signal. Use TERM, KILL, INT, HUP, STOP, CONT or another of `kill -l`.",
            one_line(&name, 40)
        )
    })
}

/// How many processes the kernel has killed for lack of memory since it booted.
pub fn memory_kills() -> u64 {
    static COUNTERS: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/vmstat").ok());
    // Every job asks, so the file stays open. One read gives a page at most, and the file can be longer.
    let mut text = [0; 16 << 10];
    let mut length = 0;
    while let Some(counters) = COUNTERS.as_ref()
        && let Ok(count @ 1..) = counters.read_at(text.split_at_mut(length).1, length as u64)
    {
        length += count;
    }
    let text = str::from_utf8(text.split_at(length).0).unwrap_or_default();
    text.split_once("\noom_kill ").and_then(|(_, rest)| rest.lines().next()?.parse().ok()).unwrap_or(0)
}

fn proc_file(pid: i32, name: &str) -> Vec<u8> {
    std::fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default()
}

fn mark_of(pid: i32) -> Option<JobId> {
    let limits = String::from_utf8(proc_file(pid, "limits")).ok()?;
    let soft = limits.split_once("Max file locks")?.1.split_whitespace().next()?;
    soft.parse().ok().map(JobId)
}

fn is_alive(pid: i32) -> bool {
    let stat = proc_file(pid, "stat");
    let state = stat.rsplit(|&byte| byte == b')').next().and_then(|rest| rest.get(1));
    state.is_some_and(|state| !b"ZX".contains(state))
}

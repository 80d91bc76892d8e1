//! Finds and signals every process of a job.
//!
//! Process groups, sessions and environment variables are all lost when a program daemonizes. So
//! a job's id is put in the soft `RLIMIT_LOCKS`, which Linux has not enforced since 2.4, which
//! survives `fork`, `exec` and `setsid`, and which `/proc` shows. Where that has a hard limit,
//! `RLIMIT_RSS` serves in the same way. This is bookkeeping, not a
//! boundary: a process that clears the mark on purpose is still inside the workspace.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::oom_score;
use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::JobId;
use crate::protocol::worker::Process;

const MAX_LISTED: usize = 20;

/// The limit that holds the mark, and its line in `/proc/PID/limits`. The hard limit must leave room for every id.
static MARK: LazyLock<Option<(Resource, &str)>> = LazyLock::new(|| {
    let unenforced = [(Resource::Locks, "Max file locks"), (Resource::Rss, "Max resident set")];
    unenforced.into_iter().find(|(limit, _)| getrlimit(*limit).maximum.is_none_or(|maximum| maximum > JobId::MAX))
});

/// Fails if jobs cannot be marked, and so could be neither timed out nor stopped.
pub fn check_marking() -> io::Result<Resource> {
    let reason = "jobs cannot be tracked, since both RLIMIT_LOCKS and RLIMIT_RSS have a hard limit. \
                  Lift one of them, as with LimitLOCKS=infinity or `ulimit -Hx unlimited`";
    MARK.map(|(limit, _)| limit).ok_or_else(|| io::Error::other(reason))
}

/// Runs `spawn` so that its child carries the job's mark, and a job's OOM score, from its first instruction.
pub fn marked<T>(job: JobId, spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let limit = check_marking()?;
    let usual = getrlimit(limit);
    setrlimit(limit, Rlimit { current: Some(job.0), ..usual })?;
    let child = oom_score::raised(spawn);
    setrlimit(limit, usual)?;
    child
}

/// The CPU time of all other processes in sight, with that of the children which they or the worker have reaped.
pub fn cpu_ms() -> u64 {
    let worker = std::process::id() as i32;
    let ticks = |pid: i32| {
        let stat = stat_fields(pid);
        // utime, stime, cutime and cstime.
        let times = stat.split(' ').skip(11).take(4).skip(if pid == worker { 2 } else { 0 });
        times.filter_map(|ticks| ticks.parse::<u64>().ok()).sum::<u64>()
    };
    all().map(ticks).sum::<u64>() * 1000 / rustix::param::clock_ticks_per_second()
}

fn all() -> impl Iterator<Item = i32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The living processes of every job.
pub fn by_job() -> HashMap<JobId, Vec<i32>> {
    let mut jobs: HashMap<JobId, Vec<i32>> = HashMap::new();
    for pid in all() {
        if let Some(job) = mark_of(pid)
            && is_alive(pid)
        {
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
        let before = stopped;
        stopped = send(Signal::SIGSTOP);
        if stopped == before {
            break;
        }
    }
    send(signal);
    send(Signal::SIGCONT);
    stopped > 0
}

pub fn parse_signal(name: &str) -> Result<Signal> {
    let name = name.trim().trim_start_matches('-').to_uppercase();
    let by_number = name.parse::<i32>().ok().and_then(|number| Signal::try_from(number).ok());
    by_number.or_else(|| format!("SIG{}", name.trim_start_matches("SIG")).parse().ok()).ok_or_else(|| {
        Error::invalid(format!(
            "`{}` is not a signal. Use TERM, KILL, INT, HUP, STOP, CONT or another of `kill -l`.",
            one_line(&name, 40)
        ))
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
    let soft = limits.split_once((*MARK)?.1)?.1.split_whitespace().next()?;
    soft.parse().ok().map(JobId)
}

fn is_alive(pid: i32) -> bool {
    stat_fields(pid).starts_with(|state| !matches!(state, 'Z' | 'X'))
}

/// What follows the process's name in its `stat`, which can hold any character.
fn stat_fields(pid: i32) -> String {
    let stat = proc_file(pid, "stat");
    String::from_utf8_lossy(&stat).rsplit_once(") ").map(|(_, fields)| fields.to_owned()).unwrap_or_default()
}

//! Finds and signals every process of a job, by its mark: the job's id.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs_core::process::Stat;
use rustix::process::{Rlimit, getpid, getrlimit, prlimit};

use super::oom_score;
use crate::base::process::{all, is_alive, mark_limit, mark_of, proc_file, stat};
use crate::base::text::one_line;
use crate::protocol::error::{Error, Result};
use crate::protocol::names::JobId;
use crate::protocol::worker::Process;

const MAX_LISTED: usize = 20;

/// Runs `spawn` so that its child carries the job's mark, and a job's OOM score, from its first instruction.
pub fn marked<T>(job: JobId, spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let limit = mark_limit()?;
    let usual = getrlimit(limit);
    prlimit(Some(getpid()), limit, Rlimit { current: Some(job.0), ..usual })?;
    let child = oom_score::raised(spawn);
    prlimit(Some(getpid()), limit, usual)?;
    child
}

/// The CPU time of all other processes in sight, with that of the children which they or the worker have reaped.
pub fn cpu_ms() -> u64 {
    let worker = std::process::id() as i32;
    let ticks = |stat: Stat| {
        let own = if stat.pid == worker { 0 } else { stat.utime + stat.stime };
        own + (stat.cutime + stat.cstime) as u64
    };
    all().filter_map(stat).map(ticks).sum::<u64>() * 1000 / rustix::param::clock_ticks_per_second()
}

/// The size of the files on disk that have been deleted, and that a process in sight has open.
pub fn deleted_bytes() -> u64 {
    let descriptors =
        all().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten());
    let deleted = descriptors.filter_map(|descriptor| {
        let file = std::fs::metadata(descriptor.path()).ok().filter(|file| file.is_file() && file.nlink() == 0)?;
        let is_in_memory = rustix::fs::statfs(descriptor.path()).ok()?.f_type == libc::TMPFS_MAGIC;
        (!is_in_memory).then(|| ((file.dev(), file.ino()), file.blocks() * 512))
    });
    deleted.collect::<HashMap<_, _>>().values().sum()
}

/// Whether there is no living process in sight but the worker.
pub fn is_alone() -> bool {
    !all().any(|pid| pid != std::process::id() as i32 && is_alive(pid))
}

/// Whether a job has a process that does not ignore the signal.
pub fn any_heeds(signal: Signal) -> bool {
    by_job().into_values().flatten().filter_map(stat).any(|stat| stat.sigignore & 1 << (signal as i32 - 1) == 0)
}

/// How many processes and threads the jobs have.
pub fn task_count() -> u64 {
    by_job().into_values().flatten().filter_map(stat).map(|stat| stat.num_threads as u64).sum()
}

/// The living processes of every job.
pub fn by_job() -> HashMap<JobId, Vec<i32>> {
    let mut jobs: HashMap<JobId, Vec<i32>> = HashMap::new();
    for pid in all() {
        if let Some(job) = mark_of(pid)
            && is_alive(pid)
        {
            jobs.entry(JobId(job)).or_default().push(pid);
        }
    }
    jobs
}

pub fn of(job: JobId) -> Vec<i32> {
    by_job().remove(&job).unwrap_or_default()
}

/// Leaves out those that are on their way out, as the helper of a program that has just failed often is.
pub fn describe(pids: &[i32]) -> Vec<Process> {
    let describe = |&pid| {
        let command = String::from_utf8_lossy(&proc_file(pid, "cmdline")).replace('\0', " ");
        Process { pid, command: one_line(command.trim_end(), 120) }
    };
    pids.iter().filter(|&&pid| !is_exiting(pid)).take(MAX_LISTED).map(describe).collect()
}

/// Whether a process has lost its command line already, or has gone.
fn is_exiting(pid: i32) -> bool {
    stat(pid).is_none_or(|stat| stat.flags & libc::PF_EXITING as u32 != 0)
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

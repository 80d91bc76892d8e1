//! Reads `/proc`, and marks processes so that all their descendants can be found.
//!
//! Process groups, sessions and environment variables are all lost when a program daemonizes. So
//! the mark is a number in the soft `RLIMIT_LOCKS`, which Linux has not enforced since 2.4, which
//! survives `fork`, `exec` and `setsid`, and which `/proc` shows. Where that has a hard limit,
//! `RLIMIT_RSS` serves in the same way. This is bookkeeping, not a boundary: a process can clear its mark on purpose.

use std::io;
use std::sync::LazyLock;

use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::process::{Resource, getrlimit, setrlimit};

pub const MAX_MARK: u64 = (1 << 48) - 1;

/// The limit that holds the mark, and its line in `/proc/PID/limits`. The hard limit must leave room for every mark.
static MARK: LazyLock<Option<(Resource, &str)>> = LazyLock::new(|| {
    let unenforced = [(Resource::Locks, "Max file locks"), (Resource::Rss, "Max resident set")];
    unenforced.into_iter().find(|&(resource, _)| {
        let limit = getrlimit(resource);
        // gVisor shows the first, and refuses to set it.
        limit.maximum.is_none_or(|maximum| maximum > MAX_MARK) && setrlimit(resource, limit).is_ok()
    })
});

/// Fails if jobs cannot be marked, and so could be neither timed out nor stopped.
pub fn mark_limit() -> io::Result<Resource> {
    let reason = "jobs cannot be tracked, since both RLIMIT_LOCKS and RLIMIT_RSS have a hard limit. \
                  Lift one of them, as with LimitLOCKS=infinity or `ulimit -Hx unlimited`";
    MARK.map(|(limit, _)| limit).ok_or_else(|| io::Error::other(reason))
}

pub fn mark_of(pid: i32) -> Option<u64> {
    let limits = String::from_utf8(proc_file(pid, "limits")).ok()?;
    limits.split_once((*MARK)?.1)?.1.split_whitespace().next()?.parse().ok()
}

/// The id of every process in sight.
pub fn all() -> impl Iterator<Item = i32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn is_alive(pid: i32) -> bool {
    stat(pid).is_some_and(|stat| !matches!(stat.state, 'Z' | 'X'))
}

/// `None` once the process has gone.
pub fn stat(pid: i32) -> Option<Stat> {
    Stat::from_read(proc_file(pid, "stat").as_slice()).ok()
}

/// Empty once the process has gone.
pub fn proc_file(pid: i32, name: &str) -> Vec<u8> {
    std::fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default()
}

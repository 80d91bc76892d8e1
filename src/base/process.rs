//! Reads `/proc`, and marks processes so that all their descendants can be found.
//!
//! Process groups, sessions and environment variables are all lost when a program daemonizes. So
//! the mark is a number in the soft `RLIMIT_LOCKS`, which Linux has not enforced since 2.4, which
//! survives `fork`, `exec` and `setsid`, and which `/proc` shows. Where that has a hard limit,
//! `RLIMIT_RSS` serves in the same way. This is bookkeeping, not a boundary: a process can clear its mark on purpose.

use std::io;
use std::sync::LazyLock;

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
    stat_fields(pid).starts_with(|state| !matches!(state, 'Z' | 'X'))
}

/// What follows the process's name in its `stat`, which can hold any character.
pub fn stat_fields(pid: i32) -> String {
    let stat = proc_file(pid, "stat");
    String::from_utf8_lossy(&stat).rsplit_once(") ").map(|(_, fields)| fields.to_owned()).unwrap_or_default()
}

/// Empty once the process has gone.
pub fn proc_file(pid: i32, name: &str) -> Vec<u8> {
    std::fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default()
}

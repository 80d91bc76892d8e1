//! The limits that a worker sets itself, where the kernel has no quota or cgroup for its workspace. Its jobs inherit
//! them, and cannot lift them.

use std::collections::BTreeMap;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::process::{Resource, Rlimit, setrlimit};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::counters;
use crate::base::process::{all, proc_file};
use crate::base::system::with_x32_twins;

const MEMORY_INTERVAL: Duration = Duration::from_millis(200);
/// The modes of `fallocate` that give space back.
const FREES: libc::c_int = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_COLLAPSE_RANGE;
/// The `ioctl`s that take space without a write: `FS_IOC_RESVSP`, `FS_IOC_RESVSP64`, `FS_IOC_ZERO_RANGE`, XFS's two
/// `ALLOCSP`, and `FS_IOC_FSSETXATTR`, whose extent size makes each small write take a large piece.
const RESERVES: [u64; 6] = [0x4030_5828, 0x4030_582a, 0x4030_5839, 0x4030_580a, 0x4030_5824, 0x401c_5820];

/// One call of `fallocate` can take a whole disk, long before the runner could measure that. So it fails as on a file
/// system that lacks it, and programs write instead. io_uring goes too, since it has the same operation.
///
/// This binds only the calling thread and what it starts.
pub fn refuse_preallocation() -> anyhow::Result<()> {
    let rule = |argument, comparison, value| -> Result<SeccompRule, BackendError> {
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?])
    };
    let reserves = RESERVES.into_iter().map(|request| rule(1, SeccompCmpOp::Eq, request));
    let rules = BTreeMap::from([
        (libc::SYS_fallocate, vec![rule(1, SeccompCmpOp::MaskedEq(FREES as u64), 0)?]),
        (libc::SYS_ioctl, reserves.collect::<Result<_, _>>()?),
        (libc::SYS_io_uring_setup, Vec::new()),
    ]);
    apply_filter(rules, libc::EOPNOTSUPP)
}

/// The calls that match a rule do nothing, and return this error.
pub fn apply_filter(rules: BTreeMap<i64, Vec<SeccompRule>>, errno: i32) -> anyhow::Result<()> {
    let refusal = SeccompAction::Errno(errno as u32);
    let filter =
        SeccompFilter::new(with_x32_twins(rules), SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

/// The worker must have a user namespace of its own, in which the kernel then counts.
pub fn limit_tasks(tasks: u64) -> std::io::Result<()> {
    Ok(setrlimit(Resource::Nproc, Rlimit { current: Some(tasks), maximum: Some(tasks) })?)
}

/// Kills the largest process whenever all together have more than `max_mb`, as the kernel would in a cgroup. The worker
/// must have a PID namespace of its own.
pub async fn limit_memory(max_mb: u64) {
    let is_over = |sizes: &[(u64, i32)]| sizes.iter().map(|(kb, _)| kb).sum::<u64>() > max_mb.saturating_mul(1024);
    loop {
        tokio::time::sleep(MEMORY_INTERVAL).await;
        // The first count is quick, but has shared pages once for each process.
        if !is_over(&kilobytes("status", ["RssAnon:", "RssShmem:"])) {
            continue;
        }
        let sizes = kilobytes("smaps_rollup", ["Pss_Anon:", "Pss_Shmem:"]);
        if let Some(&(_, largest)) = sizes.iter().max().filter(|_| is_over(&sizes))
            && kill(Pid::from_raw(largest), Signal::SIGKILL).is_ok()
        {
            counters::count_memory_kill();
        }
    }
}

/// Returns the sum of these fields of a file in `/proc`, and the process's id, for each process of the jobs.
fn kilobytes(file: &str, fields: [&str; 2]) -> Vec<(u64, i32)> {
    let of = |pid| {
        let text = String::from_utf8_lossy(&proc_file(pid, file)).into_owned();
        let value = |field: &&str| {
            text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok())
        };
        (fields.iter().filter_map(value).sum(), pid)
    };
    all().filter(|&pid| pid != std::process::id() as i32).map(of).collect()
}

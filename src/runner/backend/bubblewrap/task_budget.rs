//! Limits a workspace's processes and threads where no cgroup can: by `RLIMIT_NPROC`, which its worker sets.

use std::path::Path;
use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};

use super::cgroup::own_group;

/// Since Linux 5.14, the limit counts the tasks of one user namespace. Before that, it counted all of the user's.
pub fn is_enforceable() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let version: Vec<u32> = release.split(['.', '-']).take(2).map_while(|number| number.parse().ok()).collect();
    version.as_slice() >= [5, 14].as_slice()
}

/// The limit for a workspace that is meant to have `tasks`. None gets more than half of what all have together.
pub fn rlimit(tasks: u64) -> Option<u64> {
    static SHARE: LazyLock<u64> = LazyLock::new(|| shared_limit().map_or(u64::MAX, |limit| limit / 2));
    is_enforceable().then(|| tasks.min(*SHARE))
}

/// The lowest limit that the runner has inherited, from its user or from a cgroup that it is in.
fn shared_limit() -> Option<u64> {
    let limit_of = |group: &Path| std::fs::read_to_string(group.join("pids.max")).ok()?.trim().parse().ok();
    let group = own_group("pids").or_else(|| own_group("")).unwrap_or_default();
    group.ancestors().filter_map(limit_of).chain(getrlimit(Resource::Nproc).current).min()
}

//! What a worker does as root of an image, before it starts a job.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use rustix::thread::{CapabilitySet, capabilities, remove_capability_from_bounding_set, set_capabilities};
use seccompiler::{BackendError, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};
use walkdir::WalkDir;

use super::limits::apply_filter;
use crate::base::process::mark_limit;

/// Copies what the image has in `/run` to the one in memory. Servers expect their directories there.
pub fn fill_run(source: &Path) -> io::Result<()> {
    for entry in WalkDir::new(source).min_depth(1) {
        let entry = entry?;
        let target = Path::new("/run").join(entry.path().strip_prefix(source).map_err(io::Error::other)?);
        let found = entry.metadata()?;
        // The worker's own files are beside the source.
        if target.starts_with(source.parent().unwrap_or(source)) {
            continue;
        }
        match found.file_type() {
            kind if kind.is_dir() => fs::create_dir_all(&target)?,
            kind if kind.is_file() => drop(fs::copy(entry.path(), &target)?),
            kind if kind.is_symlink() && !target.exists() => symlink(entry.path().read_link()?, &target)?,
            _ => continue,
        }
        lchown(&target, Some(found.uid()), Some(found.gid()))?;
        if !found.is_symlink() {
            fs::set_permissions(&target, found.permissions())?;
        }
    }
    Ok(())
}

/// Lets the worker keep track of jobs that change their user. It must be called before there is a second thread.
pub fn prepare_for_users() -> anyhow::Result<()> {
    keep_tracing_from_jobs()?;
    protect_marks()
}

/// The worker needs this capability to see other users' memory and deleted files. With it, a job could take the worker over.
fn keep_tracing_from_jobs() -> io::Result<()> {
    remove_capability_from_bounding_set(CapabilitySet::SYS_PTRACE)?;
    let mut sets = capabilities(None)?;
    sets.inheritable.remove(CapabilitySet::SYS_PTRACE);
    Ok(set_capabilities(None, sets)?)
}

/// `su` resets all resource limits on many systems, and a job's mark is one. So a process's change of its own mark succeeds,
/// and does nothing. The worker names itself by its id, which passes.
fn protect_marks() -> anyhow::Result<()> {
    let mark = mark_limit()? as u64;
    let int = |argument, value| SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value);
    let rule = |conditions: Vec<Result<SeccompCondition, BackendError>>| {
        SeccompRule::new(conditions.into_iter().collect::<Result<_, _>>()?)
    };
    let only_sets = SeccompCondition::new(3, SeccompCmpArgLen::Qword, SeccompCmpOp::Eq, 0);
    let rules = BTreeMap::from([
        (libc::SYS_setrlimit, vec![rule(vec![int(0, mark)])?]),
        (libc::SYS_prlimit64, vec![rule(vec![int(0, 0), int(1, mark), only_sets])?]),
    ]);
    apply_filter(rules, 0)
}

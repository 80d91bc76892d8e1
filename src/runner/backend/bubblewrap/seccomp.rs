//! Shuts the kernel interfaces that ordinary programs never need, and that exploits mostly go through.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::LazyLock;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::command::memory_file;
use crate::base::system::with_x32_twins;

const REFUSED: [libc::c_long; 21] = [
    libc::SYS_acct,
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_delete_module,
    libc::SYS_fanotify_init,
    libc::SYS_finit_module,
    libc::SYS_init_module,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_io_uring_setup,
    libc::SYS_kexec_load,
    libc::SYS_keyctl,
    libc::SYS_open_by_handle_at,
    libc::SYS_perf_event_open,
    libc::SYS_quotactl,
    libc::SYS_reboot,
    libc::SYS_request_key,
    libc::SYS_swapoff,
    libc::SYS_swapon,
    libc::SYS_syslog,
    libc::SYS_userfaultfd,
];

/// What a program needs to make a sandbox of its own.
const NESTING: [libc::c_long; 12] = [
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_tree,
    libc::SYS_pivot_root,
    libc::SYS_setns,
    libc::SYS_umount2,
    libc::SYS_unshare,
];

/// In a user namespace with one user, these calls would fail for any other owner, and so would most installs of a
/// package.
#[cfg(target_arch = "x86_64")]
const CHANGES_OF_OWNER: &[libc::c_long] = &[libc::SYS_fchown, libc::SYS_fchownat, libc::SYS_chown, libc::SYS_lchown];
#[cfg(not(target_arch = "x86_64"))]
const CHANGES_OF_OWNER: &[libc::c_long] = &[libc::SYS_fchown, libc::SYS_fchownat];

type Rules = BTreeMap<libc::c_long, Vec<SeccompRule>>;
type Program = LazyLock<Result<Vec<u8>, BackendError>>;

/// The filter, as bubblewrap reads it.
pub fn filter(allows_nesting: bool) -> io::Result<File> {
    static STRICT: Program = LazyLock::new(|| compile(refused(&NESTING)?, libc::EPERM));
    static WITH_NESTING: Program = LazyLock::new(|| compile(refused(&[])?, libc::EPERM));
    file(if allows_nesting { &WITH_NESTING } else { &STRICT })
}

/// A second filter, for an image that has one user. A change of a file's owner succeeds, and does nothing.
pub fn ignore_changes_of_owner() -> io::Result<File> {
    static PROGRAM: Program =
        LazyLock::new(|| compile(CHANGES_OF_OWNER.iter().map(|&call| (call, Vec::new())).collect(), 0));
    file(&PROGRAM)
}

fn file(program: &Program) -> io::Result<File> {
    memory_file(program.as_ref().map_err(|error| io::Error::other(error.to_string()))?)
}

fn refused(more: &[libc::c_long]) -> Result<Rules, BackendError> {
    let mut rules: Rules = REFUSED.iter().chain(more).map(|&call| (call, Vec::new())).collect();
    let argument = |index, how, value| SeccompCondition::new(index, SeccompCmpArgLen::Dword, how, value as u64);
    // A network namespace does not confine other families, such as vsock, which reaches the hypervisor.
    let usual = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    let unusual = usual.into_iter().map(|family| argument(0, SeccompCmpOp::Ne, family)).collect::<Result<_, _>>()?;
    let netfilter =
        vec![argument(0, SeccompCmpOp::Eq, libc::AF_NETLINK)?, argument(2, SeccompCmpOp::Eq, libc::NETLINK_NETFILTER)?];
    rules.insert(libc::SYS_socket, vec![SeccompRule::new(unusual)?, SeccompRule::new(netfilter)?]);
    Ok(rules)
}

fn compile(rules: Rules, errno: i32) -> Result<Vec<u8>, BackendError> {
    let filter = SeccompFilter::new(
        with_x32_twins(rules),
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        std::env::consts::ARCH.try_into()?,
    )?;
    let bytes = |step: seccompiler::sock_filter| {
        [&step.code.to_ne_bytes()[..], &[step.jt, step.jf], &step.k.to_ne_bytes()].concat()
    };
    Ok(BpfProgram::try_from(filter)?.into_iter().flat_map(bytes).collect())
}

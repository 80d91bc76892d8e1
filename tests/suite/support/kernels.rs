//! Hosts whose kernel refuses something, by a seccomp filter around the server. Their workspaces have only the proxy.

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::*;

impl Setup {
    pub fn without_nftables(self) -> Self {
        self.refusing(libc::SYS_socket, &[(0, libc::AF_NETLINK), (2, libc::NETLINK_NETFILTER)], libc::EPROTONOSUPPORT)
    }

    /// As under Ubuntu's AppArmor, only bubblewrap can make a network namespace. It does that with `clone`.
    pub fn without_own_namespaces(self) -> Self {
        self.refusing(libc::SYS_unshare, &[(0, libc::CLONE_NEWNET)], libc::EPERM)
    }

    /// The call fails where its arguments, each by its index, have these values.
    fn refusing(self, call: i64, arguments: &[(u8, i32)], errno: i32) -> Self {
        let condition = |&(index, value): &(u8, i32)| {
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64).unwrap()
        };
        let rules = [(call, vec![SeccompRule::new(arguments.iter().map(condition).collect()).unwrap()])].into();
        let architecture = std::env::consts::ARCH.try_into().unwrap();
        let filter = SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(errno as u32), architecture);
        let steps = BpfProgram::try_from(filter.unwrap()).unwrap().into_iter();
        let bytes =
            steps.flat_map(|step| [&step.code.to_ne_bytes()[..], &[step.jt, step.jf], &step.k.to_ne_bytes()].concat());
        let filter = write(self.path("filter"), bytes.collect::<Vec<u8>>());
        let setup = self.with_test_hosts();
        let with_filter = format!("exec 9<{} bwrap --seccomp 9", filter.display());
        write(&setup.program, read(&setup.program).replace("exec bwrap", &with_filter));
        setup
    }
}

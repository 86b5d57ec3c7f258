//! Syscall filters.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};
use syscalls::Sysno;

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// Installs the containers' allowlist, which every descendant inherits, and sets `no_new_privs`.
///
/// All else fails with `ENOSYS`, which C libraries answer by falling back to an older call.
pub fn install_container_filter() -> Result<()> {
    let mut rules = unconditional(include_str!("../seccomp/container.txt"));

    let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6];
    let mut sockets = families.map(|family| rule(&[(0, SeccompCmpOp::Eq, family)])).to_vec();
    sockets
        .push(rule(&[(0, SeccompCmpOp::Eq, libc::AF_NETLINK), (2, SeccompCmpOp::Eq, libc::NETLINK_ROUTE)]));
    rules.insert(libc::SYS_socket, sockets);
    rules.insert(libc::SYS_socketpair, vec![rule(&[(0, SeccompCmpOp::Eq, libc::AF_UNIX)])]);
    // Where the agent and the program share a uid, the program could otherwise lower the agent's limits.
    rules.insert(libc::SYS_prlimit64, vec![rule(&[(0, SeccompCmpOp::Ne, 1)])]);

    install(rules, SeccompAction::Allow, SeccompAction::Errno(libc::ENOSYS.unsigned_abs()))
}

/// Makes changes of owner and identity succeed without effect. With a single id they would fail, and
/// package managers give up. It confines nothing.
pub fn pretend_to_change_ids() -> Result<()> {
    let calls = "chown fchown fchownat lchown setgroups setuid setgid setreuid setregid setresuid setresgid";
    install(unconditional(calls), SeccompAction::Errno(0), SeccompAction::Allow)
}

fn names(list: &str) -> impl Iterator<Item = &str> {
    list.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace)
}

/// Names that this architecture lacks are passed over.
fn unconditional(list: &str) -> Rules {
    names(list).filter_map(|name| name.parse::<Sysno>().ok()).map(|call| (call.id().into(), vec![])).collect()
}

fn rule(conditions: &[(u8, SeccompCmpOp, libc::c_int)]) -> SeccompRule {
    let conditions = conditions.iter().map(|(argument, operator, value)| {
        SeccompCondition::new(
            *argument,
            SeccompCmpArgLen::Dword,
            operator.clone(),
            value.unsigned_abs().into(),
        )
        .expect("the argument numbers are below six")
    });
    SeccompRule::new(conditions.collect()).expect("every rule has a condition")
}

fn install(rules: Rules, matched: SeccompAction, otherwise: SeccompAction) -> Result<()> {
    let filter = SeccompFilter::new(rules, otherwise, matched, std::env::consts::ARCH.try_into()?)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?).context("installing the seccomp filter")
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn the_allowlist_has_no_misspelt_name() {
        let unknown: Vec<_> = names(include_str!("../seccomp/container.txt"))
            .filter(|name| name.parse::<Sysno>().is_err() && *name != "fstatat")
            .collect();
        assert_eq!(unknown, [""; 0]);
    }
}

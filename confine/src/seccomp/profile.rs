//! This module decides which calls a program may make without a listener's approval.

use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};

use super::rules::{Condition, Rules, masked, names, number, rule, unconditional};
use super::syscall_groups::{
    ATTRIBUTE_CALLS, DEFAULT_LIST, FILE_CHANGING_CALLS, NOT_PROCESS_LIST, PROCESS_TARGETING_CALLS,
    STRICT_LIST, WRITE_FLAGS,
};

/// Like `F_SETOWN`, this command would make the kernel signal a process of the caller's choosing.
const F_SETOWN_EX: libc::c_int = 15;

/// A program on the host has only these `ioctl`s. Others can change a file that it may only read.
const HOST_IOCTLS: [libc::Ioctl; 4] = [libc::FIONREAD, libc::FIONBIO, libc::FIOCLEX, libc::FIONCLEX];

/// On the host the listener checks these changes to files, because they matter even where Landlock allows them, or
/// because Landlock cannot guard them.
const CHECKED_ON_HOST: [&str; 8] =
    ["creat", "mknod", "mknodat", "truncate", "link", "linkat", "unlink", "unlinkat"];

/// A `SeccompProfile` says how a program's filter differs from the default one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SeccompProfile {
    /// Only the calls in `strict.txt` are allowed.
    pub strict: bool,
    /// The program shares the host's namespaces.
    pub on_host: bool,
    /// The program may not create processes.
    pub no_spawn: bool,
    /// Only listed commands may run.
    pub limits_commands: bool,
    /// The listener sees every call that runs a program, changes a file or connects.
    pub trace: bool,
    /// The filter is for a long-lived sandbox or a build, where nothing listens, and where `sudo` may run.
    pub long_lived_or_build: bool,
}

impl SeccompProfile {
    /// Returns the allowlist, before any call on it is made to depend on its arguments or on a listener.
    pub(super) fn allowlist(&self) -> impl Iterator<Item = &'static str> + use<> {
        let mut removed = Vec::new();
        if self.on_host {
            removed.extend(names(NOT_PROCESS_LIST));
        }
        if self.on_host || self.trace {
            // A filter cannot see this call's flags. For the same reason no profile has `clone3`.
            removed.push("openat2");
        }
        if self.limits_commands {
            // A file in memory is on no mount, so nothing could keep it from being run.
            removed.push("memfd_create");
        }
        let beyond_strict = if self.strict { "" } else { DEFAULT_LIST };
        names(STRICT_LIST).chain(names(beyond_strict)).filter(move |name| !removed.contains(name))
    }

    /// Returns the rules for the calls that the filter allows outright.
    pub(super) fn rules(&self) -> Rules {
        let mut allowed = AllowedCalls(unconditional(self.allowlist()));
        self.allow_sockets(&mut allowed);
        // Where the agent and the program share a uid, the program could otherwise lower the agent's limits.
        allowed.0.insert(libc::SYS_prlimit64, vec![rule(&[(0, Ne, 1)])]);
        // In a user namespace of its own the program would reach far more of the kernel.
        allowed.narrow("clone", &[(0, masked(libc::CLONE_NEWUSER), 0)]);

        if *self != SeccompProfile::default() {
            // A listener of the program's own could let through the calls that the agent's is meant to receive.
            allowed.narrow("seccomp", &[(1, MaskedEq(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER), 0)]);
        }
        if self.no_spawn {
            allowed.remove(["fork", "vfork"]);
            allowed.narrow("clone", &[(0, masked(libc::CLONE_THREAD), libc::CLONE_THREAD)]);
        }
        if self.trace || (self.limits_commands && !self.long_lived_or_build) {
            allowed.remove(["execve", "execveat"]);
        }
        if self.trace || self.on_host {
            let changes = FILE_CHANGING_CALLS.iter().map(|call| call.name);
            allowed.remove(changes.filter(|name| self.trace || CHECKED_ON_HOST.contains(name)));
            allowed.remove(["connect"]);
            allowed.narrow("open", &[(1, masked(WRITE_FLAGS), 0)]);
            allowed.narrow("openat", &[(2, masked(WRITE_FLAGS), 0)]);
        }
        if self.on_host {
            allowed.protect_the_host();
        }
        allowed.0
    }

    fn allow_sockets(&self, allowed: &mut AllowedCalls) {
        let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6];
        let mut sockets = families.map(|family| rule(&[(0, Eq, family)])).to_vec();
        sockets.push(rule(&[(0, Eq, libc::AF_NETLINK), (2, Eq, libc::NETLINK_ROUTE)]));
        if self.long_lived_or_build && !self.strict {
            // `sudo` uses PAM, which gives up if its audit socket gets any refusal but the kernel's own.
            sockets.push(rule(&[(0, Eq, libc::AF_NETLINK), (2, Eq, libc::NETLINK_AUDIT)]));
        }
        allowed.0.insert(libc::SYS_socket, sockets);
        allowed.0.insert(libc::SYS_socketpair, vec![rule(&[(0, Eq, libc::AF_UNIX)])]);
    }
}

/// `AllowedCalls` holds a filter's rules while a profile narrows them.
struct AllowedCalls(Rules);

impl AllowedCalls {
    fn remove<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) {
        for call in names.into_iter().filter_map(number) {
            self.0.remove(&call);
        }
    }

    /// Allows the call `name` only under these conditions. A call that was not allowed before stays forbidden.
    fn narrow(&mut self, name: &str, conditions: &[Condition]) {
        if let Some(rules) = number(name).and_then(|call| self.0.get_mut(&call)) {
            *rules = vec![rule(conditions)];
        }
    }

    /// Takes away what would reach the host's files, sockets and processes from a program that has no namespaces.
    fn protect_the_host(&mut self) {
        self.remove(ATTRIBUTE_CALLS.into_iter().chain(["socket", "setpriority", "ioprio_set"]));
        // A datagram socket can send to any address, paired or not.
        self.narrow("socketpair", &[(0, Eq, libc::AF_UNIX), (1, masked(0xf), libc::SOCK_STREAM)]);
        for name in PROCESS_TARGETING_CALLS {
            self.narrow(name, &[(0, Eq, 0)]);
        }
        let commands = [libc::F_SETOWN, F_SETOWN_EX, libc::F_SETLEASE, libc::F_NOTIFY];
        self.narrow("fcntl", &commands.map(|command| (1, Ne, command)));
        let requests = HOST_IOCTLS.into_iter().filter_map(|request| request.try_into().ok());
        self.0.insert(libc::SYS_ioctl, requests.map(|request| rule(&[(1, Eq, request)])).collect());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn the_lists_have_no_misspelt_name() {
        let lists = [STRICT_LIST, DEFAULT_LIST, NOT_PROCESS_LIST, crate::seccomp::syscall_groups::SETUP_LIST];
        let unknown: Vec<_> = lists
            .into_iter()
            .flat_map(names)
            .filter(|name| number(name).is_none() && *name != "fstatat")
            .collect();
        assert_eq!(unknown, [""; 0]);
    }

    #[test]
    fn no_profile_allows_a_call_that_the_default_does_not() {
        let default = SeccompProfile::default().rules();
        for bits in 1..32 {
            let [strict, on_host, no_spawn, limits_commands, trace] =
                [1, 2, 4, 8, 16].map(|bit| bits & bit != 0);
            let rules = SeccompProfile {
                strict,
                on_host,
                no_spawn,
                limits_commands,
                trace,
                long_lived_or_build: false,
            }
            .rules();
            assert!(rules.len() < default.len() && rules.keys().all(|call| default.contains_key(call)));
        }
    }
}

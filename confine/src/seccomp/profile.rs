//! Which calls a program may make unwatched.

use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use super::call::{AIMED, ATTRIBUTES, CHANGES, WRITING};
use super::{Rules, names, number, unconditional};

const STRICT: &str = include_str!("../../seccomp/strict.txt");
const DEFAULT: &str = include_str!("../../seccomp/default.txt");
const NOT_PROCESS: &str = include_str!("../../seccomp/not-process.txt");

/// Like `F_SETOWN`, it would have the kernel signal a process of the caller's choosing.
const F_SETOWN_EX: libc::c_int = 15;

/// All the `ioctl`s that a program on the host has. Others can change a file that it may only read.
const IOCTLS: [libc::Ioctl; 4] = [libc::FIONREAD, libc::FIONBIO, libc::FIOCLEX, libc::FIONCLEX];

/// The changes to files that matter on the host even when Landlock allows them, or that it cannot guard.
const GUARDED: [&str; 8] = ["creat", "mknod", "mknodat", "truncate", "link", "linkat", "unlink", "unlinkat"];

/// How a filter differs from the default one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Profile {
    pub strict: bool,
    /// The program shares the host's namespaces.
    pub on_host: bool,
    pub no_spawn: bool,
    /// Only listed commands may run.
    pub commands: bool,
    pub trace: bool,
    /// It is for a long-lived sandbox or a build, where nothing listens, and where `sudo` may run.
    pub resident: bool,
}

impl Profile {
    /// The allowlist, before any call on it is made to depend on its arguments or on a listener.
    pub(super) fn listed(&self) -> impl Iterator<Item = &'static str> + use<> {
        let mut removed: Vec<_> = names(if self.on_host { NOT_PROCESS } else { "" }).collect();
        // A filter cannot see its flags. For the same reason no profile has `clone3`.
        removed.extend((self.on_host || self.trace).then_some("openat2"));
        // Memory is on no mount, so nothing could keep it from being run.
        removed.extend(self.commands.then_some("memfd_create"));
        let more = if self.strict { "" } else { DEFAULT };
        names(STRICT).chain(names(more)).filter(move |name| !removed.contains(name))
    }

    pub(super) fn rules(&self) -> Rules {
        let mut rules = Narrowed(unconditional(self.listed()));
        let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6];
        let mut sockets = families.map(|family| rule(&[(0, Eq, family)])).to_vec();
        sockets.push(rule(&[(0, Eq, libc::AF_NETLINK), (2, Eq, libc::NETLINK_ROUTE)]));
        // PAM gives up on any refusal but the kernel's own.
        sockets.extend(
            (self.resident && !self.strict)
                .then(|| rule(&[(0, Eq, libc::AF_NETLINK), (2, Eq, libc::NETLINK_AUDIT)])),
        );
        rules.0.insert(libc::SYS_socket, sockets);
        rules.0.insert(libc::SYS_socketpair, vec![rule(&[(0, Eq, libc::AF_UNIX)])]);
        // Where the agent and the program share a uid, the program could otherwise lower the agent's limits.
        rules.0.insert(libc::SYS_prlimit64, vec![rule(&[(0, Ne, 1)])]);

        // In a user namespace of its own the program would reach far more of the kernel.
        rules.only("clone", &[(0, masked(libc::CLONE_NEWUSER), 0)]);

        if *self != Profile::default() {
            // A listener of the program's own could let through what ours is meant to hear.
            rules.only("seccomp", &[(1, MaskedEq(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER), 0)]);
        }
        if self.no_spawn {
            rules.remove(["fork", "vfork"]);
            rules.only("clone", &[(0, masked(libc::CLONE_THREAD), libc::CLONE_THREAD)]);
        }
        if self.trace || (self.commands && !self.resident) {
            rules.remove(["execve", "execveat"]);
        }
        if self.trace || self.on_host {
            let changes =
                CHANGES.iter().map(|(name, ..)| *name).filter(|name| self.trace || GUARDED.contains(name));
            rules.remove(changes.chain(["connect"]));
            rules.only("open", &[(1, masked(WRITING), 0)]);
            rules.only("openat", &[(2, masked(WRITING), 0)]);
        }
        if self.on_host {
            rules.keep_off_the_host();
        }
        rules.0
    }
}

struct Narrowed(Rules);

impl Narrowed {
    fn remove<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) {
        for call in names.into_iter().filter_map(number) {
            self.0.remove(&call);
        }
    }

    /// Never allows a call that was not allowed before.
    fn only(&mut self, name: &str, conditions: &[(u8, SeccompCmpOp, libc::c_int)]) {
        if let Some(rules) = number(name).and_then(|call| self.0.get_mut(&call)) {
            *rules = vec![rule(conditions)];
        }
    }

    fn keep_off_the_host(&mut self) {
        self.remove(ATTRIBUTES.into_iter().chain(["socket", "setpriority", "ioprio_set"]));
        // A datagram socket can send to any address, paired or not.
        self.only("socketpair", &[(0, Eq, libc::AF_UNIX), (1, masked(0xf), libc::SOCK_STREAM)]);
        for name in AIMED {
            self.only(name, &[(0, Eq, 0)]);
        }
        let commands = [libc::F_SETOWN, F_SETOWN_EX, libc::F_SETLEASE, libc::F_NOTIFY];
        self.only("fcntl", &commands.map(|command| (1, Ne, command)));
        let requests = IOCTLS.into_iter().filter_map(|request| request.try_into().ok());
        self.0.insert(libc::SYS_ioctl, requests.map(|request| rule(&[(1, Eq, request)])).collect());
    }
}

pub(super) fn makes_process() -> SeccompRule {
    rule(&[(0, masked(libc::CLONE_THREAD), 0)])
}

fn masked(bits: libc::c_int) -> SeccompCmpOp {
    MaskedEq(bits.unsigned_abs().into())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn the_lists_have_no_misspelt_name() {
        let lists = [STRICT, DEFAULT, NOT_PROCESS, include_str!("../../seccomp/wall.txt")];
        let unknown: Vec<_> = lists
            .into_iter()
            .flat_map(names)
            .filter(|name| number(name).is_none() && *name != "fstatat")
            .collect();
        assert_eq!(unknown, [""; 0]);
    }

    #[test]
    fn no_profile_allows_a_call_that_the_default_does_not() {
        let default = Profile::default().rules();
        for bits in 1..32 {
            let [strict, on_host, no_spawn, commands, trace] = [1, 2, 4, 8, 16].map(|bit| bits & bit != 0);
            let rules = Profile { strict, on_host, no_spawn, commands, trace, resident: false }.rules();
            assert!(rules.len() < default.len() && rules.keys().all(|call| default.contains_key(call)));
        }
    }
}

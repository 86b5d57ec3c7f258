//! Syscall filters, from the lists in `seccomp/`.

mod call;
mod listener;
mod profile;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};
use syscalls::Sysno;

pub use self::call::{Call, PathArgument};
pub use self::listener::{Answer, Listener, Notice};
pub use self::profile::Profile;
use crate::check;

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// C libraries answer this by falling back to an older call.
const MISSING: SeccompAction = SeccompAction::Errno(libc::ENOSYS.unsigned_abs());

/// A compiled filter.
#[derive(Debug, Clone)]
pub struct Filter {
    program: BpfProgram,
    listens: bool,
}

impl Filter {
    /// The default filter, with room to build a wall under it. It is installed once and inherited.
    pub fn inherited() -> Result<Filter> {
        let mut rules = Profile::default().rules();
        rules.extend(unconditional(names(include_str!("../../seccomp/wall.txt"))));
        Filter::new(rules, SeccompAction::Allow, MISSING)
    }

    /// With `listens`, every call that is not simply allowed waits for a [`Listener`]'s answer.
    pub fn of(profile: &Profile, listens: bool) -> Result<Filter> {
        if !listens {
            return Filter::new(profile.rules(), SeccompAction::Allow, MISSING);
        }
        // seccompiler has no action that notifies, so another stands in for it.
        let mut filter = Filter::new(profile.rules(), SeccompAction::Allow, SeccompAction::Trace(0))?;
        for step in &mut filter.program {
            if u32::from(step.code) == libc::BPF_RET && step.k == libc::SECCOMP_RET_TRACE {
                step.k = libc::SECCOMP_RET_USER_NOTIF;
            }
        }
        Ok(Filter { listens: true, ..filter })
    }

    /// Refuses new processes with `EPERM`, where no listener could. It leaves `clone3` to another filter.
    pub fn no_spawn() -> Result<Filter> {
        let mut rules = unconditional(names("fork vfork"));
        rules.insert(libc::SYS_clone, vec![profile::makes_process()]);
        Filter::new(rules, SeccompAction::Errno(libc::EPERM.unsigned_abs()), SeccompAction::Allow)
    }

    fn new(rules: Rules, matched: SeccompAction, otherwise: SeccompAction) -> Result<Filter> {
        let filter = SeccompFilter::new(rules, otherwise, matched, std::env::consts::ARCH.try_into()?)?;
        Ok(Filter { program: filter.try_into()?, listens: false })
    }

    pub fn listens(&self) -> bool {
        self.listens
    }

    /// The instructions as the kernel takes them.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for step in &self.program {
            bytes.extend(step.code.to_ne_bytes());
            bytes.extend([step.jt, step.jf]);
            bytes.extend(step.k.to_ne_bytes());
        }
        bytes
    }

    /// Sets `no_new_privs` too. Returns the descriptor for a [`Listener`], if it listens. Allocates nothing.
    pub fn install(&self) -> io::Result<Option<OwnedFd>> {
        rustix::thread::set_no_new_privs(true)?;
        self.install_privileged()
    }

    /// Leaves `no_new_privs` alone, which takes `CAP_SYS_ADMIN`.
    pub(crate) fn install_privileged(&self) -> io::Result<Option<OwnedFd>> {
        let program = libc::sock_fprog {
            len: u16::try_from(self.program.len()).map_err(|_| io::ErrorKind::InvalidInput)?,
            filter: self.program.as_ptr().cast_mut().cast(),
        };
        let flags = if self.listens { listening_flags() } else { 0 };
        // SAFETY: seccompiler's instructions have the kernel's layout, and the kernel only copies them.
        let result = check(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
        })?;
        let descriptor = i32::try_from(result).map_err(|_| io::ErrorKind::InvalidData)?;
        // SAFETY: with that flag the result is a new descriptor, which nothing else owns.
        Ok(self.listens.then(|| unsafe { OwnedFd::from_raw_fd(descriptor) }))
    }
}

/// From Linux 5.19, a signal need not interrupt a call that the listener has taken up.
pub fn listening_flags() -> libc::c_ulong {
    let both = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: the program is null, so the call fails: with `EFAULT` if it knows the flags.
    let probe = check(unsafe { libc::syscall(SYSCALL, libc::SECCOMP_SET_MODE_FILTER, both, 0usize) });
    let is_known = probe.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT));
    if is_known { both } else { libc::SECCOMP_FILTER_FLAG_NEW_LISTENER }
}

/// The number of the `seccomp` call, for an interpreter that installs a filter itself.
pub const SYSCALL: i64 = libc::SYS_seccomp;

/// Makes changes of owner and identity succeed without effect. With a single id they would fail, and
/// package managers give up. It confines nothing.
pub fn pretend_to_change_ids() -> Result<()> {
    let calls = "chown fchown fchownat lchown setgroups setuid setgid setreuid setregid setresuid setresgid";
    let filter = Filter::new(unconditional(names(calls)), SeccompAction::Errno(0), SeccompAction::Allow)?;
    filter.install().map(drop).context("installing the seccomp filter")
}

fn names(list: &str) -> impl Iterator<Item = &str> {
    list.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace)
}

/// `None` for a call that this architecture lacks.
fn number(name: &str) -> Option<i64> {
    name.parse::<Sysno>().ok().map(|call| call.id().into())
}

fn unconditional<'a>(names: impl Iterator<Item = &'a str>) -> Rules {
    names.filter_map(number).map(|call| (call, vec![])).collect()
}

//! This module compiles and installs seccomp filters.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::profile::SeccompProfile;
use super::rules::{Rules, masked, names, rule, unconditional};
use super::syscall_groups::SETUP_LIST;
use crate::errno::check;

/// A refused call fails with `ENOSYS`, because C libraries then fall back to an older call.
const FAIL_WITH_ENOSYS: SeccompAction = SeccompAction::Errno(libc::ENOSYS.unsigned_abs());

/// A `SyscallFilter` is a compiled seccomp filter.
#[derive(Debug, Clone)]
pub struct SyscallFilter {
    program: BpfProgram,
    listens: bool,
}

impl SyscallFilter {
    /// Returns the default filter, widened by the calls that set a sandbox up. A launcher installs it once, and its
    /// containers inherit it.
    pub fn inherited() -> Result<SyscallFilter> {
        let mut rules = SeccompProfile::default().rules();
        rules.extend(unconditional(names(SETUP_LIST)));
        SyscallFilter::new(rules, SeccompAction::Allow, FAIL_WITH_ENOSYS)
    }

    /// Returns the filter for `profile`. With `listens`, a call that the profile does not allow outright waits for a
    /// [`super::SeccompListener`] to answer it, instead of failing.
    pub fn for_profile(profile: &SeccompProfile, listens: bool) -> Result<SyscallFilter> {
        if !listens {
            return SyscallFilter::new(profile.rules(), SeccompAction::Allow, FAIL_WITH_ENOSYS);
        }
        // seccompiler has no action that notifies, so another stands in for it.
        let mut filter = SyscallFilter::new(profile.rules(), SeccompAction::Allow, SeccompAction::Trace(0))?;
        for instruction in &mut filter.program {
            if u32::from(instruction.code) == libc::BPF_RET && instruction.k == libc::SECCOMP_RET_TRACE {
                instruction.k = libc::SECCOMP_RET_USER_NOTIF;
            }
        }
        Ok(SyscallFilter { listens: true, ..filter })
    }

    /// Returns a filter that refuses new processes with `EPERM`, for sandboxes that have no listener to do so. It
    /// leaves `clone3` to another filter.
    pub fn no_spawn() -> Result<SyscallFilter> {
        let mut rules = unconditional(names("fork vfork"));
        rules.insert(libc::SYS_clone, vec![rule(&[(0, masked(libc::CLONE_THREAD), 0)])]);
        SyscallFilter::new(rules, SeccompAction::Errno(libc::EPERM.unsigned_abs()), SeccompAction::Allow)
    }

    pub(super) fn new(
        rules: Rules,
        matched: SeccompAction,
        otherwise: SeccompAction,
    ) -> Result<SyscallFilter> {
        let filter = SeccompFilter::new(rules, otherwise, matched, std::env::consts::ARCH.try_into()?)?;
        Ok(SyscallFilter { program: filter.try_into()?, listens: false })
    }

    /// Returns whether the filter passes calls to a listener.
    pub fn listens(&self) -> bool {
        self.listens
    }

    /// Returns the instructions in the kernel's binary layout.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for instruction in &self.program {
            bytes.extend(instruction.code.to_ne_bytes());
            bytes.extend([instruction.jt, instruction.jf]);
            bytes.extend(instruction.k.to_ne_bytes());
        }
        bytes
    }

    /// Sets `no_new_privs` and installs the filter. Returns the listener's descriptor if the filter listens. It
    /// allocates nothing, so it is safe between `fork` and `exec`.
    pub fn install(&self) -> io::Result<Option<OwnedFd>> {
        rustix::thread::set_no_new_privs(true)?;
        self.install_privileged()
    }

    /// Installs the filter without setting `no_new_privs`, which takes `CAP_SYS_ADMIN`.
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
        if !self.listens {
            return Ok(None);
        }
        // SAFETY: with the listener flag the result is a new descriptor, which nothing else owns.
        Ok(Some(unsafe { OwnedFd::from_raw_fd(descriptor) }))
    }
}

/// Returns the flags for installing a filter that listens. From Linux 5.19 they also keep signals from interrupting
/// a call that the listener has received.
pub fn listening_flags() -> libc::c_ulong {
    let both = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: the program is null, so the call fails: with `EFAULT` if it knows the flags.
    let probe = check(unsafe { libc::syscall(SYSCALL, libc::SECCOMP_SET_MODE_FILTER, both, 0usize) });
    let is_known = probe.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT));
    if is_known { both } else { libc::SECCOMP_FILTER_FLAG_NEW_LISTENER }
}

/// This is the number of the `seccomp` call, for an interpreter that installs a filter itself.
pub const SYSCALL: i64 = libc::SYS_seccomp;

/// Makes changes of owner and identity succeed without effect. With a single mapped id they would fail, and
/// package managers would give up. This filter confines nothing.
pub fn pretend_to_change_ids() -> Result<()> {
    let calls = "chown fchown fchownat lchown setgroups setuid setgid setreuid setregid setresuid setresgid";
    let filter =
        SyscallFilter::new(unconditional(names(calls)), SeccompAction::Errno(0), SeccompAction::Allow)?;
    filter.install().context("installing the seccomp filter")?;
    Ok(())
}

//! Starting children with fewer rights, and hearing of their end.

use std::ffi::CString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Gid, Resource, Rlimit, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::namespace::{Namespaces, fork_into, unshare};
use crate::seccomp::Filter;
use crate::tube::Tube;
use crate::{check, landlock};

/// Power over the sandbox's own files, ids and ports, and none over its mounts, namespaces or agent.
const INSTALLING: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

/// What a child does to itself between `fork` and `exec`, in the order of these fields.
#[derive(Debug, Default)]
pub struct Confinement {
    /// From [`crate::cgroup::Group::entrances`].
    pub cgroup: Vec<OwnedFd>,
    pub namespaces: Option<Namespaces>,
    /// Soft and hard values.
    pub rlimits: Vec<(Resource, u64, u64)>,
    /// A security module's file in `/proc`, and what to write to it.
    pub label: Option<(CString, String)>,
    /// Become this uid and gid, with no way to gain a capability.
    pub user: Option<(u32, u32)>,
    /// Keep those that installing software takes, rather than none.
    pub installs: bool,
    /// Let setuid programs gain those. The filter is then installed first, while that is still allowed.
    pub may_gain: bool,
    /// Entered as the user, who may have made it a link.
    pub dir: Option<CString>,
    /// Standard input becomes the controlling terminal.
    pub has_terminal: bool,
    pub landlock: Option<OwnedFd>,
    /// Installed before `filter`, to refuse some calls with a plainer error.
    pub refusals: Option<Filter>,
    pub filter: Option<Filter>,
}

impl Confinement {
    /// The child also leads a new session, out of reach of the terminal's signals.
    pub fn apply_to(self, command: &mut Command) {
        // SAFETY: `enter` makes only system calls: it takes no lock and allocates nothing.
        unsafe { command.pre_exec(move || self.enter().map(drop)) };
    }

    /// For a filter that listens, which may hold back the `exec` that `Command::spawn` would wait for.
    /// Returns the child's pid and the listener's descriptor. Fails if the caller has threads.
    pub fn spawn_watched(self, mut command: Command) -> io::Result<(u32, OwnedFd)> {
        let (ours, theirs) = Tube::pair()?;
        let Some(child) = fork_into(Namespaces::empty())? else {
            let report = move || {
                let listener = self.enter()?.ok_or(io::ErrorKind::InvalidInput)?;
                theirs.send(&(), &[listener.as_fd()])
            };
            // SAFETY: `exec` runs this in the present process, which has one thread.
            let error = unsafe { command.pre_exec(report) }.exec();
            eprintln!("flashpan: {}: {error}", command.get_program().display());
            exit_forked(126)
        };
        drop((theirs, command));
        let listener = ours.receive::<()>()?.1.pop().ok_or(io::ErrorKind::InvalidData)?;
        Ok((child.as_raw_pid().unsigned_abs(), listener))
    }

    fn enter(&self) -> io::Result<Option<OwnedFd>> {
        set_signal_mask(libc::SIG_SETMASK, None)?;
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
            // SAFETY: no handler is installed. A server under `nohup` or `&` ignores these, and its sandboxes must not.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        rustix::process::setsid()?;
        // Whatever started Flashpan may have left it descriptors, and none may reach a sandbox.
        // SAFETY: with this flag the call closes nothing before `exec`, so no owner is disturbed.
        check(unsafe { libc::syscall(libc::SYS_close_range, 3, i32::MAX, libc::CLOSE_RANGE_CLOEXEC) })?;
        for entrance in &self.cgroup {
            rustix::io::write(entrance, b"0")?;
        }
        if let Some(namespaces) = self.namespaces {
            unshare(namespaces)?;
        }
        for &(resource, soft, hard) in &self.rlimits {
            rustix::process::setrlimit(resource, Rlimit { current: Some(soft), maximum: Some(hard) })?;
        }
        if let Some((file, request)) = &self.label {
            let file = rustix::fs::open(file.as_c_str(), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(file, request.as_bytes())?;
        }
        let kept = if self.installs { INSTALLING } else { CapabilitySet::empty() };
        if self.has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        let is_early =
            self.may_gain && self.filter.as_ref().map(Filter::install_privileged).transpose()?.is_some();
        match self.user {
            Some(user) if self.may_gain => take_ids(user, kept, INSTALLING)?,
            Some(user) => change_user(user, kept)?,
            None => {}
        }
        self.dir.as_deref().map(rustix::process::chdir).transpose()?;
        if let Some(ruleset) = &self.landlock {
            rustix::thread::set_no_new_privs(true)?;
            landlock::enter(ruleset)?;
        }
        self.refusals.as_ref().map(Filter::install).transpose()?;
        self.filter.as_ref().filter(|_| !is_early).map_or(Ok(None), Filter::install)
    }
}

/// Becomes `id` for good. Call it only in a process with one thread.
pub fn drop_privileges(id: u32) -> io::Result<()> {
    change_user((id, id), CapabilitySet::empty())
}

/// Becomes this user for good. With `installs`, the power over files stays.
pub fn assume(user: (u32, u32), installs: bool) -> io::Result<()> {
    change_user(user, if installs { INSTALLING } else { CapabilitySet::empty() })?;
    Ok(rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?)
}

fn change_user(user: (u32, u32), kept: CapabilitySet) -> io::Result<()> {
    take_ids(user, kept, kept)?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}

fn take_ids((uid, gid): (u32, u32), kept: CapabilitySet, bound: CapabilitySet) -> io::Result<()> {
    for capability in (0..libc::c_ulong::from(u64::BITS)).filter(|number| bound.bits() >> number & 1 == 0) {
        // SAFETY: this `prctl` takes integers only. rustix knows no capability newer than itself.
        match check(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) }) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => break,
            other => other?,
        };
    }
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid)?;

    Ok(rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?)
}

/// Has the kernel kill `pid` when the last writer of `pipe` closes, however that writer ends.
///
/// `pid` must hold this very read end. Unlike a parent-death signal, this survives a change of uid.
pub fn kill_on_close(pipe: BorrowedFd<'_>, pid: u32) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    let pid = libc::c_int::try_from(pid).map_err(io::Error::other)?;
    let flags = libc::O_ASYNC | libc::O_NONBLOCK;
    for (command, value) in [(libc::F_SETOWN, pid), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, flags)] {
        // SAFETY: these three commands take an integer and touch no memory. rustix lacks two of them.
        check(unsafe { libc::fcntl(pipe.as_raw_fd(), command, value) })?;
    }
    Ok(())
}

fn set_signal_mask(how: libc::c_int, signal: Option<libc::c_int>) -> io::Result<libc::sigset_t> {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set before anything reads it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        if let Some(signal) = signal {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        check(libc::sigprocmask(how, set.as_ptr(), std::ptr::null_mut()))?;
        Ok(set.assume_init())
    }
}

/// A child that has ended. The figures include the children that it waited for.
#[derive(Debug, Clone, Copy)]
pub struct Reaped {
    pub pid: u32,
    pub status: ExitStatus,
    pub cpu: Duration,
    pub peak_resident_bytes: u64,
}

/// Readable when a child has ended. For a process with one thread.
#[derive(Debug)]
pub struct Reaper(OwnedFd);

impl Reaper {
    pub fn new() -> io::Result<Reaper> {
        let set = set_signal_mask(libc::SIG_BLOCK, Some(libc::SIGCHLD))?;
        // SAFETY: the set is initialised, and the descriptor is new, so nothing else owns it.
        unsafe {
            let descriptor = check(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
            Ok(Reaper(OwnedFd::from_raw_fd(descriptor)))
        }
    }

    /// The children that have ended so far.
    pub fn ended(&self) -> impl Iterator<Item = Reaped> + use<> {
        // Signals coalesce, so one read clears them; an empty queue is as good.
        let _ = rustix::io::read(&self.0, &mut [0u8; size_of::<libc::signalfd_siginfo>()]);
        std::iter::from_fn(|| wait(libc::WNOHANG))
    }

    /// Waits for a child to end, unless there is none.
    pub fn next_to_end(&self) -> Option<Reaped> {
        wait(0)
    }
}

impl AsFd for Reaper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn wait(options: libc::c_int) -> Option<Reaped> {
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, so zeroes are valid, and both pointers outlive the call. Only
    // `wait4` reports a child's usage.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(-1, &mut status, options | libc::__WALL, &mut usage), usage)
    };
    let time = |t: libc::timeval| Duration::from_micros((t.tv_sec * 1_000_000 + t.tv_usec).unsigned_abs());
    Some(Reaped {
        pid: u32::try_from(pid).ok().filter(|&pid| pid > 0)?,
        status: ExitStatus::from_raw(status),
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        peak_resident_bytes: usage.ru_maxrss.unsigned_abs() << 10,
    })
}

/// Runs `work` in a child that has only the `kept` descriptors and the standard ones, so that no path through
/// `/proc/self` leads to the rest. `work` must use no other. Returns the child's pid.
pub fn fork_apart(namespaces: Namespaces, kept: &[RawFd], work: impl FnOnce()) -> io::Result<u32> {
    if let Some(child) = fork_into(namespaces)? {
        return Ok(child.as_raw_pid().unsigned_abs());
    }
    let (mut kept, mut first) = ([kept, &[RawFd::MAX]].concat(), 3);
    kept.sort_unstable();
    for next in kept {
        // SAFETY: this process never returns to the owners of these descriptors, nor runs their destructors.
        if first < next && unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) } == -1 {
            exit_forked(1);
        }
        first = first.max(next.saturating_add(1));
    }
    work();
    exit_forked(0)
}

/// Ends a forked child without running its parent's destructors a second time.
pub fn exit_forked(code: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn closing_the_pipe_kills_its_reader() {
        let (reader, writer) = io::pipe().unwrap();
        let mut child = Command::new("sleep").arg("20").stdin(reader.try_clone().unwrap()).spawn().unwrap();
        kill_on_close(reader.as_fd(), child.id()).unwrap();
        drop((reader, writer));
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}

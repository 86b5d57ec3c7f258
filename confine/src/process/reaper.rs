//! This module reaps children, and reports what they used.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use super::signal_mask::set_signal_mask;
use crate::errno::check;

/// A `ReapedChild` is a child that has ended. Its figures include the children that it waited for.
#[derive(Debug, Clone, Copy)]
pub struct ReapedChild {
    pub pid: u32,
    pub status: ExitStatus,
    pub cpu: Duration,
    pub peak_resident_bytes: u64,
}

/// A `Reaper` reaps the children of a single-threaded process. Its descriptor is readable when a child has ended.
#[derive(Debug)]
pub struct Reaper(OwnedFd);

impl Reaper {
    /// Blocks `SIGCHLD`, and opens a `signalfd` for it.
    pub fn new() -> io::Result<Reaper> {
        let set = set_signal_mask(libc::SIG_BLOCK, Some(libc::SIGCHLD))?;
        // SAFETY: the set is initialised, and the descriptor is new, so nothing else owns it.
        unsafe {
            let descriptor = check(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
            Ok(Reaper(OwnedFd::from_raw_fd(descriptor)))
        }
    }

    /// Reaps the children that have ended so far, without waiting.
    pub fn ended(&self) -> impl Iterator<Item = ReapedChild> + use<> {
        self.clear();
        std::iter::from_fn(|| wait(libc::WNOHANG))
    }

    /// Makes the descriptor unreadable until a child next ends, or stops for its tracer.
    pub fn clear(&self) {
        // Signals coalesce, so one read clears them; it does not matter if none is pending.
        let _ = rustix::io::read(&self.0, &mut [0u8; size_of::<libc::signalfd_siginfo>()]);
    }

    /// Waits for a child to end and reaps it. Returns `None` if there is no child.
    pub fn next_to_end(&self) -> Option<ReapedChild> {
        wait(0)
    }
}

impl AsFd for Reaper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn wait(options: libc::c_int) -> Option<ReapedChild> {
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, so zeroes are valid, and both pointers outlive the call. Only
    // `wait4` reports a child's usage.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(-1, &mut status, options | libc::__WALL, &mut usage), usage)
    };
    let time = |t: libc::timeval| Duration::from_micros((t.tv_sec * 1_000_000 + t.tv_usec).unsigned_abs());
    Some(ReapedChild {
        pid: u32::try_from(pid).ok().filter(|&pid| pid > 0)?,
        status: ExitStatus::from_raw(status),
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        peak_resident_bytes: usage.ru_maxrss.unsigned_abs() << 10,
    })
}

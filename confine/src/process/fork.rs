//! This module forks children that do their work without calling `exec`.

use std::io;
use std::os::fd::RawFd;

use crate::namespace::{Namespaces, fork_into};

/// Runs `work` in a forked child, and returns the child's pid.
///
/// The child has only the `kept` descriptors and the standard ones, so that no path through `/proc/self` leads to
/// the rest. `work` must use no other descriptor of the parent's.
pub fn fork_with_descriptors(namespaces: Namespaces, kept: &[RawFd], work: impl FnOnce()) -> io::Result<u32> {
    if let Some(child) = fork_into(namespaces)? {
        return Ok(child.as_raw_pid().unsigned_abs());
    }
    let mut kept = [kept, &[RawFd::MAX]].concat();
    kept.sort_unstable();
    // Each gap between two kept descriptors is closed with one call.
    let mut gap_start = 3;
    for next_kept in kept {
        if gap_start < next_kept {
            // SAFETY: this process never returns to the owners of these descriptors, nor runs their destructors.
            if unsafe { libc::syscall(libc::SYS_close_range, gap_start, next_kept - 1, 0) } == -1 {
                exit_forked(1);
            }
        }
        gap_start = gap_start.max(next_kept.saturating_add(1));
    }
    work();
    exit_forked(0)
}

/// Ends a forked child without running its parent's destructors a second time.
pub fn exit_forked(code: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code.into()) }
}

//! This module sets the calling thread's signal mask.

use std::io;
use std::mem::MaybeUninit;

use crate::errno::check;

/// Calls `sigprocmask` with a set that holds `signal` or nothing, and returns that set.
pub(super) fn set_signal_mask(how: libc::c_int, signal: Option<libc::c_int>) -> io::Result<libc::sigset_t> {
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

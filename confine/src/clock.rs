//! This module slews the system clock, for which there is no safe binding.

use std::io;

use crate::errno::check;

/// Has the clock gain `micros`, or lose them if they are negative, at half a millisecond a second. This replaces what is
/// left of an earlier slew.
pub fn slew(micros: i64) -> io::Result<()> {
    // SAFETY: `timex` holds only integers, for which zero is a valid value.
    let mut request: libc::timex = unsafe { std::mem::zeroed() };
    request.modes = libc::ADJ_OFFSET_SINGLESHOT;
    request.offset = micros;
    // SAFETY: `request` is a whole `timex`, and outlives the call.
    check(unsafe { libc::adjtimex(&raw mut request) })?;
    Ok(())
}

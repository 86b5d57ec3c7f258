//! This module has the calls on clocks for which there is no safe binding.

use std::io;
use std::time::Duration;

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

/// Returns the CPU time that a process has used, without its children's.
pub fn cpu_time_of(pid: u32) -> io::Result<Duration> {
    // This is the kernel's number for the process's clock. `clock_getcpuclockid` would make a system call to check it.
    let clock = (!pid.cast_signed() << 3) | 2;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` outlives the call.
    check(unsafe { libc::clock_gettime(clock, &raw mut time) })?;
    Ok(Duration::from_secs(time.tv_sec.unsigned_abs()) + Duration::from_nanos(time.tv_nsec.unsigned_abs()))
}

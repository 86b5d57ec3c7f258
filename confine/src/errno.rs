//! This module turns the return values of raw C calls into results.

use std::io;

/// Returns `errno` as an error if a C call returned -1, and otherwise the value that it returned.
pub(crate) fn check<T: Into<i64> + Copy>(returned: T) -> io::Result<T> {
    if returned.into() == -1 { Err(io::Error::last_os_error()) } else { Ok(returned) }
}

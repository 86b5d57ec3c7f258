//! Walks an error's chain of causes.

use std::error::Error;
use std::io;

/// Returns `error` and each of its causes, outermost first.
///
/// This includes the error that an `io::Error` wraps, which `Error::source` skips.
pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| {
        match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
            Some(wrapped) => Some(wrapped as &(dyn Error + 'static)),
            None => error.source(),
        }
    })
}

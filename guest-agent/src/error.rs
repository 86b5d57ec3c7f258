//! Errors here carry their kind, which decides what the API's caller is told.

use std::io;
use std::path::Path;

use flashpan_protocol::{FailureKind, Reply};
use rustix::io::Errno;

/// A `GuestError` is the failure of a request, with the kind under which the host reports it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct GuestError {
    kind: FailureKind,
    message: String,
}

impl GuestError {
    /// Makes an error of any kind.
    pub fn new(kind: FailureKind, message: impl Into<String>) -> GuestError {
        GuestError { kind, message: message.into() }
    }

    /// Says that the policy does not fit what is in the sandbox, which the caller has to correct.
    pub fn policy(message: String) -> GuestError {
        GuestError::new(FailureKind::Policy, message)
    }

    /// Says that the image cannot start the program that a run names.
    pub fn image(message: String) -> GuestError {
        GuestError::new(FailureKind::Image, message)
    }

    /// Classifies the failure of a system call on a path that the caller named.
    pub fn at_path(path: &Path, error: impl Into<io::Error>) -> GuestError {
        let error = error.into();
        let kind = match Errno::from_io_error(&error) {
            Some(Errno::NOENT) => FailureKind::NotFound,
            Some(Errno::EXIST | Errno::NOTEMPTY) => FailureKind::Exists,
            Some(Errno::ACCESS | Errno::PERM | Errno::ROFS) => FailureKind::Denied,
            Some(Errno::NOSPC | Errno::DQUOT) => FailureKind::DiskFull,
            Some(Errno::AGAIN | Errno::MFILE) => FailureKind::Busy,
            _ => FailureKind::Invalid,
        };
        GuestError::new(kind, format!("{:.1000}: {error}", path.to_string_lossy()))
    }
}

/// Returns the reply that reports `error` to the host. An error that holds no [`GuestError`] counts as a
/// failure of the sandbox itself, unless the disk is full.
pub fn failure_reply(error: &anyhow::Error) -> Reply {
    let io_errno = error.downcast_ref::<io::Error>().and_then(Errno::from_io_error);
    let errno = io_errno.or(error.downcast_ref::<Errno>().copied());
    let kind = match error.downcast_ref::<GuestError>() {
        Some(classified) => classified.kind,
        None if errno == Some(Errno::NOSPC) => FailureKind::DiskFull,
        None => FailureKind::Sandbox,
    };
    Reply::Failed { message: format!("{error:#}"), kind }
}

//! Whose fault a failure is, which decides what the caller is told.

use std::io;

use flashpan_protocol::{Blame, Reply};
use rustix::io::Errno;

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct Fault(pub Blame, pub String);

/// The policy does not fit what is in the sandbox, which is the caller's to mend.
pub fn misfit(message: String) -> Fault {
    Fault(Blame::Policy, message)
}

/// The image cannot start the program that a run names.
pub fn lacking(message: String) -> Fault {
    Fault(Blame::Image, message)
}

/// For a call on a path that the caller named.
pub fn at(path: &std::path::Path, error: impl Into<io::Error>) -> Fault {
    let error = error.into();
    let blame = match Errno::from_io_error(&error) {
        Some(Errno::NOENT) => Blame::NotFound,
        Some(Errno::EXIST | Errno::NOTEMPTY) => Blame::Exists,
        Some(Errno::ACCESS | Errno::PERM | Errno::ROFS) => Blame::Denied,
        Some(Errno::NOSPC | Errno::DQUOT) => Blame::DiskFull,
        Some(Errno::AGAIN | Errno::MFILE) => Blame::Busy,
        _ => Blame::Invalid,
    };
    Fault(blame, format!("{:.1000}: {error}", path.to_string_lossy()))
}

pub fn reply(error: &anyhow::Error) -> Reply {
    let errno = error.downcast_ref::<io::Error>().and_then(Errno::from_io_error);
    let blame = match (error.downcast_ref(), errno.or(error.downcast_ref().copied())) {
        (Some(Fault(blame, _)), _) => *blame,
        (None, Some(Errno::NOSPC)) => Blame::DiskFull,
        _ => Blame::Sandbox,
    };
    Reply::Failed { message: format!("{error:#}"), blame }
}

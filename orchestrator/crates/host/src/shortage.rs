//! Recognises errors that mean the host has run out of something, and says how to cure them.
//!
//! A shortage is found by the error number in an error's chain of causes. Where an error has to become text, to be
//! cloned or because another process reported it, a [`FlatError`] carries the shortage beside the text.

use std::error::Error;
use std::io::{self, ErrorKind};

use rustix::io::Errno;

use crate::error_chain::causes;

/// A `Shortage` names a resource that the host has run out of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shortage {
    DiskSpace,
    FileDescriptors,
    Memory,
}

impl Shortage {
    /// Returns the shortage that `error` or one of its causes stands for.
    pub fn of(error: &(dyn Error + 'static)) -> Option<Shortage> {
        causes(error).find_map(|cause| {
            if let Some(flat) = cause.downcast_ref::<FlatError>() {
                flat.shortage
            } else if let Some(errno) = cause.downcast_ref::<Errno>() {
                Shortage::of_io(&io::Error::from(*errno))
            } else {
                Shortage::of_io(cause.downcast_ref()?)
            }
        })
    }

    fn of_io(error: &io::Error) -> Option<Shortage> {
        match (error.kind(), Errno::from_io_error(error)) {
            (ErrorKind::StorageFull, _) => Some(Shortage::DiskSpace),
            (ErrorKind::OutOfMemory, _) => Some(Shortage::Memory),
            (_, Some(Errno::MFILE | Errno::NFILE)) => Some(Shortage::FileDescriptors),
            _ => None,
        }
    }

    /// Returns what the operator can do about this shortage.
    pub fn cure(self) -> &'static str {
        match self {
            Shortage::DiskSpace => "make room on the disk of FLASHPAN_HOME or FLASHPAN_CACHE",
            Shortage::FileDescriptors => "retry, and raise the server's limit on open files (`LimitNOFILE`)",
            Shortage::Memory => "retry, and lower `--max-running` or give the server more memory",
        }
    }
}

/// A `FlatError` is an error reduced to its message and to the shortage behind it, if there is one.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct FlatError {
    message: String,
    shortage: Option<Shortage>,
}

impl FlatError {
    /// Flattens an error of this process. It replaces `format!("{error:#}")` wherever the text becomes an error again.
    pub fn new(error: &anyhow::Error) -> FlatError {
        FlatError { message: format!("{error:#}"), shortage: Shortage::of(error.as_ref()) }
    }

    /// Classifies a failure that another process reported as text: a helper, the agent, Firecracker or a build script.
    ///
    /// Call this once, where the text enters this process.
    pub fn from_other_process(message: impl Into<String>) -> FlatError {
        // These are `strerror`'s words in glibc and in musl, and the agent's for descriptors that did not arrive.
        const PHRASES: [(&str, Shortage); 6] = [
            ("No space left on device", Shortage::DiskSpace),
            ("Too many open files", Shortage::FileDescriptors),
            ("No file descriptors available", Shortage::FileDescriptors),
            ("out of descriptors", Shortage::FileDescriptors),
            ("Cannot allocate memory", Shortage::Memory),
            ("Out of memory (os error", Shortage::Memory),
        ];
        let message = message.into();
        let found = PHRASES.iter().find(|(phrase, _)| message.contains(phrase));
        FlatError { shortage: found.map(|(_, shortage)| *shortage), message }
    }

    /// Appends `separator` and the `output` of the process that failed, which is classified as it enters.
    pub fn with_output(self, separator: &str, output: &str) -> FlatError {
        let shortage = self.shortage.or(FlatError::from_other_process(output).shortage);
        FlatError { message: format!("{}{separator}{output}", self.message), shortage }
    }

    /// Returns the same error with the message that `rewrite` makes of the present one.
    pub fn map_message(self, rewrite: impl FnOnce(&str) -> String) -> FlatError {
        FlatError { message: rewrite(&self.message), shortage: self.shortage }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    fn shortage_of(error: impl Into<anyhow::Error>) -> Option<Shortage> {
        Shortage::of(error.into().context("doing something").as_ref())
    }

    #[test]
    fn a_shortage_is_found_by_its_error_number_at_any_depth() {
        assert_eq!(shortage_of(Errno::NOSPC), Some(Shortage::DiskSpace));
        assert_eq!(shortage_of(io::Error::from(Errno::NOMEM)), Some(Shortage::Memory));
        assert_eq!(
            shortage_of(io::Error::other(io::Error::from(Errno::MFILE))),
            Some(Shortage::FileDescriptors)
        );
        assert_eq!(shortage_of(Errno::NOENT), None);
    }

    #[test]
    fn a_message_of_this_process_is_never_read() {
        assert_eq!(shortage_of(anyhow!("no file is called `Too many open files`")), None);
    }

    #[test]
    fn a_flattened_error_keeps_its_shortage() {
        let flat = FlatError::new(&anyhow!(Errno::NFILE).context("starting"));
        let reworded = flat.map_message(|message| format!("{message}; its console is empty"));
        assert!(reworded.to_string().starts_with("starting: "));
        assert_eq!(shortage_of(reworded), Some(Shortage::FileDescriptors));
    }

    #[test]
    fn another_processs_text_is_classified() {
        let reported = FlatError::from_other_process("tar: ./usr: Cannot mkdir: No space left on device");
        assert_eq!(shortage_of(reported), Some(Shortage::DiskSpace));
        let quoted = FlatError::new(&anyhow!("it ended")).with_output(": ", "fork: Cannot allocate memory");
        assert_eq!(shortage_of(quoted), Some(Shortage::Memory));
        assert_eq!(shortage_of(FlatError::from_other_process("tar: no such file")), None);
    }
}

//! Reducing a sandbox's failure to its message, without losing a shortage on the host that lies behind it.

use flashpan_host::shortage::FlatError;

use crate::agent::AgentError;
use crate::firecracker::ConsoleError;

/// Flattens a sandbox's failure. An agent or a microVM's console can report a shortage only as text, so an error that
/// quotes one of them is classified as another process's.
pub fn flatten_error(error: &anyhow::Error) -> FlatError {
    if error.is::<AgentError>() || error.is::<ConsoleError>() {
        FlatError::from_other_process(format!("{error:#}"))
    } else {
        FlatError::new(error)
    }
}

#[cfg(test)]
mod tests {
    use flashpan_host::shortage::Shortage;
    use flashpan_protocol::FailureKind;

    use super::*;

    #[test]
    fn a_shortage_that_the_agent_reports_is_recognised() {
        let reported =
            AgentError { message: "Too many open files (os error 24)".into(), blame: FailureKind::Sandbox };
        let error = anyhow::Error::new(reported).context("starting the program");
        assert_eq!(Shortage::of(&flatten_error(&error)), Some(Shortage::FileDescriptors));
    }
}

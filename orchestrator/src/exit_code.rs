//! The exit codes that Flashpan chooses itself. They follow the conventions of shells and of `timeout`.

/// The program met its time limit.
pub const TIMED_OUT: u8 = 124;
/// Flashpan itself failed, as opposed to the program.
pub const FAILED: u8 = 125;
/// A shell reports this for SIGHUP.
pub const HUNG_UP: u8 = 128 + 1;
/// A shell reports this for SIGINT.
pub const INTERRUPTED: u8 = 128 + 2;
/// A shell reports this for SIGKILL.
pub const KILLED: u8 = 128 + 9;
/// A shell reports this for SIGPIPE: the reader of the output has gone.
pub const BROKEN_PIPE: u8 = 128 + 13;
/// A shell reports this for SIGTERM.
pub const TERMINATED: u8 = 128 + 15;

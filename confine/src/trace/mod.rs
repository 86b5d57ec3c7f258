//! This module controls another process through `ptrace`: it stops the process, reads and writes its state, and has it
//! make system calls.

mod injection;
mod registers;
mod tracee;

pub use self::injection::SignalAction;
pub use self::registers::{ProcessorState, Registers};
pub use self::tracee::{Stop, Tracee};

/// The registers and instructions here are those of x86-64. On any other processor, nothing may be traced.
pub const IS_SUPPORTED: bool = cfg!(target_arch = "x86_64");

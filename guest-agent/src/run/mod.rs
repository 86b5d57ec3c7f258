//! A run is one program, from the host's request to the report of how it ended. Start reading in [`handler`].

mod disk_monitor;
pub mod handler;
mod meter;
mod pipes;
mod syscall_supervisor;

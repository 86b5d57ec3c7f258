//! A run is one program, from the host's request to the report of how it ended. Start reading in [`handler`].

mod disk_monitor;
pub mod handler;
pub mod link;
pub mod meter;
mod pipes;
mod syscall_supervisor;
mod time_limits;

/// Returns whether the run's time decides a verdict. The host credits only such runs with their waits for a CPU.
pub fn is_graded(run: &flashpan_protocol::RunRequest) -> bool {
    !run.max_cpu_wait.is_zero()
}

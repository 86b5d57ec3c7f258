//! In a sandbox that is made for cells, the agent serves the host from one cell after another.
//!
//! The spawner itself only forks. Each fork is PID 1 of a cell, and serves the host's connection as the agent
//! of a whole sandbox would. So what a caller sends is never in a process that outlives its cell.
//!
//! The spawner and each cell share a socket. The spawner sends one byte when it is that cell's turn. The cell
//! sends one back when its programs have gone and the host wants another cell, and otherwise just exits.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use flashpan_confine::namespace;
use flashpan_confine::process::exit_forked;
use rustix::process::{Pid, WaitOptions};

use crate::cell::CellSpec;
use crate::guest::{CellState, Guest};
use crate::python::zygote::PythonZygote;
use crate::server::{self, SessionEnd};

/// A cell's files count as memory until the cell has gone, so the next cell waits for one that wrote more
/// than this.
const MAX_LINGERING_BYTES: u64 = 1 << 20;

/// A cell sends this byte if the next cell must wait until it has gone.
const WAIT_FOR_EXIT: u8 = 0;
/// A cell sends this byte if the next cell may start at once.
const START_NEXT: u8 = 1;

/// A `CellSpawner` is a sandbox's agent once it does nothing but fork cells.
#[derive(Debug)]
pub struct CellSpawner {
    /// The sandbox, whose root must still be the shared one.
    pub sandbox: Guest,
    /// The zygote that forks the cells' Python workers.
    pub zygote: Option<PythonZygote>,
    /// The connection to the host, which each cell serves in turn.
    pub host_socket: OwnedFd,
}

/// A `ServingCell` is the cell whose turn it is.
struct ServingCell {
    pid: Pid,
    socket: UnixStream,
}

impl CellSpawner {
    /// Forks cells until the host hangs up.
    ///
    /// Making and ending namespaces is mostly waiting on the kernel. So while one cell serves, the next is
    /// built and the last is torn down.
    pub fn run(self) -> Result<()> {
        // Cells share the loopback interface, where a closed connection would keep its port from the next.
        fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0").context("readying the loopback interface")?;
        let spec = CellSpec::default();
        let mut serving: Option<ServingCell> = None;
        let mut exiting: Option<Pid> = None;
        loop {
            let (mut next_socket, cell_end) = UnixStream::pair()?;
            let Some(next_pid) = namespace::fork_into(spec.namespaces()).context("making a cell")? else {
                drop(next_socket);
                drop(serving);
                exit_forked(u8::from(self.serve_as_cell(&spec, cell_end).is_err()));
            };
            drop(cell_end);
            if let Some(pid) = exiting.take() {
                reap(pid)?;
            }
            if let Some(mut cell) = serving {
                let mut report = [0];
                if cell.socket.read(&mut report)? == 0 {
                    return Ok(());
                }
                if report == [WAIT_FOR_EXIT] {
                    reap(cell.pid)?;
                } else {
                    exiting = Some(cell.pid);
                }
            }
            next_socket.write_all(&[0])?;
            serving = Some(ServingCell { pid: next_pid, socket: next_socket });
        }
    }

    /// Runs in the fork: builds the cell, waits for its turn, and serves the host.
    fn serve_as_cell(self, spec: &CellSpec<'_>, mut spawner_socket: UnixStream) -> Result<()> {
        let CellSpawner { sandbox, zygote, host_socket } = self;
        let built = spec.build(&sandbox, &sandbox.config);
        spawner_socket.read_exact(&mut [0])?;
        let scratch = match built {
            Ok(scratch) => scratch,
            Err(error) => return server::refuse_all(host_socket, &error.context("making a cell")),
        };
        let scratch_root = scratch.as_fd().try_clone_to_owned()?;
        let mut guest = Guest::new(sandbox.config, sandbox.isolation, sandbox.cgroup);
        guest.scratch = Some(scratch);
        guest.cell = Some(CellState { zygote, has_run_program: false });

        if server::serve_socket(guest, host_socket)? == SessionEnd::NextCellWanted {
            let space = rustix::fs::fstatvfs(scratch_root)?;
            let used_bytes = (space.f_blocks - space.f_bfree) * space.f_frsize;
            let report = if used_bytes <= MAX_LINGERING_BYTES { START_NEXT } else { WAIT_FOR_EXIT };
            spawner_socket.write_all(&[report])?;
        }
        Ok(())
    }
}

fn reap(cell: Pid) -> Result<()> {
    rustix::process::waitpid(Some(cell), WaitOptions::empty())?;
    Ok(())
}

//! A child process that cannot outlive its owner.

use std::io;
use std::process::{Child, Command, ExitStatus};

use flashpan_confine::ipc::IpcSocket;
use rustix::process::{Pid, Signal};

/// A `ChildProcess` is a running child. Dropping it ends the process and waits until the process has gone.
#[derive(Debug)]
pub struct ChildProcess {
    child: Child,
    /// Only a helper has a socket, and closing it ends the helper. The helper then kills its namespace and waits for it,
    /// which a signal would not let it do.
    socket: Option<IpcSocket>,
}

impl ChildProcess {
    /// Starts `command`. For a helper, `socket` is this process's end of the socket pair that the helper was given.
    pub fn spawn(command: &mut Command, socket: Option<IpcSocket>) -> io::Result<ChildProcess> {
        Ok(ChildProcess { child: command.spawn()?, socket })
    }

    /// Returns the process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Opens the process's network namespace. Without root, this works only until the process changes its ids.
    pub fn network_namespace(&self) -> io::Result<std::os::fd::OwnedFd> {
        Ok(std::fs::File::open(format!("/proc/{}/ns/net", self.id()))?.into())
    }

    /// Returns the socket to a helper, and fails for any other process.
    pub fn ipc_socket(&self) -> io::Result<&IpcSocket> {
        self.socket.as_ref().ok_or_else(|| io::Error::other("the process is no helper"))
    }

    /// Returns the exit status if the process has ended. It does not block.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Blocks until the process ends.
    pub fn wait_blocking(&mut self) -> io::Result<ExitStatus> {
        self.child.wait()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // These calls fail only if the process has been reaped already.
        if self.socket.take().is_none() {
            let _ = self.child.kill();
        } else if self.status().is_none() {
            // A helper that someone has stopped would never see its socket close.
            let _ = rustix::process::kill_process(Pid::from_child(&self.child), Signal::CONT);
        }
        let _ = self.child.wait();
    }
}

//! This module ties a process's life to a pipe.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::errno::check;

/// Makes the kernel kill `pid` when the last writer of `pipe` closes, however that writer ends.
///
/// `pid` must hold this very read end. Unlike a parent-death signal, this survives a change of uid.
pub fn kill_on_close(pipe: BorrowedFd<'_>, pid: u32) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    let pid = libc::c_int::try_from(pid).map_err(io::Error::other)?;
    let flags = libc::O_ASYNC | libc::O_NONBLOCK;
    for (command, value) in [(libc::F_SETOWN, pid), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, flags)] {
        // SAFETY: these three commands take an integer and touch no memory. rustix lacks two of them.
        check(unsafe { libc::fcntl(pipe.as_raw_fd(), command, value) })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn closing_the_pipe_kills_its_reader() {
        let (reader, writer) = io::pipe().unwrap();
        let mut child = Command::new("sleep").arg("20").stdin(reader.try_clone().unwrap()).spawn().unwrap();
        kill_on_close(reader.as_fd(), child.id()).unwrap();
        drop(reader);
        drop(writer);
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}

//! This module confines a child between `fork` and `exec`.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, Rlimit};

use super::fork::exit_forked;
use super::privileges::{INSTALL_CAPABILITIES, change_user, change_user_for_good, kept_capabilities};
use super::signal_mask::set_signal_mask;
use crate::errno::check;
use crate::ipc::IpcSocket;
use crate::landlock;
use crate::namespace::{Namespaces, fork_into, unshare};
use crate::seccomp::SyscallFilter;

/// A `Confinement` lists what a child does to itself between `fork` and `exec`.
#[derive(Debug, Default)]
pub struct Confinement {
    /// The child joins a cgroup through these files, from [`crate::cgroup::ControlGroup::open_join_files`].
    pub cgroup: Vec<OwnedFd>,
    /// The child moves into new namespaces of these kinds.
    pub namespaces: Option<Namespaces>,
    /// Each entry is a resource, its soft limit and its hard limit.
    pub rlimits: Vec<(Resource, u64, u64)>,
    /// The child and its descendants get no transparent huge pages, whatever the host's setting.
    pub disables_huge_pages: bool,
    /// The child writes this request to this security module's file in `/proc`.
    pub label: Option<(CString, String)>,
    /// The child becomes this uid and gid, and can gain no capability unless `allows_setuid` is set.
    pub user: Option<(u32, u32)>,
    /// The child keeps the capabilities that installing software takes, rather than none.
    pub keeps_install_capabilities: bool,
    /// Setuid programs may gain the capabilities that installing software takes. `no_new_privs` then stays off, so
    /// `filter` is installed before the change of user, while the child is still privileged enough.
    pub allows_setuid: bool,
    /// The child enters this directory after it has become the user, because the user may have made it a link.
    pub dir: Option<CString>,
    /// Standard input becomes the controlling terminal.
    pub has_terminal: bool,
    /// The child enters this Landlock ruleset.
    pub landlock: Option<OwnedFd>,
    /// This filter is installed before `filter`, to refuse some calls with a plainer error.
    pub deny_filter: Option<SyscallFilter>,
    pub filter: Option<SyscallFilter>,
    /// These become the program's descriptors from 3 on. Their own numbers must be above those.
    pub inherited: Vec<OwnedFd>,
    /// The parent traces the child, which stops once it has executed its program.
    pub is_traced: bool,
}

impl Confinement {
    /// Makes `command` confine its child. The child also leads a new session, out of reach of the terminal's signals.
    pub fn apply_to(self, command: &mut Command) {
        // SAFETY: `enter` makes only system calls: it takes no lock and allocates nothing.
        unsafe { command.pre_exec(move || self.enter().map(drop)) };
    }

    /// Starts `command` under a filter that has a listener, and returns the child's pid and the listener's descriptor.
    ///
    /// `Command::spawn` cannot do this, because it waits for the `exec`, which the filter may hold back until the
    /// listener answers. This fails if the caller has other threads.
    pub fn spawn_with_listener(self, mut command: Command) -> io::Result<(u32, OwnedFd)> {
        let (parent_end, child_end) = IpcSocket::pair()?;
        let Some(child) = fork_into(Namespaces::empty())? else {
            let confine_and_send_listener = move || {
                let listener = self.enter()?.ok_or(io::ErrorKind::InvalidInput)?;
                child_end.send(&(), &[listener.as_fd()])
            };
            // SAFETY: `exec` runs this in the present process, which has one thread.
            let error = unsafe { command.pre_exec(confine_and_send_listener) }.exec();
            eprintln!("flashpan: {}: {error}", command.get_program().display());
            exit_forked(126)
        };
        drop(child_end);
        drop(command);
        let ((), mut descriptors) = parent_end.receive()?;
        let listener = descriptors.pop().ok_or(io::ErrorKind::InvalidData)?;
        Ok((child.as_raw_pid().unsigned_abs(), listener))
    }

    /// Confines the calling process, and returns the listener's descriptor if the filter has a listener.
    fn enter(&self) -> io::Result<Option<OwnedFd>> {
        reset_inherited_state()?;
        self.enter_cgroup_and_namespaces()?;
        for &(resource, soft, hard) in &self.rlimits {
            rustix::process::setrlimit(resource, Rlimit { current: Some(soft), maximum: Some(hard) })?;
        }
        if self.disables_huge_pages {
            rustix::thread::disable_transparent_huge_pages(true)?;
        }
        if let Some((file, request)) = &self.label {
            let file = rustix::fs::open(file.as_c_str(), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(file, request.as_bytes())?;
        }
        if self.has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        if self.allows_setuid
            && let Some(filter) = &self.filter
        {
            filter.install_privileged()?;
        }
        self.become_user()?;
        if let Some(dir) = &self.dir {
            rustix::process::chdir(dir.as_c_str())?;
        }
        if let Some(ruleset) = &self.landlock {
            rustix::thread::set_no_new_privs(true)?;
            landlock::enter(ruleset)?;
        }
        // This comes after the last use of any descriptor that it could replace.
        for (number, descriptor) in (3..).zip(&self.inherited) {
            // SAFETY: only `exec` follows, which would close the descriptor that this replaces.
            check(unsafe { libc::dup2(descriptor.as_raw_fd(), number) })?;
        }
        if self.is_traced {
            // SAFETY: this request takes no pointer.
            check(unsafe { libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0) })?;
        }
        if let Some(filter) = &self.deny_filter {
            filter.install()?;
        }
        match &self.filter {
            Some(filter) if !self.allows_setuid => filter.install(),
            _ => Ok(None),
        }
    }

    fn enter_cgroup_and_namespaces(&self) -> io::Result<()> {
        for join_file in &self.cgroup {
            rustix::io::write(join_file, b"0")?;
        }
        if let Some(namespaces) = self.namespaces {
            unshare(namespaces)?;
        }
        Ok(())
    }

    fn become_user(&self) -> io::Result<()> {
        let Some((uid, gid)) = self.user else { return Ok(()) };
        let kept = kept_capabilities(self.keeps_install_capabilities);
        if self.allows_setuid {
            change_user(uid, gid, kept, INSTALL_CAPABILITIES)
        } else {
            change_user_for_good(uid, gid, kept)
        }
    }
}

/// Undoes what the child inherited from whatever started Flashpan: signal settings, the session and descriptors.
fn reset_inherited_state() -> io::Result<()> {
    set_signal_mask(libc::SIG_SETMASK, None)?;
    // A server under `nohup` or `&` ignores these signals, and its sandboxes must not.
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: this restores the default action, and installs no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    rustix::process::setsid()?;
    // SAFETY: with this flag the call closes nothing before `exec`, so no owner is disturbed.
    check(unsafe { libc::syscall(libc::SYS_close_range, 3, i32::MAX, libc::CLOSE_RANGE_CLOEXEC) })?;
    Ok(())
}

//! This module receives and answers seccomp user notifications: the calls that a filter holds back.

use std::borrow::Cow;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use syscalls::Sysno;

use super::call::Syscall;
use super::profile::SeccompProfile;
use crate::errno::check;

const SECCOMP_USER_NOTIF_FLAG_CONTINUE: u32 = 1;

/// A `SeccompListener` is the supervisor's end of a filter that listens.
#[derive(Debug)]
pub struct SeccompListener {
    descriptor: OwnedFd,
    profile: SeccompProfile,
}

/// A `SeccompNotification` is a held-back call, whose thread is waiting for an answer.
#[derive(Debug)]
pub struct SeccompNotification {
    id: u64,
    /// This is the id of the waiting thread.
    pub thread: u32,
    pub name: Cow<'static, str>,
    pub call: Syscall,
}

/// A `SeccompResponse` decides the result of a held-back call.
#[derive(Debug)]
pub enum SeccompResponse {
    /// The kernel carries the call out. The caller's memory may have changed by then, so this answer must never
    /// rest on what was read there.
    Proceed,
    /// The listener has done the call's work, and the call returns 0.
    Done,
    /// The call returns a copy of this descriptor.
    Opened(OwnedFd),
    /// The call fails with this error.
    Fail(Errno),
}

impl SeccompListener {
    /// Wraps the descriptor that installing a filter for `profile` returned.
    pub fn new(descriptor: OwnedFd, profile: SeccompProfile) -> SeccompListener {
        SeccompListener { descriptor, profile }
    }

    /// Returns the next held-back call, and blocks unless the listener is readable. It fails if the calling thread has
    /// been interrupted meanwhile.
    pub fn receive(&self) -> io::Result<SeccompNotification> {
        // SAFETY: the struct is plain integers, and the kernel insists on zeroes.
        let mut notification: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this request writes one `seccomp_notif`.
        check(unsafe {
            libc::ioctl(self.descriptor.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notification)
        })?;
        let known = usize::try_from(notification.data.nr).ok().and_then(Sysno::new);
        let name = known.map_or_else(
            || format!("syscall {}", notification.data.nr).into(),
            |call| Cow::from(call.name()),
        );
        let call = Syscall::decode(&self.profile, &name, notification.data.args);
        Ok(SeccompNotification { id: notification.id, thread: notification.pid, name, call })
    }

    /// Answers a held-back call. It fails if the calling thread has been interrupted meanwhile.
    pub fn answer(&self, notification: &SeccompNotification, answer: SeccompResponse) -> io::Result<()> {
        let mut response = libc::seccomp_notif_resp { id: notification.id, val: 0, error: 0, flags: 0 };
        match answer {
            SeccompResponse::Proceed => response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE,
            SeccompResponse::Done => {}
            SeccompResponse::Fail(errno) => response.error = -errno.raw_os_error(),
            SeccompResponse::Opened(file) => match self.add_descriptor(notification, &file) {
                Ok(number) => response.val = number.into(),
                Err(error) => response.error = -error.raw_os_error().unwrap_or(libc::EIO),
            },
        }
        // SAFETY: this request reads one `seccomp_notif_resp`.
        check(unsafe {
            libc::ioctl(self.descriptor.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response)
        })?;
        Ok(())
    }

    /// Copies `file` into the calling process, and returns its number there.
    fn add_descriptor(&self, notification: &SeccompNotification, file: &OwnedFd) -> io::Result<i32> {
        let request = libc::seccomp_notif_addfd {
            id: notification.id,
            flags: 0,
            srcfd: file.as_raw_fd().cast_unsigned(),
            newfd: 0,
            newfd_flags: libc::O_CLOEXEC.cast_unsigned(),
        };
        // SAFETY: this request reads one `seccomp_notif_addfd`.
        check(unsafe {
            libc::ioctl(self.descriptor.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request)
        })
    }
}

impl AsFd for SeccompListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

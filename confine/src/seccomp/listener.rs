//! This module receives and answers seccomp user notifications: the calls that a filter holds back.

use std::borrow::Cow;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use syscalls::Sysno;

use super::call::Call;
use super::profile::Profile;
use crate::errno::check;

const SECCOMP_USER_NOTIF_FLAG_CONTINUE: u32 = 1;

/// A `SeccompListener` is the supervisor's end of a filter that listens.
#[derive(Debug)]
// RENAME: SeccompListener
pub struct Listener {
    descriptor: OwnedFd,
    profile: Profile,
}

/// A `SeccompNotification` is a held-back call, whose thread is waiting for an answer.
#[derive(Debug)]
// RENAME: SeccompNotification
pub struct Notice {
    id: u64,
    /// This is the id of the waiting thread.
    pub thread: u32,
    pub name: Cow<'static, str>,
    pub call: Call,
}

/// A `SeccompResponse` decides the result of a held-back call.
#[derive(Debug)]
// RENAME: SeccompResponse
pub enum Answer {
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

impl Listener {
    /// Wraps the descriptor that installing a filter for `profile` returned.
    pub fn new(descriptor: OwnedFd, profile: Profile) -> Listener {
        Listener { descriptor, profile }
    }

    /// Returns the next held-back call, and blocks unless the listener is readable. It fails if the calling thread has
    /// been interrupted meanwhile.
    pub fn receive(&self) -> io::Result<Notice> {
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
        let call = Call::decode(&self.profile, &name, notification.data.args);
        Ok(Notice { id: notification.id, thread: notification.pid, name, call })
    }

    /// Answers a held-back call. It fails if the calling thread has been interrupted meanwhile.
    pub fn answer(&self, notification: &Notice, answer: Answer) -> io::Result<()> {
        let mut response = libc::seccomp_notif_resp { id: notification.id, val: 0, error: 0, flags: 0 };
        match answer {
            Answer::Proceed => response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE,
            Answer::Done => {}
            Answer::Fail(errno) => response.error = -errno.raw_os_error(),
            Answer::Opened(file) => match self.add_descriptor(notification, &file) {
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
    fn add_descriptor(&self, notification: &Notice, file: &OwnedFd) -> io::Result<i32> {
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

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

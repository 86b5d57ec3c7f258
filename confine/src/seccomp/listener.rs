//! Hearing the calls that a filter holds back, and answering them.

use std::borrow::Cow;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use syscalls::Sysno;

use super::{Call, Profile};
use crate::check;

#[derive(Debug)]
pub struct Listener {
    descriptor: OwnedFd,
    profile: Profile,
}

/// A call whose thread is waiting.
#[derive(Debug)]
pub struct Notice {
    id: u64,
    pub thread: u32,
    pub name: Cow<'static, str>,
    pub call: Call,
}

#[derive(Debug)]
pub enum Answer {
    /// The kernel carries it out. The caller's memory may have changed by then, so this must never
    /// rest on what was read there.
    Proceed,
    /// The listener has done it, and it returns 0.
    Done,
    /// It returns a copy of this descriptor.
    Opened(OwnedFd),
    Fail(Errno),
}

impl Listener {
    pub fn new(descriptor: OwnedFd, profile: Profile) -> Listener {
        Listener { descriptor, profile }
    }

    /// Blocks unless the listener is readable. Fails if the caller has been interrupted meanwhile.
    pub fn receive(&self) -> io::Result<Notice> {
        // SAFETY: it is plain integers, and the kernel insists on zeroes.
        let mut notice: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this request writes one `seccomp_notif`.
        check(unsafe {
            libc::ioctl(self.descriptor.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice)
        })?;
        let known = usize::try_from(notice.data.nr).ok().and_then(Sysno::new);
        let name =
            known.map_or_else(|| format!("syscall {}", notice.data.nr).into(), |call| Cow::from(call.name()));
        let call = Call::decode(&self.profile, &name, notice.data.args);
        Ok(Notice { id: notice.id, thread: notice.pid, name, call })
    }

    /// Fails if the caller has been interrupted meanwhile.
    pub fn answer(&self, notice: &Notice, answer: Answer) -> io::Result<()> {
        let mut response = libc::seccomp_notif_resp { id: notice.id, val: 0, error: 0, flags: 0 };
        match answer {
            Answer::Proceed => response.flags = 1,
            Answer::Done => {}
            Answer::Fail(errno) => response.error = -errno.raw_os_error(),
            Answer::Opened(file) => match self.lend(notice, &file) {
                Ok(number) => response.val = number.into(),
                Err(error) => response.error = -error.raw_os_error().unwrap_or(libc::EIO),
            },
        }
        // SAFETY: this request reads one `seccomp_notif_resp`.
        check(unsafe {
            libc::ioctl(self.descriptor.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response)
        })
        .map(drop)
    }

    fn lend(&self, notice: &Notice, file: &OwnedFd) -> io::Result<i32> {
        let request = libc::seccomp_notif_addfd {
            id: notice.id,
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

//! The few `ioctl`s that Flashpan needs, none of which has a safe binding.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::check;

/// Mixes `entropy` into the kernel's pool and makes every generator start afresh from it.
pub fn reseed(entropy: &[u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: libc::c_int,
        bytes: libc::c_int,
        buffer: [u8; 32],
    }
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

    let random = File::open("/dev/urandom")?;
    let info = PoolInfo { bits: 256, bytes: 32, buffer: *entropy };
    // SAFETY: `info` has the layout of `rand_pool_info` and holds as many bytes as it declares.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &raw const info) })?;
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) }).map(drop)
}

/// Brings up `lo` in the caller's network namespace.
pub fn loopback_up() -> io::Result<()> {
    const IFF_UP: libc::c_short = 1;
    let socket =
        rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut name = [0; libc::IFNAMSIZ];
    name[..2].copy_from_slice(&b"lo".map(|byte| libc::c_char::from_ne_bytes([byte])));
    let request =
        libc::ifreq { ifr_name: name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: IFF_UP } };
    // SAFETY: `request` is a whole `ifreq` with a terminated name, and the kernel only reads it.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) }).map(drop)
}

//! This module reseeds the kernel's random number generator, whose `ioctl`s have no safe binding.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::errno::check;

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
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) })?;
    Ok(())
}

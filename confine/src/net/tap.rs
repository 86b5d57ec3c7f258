//! This module creates the tap device that a microVM's network interface attaches to.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};

use crate::errno::check;

/// Makes a tap device that lasts as long as the caller's network namespace, for the uid `owner` to attach to.
pub fn make_tap(name: &str, owner: u32) -> Result<()> {
    let make = || -> io::Result<()> {
        let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
        let mut ifr_name = [0; libc::IFNAMSIZ];
        for (slot, byte) in ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *slot = libc::c_char::from_ne_bytes([byte]);
        }
        let ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI).try_into().map_err(io::Error::other)?;
        let mut request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags } };
        // SAFETY: `request` is a whole `ifreq` with a terminated name, and the other two take integers.
        unsafe {
            check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request))?;
            check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETOWNER, libc::c_ulong::from(owner)))?;
            check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1usize))?;
        }
        Ok(())
    };
    make().context("making a tap device with /dev/net/tun")
}

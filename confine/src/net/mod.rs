//! Setting up a network namespace whose only way out is a listening socket.

pub mod divert;
mod netlink;
pub mod route;

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};

use crate::check;

/// Makes a tap device that lasts as long as the caller's network namespace, for `owner` to attach to.
pub fn make_tap(name: &str, owner: u32) -> Result<()> {
    let make = || -> io::Result<()> {
        let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
        let mut ifr_name = [0; libc::IFNAMSIZ];
        for (place, byte) in ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *place = libc::c_char::from_ne_bytes([byte]);
        }
        let ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI).try_into().map_err(io::Error::other)?;
        let mut request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags } };
        // SAFETY: `request` is a whole `ifreq` with a terminated name, and the other two take integers.
        unsafe {
            check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request))?;
            check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETOWNER, libc::c_ulong::from(owner)))?;
            check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1usize)).map(drop)
        }
    };
    make().context("making a tap device with /dev/net/tun")
}

/// The address family, and the address as the kernel takes it.
fn on_wire(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (2, address.octets().into()),
        IpAddr::V6(address) => (10, address.octets().into()),
    }
}

//! User ids that a server running as root leases to one sandbox at a time.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyhow::{Context, Result, bail};
use flashpan_confine::idmap::{LEASED_BASE, RANGE_SIZE};

use crate::random::random;

/// A `LeasedUid` is a user id that no other sandbox on this host has, whichever Flashpan process started it.
#[derive(Debug)]
pub struct LeasedUid {
    pub id: u32,
    /// The lease is this socket's abstract name, which the kernel frees when its holder ends.
    _socket: UnixDatagram,
}

impl LeasedUid {
    /// Leases a free id, searching from a random place in the range.
    pub fn take() -> Result<LeasedUid> {
        let first = u32::from(u16::from_le_bytes(random()));
        for step in 0..RANGE_SIZE {
            let id = LEASED_BASE + (first + step) % RANGE_SIZE;
            match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("flashpan-uid-{id}"))?) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                bound => return Ok(LeasedUid { id, _socket: bound.context("leasing a uid")? }),
            }
        }
        bail!("no uid is free for another sandbox")
    }
}

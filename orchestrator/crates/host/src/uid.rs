//! Uids that root lends to one sandbox at a time.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyhow::{Context, Result};
use flashpan_confine::idmap::{LEASED_BASE, RANGE};

use super::random;

/// No other sandbox, of any Flashpan, has it. The kernel frees the socket's name when its holder ends.
#[derive(Debug)]
pub struct LeasedUid {
    pub id: u32,
    _name: UnixDatagram,
}

impl LeasedUid {
    pub fn take() -> Result<LeasedUid> {
        let first = u32::from(u16::from_le_bytes(random()));
        for id in (0..RANGE).map(|step| LEASED_BASE + (first + step) % RANGE) {
            match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("flashpan-uid-{id}"))?) {
                Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {}
                bound => return Ok(LeasedUid { id, _name: bound.context("leasing a uid")? }),
            }
        }
        anyhow::bail!("no uid is free for another sandbox")
    }
}

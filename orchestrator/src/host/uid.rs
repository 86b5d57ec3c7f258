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
        let lease = |id: u32| {
            let name = SocketAddr::from_abstract_name(format!("flashpan-uid-{id}")).ok()?;
            Some(LeasedUid { id, _name: UnixDatagram::bind_addr(&name).ok()? })
        };
        (0..RANGE)
            .find_map(|step| lease(LEASED_BASE + (first + step) % RANGE))
            .context("no uid is free for another sandbox")
    }
}

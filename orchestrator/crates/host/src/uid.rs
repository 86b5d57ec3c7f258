//! User ids that a server running as root leases to one sandbox, or one tenant, at a time.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyhow::{Context, Result};
use flashpan_confine::idmap::{LEASED_BASE, RANGE_SIZE, TENANT_BASE, TENANT_RANGES};

use crate::random::random;

/// A `LeasedUid` is a user id that nothing else on this host has leased, whichever Flashpan process started it.
#[derive(Debug)]
pub struct LeasedUid {
    pub id: u32,
    /// The lease is this socket's abstract name, which the kernel frees when its holder ends.
    _socket: UnixDatagram,
}

impl LeasedUid {
    /// Leases a free id for one sandbox.
    pub fn take() -> Result<LeasedUid> {
        LeasedUid::search(RANGE_SIZE, |index| LEASED_BASE + index)?
            .context("no uid is free for another sandbox")
    }

    /// Leases a free id that stands for the [`RANGE_SIZE`] uids and gids from it upwards.
    pub fn take_range() -> Result<LeasedUid> {
        LeasedUid::search(TENANT_RANGES, |index| TENANT_BASE + index * RANGE_SIZE)?.with_context(|| {
            format!("{TENANT_RANGES} keys have containers on this host already; retry later")
        })
    }

    /// Leases one of `count` ids, searching from a random place among them.
    fn search(count: u32, id_at: impl Fn(u32) -> u32) -> Result<Option<LeasedUid>> {
        let first = u32::from(u16::from_le_bytes(random()));
        for step in 0..count {
            let id = id_at((first + step) % count);
            match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("flashpan-uid-{id}"))?) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                bound => return Ok(Some(LeasedUid { id, _socket: bound.context("leasing a uid")? })),
            }
        }
        Ok(None)
    }
}

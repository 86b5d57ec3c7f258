//! Catching every TCP connection in a network namespace on one socket, by nftables' `tproxy`. It keeps no
//! state for a connection, and an accepted socket's own address is the one that was dialled.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::netlink::{CREATE, attribute, exchange, message, nested};
use super::on_wire;
use crate::check;

/// No program without privileges can want it for itself.
const PORT: u16 = 1;
const BACKLOG: i32 = 256;

const BATCH_BEGIN: u16 = 0x10;
const BATCH_END: u16 = 0x11;
const NEW_TABLE: u16 = 0xa00;
const NEW_CHAIN: u16 = 0xa03;
const NEW_RULE: u16 = 0xa06;

const REGISTER: u32 = 1;
const EQUAL: u32 = 0;
const UNEQUAL: u32 = 1;

/// Returns the listener for the family of `own`. Connections to `own` and to loopback are left alone.
pub fn divert_tcp(own: IpAddr) -> Result<OwnedFd> {
    let listener = listen(own.is_ipv4()).context("listening for the sandbox's connections")?;
    add_rule(own).context("adding an nftables rule, which needs the kernel's nf_tables and nft_tproxy")?;
    Ok(listener)
}

fn listen(is_ipv4: bool) -> io::Result<OwnedFd> {
    let (family, any, level, option): (_, IpAddr, _, _) = match is_ipv4 {
        true => (AddressFamily::INET, Ipv4Addr::UNSPECIFIED.into(), libc::SOL_IP, libc::IP_TRANSPARENT),
        false => (AddressFamily::INET6, Ipv6Addr::UNSPECIFIED.into(), libc::SOL_IPV6, libc::IPV6_TRANSPARENT),
    };
    let socket = rustix::net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    if !is_ipv4 {
        rustix::net::sockopt::set_ipv6_v6only(&socket, true)?;
    }
    let yes: libc::c_int = 1;
    // SAFETY: the option takes an `int`, and the pointer is to one. rustix lacks it.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const yes).cast(), 4) })?;
    rustix::net::bind(&socket, &SocketAddr::new(any, PORT))?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// In `nft`'s words: `meta l4proto tcp ip daddr != 127.0.0.0/8 ip daddr != OWN tproxy to :1`, in a filter
/// chain on the prerouting hook. The bare numbers are the attributes of `linux/netfilter/nf_tables.h`.
fn add_rule(own: IpAddr) -> io::Result<()> {
    let (family, address) = on_wire(own);
    let (offset, loopback) =
        if own.is_ipv4() { (16, vec![127]) } else { (24, Ipv6Addr::LOCALHOST.octets().into()) };
    let number = |kind, value: u32| attribute(kind, &value.to_be_bytes());
    let data = |kind, value: &[u8]| nested(kind, &[attribute(1, value)]);
    let step = |name: &[u8], parts: &[Vec<u8>]| nested(1, &[attribute(1, name), nested(2, parts)]);
    let compare = |how, value: &[u8]| step(b"cmp\0", &[number(1, REGISTER), number(2, how), data(3, value)]);
    let unless_bound_for = |prefix: &[u8]| {
        let length = u32::try_from(prefix.len()).unwrap_or_default();
        let load =
            step(b"payload\0", &[number(1, REGISTER), number(2, 1), number(3, offset), number(4, length)]);
        [load, compare(UNEQUAL, prefix)].concat()
    };
    let steps = [
        step(b"meta\0", &[number(1, REGISTER), number(2, 16)]),
        compare(EQUAL, &[6]),
        unless_bound_for(&loopback),
        unless_bound_for(&address),
        step(b"immediate\0", &[number(1, REGISTER), data(2, &PORT.to_be_bytes())]),
        step(b"tproxy\0", &[number(1, family.into()), number(3, REGISTER)]),
    ];
    let name = |kind| attribute(kind, b"flashpan\0");
    let (batch, header) = ([vec![0, 0, 0, 10]], vec![family, 0, 0, 0]);
    let hook = nested(4, &[number(1, 0), number(2, 0)]);
    let messages = [
        message(BATCH_BEGIN, 0, &batch),
        message(NEW_TABLE, CREATE, &[header.clone(), name(1)]),
        message(NEW_CHAIN, CREATE, &[header.clone(), name(1), name(3), hook, attribute(7, b"filter\0")]),
        message(NEW_RULE, CREATE, &[header, name(1), name(2), nested(4, &steps)]),
        message(BATCH_END, 0, &batch),
    ];
    exchange(Some(rustix::net::netlink::NETFILTER), &messages).map(drop)
}

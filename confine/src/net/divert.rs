//! This module catches every TCP connection in a network namespace on one socket, with nftables' `tproxy`.
//!
//! `tproxy` keeps no state for a connection, and an accepted socket's local address is the one that was dialled.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::netlink::{CREATE, attribute, exchange, family_of, message, nested, octets_of};
use crate::errno::check;

/// The listener has a privileged port, so that no unprivileged program can want the same one.
const PORT: u16 = 1;
const BACKLOG: i32 = 256;

// These are message types of nfnetlink and nf_tables.
const BATCH_BEGIN: u16 = 0x10;
const BATCH_END: u16 = 0x11;
const NEW_TABLE: u16 = 0xa00;
const NEW_CHAIN: u16 = 0xa03;
const NEW_RULE: u16 = 0xa06;

const NFT_REG_1: u32 = 1;
const NFT_CMP_EQ: u32 = 0;
const NFT_CMP_NEQ: u32 = 1;
const NFT_META_L4PROTO: u32 = 16;
const NFT_PAYLOAD_NETWORK_HEADER: u32 = 1;
const IPPROTO_TCP: u8 = 6;

/// Diverts the TCP connections of `own_address`'s family, and returns the socket that accepts them. Connections to
/// `own_address` and to loopback are left alone.
pub fn divert_tcp(own_address: IpAddr) -> Result<OwnedFd> {
    let listener = listen(own_address).context("listening for the sandbox's connections")?;
    add_rule(own_address)
        .context("adding an nftables rule, which needs the kernel's nf_tables and nft_tproxy")?;
    Ok(listener)
}

/// Opens a transparent socket that listens on every address of `own_address`'s family.
fn listen(own_address: IpAddr) -> io::Result<OwnedFd> {
    let open = |family| {
        rustix::net::socket_with(
            family,
            SocketType::STREAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )
    };
    let socket;
    if own_address.is_ipv4() {
        socket = open(AddressFamily::INET)?;
        enable_option(&socket, libc::SOL_IP, libc::IP_TRANSPARENT)?;
        rustix::net::bind(&socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, PORT)))?;
    } else {
        socket = open(AddressFamily::INET6)?;
        rustix::net::sockopt::set_ipv6_v6only(&socket, true)?;
        enable_option(&socket, libc::SOL_IPV6, libc::IPV6_TRANSPARENT)?;
        rustix::net::bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT)))?;
    }
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// Turns on a socket option that rustix lacks.
fn enable_option(socket: &OwnedFd, level: libc::c_int, option: libc::c_int) -> io::Result<()> {
    let enabled: libc::c_int = 1;
    // SAFETY: the pointer is to an `int`, and the length is that of an `int`.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const enabled).cast(), 4) })?;
    Ok(())
}

// From here on, a bare number before a value is the type of an attribute in `linux/netfilter/nf_tables.h`.

/// Adds a table, a filter chain on the prerouting hook, and the one rule in that chain.
fn add_rule(own_address: IpAddr) -> io::Result<()> {
    let name = |kind| attribute(kind, b"flashpan\0");
    let batch_header = [vec![0, 0, 0, 10]];
    let header = vec![family_of(own_address), 0, 0, 0];
    let hook = nested(4, &[number(1, 0), number(2, 0)]);
    let messages = [
        message(BATCH_BEGIN, 0, &batch_header),
        message(NEW_TABLE, CREATE, &[header.clone(), name(1)]),
        message(NEW_CHAIN, CREATE, &[header.clone(), name(1), name(3), hook, attribute(7, b"filter\0")]),
        message(NEW_RULE, CREATE, &[header, name(1), name(2), nested(4, &rule_expressions(own_address))]),
        message(BATCH_END, 0, &batch_header),
    ];
    exchange(Some(rustix::net::netlink::NETFILTER), &messages)?;
    Ok(())
}

/// Encodes what `nft` writes as `meta l4proto tcp ip daddr != 127.0.0.0/8 ip daddr != OWN tproxy to :1`.
fn rule_expressions(own_address: IpAddr) -> [Vec<u8>; 6] {
    let destination_offset = if own_address.is_ipv4() { 16 } else { 24 };
    let loopback_prefix = if own_address.is_ipv4() { vec![127] } else { Ipv6Addr::LOCALHOST.octets().into() };
    [
        expression(b"meta\0", &[number(1, NFT_REG_1), number(2, NFT_META_L4PROTO)]),
        compare(NFT_CMP_EQ, &[IPPROTO_TCP]),
        header_differs_from(destination_offset, &loopback_prefix),
        header_differs_from(destination_offset, &octets_of(own_address)),
        expression(b"immediate\0", &[number(1, NFT_REG_1), data(2, &PORT.to_be_bytes())]),
        expression(b"tproxy\0", &[number(1, family_of(own_address).into()), number(3, NFT_REG_1)]),
    ]
}

/// Encodes the two expressions that match a packet whose IP header does not have `bytes` at `offset`.
fn header_differs_from(offset: u32, bytes: &[u8]) -> Vec<u8> {
    let length = u32::try_from(bytes.len()).unwrap_or_default();
    let load =
        [number(1, NFT_REG_1), number(2, NFT_PAYLOAD_NETWORK_HEADER), number(3, offset), number(4, length)];
    [expression(b"payload\0", &load), compare(NFT_CMP_NEQ, bytes)].concat()
}

fn compare(operator: u32, value: &[u8]) -> Vec<u8> {
    expression(b"cmp\0", &[number(1, NFT_REG_1), number(2, operator), data(3, value)])
}

fn expression(name: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[attribute(1, name), nested(2, attributes)])
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}

//! This module speaks just enough netlink for a dozen fixed requests.
//!
//! The libraries for netlink need an async runtime or the `nft` program, and the agent has neither.

use std::io;
use std::net::IpAddr;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

/// This flag, `NLM_F_ACK`, asks the kernel to acknowledge a request.
pub const ACK: u16 = 0x4;

/// These flags, `NLM_F_ACK` and `NLM_F_CREATE`, are for a request that creates something.
pub const CREATE: u16 = ACK | 0x400;

const NLM_F_REQUEST: u16 = 0x1;
const NLMSG_ERROR: u16 = 2;
const NLA_F_NESTED: u16 = 0x8000;
const HEADER_BYTES: usize = 16;

/// Returns the number of an address's family: `AF_INET` or `AF_INET6`.
pub fn family_of(address: IpAddr) -> u8 {
    if address.is_ipv4() { 2 } else { 10 }
}

/// Returns an address's bytes in network order.
pub fn octets_of(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// Encodes one attribute, with its padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).expect("the requests are fixed and small");
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Encodes an attribute that holds other attributes.
pub fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &parts.concat())
}

/// Encodes a request whose body is these parts.
pub fn message(kind: u16, flags: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    let body = parts.concat();
    let length = u32::try_from(HEADER_BYTES + body.len()).expect("the requests are fixed and small");
    let flags = flags | NLM_F_REQUEST;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}

/// Sends the messages in one datagram, and returns the body of the last answer that is not an acknowledgement.
/// With no `protocol`, they go to `NETLINK_ROUTE`.
pub fn exchange(protocol: Option<Protocol>, messages: &[Vec<u8>]) -> io::Result<Vec<u8>> {
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    rustix::net::send(&socket, &messages.concat(), SendFlags::empty())?;
    // The kernel has queued every answer by the time that `send` returns.
    let mut body = Vec::new();
    let mut buffer = [0; 4096];
    while let Ok((length @ 20.., _)) = rustix::net::recv(&socket, &mut buffer, RecvFlags::DONTWAIT) {
        let kind = u16::from_ne_bytes([buffer[4], buffer[5]]);
        if kind != NLMSG_ERROR {
            body = buffer[HEADER_BYTES..length].into();
            continue;
        }
        // An acknowledgement is an error message whose code is 0.
        let code = i32::from_ne_bytes([buffer[16], buffer[17], buffer[18], buffer[19]]);
        if code != 0 {
            return Err(io::Error::from_raw_os_error(-code));
        }
    }
    Ok(body)
}

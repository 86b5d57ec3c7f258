//! Just enough netlink for a dozen fixed requests. The libraries for it need an async runtime or the `nft`
//! program, and the agent has neither.

use std::io;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

pub const ACK: u16 = 0x4;
pub const CREATE: u16 = ACK | 0x400;

const REQUEST: u16 = 0x1;
const ERROR: u16 = 2;
const NESTED: u16 = 0x8000;
const HEADER: usize = 16;

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).expect("the requests are fixed and small");
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &parts.concat())
}

pub fn message(kind: u16, flags: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    let body = parts.concat();
    let length = u32::try_from(HEADER + body.len()).expect("the requests are fixed and small");
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &(flags | REQUEST).to_ne_bytes(), &[0; 8], &body]
        .concat()
}

/// Sends the messages as one, and returns the body of the last answer that is no acknowledgement.
pub fn exchange(protocol: Option<Protocol>, messages: &[Vec<u8>]) -> io::Result<Vec<u8>> {
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    rustix::net::send(&socket, &messages.concat(), SendFlags::empty())?;
    // The kernel has queued every answer by the time that `send` returns.
    let (mut body, mut buffer) = (Vec::new(), [0; 4096]);
    while let Ok((length @ 20.., _)) = rustix::net::recv(&socket, &mut buffer, RecvFlags::DONTWAIT) {
        match (u16::from_ne_bytes([buffer[4], buffer[5]]), [buffer[16], buffer[17], buffer[18], buffer[19]]) {
            (ERROR, [0, 0, 0, 0]) => {}
            (ERROR, code) => return Err(io::Error::from_raw_os_error(-i32::from_ne_bytes(code))),
            _ => body = buffer[HEADER..length].into(),
        }
    }
    Ok(body)
}

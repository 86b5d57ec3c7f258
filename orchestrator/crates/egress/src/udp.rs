//! Reports a sandbox's UDP datagrams as denials. They go nowhere in any case, and this only says so in the result.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use flashpan_protocol::network::IPV4;
use tokio::net::UdpSocket;

use crate::filter::EgressFilter;

/// At most this many datagrams are looked at, since a program's own loopback traffic is among them.
const MAX_DATAGRAMS: usize = 100_000;
/// This covers the longest IPv4 header and the UDP ports after it.
const HEADER_BYTES: usize = 64;

/// Reports the datagrams of which the raw `socket` gets a copy, as they arrive.
pub async fn report_datagrams(socket: Arc<UdpSocket>, filter: Arc<EgressFilter>) {
    let mut header = [0; HEADER_BYTES];
    for _ in 0..MAX_DATAGRAMS {
        let Ok(length) = socket.recv(&mut header).await else { return };
        report(&header[..length], &filter);
    }
}

/// Reports the datagrams that a program sent as it ended. It asks the kernel, since the runtime may not know of them yet.
pub fn report_queued_datagrams(socket: &UdpSocket, filter: &EgressFilter) {
    let mut header = [0; HEADER_BYTES];
    for _ in 0..MAX_DATAGRAMS {
        let Ok(length) = rustix::io::read(socket, &mut header) else { return };
        report(&header[..length], filter);
    }
}

fn report(packet: &[u8], filter: &EgressFilter) {
    let is_local = |to: &SocketAddr| to.ip().is_loopback() || [IPV4.guest, IPV4.gateway].contains(&to.ip());
    if let Some(to) = destination(packet).filter(|to| !is_local(to)) {
        let cure = "only TCP leaves a sandbox; for DNS, use its own resolver";
        filter.deny("udp", &to.to_string(), "not_allowed", cure);
    }
}

/// Returns the destination of an IPv4 packet that holds a UDP datagram.
pub fn destination(packet: &[u8]) -> Option<SocketAddr> {
    let address = Ipv4Addr::from(*packet.get(16..)?.first_chunk::<4>()?);
    let port = packet.get(usize::from(packet[0] & 15) * 4 + 2..)?.first_chunk()?;
    Some(SocketAddr::new(IpAddr::V4(address), u16::from_be_bytes(*port)))
}

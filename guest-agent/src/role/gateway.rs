//! This role gives a sandbox's network namespace its one way out: sockets that the host's proxy holds.
//!
//! The namespace has no link to any other, so a sandbox that undid all this would only be offline.

use std::io;
use std::net::{IpAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::namespace;
use flashpan_confine::net::route::Interface;
use flashpan_confine::net::{self, divert};
use flashpan_protocol::{GatewayConfig, network};
use rustix::net::{AddressFamily, SocketType, ipproto};

/// Sets up the network namespace that the host sends. It answers with the resolver's socket, a raw socket
/// that sees all UDP, and a TCP listener for each address family. A tap that has IPv6 adds a UDP socket of that
/// family.
pub fn open() -> Result<u8> {
    let host = IpcSocket::from_stdin()?;
    let (config, descriptors) = host.receive::<GatewayConfig>()?;
    let network_namespace = descriptors.first().context("no namespace was sent");
    match network_namespace.and_then(|namespace| open_sockets(&config, namespace)) {
        Ok(sockets) => {
            let sockets: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
            host.send(&Ok::<(), String>(()), &sockets)?;
        }
        Err(error) => host.send(&Err::<(), String>(format!("{error:#}")), &[])?,
    }
    Ok(0)
}

fn open_sockets(config: &GatewayConfig, network_namespace: &OwnedFd) -> Result<Vec<OwnedFd>> {
    namespace::enter_network(network_namespace)?;
    Interface::LOOPBACK.up()?;
    let mut tap = None;
    if let Some(owner) = config.tap_owner {
        net::make_tap(network::TAP, owner)?;
        let interface = Interface::find(network::TAP)?;
        interface.set_mac(network::TAP_MAC)?;
        interface.up()?;
        tap = Some(interface);
    }
    let ipv4_listener = listen_for_tcp(tap, network::IPV4)?;
    let resolver = UdpSocket::bind((network::IPV4.gateway, 53)).context("binding the resolver")?;
    let raw_udp = rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::UDP))?;
    let mut sockets = vec![resolver.into(), raw_udp, ipv4_listener];
    // On a host without IPv6, the sandbox has none either.
    if let Ok(ipv6_listener) = listen_for_tcp(tap, network::IPV6) {
        sockets.push(ipv6_listener);
        if tap.is_some() {
            sockets.push(rustix::net::socket(AddressFamily::INET6, SocketType::DGRAM, None)?);
        }
    }
    Ok(sockets)
}

/// Returns a listener that receives the sandbox's TCP connections to every address of one family.
fn listen_for_tcp(tap: Option<Interface>, subnet: network::Subnet) -> Result<OwnedFd> {
    add_addresses(tap, &subnet)
        .and_then(Interface::make_every_address_local)
        .context("setting addresses and routes")?;
    divert::divert_tcp(subnet.guest)
}

/// Adds the subnet's addresses to a microVM's tap, or to a container's loopback interface. Returns the
/// address that packets from this namespace come from.
fn add_addresses(tap: Option<Interface>, subnet: &network::Subnet) -> io::Result<IpAddr> {
    if let Some(tap) = tap {
        tap.add_address(subnet.gateway, subnet.prefix)?;
        return Ok(subnet.gateway);
    }
    for address in [subnet.gateway, subnet.guest] {
        Interface::LOOPBACK.add_address(address, if address.is_ipv4() { 32 } else { 128 })?;
    }
    Ok(subnet.guest)
}

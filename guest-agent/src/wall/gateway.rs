//! Gives a sandbox's network namespace its one way out: sockets that the host holds.
//!
//! The namespace has no link to any other, so a sandbox that undid all this would only be offline.

use std::net::{IpAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use flashpan_confine::namespace;
use flashpan_confine::net::route::Interface;
use flashpan_confine::net::{self, divert};
use flashpan_confine::tube::Tube;
use flashpan_protocol::{GatewayConfig, network};
use rustix::net::{AddressFamily, SocketType, ipproto};

/// Answers with the resolver's socket, one that overhears UDP, and a TCP listener for each family.
pub fn open() -> Result<u8> {
    let host = Tube::from_stdin()?;
    let (config, descriptors) = host.receive::<GatewayConfig>()?;
    match descriptors
        .first()
        .context("no namespace was sent")
        .and_then(|namespace| set_up(&config, namespace))
    {
        Ok(sockets) => {
            host.send(&Ok::<(), String>(()), &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>())?
        }
        Err(error) => host.send(&Err::<(), String>(format!("{error:#}")), &[])?,
    }
    Ok(0)
}

fn set_up(config: &GatewayConfig, namespace: &OwnedFd) -> Result<Vec<OwnedFd>> {
    namespace::enter_network(namespace)?;
    Interface::LOOPBACK.up()?;
    let mut tap = None;
    if let Some(owner) = config.tap_owner {
        net::make_tap(network::TAP, owner)?;
        tap.insert(Interface::find(network::TAP)?).up()?;
    }
    let serve = |subnet: network::Subnet| -> Result<OwnedFd> {
        let on_loopback = |address: IpAddr| {
            Interface::LOOPBACK.add_address(address, if address.is_ipv4() { 32 } else { 128 })
        };
        match tap {
            Some(tap) => tap.add_address(subnet.gateway, subnet.prefix).map(|()| subnet.gateway),
            None => on_loopback(subnet.gateway).and(on_loopback(subnet.guest)).map(|()| subnet.guest),
        }
        .and_then(Interface::take_every_address)
        .context("setting addresses and routes")?;
        divert::divert_tcp(subnet.guest)
    };
    let ipv4 = serve(network::IPV4)?;
    let resolver = UdpSocket::bind((network::IPV4.gateway, 53)).context("binding the resolver")?;
    let datagrams = rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::UDP))?;
    // On a host without IPv6, the sandbox has none either.
    Ok([resolver.into(), datagrams, ipv4].into_iter().chain(serve(network::IPV6).ok()).collect())
}

//! The addresses inside a sandbox that has a network. They are the same in all, since each has a namespace
//! of its own, and come from ranges that no host on a real network has.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// A link between the sandbox and the proxy.
#[derive(Debug, Clone, Copy)]
pub struct Subnet {
    pub gateway: IpAddr,
    pub guest: IpAddr,
    pub prefix: u8,
}

pub const IPV4: Subnet = Subnet {
    gateway: IpAddr::V4(Ipv4Addr::new(240, 0, 0, 1)),
    guest: IpAddr::V4(Ipv4Addr::new(240, 0, 0, 2)),
    prefix: 30,
};

pub const IPV6: Subnet = Subnet {
    gateway: IpAddr::V6(Ipv6Addr::new(0xfdf1, 0xa5a, 0xa000, 0, 0, 0, 0, 1)),
    guest: IpAddr::V6(Ipv6Addr::new(0xfdf1, 0xa5a, 0xa000, 0, 0, 0, 0, 2)),
    prefix: 64,
};

/// The first of the addresses that stand for names.
pub const FIRST_ALIAS: Ipv4Addr = Ipv4Addr::new(240, 1, 0, 1);

/// The host's end of a microVM's interface.
pub const TAP: &str = "tap0";

/// The certificates that programs trust, and among them the proxy's own.
pub const TRUSTED: &str = "/etc/ssl/certs/ca-certificates.crt";
pub const AUTHORITY: &str = "/etc/ssl/certs/flashpan-proxy.pem";

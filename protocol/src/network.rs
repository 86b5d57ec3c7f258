//! These are the addresses and paths inside a sandbox that has a network.
//!
//! The addresses are the same in every sandbox, since each has a network namespace of its own. They come from ranges
//! that no host on a real network has.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// A `Subnet` is the link between a sandbox and the egress proxy.
#[derive(Debug, Clone, Copy)]
pub struct Subnet {
    pub gateway: IpAddr,
    pub guest: IpAddr,
    pub prefix: u8,
}

/// Every sandbox with a network has this IPv4 link.
pub const IPV4: Subnet = Subnet {
    gateway: IpAddr::V4(Ipv4Addr::new(240, 0, 0, 1)),
    guest: IpAddr::V4(Ipv4Addr::new(240, 0, 0, 2)),
    prefix: 30,
};

/// This is the same link for IPv6.
pub const IPV6: Subnet = Subnet {
    gateway: IpAddr::V6(Ipv6Addr::new(0xfdf1, 0xa5a, 0xa000, 0, 0, 0, 0, 1)),
    guest: IpAddr::V6(Ipv6Addr::new(0xfdf1, 0xa5a, 0xa000, 0, 0, 0, 0, 2)),
    prefix: 64,
};

/// The proxy's DNS server answers with made-up addresses that stand for names, starting from this one.
pub const FIRST_ALIAS: Ipv4Addr = Ipv4Addr::new(240, 1, 0, 1);

/// This tap device is the host's end of a microVM's network interface.
pub const TAP: &str = "tap0";

/// Every tap has this locally administered address, since a restored guest remembers the address of its last one.
pub const TAP_MAC: [u8; 6] = [0x02, 0xf1, 0xa5, 0, 0, 1];

/// This file holds the CA certificates that programs trust, the proxy's among them.
pub const CA_BUNDLE_PATH: &str = "/etc/ssl/certs/ca-certificates.crt";

/// This file holds the proxy's CA certificate alone.
pub const PROXY_CA_PATH: &str = "/etc/ssl/certs/flashpan-proxy.pem";

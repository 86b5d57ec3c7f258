//! Classifies the IP addresses that are not on the public internet. Nothing here uses the network.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

const PRIVATE: &str = "a private address";
const METADATA: &str = "a cloud's metadata address";
const LINK_LOCAL: &str = "a link-local address";
const HOST: &str = "an address of the host itself";
const RESERVED: &str = "a reserved address";

/// Each closed range is listed with its description. Where ranges overlap, the narrowest counts.
const CLOSED_RANGES: [(&str, &str); 29] = [
    ("0.0.0.0/8", RESERVED),
    ("10.0.0.0/8", PRIVATE),
    ("100.64.0.0/10", PRIVATE),
    ("100.100.100.200/32", METADATA),
    ("127.0.0.0/8", HOST),
    ("168.63.129.16/32", METADATA),
    ("169.254.0.0/16", LINK_LOCAL),
    ("169.254.169.254/32", METADATA),
    ("169.254.170.0/24", METADATA),
    ("172.16.0.0/12", PRIVATE),
    ("192.0.0.0/24", RESERVED),
    ("192.88.99.0/24", RESERVED),
    ("192.168.0.0/16", PRIVATE),
    ("198.18.0.0/15", PRIVATE),
    ("224.0.0.0/4", RESERVED),
    ("240.0.0.0/4", RESERVED),
    // All of IPv6 but 2000::/3, and in that the tunnels that lead to IPv4 addresses.
    ("::/3", RESERVED),
    ("::1/128", HOST),
    ("2001::/23", RESERVED),
    ("2002::/16", RESERVED),
    ("4000::/2", RESERVED),
    ("8000::/1", RESERVED),
    ("fc00::/7", PRIVATE),
    ("fd00:ec2::/64", METADATA),
    ("fd20:ce::254/128", METADATA),
    ("fd00:c1::a9fe:a9fe/128", METADATA),
    ("fe80::/10", LINK_LOCAL),
    ("fe80::a9fe:a9fe/128", METADATA),
    ("fec0::/10", PRIVATE),
];

static PARSED_RANGES: LazyLock<[(IpNet, &str); CLOSED_RANGES.len()]> = LazyLock::new(|| {
    CLOSED_RANGES.map(|(range, description)| (range.parse().expect("the table is tested"), description))
});

/// A `ClosedRange` is a range of addresses that no sandbox may reach, unless the operator lists it or a part of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ClosedRange {
    pub range: IpNet,
    /// This describes an address in the range, for a message.
    pub description: &'static str,
}

/// Returns the IPv4 address that an IPv6 address stands for, by mapping or by NAT64, or else the address itself.
pub(super) fn unwrap_ipv4(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(ipv6) if ipv6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            let [.., a, b, c, d] = ipv6.octets();
            Ipv4Addr::new(a, b, c, d).into()
        }
        plain => plain,
    }
}

/// Returns the narrowest closed range that contains all of `net`, if there is one.
pub(super) fn closed_range_containing(net: IpNet) -> Option<ClosedRange> {
    let containing = PARSED_RANGES.iter().filter(|(range, _)| range.contains(&net));
    containing
        .max_by_key(|(range, _)| range.prefix_len())
        .map(|&(range, description)| ClosedRange { range, description })
}

/// Returns the closed range that `address` is in, or `None` if the address is public.
///
/// `is_hosts_own` says that this host has the address, which closes it even if it would otherwise be public.
pub fn closed_range_of(address: IpAddr, is_hosts_own: bool) -> Option<ClosedRange> {
    let single = IpNet::from(unwrap_ipv4(address));
    let found = closed_range_containing(single);
    if is_hosts_own && !address.is_loopback() {
        let is_metadata = found.is_some_and(|closed| closed.description == METADATA);
        return Some(ClosedRange { range: single, description: if is_metadata { METADATA } else { HOST } });
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn description(address: &str) -> Option<&'static str> {
        closed_range_of(address.parse().unwrap(), false).map(|closed| closed.description)
    }

    #[test]
    fn every_way_of_writing_an_inner_address_is_closed() {
        for (addresses, kind) in [
            ("127.0.0.1 127.255.0.9 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1", HOST),
            (
                "10.1.2.3 172.31.255.255 192.168.0.1 100.64.0.1 fd12::1 ::ffff:10.0.0.1 64:ff9b::a00:1",
                PRIVATE,
            ),
            ("169.254.1.1 fe80::1", LINK_LOCAL),
            (
                "169.254.169.254 ::ffff:a9fe:a9fe 169.254.170.2 100.100.100.200 168.63.129.16 fd00:ec2::254",
                METADATA,
            ),
            (
                "0.0.0.0 :: ::7f00:1 2002:7f00:1:: 2001::1 64:ff9b:1::1 224.0.0.1 255.255.255.255 ff02::1",
                RESERVED,
            ),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(description(address), Some(kind), "{address}");
            }
        }
    }

    #[test]
    fn the_neighbours_of_closed_ranges_are_open() {
        for address in
            ["9.255.255.255", "11.0.0.0", "172.15.255.255", "172.32.0.0", "2606:4700::1", "64:ff9b::808:808"]
        {
            assert_eq!(description(address), None, "{address}");
        }
    }

    #[test]
    fn no_sandbox_has_an_open_address() {
        use flashpan_protocol::network::{FIRST_ALIAS, IPV4, IPV6};
        for address in [IPV4.guest, IPV4.gateway, IPV6.guest, IPV6.gateway, FIRST_ALIAS.into()] {
            assert!(closed_range_of(address, false).is_some(), "{address}");
        }
    }

    #[test]
    fn the_hosts_own_address_is_closed_by_itself() {
        for address in ["203.0.113.7", "10.0.0.5"].map(|text| text.parse::<IpAddr>().unwrap()) {
            assert_eq!(
                closed_range_of(address, true),
                Some(ClosedRange { range: address.into(), description: HOST })
            );
        }
    }
}

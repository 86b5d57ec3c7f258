//! This module configures interfaces, addresses and routes.

use std::io;
use std::net::IpAddr;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::netlink::{ACK, CREATE, attribute, exchange, family_of, message, octets_of};

/// An `Interface` is the index of a network interface in the caller's namespace.
#[derive(Debug, Clone, Copy)]
pub struct Interface(u32);

impl Interface {
    /// The loopback interface has this index in every namespace.
    pub const LOOPBACK: Interface = Interface(1);

    /// Looks an interface up by its name.
    pub fn find(name: &str) -> io::Result<Interface> {
        let socket =
            rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        Ok(Interface(rustix::net::netdevice::name_to_index(socket, name)?))
    }

    /// Brings the interface up.
    pub fn up(self) -> io::Result<()> {
        let up = libc::IFF_UP.cast_unsigned();
        // This is an `ifinfomsg`: family and type, index, flags, and the flags to change.
        let link = [0, self.0, up, up].map(u32::to_ne_bytes).concat();
        exchange(None, &[message(libc::RTM_NEWLINK, ACK, &[link])])?;
        Ok(())
    }

    /// Sets the interface's Ethernet address.
    pub fn set_mac(self, mac: [u8; 6]) -> io::Result<()> {
        let link = [0, self.0, 0, 0].map(u32::to_ne_bytes).concat();
        exchange(None, &[message(libc::RTM_NEWLINK, ACK, &[link, attribute(libc::IFLA_ADDRESS, &mac)])])?;
        Ok(())
    }

    /// Gives the interface an address, in a subnet with this prefix length.
    pub fn add_address(self, address: IpAddr, prefix: u8) -> io::Result<()> {
        // Checking that no neighbour has the address would leave it unusable for a second.
        const NO_DUPLICATE_CHECK: u8 = 2;
        let family = family_of(address);
        let bytes = octets_of(address);
        let header = [[family, prefix, NO_DUPLICATE_CHECK, 0], self.0.to_ne_bytes()].concat();
        let parts = [header, attribute(libc::IFA_LOCAL, &bytes), attribute(libc::IFA_ADDRESS, &bytes)];
        exchange(None, &[message(libc::RTM_NEWADDR, CREATE, &parts)])?;
        Ok(())
    }

    /// Adds a default route through `gateway` on this interface.
    pub fn add_default_route(self, gateway: IpAddr) -> io::Result<()> {
        self.add_route(libc::RTN_UNICAST, libc::RT_SCOPE_UNIVERSE, libc::RTA_GATEWAY, gateway)
    }

    /// Makes every address that has no other route local to this namespace. Packets to those addresses are sent from
    /// `source`.
    pub fn make_every_address_local(source: IpAddr) -> io::Result<()> {
        Interface::LOOPBACK.add_route(libc::RTN_LOCAL, libc::RT_SCOPE_HOST, libc::RTA_PREFSRC, source)
    }

    fn add_route(self, kind: u8, scope: u8, address_attribute: u16, address: IpAddr) -> io::Result<()> {
        let family = family_of(address);
        let bytes = octets_of(address);
        let header = vec![family, 0, 0, 0, libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, scope, kind, 0, 0, 0, 0];
        let parts =
            [header, attribute(libc::RTA_OIF, &self.0.to_ne_bytes()), attribute(address_attribute, &bytes)];
        exchange(None, &[message(libc::RTM_NEWROUTE, CREATE, &parts)])?;
        Ok(())
    }
}

/// Returns whether a packet to `address` would be delivered to this host itself.
pub fn is_local(address: IpAddr) -> io::Result<bool> {
    let family = family_of(address);
    let bytes = octets_of(address);
    let header = vec![family, if address.is_ipv4() { 32 } else { 128 }, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    match exchange(None, &[message(libc::RTM_GETROUTE, 0, &[header, attribute(libc::RTA_DST, &bytes)])]) {
        Ok(route) => Ok(route.get(7) != Some(&libc::RTN_UNICAST)),
        Err(error)
            if matches!(Errno::from_io_error(&error), Some(Errno::NETUNREACH | Errno::HOSTUNREACH)) =>
        {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

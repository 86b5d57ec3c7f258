//! The sockets that a sandbox's traffic arrives on. They lie in its network namespace, and only the host has them.

use std::net::{TcpListener, UdpSocket};
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result};
use flashpan_protocol::{GatewayConfig, network};

use crate::error::HostError;
use crate::helper::Helper;
use crate::shortage::FlatError;

/// A `Gateway` holds the non-blocking sockets on which the egress proxy serves one sandbox.
#[derive(Debug)]
pub struct Gateway {
    /// This socket receives the sandbox's DNS queries.
    pub resolver: UdpSocket,
    /// This raw socket gets a copy of every UDP datagram.
    pub datagrams: UdpSocket,
    /// These accept the sandbox's TCP connections, whatever address it dialled.
    pub listeners: Vec<TcpListener>,
    /// A microVM's gateway has this socket until it has been announced.
    ipv6_announcer: Option<UdpSocket>,
}

impl Gateway {
    /// Duplicates the descriptors, for another session of the proxy.
    pub fn try_clone(&self) -> std::io::Result<Gateway> {
        let listeners = self.listeners.iter().map(TcpListener::try_clone).collect::<Result<_, _>>()?;
        Ok(Gateway {
            resolver: self.resolver.try_clone()?,
            datagrams: self.datagrams.try_clone()?,
            listeners,
            ipv6_announcer: None,
        })
    }

    /// Makes a restored guest learn the tap's MAC address, whichever it remembers. Call it once the guest runs.
    ///
    /// To deliver a datagram, the host asks for the guest's address, and the guest notes the address of whoever asks.
    pub fn announce(&mut self) {
        const DISCARD_PORT: u16 = 9;
        // After a failure the guest finds the address by itself, some seconds later.
        let _ = self.resolver.send_to(&[], (network::IPV4.guest, DISCARD_PORT));
        if let Some(socket) = self.ipv6_announcer.take() {
            let _ = socket.send_to(&[], (network::IPV6.guest, DISCARD_PORT));
        }
    }

    /// Sets up the network in `namespace` and opens the sockets there. It blocks for a few milliseconds.
    ///
    /// For a microVM, `tap_owner` is the uid that may open the tap device that this also makes.
    pub fn open(namespace: BorrowedFd<'_>, tap_owner: Option<u32>) -> Result<Gateway> {
        let process = Helper::new("gateway")?.start()?;
        process.ipc_socket()?.send(&GatewayConfig { tap_owner }, &[namespace])?;
        let (outcome, sockets) =
            process.ipc_socket()?.receive::<Result<(), String>>().context("setting up the network")?;
        if let Err(message) = outcome {
            let error = FlatError::from_other_process(message);
            let cause = format!("`network.allow` cannot be enforced on this host ({error})");
            let cure = "run `sudo modprobe -a nf_tables nft_tproxy tun`, and let this user open /dev/net/tun";
            return Err(HostError::new(cause, cure).caused_by(&error).into());
        }
        for socket in &sockets {
            rustix::io::ioctl_fionbio(socket, true)?;
        }
        let mut sockets = sockets.into_iter();
        let mut next_socket = || sockets.next().context("the gateway's sockets are missing");
        let resolver = next_socket()?;
        let datagrams = next_socket()?;
        Ok(Gateway {
            resolver: resolver.into(),
            datagrams: datagrams.into(),
            listeners: sockets.by_ref().take(2).map(Into::into).collect(),
            ipv6_announcer: sockets.next().map(Into::into),
        })
    }
}

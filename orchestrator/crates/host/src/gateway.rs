//! The sockets that a sandbox's traffic arrives on. They lie in its network namespace, and only the host has them.

use std::net::{TcpListener, UdpSocket};
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result};
use flashpan_protocol::GatewayConfig;

use super::HostError;
use super::helper::Helper;

#[derive(Debug)]
pub struct Gateway {
    pub resolver: UdpSocket,
    /// A raw socket, which gets a copy of every datagram.
    pub datagrams: UdpSocket,
    pub listeners: Vec<TcpListener>,
}

impl Gateway {
    pub fn try_clone(&self) -> std::io::Result<Gateway> {
        let listeners = self.listeners.iter().map(TcpListener::try_clone).collect::<Result<_, _>>()?;
        Ok(Gateway {
            resolver: self.resolver.try_clone()?,
            datagrams: self.datagrams.try_clone()?,
            listeners,
        })
    }

    /// Blocks for a few milliseconds.
    pub fn open(namespace: BorrowedFd<'_>, tap_owner: Option<u32>) -> Result<Gateway> {
        let process = Helper::new("gateway")?.start()?;
        process.tube()?.send(&GatewayConfig { tap_owner }, &[namespace])?;
        let (outcome, sockets) =
            process.tube()?.receive::<Result<(), String>>().context("setting up the network")?;
        outcome.map_err(|error| {
            let cure = "run `sudo modprobe -a nf_tables nft_tproxy tun`, and let this user open /dev/net/tun";
            HostError::new(format!("`network.allow` cannot be enforced on this host ({error})"), cure)
        })?;
        sockets.iter().try_for_each(|socket| rustix::io::ioctl_fionbio(socket, true))?;
        let mut sockets = sockets.into_iter();
        let (resolver, datagrams) =
            sockets.next().zip(sockets.next()).context("the gateway's sockets are missing")?;
        Ok(Gateway {
            resolver: resolver.into(),
            datagrams: datagrams.into(),
            listeners: sockets.map(Into::into).collect(),
        })
    }
}

//! A relay ties a channel to a descriptor: a file worker's socket, a TCP connection, or a command's input.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use flashpan_protocol::long_lived::LongLivedReply;
use flashpan_protocol::{CHUNK_BYTES, FailureKind, Frame, Reply, Stream};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::Shutdown;

use super::file_worker;
use crate::connection::HostConnection;
use crate::error::GuestError;

/// Loopback answers at once, unless the server's backlog is full.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(200);

/// A `ChannelRelay` moves bytes between one channel and something in the sandbox, without blocking. Input is
/// what comes from the host, and output is what goes to it.
#[derive(Debug)]
pub struct ChannelRelay {
    peer: RelayPeer,
    /// This is `None` for [`RelayPeer::Replies`].
    descriptor: Option<OwnedFd>,
    queued_input: VecDeque<Vec<u8>>,
    /// How much of the first queued chunk has been written.
    written: usize,
    is_input_ended: bool,
    is_output_ended: bool,
}

/// A `RelayPeer` is what a relay has at its far end.
#[derive(Debug, PartialEq)]
enum RelayPeer {
    FileWorker,
    TcpConnection,
    /// A command's standard input, which has no output.
    CommandInput,
    /// Replies that are known already, and only wait for room in the window.
    Replies(VecDeque<LongLivedReply>),
}

impl ChannelRelay {
    fn new(peer: RelayPeer, descriptor: Option<OwnedFd>) -> ChannelRelay {
        ChannelRelay {
            is_output_ended: peer == RelayPeer::CommandInput,
            peer,
            descriptor,
            queued_input: VecDeque::new(),
            written: 0,
            is_input_ended: false,
        }
    }

    /// Makes a relay to the socket that [`file_worker::start`] returned.
    pub fn to_file_worker(socket: OwnedFd) -> Result<ChannelRelay> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(ChannelRelay::new(RelayPeer::FileWorker, Some(socket)))
    }

    /// Makes a relay to a command's standard input, which must be non-blocking.
    pub fn to_command_input(input: OwnedFd) -> ChannelRelay {
        ChannelRelay::new(RelayPeer::CommandInput, Some(input))
    }

    /// Connects to a TCP port on the sandbox's loopback interface, over IPv4 or else IPv6.
    pub fn to_port(port: u16) -> Result<ChannelRelay> {
        let addresses = [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), (Ipv6Addr::LOCALHOST, port).into()];
        let stream = addresses
            .iter()
            .find_map(|address| TcpStream::connect_timeout(address, CONNECT_TIMEOUT).ok())
            .with_context(|| {
                GuestError::new(FailureKind::NotFound, format!("nothing listens on port {port}"))
            })?;
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(ChannelRelay::new(RelayPeer::TcpConnection, Some(stream.into())))
    }

    /// Makes a relay that sends these replies and then ends.
    pub fn of_replies(replies: VecDeque<LongLivedReply>) -> ChannelRelay {
        ChannelRelay::new(RelayPeer::Replies(replies), None)
    }

    /// Queues a data frame from the host.
    pub fn queue_input(&mut self, mut bytes: Vec<u8>) {
        if self.peer == RelayPeer::FileWorker {
            bytes.push(file_worker::DATA_PACKET);
        }
        self.queued_input.push_back(bytes);
    }

    /// Notes that the host has sent its last data frame.
    pub fn end_input(&mut self) {
        self.is_input_ended = true;
        if self.peer == RelayPeer::FileWorker {
            self.queued_input.push_back(vec![file_worker::END_PACKET]);
        }
    }

    /// Returns what the event loop must poll for. `has_room` says whether the channel can take output.
    pub fn poll_fd(&self, has_room: bool) -> Option<PollFd<'_>> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, has_room && !self.is_output_ended);
        flags.set(PollFlags::OUT, !self.queued_input.is_empty());
        if flags.is_empty() {
            return None;
        }
        Some(PollFd::new(self.descriptor.as_ref()?, flags))
    }

    /// Moves bytes in both directions as far as that is possible, and returns whether the relay has ended.
    pub fn pump(&mut self, connection: &mut HostConnection, channel: u32) -> Result<bool> {
        self.write_input(connection, channel)?;
        let is_input_done = self.is_input_ended && self.queued_input.is_empty();
        if self.peer == RelayPeer::CommandInput {
            // The command's input stays open, for later channels.
            if is_input_done {
                connection.reply(channel, Reply::Done);
            }
            return Ok(is_input_done);
        }
        if is_input_done && let Some(socket) = &self.descriptor {
            // The socket may be shut down already.
            let _ = rustix::net::shutdown(socket, Shutdown::Write);
        }
        while connection.has_room(channel) && !self.is_output_ended {
            let Some(frame) = self.read_output()? else { break };
            self.is_output_ended = matches!(frame, Frame::Message(Reply::Done | Reply::Failed { .. }));
            connection.send(channel, &frame);
        }
        // The two directions of a TCP connection end separately.
        Ok(self.is_output_ended && (is_input_done || self.peer != RelayPeer::TcpConnection))
    }

    fn write_input(&mut self, connection: &mut HostConnection, channel: u32) -> Result<()> {
        while let (Some(descriptor), Some(bytes)) = (&self.descriptor, self.queued_input.front()) {
            match rustix::io::write(descriptor, &bytes[self.written..]) {
                Ok(length) => self.written += length,
                Err(Errno::AGAIN) => break,
                Err(_) if self.peer == RelayPeer::CommandInput => {
                    bail!(GuestError::new(FailureKind::Invalid, "the command has closed its input"))
                }
                // The input is discarded, since what the peer sent before it stopped reading must still
                // be passed on.
                Err(_) => self.written = bytes.len(),
            }
            if self.written == bytes.len() {
                match (&self.peer, bytes.last()) {
                    // The host has spent no credit on its end frame, nor on the byte that marks a packet's kind.
                    (RelayPeer::FileWorker, Some(&file_worker::END_PACKET)) => {}
                    (RelayPeer::FileWorker, _) => connection.acknowledge(channel, self.written - 1),
                    _ => connection.acknowledge(channel, self.written),
                }
                self.written = 0;
                self.queued_input.pop_front();
            }
        }
        Ok(())
    }

    /// Returns the next frame for the host, or `None` if the peer has nothing yet.
    fn read_output(&mut self) -> Result<Option<Frame<Reply>>> {
        if let RelayPeer::Replies(replies) = &mut self.peer {
            return Ok(Some(Frame::Message(replies.pop_front().map_or(Reply::Done, Reply::LongLived))));
        }
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        let descriptor = self.descriptor.as_ref().context("it has nothing to read")?;
        Ok(Some(match (rustix::io::read(descriptor, spare_capacity(&mut bytes)), &self.peer) {
            (Err(Errno::AGAIN), _) => return Ok(None),
            // The worker exited with input unread. Its last packets can still be read after this error.
            (Err(Errno::CONNRESET), RelayPeer::FileWorker) => return self.read_output(),
            (Ok(0) | Err(_), RelayPeer::FileWorker) => bail!("the work on the sandbox's files was killed"),
            (Ok(_), RelayPeer::FileWorker) => file_worker::decode_packet(bytes)?,
            (Ok(0) | Err(_), _) => Frame::Message(Reply::Done),
            (Ok(_), _) => Frame::Data(Stream::Main, bytes),
        }))
    }
}

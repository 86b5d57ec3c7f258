//! A channel that is tied to a descriptor: an errand's socket, a connection, or a command's input.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use flashpan_protocol::resident::Tell;
use flashpan_protocol::{Blame, CHUNK, Frame, Reply, Stream};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::Shutdown;

use super::errand;
use crate::fault::Fault;
use crate::link::Link;

/// Loopback answers at once, unless the server's backlog is full.
const DIALLING: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub struct Conduit {
    kind: Kind,
    descriptor: Option<OwnedFd>,
    queued: VecDeque<Vec<u8>>,
    written: usize,
    is_input_ended: bool,
    is_output_ended: bool,
}

#[derive(Debug, PartialEq)]
enum Kind {
    Errand,
    Socket,
    Sink,
    /// Answers that are known already, and only wait for the window.
    Listing(VecDeque<Tell>),
}

impl Conduit {
    fn new(kind: Kind, descriptor: Option<OwnedFd>) -> Conduit {
        let is_output_ended = kind == Kind::Sink;
        Conduit {
            kind,
            descriptor,
            queued: VecDeque::new(),
            written: 0,
            is_input_ended: false,
            is_output_ended,
        }
    }

    pub fn errand(socket: OwnedFd) -> Result<Conduit> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Conduit::new(Kind::Errand, Some(socket)))
    }

    pub fn sink(input: OwnedFd) -> Conduit {
        Conduit::new(Kind::Sink, Some(input))
    }

    pub fn listing(answers: VecDeque<Tell>) -> Conduit {
        Conduit::new(Kind::Listing(answers), None)
    }

    pub fn dial(port: u16) -> Result<Conduit> {
        let addresses = [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), (Ipv6Addr::LOCALHOST, port).into()];
        let stream = addresses.iter().find_map(|address| TcpStream::connect_timeout(address, DIALLING).ok());
        let stream = stream.context(Fault(Blame::NotFound, format!("nothing listens on port {port}")))?;
        stream.set_nonblocking(true).and(stream.set_nodelay(true))?;
        Ok(Conduit::new(Kind::Socket, Some(stream.into())))
    }

    pub fn is_socket(&self) -> bool {
        self.kind == Kind::Socket
    }

    pub fn feed(&mut self, bytes: Vec<u8>) {
        self.queued.push_back(bytes);
    }

    pub fn end_input(&mut self) {
        self.is_input_ended = true;
    }

    pub fn interest(&self, has_room: bool) -> Option<PollFd<'_>> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, has_room && !self.is_output_ended);
        flags.set(PollFlags::OUT, !self.queued.is_empty());
        self.descriptor
            .as_ref()
            .filter(|_| !flags.is_empty())
            .map(|descriptor| PollFd::new(descriptor, flags))
    }

    /// Returns whether it has ended.
    pub fn pump(&mut self, link: &mut Link, channel: u32) -> Result<bool> {
        self.write(link, channel)?;
        let is_written = self.is_input_ended && self.queued.is_empty();
        if let (true, Some(socket)) = (is_written && self.kind != Kind::Sink, &self.descriptor) {
            // It may be shut already.
            let _ = rustix::net::shutdown(socket, Shutdown::Write);
        }
        while link.has_room(channel) && !self.is_output_ended {
            let Some(frame) = self.read()? else { break };
            self.is_output_ended = matches!(frame, Frame::Message(Reply::Done | Reply::Failed { .. }));
            link.send(channel, &frame);
        }
        if self.kind == Kind::Sink && is_written {
            link.reply(channel, Reply::Done);
        }
        Ok(self.is_output_ended && (is_written || !matches!(self.kind, Kind::Socket | Kind::Sink)))
    }

    fn write(&mut self, link: &mut Link, channel: u32) -> Result<()> {
        while let (Some(descriptor), Some(bytes)) = (&self.descriptor, self.queued.front()) {
            match rustix::io::write(descriptor, &bytes[self.written..]) {
                Ok(length) => self.written += length,
                Err(Errno::AGAIN) => break,
                Err(_) if self.kind == Kind::Sink => {
                    bail!(Fault(Blame::Invalid, "the command has closed its input".into()))
                }
                // What the other end said before it stopped reading is still to be passed on.
                Err(_) => self.written = bytes.len(),
            }
            if self.written == bytes.len() {
                link.acknowledge(channel, std::mem::take(&mut self.written));
                self.queued.pop_front();
            }
        }
        Ok(())
    }

    fn read(&mut self) -> Result<Option<Frame<Reply>>> {
        if let Kind::Listing(answers) = &mut self.kind {
            return Ok(Some(Frame::Message(answers.pop_front().map_or(Reply::Done, Reply::Resident))));
        }
        let mut bytes = Vec::with_capacity(CHUNK);
        let descriptor = self.descriptor.as_ref().context("it has nothing to read")?;
        Ok(Some(match (rustix::io::read(descriptor, spare_capacity(&mut bytes)), &self.kind) {
            (Err(Errno::AGAIN), _) => return Ok(None),
            // An errand that left input unread. Its last words come next.
            (Err(Errno::CONNRESET), Kind::Errand) => return self.read(),
            (Ok(0) | Err(_), Kind::Errand) => bail!("the work on the sandbox's files was killed"),
            (Ok(_), Kind::Errand) => errand::frame(bytes)?,
            (Ok(0) | Err(_), _) => Frame::Message(Reply::Done),
            (Ok(_), _) => Frame::Data(Stream::Main, bytes),
        }))
    }
}

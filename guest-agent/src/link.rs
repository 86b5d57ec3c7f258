//! One connection to the host. It never blocks, and the windows bound what it queues.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use anyhow::{Result, bail};
use flashpan_protocol::resident::Tell;
use flashpan_protocol::{CHUNK, Decoder, Frame, MAX_REQUEST, Reply, Request, WINDOW, cost};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;

#[derive(Debug)]
pub struct Link {
    socket: OwnedFd,
    decoder: Decoder,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    /// What each open channel has sent that the host has not yet consumed.
    unacknowledged: HashMap<u32, usize>,
}

impl Link {
    pub fn new(socket: OwnedFd) -> Result<Link> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Link {
            socket,
            decoder: Decoder::new(MAX_REQUEST),
            incoming: Vec::with_capacity(CHUNK),
            outgoing: Vec::new(),
            unacknowledged: HashMap::new(),
        })
    }

    pub fn interest(&self) -> PollFd<'_> {
        let writing = if self.outgoing.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
        PollFd::new(&self.socket, PollFlags::IN | writing)
    }

    /// The frames that have arrived, less credits. An error means that the connection is over.
    pub fn receive(&mut self) -> Result<Vec<(u32, Frame<Request>)>> {
        self.incoming.clear();
        match rustix::io::read(&self.socket, spare_capacity(&mut self.incoming)) {
            Ok(0) => bail!("the host hung up"),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) => self.decoder.push(&self.incoming),
            Err(error) => return Err(error.into()),
        }
        let mut frames = Vec::new();
        while let Some((channel, frame, _)) = self.decoder.pop()? {
            match frame {
                Frame::Credit(amount) => {
                    self.unacknowledged
                        .entry(channel)
                        .and_modify(|sent| *sent = sent.saturating_sub(amount as usize));
                    continue;
                }
                Frame::Message(_) => drop(self.unacknowledged.insert(channel, 0)),
                Frame::Close => drop(self.unacknowledged.remove(&channel)),
                Frame::Data(..) | Frame::End => {}
            }
            frames.push((channel, frame));
        }
        Ok(frames)
    }

    pub fn has_room(&self, channel: u32) -> bool {
        self.unacknowledged.get(&channel).is_some_and(|&sent| sent < WINDOW)
    }

    /// Queues a frame. Data may be sent only while the channel [`Link::has_room`].
    pub fn send(&mut self, channel: u32, frame: &Frame<Reply>) {
        if let Some(sent) = self.unacknowledged.get_mut(&channel) {
            *sent += cost(frame.encode(channel, &mut self.outgoing));
        }
    }

    pub fn reply(&mut self, channel: u32, reply: Reply) {
        self.send(channel, &Frame::Message(reply));
    }

    /// Tells the host that a data frame of this length has been consumed.
    pub fn acknowledge(&mut self, channel: u32, length: usize) {
        let amount = u32::try_from(cost(length)).unwrap_or(u32::MAX);
        Frame::<Reply>::Credit(amount).encode(channel, &mut self.outgoing);
    }

    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// Waits until all has been sent.
    pub fn drain(&mut self) -> Result<()> {
        while !self.is_flushed() {
            rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::OUT)], None)?;
            self.flush()?;
        }
        Ok(())
    }

    /// Carries on over another socket.
    pub fn rejoin(&mut self, socket: OwnedFd) -> Result<()> {
        self.socket = socket;
        Ok(rustix::io::ioctl_fionbio(&self.socket, true)?)
    }

    pub fn tell(&mut self, channel: u32, tell: Tell) {
        self.reply(channel, Reply::Resident(tell));
    }

    pub fn fail(&mut self, channel: u32, error: &anyhow::Error) {
        self.reply(channel, crate::fault::reply(error));
    }

    pub fn into_socket(self) -> OwnedFd {
        self.socket
    }

    pub fn flush(&mut self) -> Result<()> {
        if !self.outgoing.is_empty() {
            match rustix::net::send(&self.socket, &self.outgoing, SendFlags::NOSIGNAL) {
                Ok(written) => drop(self.outgoing.drain(..written)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

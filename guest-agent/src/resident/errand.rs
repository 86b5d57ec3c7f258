//! Work on the sandbox's files, done in a fork so that it can block, and can give up its privileges.
//!
//! Each packet to the agent is one frame, with a last byte that says of which kind.

use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Result, ensure};
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::{assume, fork_apart};
use flashpan_confine::tube::Tube;
use flashpan_protocol::resident::Tell;
use flashpan_protocol::{CHUNK, Frame, Reply, Stream, User};
use rustix::process::{getegid, geteuid};

use super::conduit::Conduit;
use crate::fault;

const MESSAGE: u8 = 0;
const DATA: u8 = 1;

/// The errand's end of its channel.
#[derive(Debug)]
pub struct Errand(OwnedFd);

/// It acts as `user`, or else with power over every file of the sandbox and nothing more.
pub fn start(
    user: Option<User>,
    dir: Option<BorrowedFd<'_>>,
    work: impl FnOnce(&Errand) -> Result<()>,
) -> Result<Conduit> {
    let (ours, theirs) = Tube::pair()?;
    let errand = Errand(theirs.into());
    let kept: Vec<_> = dir.into_iter().chain([errand.as_fd()]).map(|kept| kept.as_raw_fd()).collect();
    fork_apart(Namespaces::empty(), &kept, || {
        let attempt = || {
            dir.map(rustix::process::fchdir).transpose()?;
            let own = (geteuid().as_raw(), getegid().as_raw());
            assume(user.map_or(own, |user| (user.uid, user.gid)), user.is_none())?;
            work(&errand)
        };
        // If the channel has closed, there is nobody to tell.
        let _ = errand.reply(&attempt().map_or_else(|error| fault::reply(&error), |()| Reply::Done));
    })?;
    Conduit::errand(ours.into())
}

pub fn frame(mut packet: Vec<u8>) -> Result<Frame<Reply>> {
    Ok(match packet.pop() {
        Some(DATA) => Frame::Data(Stream::Main, packet),
        _ => Frame::Message(serde_json::from_slice(&packet)?),
    })
}

impl Errand {
    fn send(&self, mut packet: Vec<u8>, kind: u8) -> io::Result<()> {
        packet.push(kind);
        Ok(rustix::io::write(&self.0, &packet).map(drop)?)
    }

    pub fn reply(&self, reply: &Reply) -> Result<()> {
        let packet = serde_json::to_vec(reply)?;
        ensure!(packet.len() < CHUNK, "an answer is too large for a frame");
        Ok(self.send(packet, MESSAGE)?)
    }

    pub fn tell(&self, tell: Tell) -> Result<()> {
        self.reply(&Reply::Resident(tell))
    }

    pub fn send_all(&self, mut content: impl Read) -> io::Result<()> {
        loop {
            let mut packet = Vec::with_capacity(CHUNK);
            if content.by_ref().take(CHUNK as u64 - 1).read_to_end(&mut packet)? == 0 {
                return Ok(());
            }
            self.send(packet, DATA)?;
        }
    }

    /// A packet must be read whole.
    pub fn input(&self) -> BufReader<&Errand> {
        BufReader::with_capacity(CHUNK, self)
    }

    pub fn receive_all(&self, mut to: impl Write) -> io::Result<()> {
        io::copy(&mut self.input(), &mut to).map(drop)
    }
}

impl Read for &Errand {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(&self.0, buffer)?)
    }
}

impl AsFd for Errand {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

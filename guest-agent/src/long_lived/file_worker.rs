//! A file worker is a fork of the agent that does one task on the sandbox's files. Unlike the agent it can
//! block, and can give up its privileges.
//!
//! Each packet from the worker becomes one frame to the host. The packet's last byte says of which kind.

use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Result, ensure};
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::{become_user, fork_with_descriptors};
use flashpan_protocol::long_lived::LongLivedReply;
use flashpan_protocol::{CHUNK_BYTES, Frame, Reply, Stream, User};
use rustix::process::{getegid, geteuid};

use crate::error::failure_reply;

const MESSAGE_PACKET: u8 = 0;
const DATA_PACKET: u8 = 1;

/// A `FileAccess` says with which rights a file worker acts.
#[derive(Debug, Clone, Copy)]
pub enum FileAccess {
    /// The worker has this user's rights, and no others.
    AsUser(User),
    /// The worker has power over every file of the sandbox, and no other privilege.
    AllFiles,
}

/// A `WorkerChannel` is a file worker's end of the socket that the agent relays to the host.
#[derive(Debug)]
pub struct WorkerChannel(OwnedFd);

/// Forks a worker that enters `working_dir`, drops to `access`, runs `task`, and replies with how that went.
/// Returns the agent's end of the worker's socket.
pub fn start(
    access: FileAccess,
    working_dir: Option<BorrowedFd<'_>>,
    task: impl FnOnce(&WorkerChannel) -> Result<()>,
) -> Result<OwnedFd> {
    let (agent_end, worker_end) = IpcSocket::pair()?;
    let channel = WorkerChannel(worker_end.into());
    let kept: Vec<_> = working_dir.into_iter().chain([channel.as_fd()]).map(|fd| fd.as_raw_fd()).collect();
    fork_with_descriptors(Namespaces::empty(), &kept, || {
        let reply = match confine_self(access, working_dir).and_then(|()| task(&channel)) {
            Ok(()) => Reply::Done,
            Err(error) => failure_reply(&error),
        };
        // If the channel has closed, there is nobody to tell.
        let _ = channel.reply(&reply);
    })?;
    Ok(agent_end.into())
}

fn confine_self(access: FileAccess, working_dir: Option<BorrowedFd<'_>>) -> Result<()> {
    if let Some(dir) = working_dir {
        rustix::process::fchdir(dir)?;
    }
    match access {
        FileAccess::AsUser(user) => become_user((user.uid, user.gid), false)?,
        FileAccess::AllFiles => become_user((geteuid().as_raw(), getegid().as_raw()), true)?,
    }
    Ok(())
}

/// Turns a worker's packet into the frame that it stands for.
pub fn decode_packet(mut packet: Vec<u8>) -> Result<Frame<Reply>> {
    Ok(match packet.pop() {
        Some(DATA_PACKET) => Frame::Data(Stream::Main, packet),
        _ => Frame::Message(serde_json::from_slice(&packet)?),
    })
}

impl WorkerChannel {
    fn send_packet(&self, mut packet: Vec<u8>, kind: u8) -> io::Result<()> {
        packet.push(kind);
        rustix::io::write(&self.0, &packet)?;
        Ok(())
    }

    /// Sends a reply to the host.
    pub fn reply(&self, reply: &Reply) -> Result<()> {
        let packet = serde_json::to_vec(reply)?;
        ensure!(packet.len() < CHUNK_BYTES, "an answer is too large for a frame");
        Ok(self.send_packet(packet, MESSAGE_PACKET)?)
    }

    /// Sends one of the replies that only a long-lived sandbox gives.
    pub fn reply_long_lived(&self, reply: LongLivedReply) -> Result<()> {
        self.reply(&Reply::LongLived(reply))
    }

    /// Sends all of `content` to the host as data frames.
    pub fn send_all(&self, mut content: impl Read) -> io::Result<()> {
        loop {
            let mut packet = Vec::with_capacity(CHUNK_BYTES);
            if content.by_ref().take(CHUNK_BYTES as u64 - 1).read_to_end(&mut packet)? == 0 {
                return Ok(());
            }
            self.send_packet(packet, DATA_PACKET)?;
        }
    }

    /// Returns a reader of the host's data. Its buffer holds any packet, since a packet must be read whole.
    pub fn input(&self) -> BufReader<&WorkerChannel> {
        BufReader::with_capacity(CHUNK_BYTES, self)
    }

    /// Writes all of the host's data to `destination`.
    pub fn receive_all(&self, mut destination: impl Write) -> io::Result<()> {
        io::copy(&mut self.input(), &mut destination)?;
        Ok(())
    }
}

impl Read for &WorkerChannel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(&self.0, buffer)?)
    }
}

impl AsFd for WorkerChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

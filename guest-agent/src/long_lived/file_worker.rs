//! A file worker is a fork of the agent that does one task on the sandbox's files. Unlike the agent it can
//! block, and can give up its privileges.
//!
//! Each packet between the agent and the worker stands for one frame. The packet's last byte says of which kind. The
//! end of the host's data is a packet too, so that the worker can tell it from a transfer that has broken off.

use std::io::{self, BufWriter, Cursor, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Result, ensure};
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::{become_user, fork_with_descriptors};
use flashpan_protocol::long_lived::LongLivedReply;
use flashpan_protocol::{CHUNK_BYTES, Frame, Reply, Stream, User};
use rustix::buffer::spare_capacity;
use rustix::process::{getegid, geteuid};

use super::change_lock::ChangeLock;
use crate::error::failure_reply;

const MESSAGE_PACKET: u8 = 0;
pub const DATA_PACKET: u8 = 1;
pub const END_PACKET: u8 = 2;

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
/// Returns the agent's end of the worker's socket. The task may use no descriptor of the agent's but `change_lock`.
pub fn start(
    access: FileAccess,
    working_dir: Option<BorrowedFd<'_>>,
    change_lock: Option<&ChangeLock>,
    task: impl FnOnce(&WorkerChannel) -> Result<()>,
) -> Result<OwnedFd> {
    let (agent_end, worker_end) = IpcSocket::pair()?;
    let channel = WorkerChannel(worker_end.into());
    let kept = [working_dir, change_lock.map(AsFd::as_fd), Some(channel.as_fd())];
    let kept: Vec<_> = kept.iter().flatten().map(AsRawFd::as_raw_fd).collect();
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

    /// Returns a writer whose bytes go to the host as data frames. Flush it at the end.
    pub fn output(&self) -> impl Write {
        BufWriter::with_capacity(CHUNK_BYTES - 1, WorkerOutput(self))
    }

    /// Sends all of `content` to the host as data frames.
    pub fn send_all(&self, mut content: impl Read) -> io::Result<()> {
        let mut output = self.output();
        io::copy(&mut content, &mut output)?;
        output.flush()
    }

    /// Returns the host's next data frame, or `None` after its end frame. It fails if the channel has closed.
    pub fn receive(&self) -> io::Result<Option<Vec<u8>>> {
        let mut packet = Vec::with_capacity(CHUNK_BYTES + 1);
        rustix::io::retry_on_intr(|| rustix::io::read(&self.0, spare_capacity(&mut packet)))?;
        match packet.pop() {
            Some(DATA_PACKET) => Ok(Some(packet)),
            Some(END_PACKET) => Ok(None),
            _ => Err(ErrorKind::ConnectionAborted.into()),
        }
    }

    /// Returns a reader of the host's data, which fails unless all of it arrives.
    pub fn input(&self) -> impl Read {
        WorkerInput { channel: self, packet: Some(Cursor::default()) }
    }

    /// Writes all of the host's data to `destination`.
    pub fn receive_all(&self, mut destination: impl Write) -> io::Result<()> {
        while let Some(bytes) = self.receive()? {
            destination.write_all(&bytes)?;
        }
        Ok(())
    }
}

struct WorkerInput<'a> {
    channel: &'a WorkerChannel,
    /// This is `None` once the data has ended.
    packet: Option<Cursor<Vec<u8>>>,
}

impl Read for WorkerInput<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(packet) = &mut self.packet {
            let length = packet.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            self.packet = self.channel.receive()?.map(Cursor::new);
        }
        Ok(0)
    }
}

struct WorkerOutput<'a>(&'a WorkerChannel);

impl Write for WorkerOutput<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = bytes.len().min(CHUNK_BYTES - 1);
        let mut packet = Vec::with_capacity(length + 1);
        packet.extend_from_slice(&bytes[..length]);
        self.0.send_packet(packet, DATA_PACKET)?;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for WorkerChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

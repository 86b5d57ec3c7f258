//! Flashpan's own processes exchange typed messages and file descriptors through this module.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_DESCRIPTORS: usize = 16;
const MAX_MESSAGE_BYTES: usize = 128 << 10;

/// An `IpcSocket` is one end of a Unix `SOCK_SEQPACKET` socket. Each message is one JSON value, and may carry
/// descriptors.
#[derive(Debug)]
pub struct IpcSocket(OwnedFd);

impl IpcSocket {
    /// Creates two connected sockets.
    pub fn pair() -> io::Result<(IpcSocket, IpcSocket)> {
        let (a, b) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((IpcSocket(a), IpcSocket(b)))
    }

    /// Takes the socket that the parent passed as standard input, leaving `/dev/null` in its place.
    pub fn from_stdin() -> io::Result<IpcSocket> {
        let socket = IpcSocket(rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 3)?);
        rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
        Ok(socket)
    }

    /// Sends one message, with copies of these descriptors.
    pub fn send<T: Serialize>(&self, message: &T, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        send_with_descriptors(self.as_fd(), &serde_json::to_vec(message)?, descriptors)?;
        Ok(())
    }

    /// Waits for the next message, and returns it with its descriptors. The error is `UnexpectedEof` if the peer has
    /// closed its end.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        // Sizing the buffer first spares each new process the page faults of a large one.
        let peek = RecvFlags::PEEK | RecvFlags::TRUNC;
        let (_, length) = retry_on_intr(|| rustix::net::recv(&self.0, &mut [0u8; 0], peek))?;
        if length == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other process has gone"));
        }
        let mut bytes = vec![0; length.min(MAX_MESSAGE_BYTES)];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::net::recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        // No sender passes more descriptors than there is space for, so any are lost only for want of free numbers.
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(rustix::io::Errno::MFILE.into());
        }
        if received.flags.contains(ReturnFlags::TRUNC) {
            return Err(io::Error::other("a message was cut short: too large"));
        }
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        Ok((serde_json::from_slice(&bytes)?, descriptors))
    }
}

/// Sends bytes and descriptors with one `sendmsg` on any Unix socket, and returns how many bytes were sent.
pub fn send_with_descriptors(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    let bytes = [IoSlice::new(bytes)];
    Ok(retry_on_intr(|| rustix::net::sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL))?)
}

impl AsFd for IpcSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for IpcSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl From<OwnedFd> for IpcSocket {
    fn from(socket: OwnedFd) -> IpcSocket {
        IpcSocket(socket)
    }
}

impl From<IpcSocket> for OwnedFd {
    fn from(socket: IpcSocket) -> OwnedFd {
        socket.0
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn a_descriptor_arrives_with_its_message() {
        let (near, far) = IpcSocket::pair().unwrap();
        let (mut reader, writer) = io::pipe().unwrap();
        near.send(&"pipe", &[writer.as_fd()]).unwrap();

        let (message, mut descriptors) = far.receive::<String>().unwrap();
        std::fs::File::from(descriptors.remove(0)).write_all(b"x").unwrap();

        let mut byte = [0];
        reader.read_exact(&mut byte).unwrap();
        assert_eq!((message.as_str(), &byte), ("pipe", b"x"));
    }

    #[test]
    fn a_closed_peer_is_an_end_of_file() {
        let (near, _) = IpcSocket::pair().unwrap();
        assert_eq!(near.receive::<()>().unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}

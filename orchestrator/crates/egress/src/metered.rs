//! The sandbox's end of a connection, with every byte counted against its allowance.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedRwLockReadGuard;

use super::judge::Judge;

#[derive(Debug)]
pub struct Metered {
    stream: TcpStream,
    /// Read and counted already, and to be read again.
    unread: Vec<u8>,
    judge: Arc<Judge>,
    target: String,
    sending: Option<OwnedRwLockReadGuard<()>>,
}

/// Has closing reset the connection, so that what was cut short cannot pass for whole.
pub fn spoil(stream: &TcpStream) {
    // It fails only for a connection that is gone.
    let _ = rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO));
}

impl Metered {
    pub fn new(stream: TcpStream, judge: Arc<Judge>, target: String) -> Metered {
        let sending = Arc::clone(&judge.sending).try_read_owned().ok();
        Metered { stream, unread: Vec::new(), judge, target, sending }
    }

    pub fn put_back(&mut self, bytes: Vec<u8>) {
        self.unread = bytes;
    }

    pub fn spoil(&self) {
        spoil(&self.stream);
    }

    fn spend(&self, bytes: usize) -> io::Result<()> {
        self.judge.spend(&self.target, bytes).map_err(|_| {
            self.spoil();
            io::ErrorKind::QuotaExceeded.into()
        })
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let length = self.unread.len().min(buffer.remaining());
            buffer.put_slice(self.unread.drain(..length).as_slice());
            return Poll::Ready(Ok(()));
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.sending.take_if(|_| buffer.filled().len() == before);
        Poll::Ready(self.spend(buffer.filled().len() - before).inspect_err(|_| buffer.set_filled(before)))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let room =
            usize::try_from(self.judge.network.max_bytes - self.judge.bytes_moved()).unwrap_or(usize::MAX);
        let written = match room {
            0 => bytes.len(),
            _ => ready!(Pin::new(&mut self.stream).poll_write(context, &bytes[..bytes.len().min(room)]))?,
        };
        Poll::Ready(self.spend(written).map(|()| written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

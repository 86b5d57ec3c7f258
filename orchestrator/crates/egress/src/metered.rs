//! The sandbox's end of a connection, with every byte counted against its limit.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedRwLockReadGuard;

use crate::filter::EgressFilter;

/// A `MeteredStream` is a TCP stream that fails once the sandbox has moved its `max_bytes`.
#[derive(Debug)]
pub struct MeteredStream {
    stream: TcpStream,
    /// These bytes have been read and counted already, and are to be read again.
    unread: Vec<u8>,
    filter: Arc<EgressFilter>,
    /// This names the destination in a denial.
    target: String,
    /// This is held until the sandbox has no more to send.
    sending: Option<OwnedRwLockReadGuard<()>>,
}

/// Makes closing the stream reset the connection, so that what was cut short cannot pass for complete.
pub fn reset_on_close(stream: &TcpStream) {
    // This fails only for a connection that is gone.
    let _ = rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO));
}

impl MeteredStream {
    /// Wraps the sandbox's end of a connection to `target`.
    pub fn new(stream: TcpStream, filter: Arc<EgressFilter>, target: String) -> MeteredStream {
        let sending = Arc::clone(&filter.sending).try_read_owned().ok();
        MeteredStream { stream, unread: Vec::new(), filter, target, sending }
    }

    /// Makes the next reads return `bytes`, without counting them again.
    pub fn put_back(&mut self, bytes: Vec<u8>) {
        self.unread = bytes;
    }

    /// Makes closing this stream reset the connection.
    pub fn reset_on_close(&self) {
        reset_on_close(&self.stream);
    }

    fn count_bytes(&self, bytes: usize) -> io::Result<()> {
        self.filter.count_bytes(&self.target, bytes).map_err(|_| {
            self.reset_on_close();
            io::ErrorKind::QuotaExceeded.into()
        })
    }
}

impl AsyncRead for MeteredStream {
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
        let length = buffer.filled().len() - before;
        if length == 0 {
            // The sandbox has closed its sending half.
            self.sending = None;
        }
        let counted = self.count_bytes(length);
        if counted.is_err() {
            buffer.set_filled(before);
        }
        Poll::Ready(counted)
    }
}

impl AsyncWrite for MeteredStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let bytes_left = self.filter.network.max_bytes - self.filter.bytes_moved();
        let written = match usize::try_from(bytes_left).unwrap_or(usize::MAX) {
            // Nothing is written, and `count_bytes` records the denial.
            0 => bytes.len(),
            limit => {
                ready!(Pin::new(&mut self.stream).poll_write(context, &bytes[..bytes.len().min(limit)]))?
            }
        };
        Poll::Ready(self.count_bytes(written).map(|()| written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

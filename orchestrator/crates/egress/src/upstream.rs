//! Connects from the host to the server that a sandbox was admitted to.

use std::io;
use std::time::Duration;

use tokio::net::TcpStream;

use crate::filter::{Denied, Destination, EgressFilter};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Dials the addresses that were checked, in turn, and never the name. A failure is recorded as a denial.
pub async fn dial(target: &Destination, filter: &EgressFilter) -> Result<TcpStream, Denied> {
    let mut failure = io::Error::from(io::ErrorKind::TimedOut);
    for &address in &target.addresses {
        match tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect((address, target.port))).await {
            Ok(Ok(stream)) => return Ok(without_delay(stream)),
            Ok(Err(error)) => failure = error,
            Err(_) => {}
        }
    }
    Err(filter.deny(
        "connect",
        &target.label(),
        "unreachable",
        &format!("it is allowed, but did not answer: {failure}"),
    ))
}

/// Turns off Nagle's algorithm.
pub fn without_delay(stream: TcpStream) -> TcpStream {
    // A failure costs only latency.
    let _ = stream.set_nodelay(true);
    stream
}

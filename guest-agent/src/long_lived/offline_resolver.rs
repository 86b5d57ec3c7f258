//! A sandbox that has no network still has a DNS resolver. It finds nothing, and remembers what was asked, so
//! that the caller can be told why a command failed.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

/// The resolver listens at this address.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

const DNS_HEADER_BYTES: usize = 12;
/// This bit, in the header's third byte, marks a response.
const FLAG_RESPONSE: u8 = 0x80;
/// As the header's fourth byte, this says "recursion available" and "no such name".
const FLAGS_NO_SUCH_NAME: u8 = 0x83;

const MAX_REMEMBERED: usize = 16;

/// An `OfflineResolver` answers every query with "no such name".
#[derive(Debug)]
pub struct OfflineResolver {
    /// Under an OCI runtime the agent may not bind the port, and lookups then fail unexplained.
    socket: Option<UdpSocket>,
    /// The latest lookup of each name, newest first.
    recent: VecDeque<RecentLookup>,
}

#[derive(Debug)]
struct RecentLookup {
    name: String,
    at: Instant,
}

impl OfflineResolver {
    /// Binds the resolver's port, if the agent may.
    pub fn open() -> OfflineResolver {
        let socket =
            UdpSocket::bind((ADDRESS, 53)).ok().filter(|socket| socket.set_nonblocking(true).is_ok());
        OfflineResolver { socket, recent: VecDeque::new() }
    }

    /// Returns what the event loop must poll for.
    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        self.socket.as_ref().map(|socket| PollFd::new(socket, PollFlags::IN))
    }

    /// Answers one query, if one is waiting.
    pub fn answer_one(&mut self) {
        let mut packet = [0; 512];
        let Some(socket) = &self.socket else { return };
        let Ok((length, client)) = socket.recv_from(&mut packet) else { return };
        let Some(name) = packet[..length].get(DNS_HEADER_BYTES..).and_then(parse_name) else { return };
        // The response is the query with other flags. If it is lost, the client asks again.
        packet[2] |= FLAG_RESPONSE;
        packet[3] = FLAGS_NO_SUCH_NAME;
        let _ = socket.send_to(&packet[..length], client);
        self.recent.retain(|lookup| lookup.name != name);
        self.recent.push_front(RecentLookup { name, at: Instant::now() });
        self.recent.truncate(MAX_REMEMBERED);
    }

    /// Returns the names that were looked up within the last `period`, oldest first.
    pub fn names_asked_within(&self, period: Duration) -> Vec<String> {
        let lookups = self.recent.iter().rev().filter(|lookup| lookup.at.elapsed() <= period);
        lookups.map(|lookup| lookup.name.clone()).collect()
    }
}

/// Returns the name that a DNS question starts with, with unprintable bytes escaped.
fn parse_name(mut question: &[u8]) -> Option<String> {
    let mut labels = Vec::new();
    loop {
        let (&length, rest) = question.split_first()?;
        if length == 0 {
            return Some(labels.join("."));
        }
        let (label, rest) = rest.split_at_checked(length.into())?;
        labels.push(label.escape_ascii().to_string());
        question = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::parse_name;

    #[test]
    fn a_question_gives_its_name_unless_it_is_cut_short() {
        assert_eq!(parse_name(b"\x04pypi\x03or\n\0\0\x01"), Some("pypi.or\\n".into()));
        assert_eq!(parse_name(b"\x04pypi\x03or"), None);
    }
}

//! The resolver of a sandbox that has no network. It finds nothing, and remembers what was asked, so that the caller
//! can be told why.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
const HEADER: usize = 12;
const KEPT: usize = 16;

#[derive(Debug)]
pub struct Lookups {
    /// Under an OCI runtime the agent may not bind it, and lookups then fail unexplained.
    socket: Option<UdpSocket>,
    asked: VecDeque<(String, Instant)>,
}

impl Lookups {
    pub fn open() -> Lookups {
        let socket =
            UdpSocket::bind((ADDRESS, 53)).ok().filter(|socket| socket.set_nonblocking(true).is_ok());
        Lookups { socket, asked: VecDeque::new() }
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        self.socket.as_ref().map(|socket| PollFd::new(socket, PollFlags::IN))
    }

    pub fn answer(&mut self) {
        let mut packet = [0; 512];
        let Some(socket) = &self.socket else { return };
        let Ok((length, asker)) = socket.recv_from(&mut packet) else { return };
        let Some(name) = packet[..length].get(HEADER..).and_then(name_in) else { return };
        // The query comes back as a response that says "no such name". If that is lost, the asker asks again.
        (packet[2], packet[3]) = (packet[2] | 0x80, 0x83);
        let _ = socket.send_to(&packet[..length], asker);
        self.asked.retain(|(known, _)| *known != name);
        self.asked.push_front((name, Instant::now()));
        self.asked.truncate(KEPT);
    }

    pub fn within(&self, time: Duration) -> Vec<String> {
        self.asked.iter().rev().filter(|(_, at)| at.elapsed() <= time).map(|(name, _)| name.clone()).collect()
    }
}

fn name_in(mut question: &[u8]) -> Option<String> {
    let mut labels = Vec::new();
    while let (&length @ 1.., rest) = question.split_first()? {
        let label;
        (label, question) = rest.split_at_checked(length.into())?;
        labels.push(label.escape_ascii().to_string());
    }
    Some(labels.join("."))
}

#[cfg(test)]
mod tests {
    use super::name_in;

    #[test]
    fn a_question_gives_its_name_unless_it_is_cut_short() {
        assert_eq!(name_in(b"\x04pypi\x03or\n\0\0\x01"), Some("pypi.or\\n".into()));
        assert_eq!(name_in(b"\x04pypi\x03or"), None);
    }
}

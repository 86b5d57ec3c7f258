//! A link joins a program to its *peer*, a program in another sandbox. The host carries the bytes between the two.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_protocol::{LinkPlacement, Reply, User};
use rustix::event::PollFd;

use super::pipes::ProgramPipes;
use crate::connection::HostConnection;
use crate::spawn::stdio::ChildStdio;

/// A call that crosses a link costs each side about this much, which it would not cost within one process.
pub const CALL_ALLOWANCE: Duration = Duration::from_micros(100);

/// A `Link` holds the agent's ends of a link's two pipes, and their channel to the host.
#[derive(Debug)]
pub struct Link {
    pub channel: u32,
    placement: LinkPlacement,
    pipes: ProgramPipes,
    /// These are the ends that the program reads and writes, until a program takes them.
    program_ends: Option<[OwnedFd; 2]>,
    is_output_ended: bool,
    clock: TurnClock,
}

/// `ExcusedTime` is time that a linked program has spent and is not charged for.
#[derive(Debug, Clone, Copy, Default)]
pub struct ExcusedTime {
    pub waiting_for_peer: Duration,
    /// This is CPU time.
    pub carrying_calls: Duration,
}

/// A `TurnClock` works as a chess clock does: it is the peer's turn from the program's last write until the peer's next.
///
/// A program that writes early only hands its time to its peer, whose clock is then running.
#[derive(Debug, Default)]
struct TurnClock {
    peers_turn_since: Option<Instant>,
    peers_time: Duration,
    turns: u32,
    has_peer_spoken: bool,
    has_peer_gone: bool,
}

impl TurnClock {
    fn start_peers_turn(&mut self, now: Instant) {
        if !self.has_peer_gone {
            self.peers_turn_since.get_or_insert(now);
        }
    }

    fn end_peers_turn(&mut self, now: Instant) {
        self.has_peer_spoken = true;
        if let Some(since) = self.peers_turn_since.take() {
            self.peers_time += now - since;
            self.turns = self.turns.saturating_add(1);
        }
    }

    fn peers_time(&self, now: Instant) -> Duration {
        self.peers_time + self.peers_turn_since.map_or(Duration::ZERO, |since| now - since)
    }
}

impl Link {
    /// Makes the pipes for the next program, which runs as `owner`.
    pub fn open(channel: u32, placement: LinkPlacement, owner: Option<User>) -> Result<Link> {
        let (pipes, ends) = ProgramPipes::for_link(owner)?;
        let clock = TurnClock::default();
        Ok(Link { channel, placement, pipes, program_ends: Some(ends), is_output_ended: false, clock })
    }

    /// Gives the link to a program that is about to start. Returns the ends that are to be its descriptors 3 and 4,
    /// unless they have taken the place of its standard input and output.
    pub fn attach(&mut self, stdio: &mut ChildStdio) -> Option<[OwnedFd; 2]> {
        let ends = self.program_ends.take()?;
        if self.placement == LinkPlacement::Stdio {
            [stdio.stdin, stdio.stdout] = ends;
            return None;
        }
        // The peer may be slower to start.
        if !self.clock.has_peer_spoken {
            self.clock.start_peers_turn(Instant::now());
        }
        Some(ends)
    }

    /// Returns the time that the program is not charged for so far.
    pub fn excused_time(&self) -> ExcusedTime {
        let calls = if self.placement == LinkPlacement::Descriptors { self.clock.turns } else { 0 };
        ExcusedTime {
            waiting_for_peer: self.clock.peers_time(Instant::now()),
            carrying_calls: CALL_ALLOWANCE * calls,
        }
    }

    /// Returns what the event loop must poll for.
    pub fn poll_fds(&self, connection: &HostConnection) -> impl Iterator<Item = PollFd<'_>> {
        self.pipes.poll_fds(connection.has_room(self.channel))
    }

    /// Queues bytes from the peer.
    pub fn queue_input(&mut self, bytes: Vec<u8>) {
        self.clock.end_peers_turn(Instant::now());
        self.pipes.queue_input(bytes);
    }

    /// Closes the program's input once the queued bytes have been written.
    pub fn end_input(&mut self) {
        self.clock.end_peers_turn(Instant::now());
        self.clock.has_peer_gone = true;
        self.pipes.end_input();
    }

    /// Moves bytes both ways as far as the windows allow, and replies `Done` once the program can write no more.
    pub fn pump(
        &mut self,
        connection: &mut HostConnection,
        is_program_running: bool,
        has_event: bool,
    ) -> Result<()> {
        self.pipes.write_input(connection, self.channel)?;
        if self.is_output_ended || self.program_ends.is_some() {
            return Ok(());
        }
        if !is_program_running {
            self.pipes.send_last_output(connection, self.channel)?;
        } else if has_event && self.pipes.send_output_at_once(connection, self.channel)? {
            self.clock.start_peers_turn(Instant::now());
        }
        if self.pipes.have_outputs_ended() {
            self.is_output_ended = true;
            connection.reply(self.channel, Reply::Done);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peers_turn_lasts_from_the_programs_first_write_until_its_answer() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut clock = TurnClock::default();
        clock.start_peers_turn(at(1));
        clock.start_peers_turn(at(2));
        assert_eq!(clock.peers_time(at(3)), Duration::from_secs(2));
        clock.end_peers_turn(at(4));
        clock.end_peers_turn(at(5));
        assert_eq!((clock.peers_time(at(9)), clock.turns), (Duration::from_secs(3), 1));
    }

    #[test]
    fn a_peer_that_has_gone_gets_no_turn() {
        let start = Instant::now();
        let mut clock = TurnClock { has_peer_gone: true, ..TurnClock::default() };
        clock.start_peers_turn(start);
        assert_eq!(clock.peers_time(start + Duration::from_secs(1)), Duration::ZERO);
    }
}

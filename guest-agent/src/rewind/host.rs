//! The agent's event loop stands still while it runs a request's cases, so this is its only contact with the host.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use flashpan_protocol::{CHUNK_BYTES, ExitReport, Frame, Reply, Request, Stream};

use super::streams::Output;
use crate::connection::HostConnection;

/// Results are gathered for at most this long. The host may not want the cases that follow a failed one.
const MAX_DELAY: Duration = Duration::from_millis(200);

/// A `HostLine` sends the results of one request, and notices when the host wants no more.
#[derive(Debug)]
pub struct HostLine<'a> {
    connection: &'a mut HostConnection,
    channel: u32,
    /// These frames have arrived meanwhile, and are for the event loop.
    pub arrived: Vec<(u32, Frame<Request>)>,
    /// The oldest result that has not been sent was queued at this time.
    unsent_since: Option<Instant>,
    results: usize,
    is_wanted: bool,
}

impl HostLine<'_> {
    /// Starts to answer the request on `channel`.
    pub fn new(connection: &mut HostConnection, channel: u32) -> HostLine<'_> {
        HostLine { connection, channel, arrived: Vec::new(), unsent_since: None, results: 0, is_wanted: true }
    }

    /// Sends the results that are due, and returns whether the host still wants more. Any new request says that it
    /// does not.
    pub fn is_wanted(&mut self) -> bool {
        if self.unsent_since.is_some_and(|since| since.elapsed() >= MAX_DELAY) {
            self.flush();
        }
        match self.connection.receive() {
            Ok(frames) => {
                self.is_wanted &= !frames.iter().any(|(_, frame)| matches!(frame, Frame::Message(_)));
                self.arrived.extend(frames);
            }
            Err(_) => self.is_wanted = false,
        }
        self.is_wanted
    }

    /// Queues the output of a process, and how it ended.
    pub fn send_run(&mut self, output: &Output, exit: ExitReport) -> Result<()> {
        for (stream, bytes) in [(Stream::Main, &output.stdout), (Stream::Stderr, &output.stderr)] {
            for chunk in bytes.chunks(CHUNK_BYTES) {
                self.send(&Frame::Data(stream, chunk.into()))?;
            }
        }
        self.send(&Frame::Message(Reply::Exited(exit)))
    }

    /// Notes that a case's whole result has been queued, and that more cases follow.
    ///
    /// Each message wakes the host, which in a microVM costs more than a short case. But most wrong programs fail early.
    /// So results are sent after 1, 4, 16 and so on, and after a case that `has_failed`.
    pub fn end_case(&mut self, has_failed: bool) {
        self.results += 1;
        self.unsent_since.get_or_insert_with(Instant::now);
        if has_failed || (self.results.is_power_of_two() && self.results.ilog2().is_multiple_of(2)) {
            self.flush();
        }
    }

    /// Tells the host that the next case needs a fresh cell, unless it wants no more cases.
    pub fn give_up(&mut self, reason: &anyhow::Error) {
        if self.is_wanted {
            // A host that has gone is noticed by the event loop.
            let _ = self.send(&Frame::Message(Reply::NeedsCell { reason: format!("{reason:#}") }));
        }
    }

    fn send(&mut self, frame: &Frame<Reply>) -> Result<()> {
        while !self.connection.has_room(self.channel) {
            self.flush();
            rustix::event::poll(&mut [self.connection.poll_fd()], None)?;
            ensure!(self.is_wanted(), "the host wants no more");
        }
        self.connection.send(self.channel, frame);
        Ok(())
    }

    fn flush(&mut self) {
        self.is_wanted &= self.connection.flush().is_ok();
        if self.connection.is_flushed() {
            self.unsent_since = None;
        }
    }
}

//! A running command sends its output to the channels that follow it. Output that none follows is discarded.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use flashpan_confine::ipc::IpcSocket;
use flashpan_protocol::long_lived::{CommandSignal, LongLivedReply, SpawnRequest, StdioMode, TerminalSize};
use flashpan_protocol::{CHUNK_BYTES, ExitReason, FailureKind, Frame, Reply};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process;

use super::command_reaper::{CommandReaper, ReaperReport};
use super::process_tree::ProcessTree;
use crate::connection::HostConnection;
use crate::error::{GuestError, failure_reply};
use crate::guest::Guest;
use crate::spawn::output_batcher::OutputBatcher;
use crate::spawn::stdio::{self, AgentStdio, OutputPipe};
use crate::sys::signal;

/// A follower that has stopped reading may hold up the other followers for this long.
const MAX_FOLLOWER_LAG: Duration = Duration::from_secs(1);
/// If killing a command at its deadline fails, that is tried again after this long.
const KILL_RETRY_DELAY: Duration = Duration::from_secs(1);
/// This much of what an interpreter writes to its control socket still fits a frame when escaped as JSON.
const MAX_CONTROL_BYTES: usize = CHUNK_BYTES / 8;

/// A `RunningCommand` is a command of a long-lived sandbox, from its start until its end has been reported.
#[derive(Debug)]
pub struct RunningCommand {
    /// This is `None` until the reaper reports that the command has started.
    pid: Option<u32>,
    reaper_pid: u32,
    /// This is `None` once the reaper has gone.
    reaper_reports: Option<IpcSocket>,
    /// How the first process ended, once it has.
    exit_reason: Option<ExitReason>,
    stdio_mode: StdioMode,
    /// The host's description of the command, which it gets back in a listing.
    label: String,
    deadline: Option<Instant>,
    timed_out: bool,
    was_killed: bool,
    /// The agent's end of standard input. For an interpreter this is its control socket.
    input: Option<OwnedFd>,
    outputs: Vec<CommandOutput>,
    batcher: OutputBatcher,
    /// Text from an interpreter's control socket, which waits for the output that was written before it.
    control_text: Option<String>,
    /// The channels that the output goes to.
    followers: Vec<u32>,
    /// Since when some followers have had room for output and others have not.
    lagging_since: Option<Instant>,
}

#[derive(Debug)]
struct CommandOutput {
    pipe: OutputPipe,
    /// How many bytes must be sent from this pipe before the waiting control text.
    bytes_before_control: u64,
}

impl RunningCommand {
    /// Tracks a command that `reaper` is starting. The `channel` that asked for it is its first follower.
    pub fn new(
        reaper: CommandReaper,
        stdio: AgentStdio,
        request: SpawnRequest,
        channel: u32,
    ) -> RunningCommand {
        RunningCommand {
            pid: None,
            reaper_pid: reaper.pid,
            reaper_reports: Some(reaper.reports),
            exit_reason: None,
            stdio_mode: request.stdio,
            label: request.label,
            deadline: request.lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime)),
            timed_out: false,
            was_killed: false,
            input: stdio.input,
            outputs: stdio
                .outputs
                .into_iter()
                .map(|pipe| CommandOutput { pipe, bytes_before_control: 0 })
                .collect(),
            batcher: OutputBatcher::default(),
            control_text: None,
            followers: vec![channel],
            lagging_since: None,
        }
    }

    /// Returns the pid of the first process, once that has started.
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    fn is_terminal(&self) -> bool {
        matches!(self.stdio_mode, StdioMode::Terminal(_))
    }

    /// Returns the command's entry in a listing, once it has started.
    pub fn describe(&self) -> Option<LongLivedReply> {
        self.pid.map(|pid| LongLivedReply::Running { pid, label: self.label.clone() })
    }

    /// Sends the command's output to `channel` too, from now on.
    pub fn add_follower(&mut self, connection: &mut HostConnection, channel: u32) {
        if let Some(pid) = self.pid {
            connection
                .reply_long_lived(channel, LongLivedReply::Spawned { pid, is_terminal: self.is_terminal() });
        }
        self.followers.push(channel);
    }

    /// Stops sending output to `channel`.
    pub fn remove_follower(&mut self, channel: u32) {
        self.followers.retain(|&follower| follower != channel);
    }

    /// Stops sending output to any channel.
    pub fn remove_all_followers(&mut self) {
        self.followers.clear();
    }

    /// Returns the agent's end of the command's standard input, or fails if that is closed.
    pub fn input(&self) -> Result<&OwnedFd, GuestError> {
        let closed = || {
            GuestError::new(FailureKind::Invalid, "its input is closed; start the command with `stdin` on")
        };
        self.input.as_ref().ok_or_else(closed)
    }

    /// Closes the command's standard input, unless that is a terminal.
    pub fn close_input(&mut self) -> Result<()> {
        ensure!(
            !self.is_terminal(),
            GuestError::new(FailureKind::Invalid, "a terminal's input stays open; send it Ctrl-D")
        );
        self.input = None;
        Ok(())
    }

    /// Sets the window size of the command's terminal.
    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        ensure!(self.is_terminal(), GuestError::new(FailureKind::Invalid, "that command has no terminal"));
        Ok(stdio::resize_terminal(self.input()?, size)?)
    }

    /// Interrupts the command's process group, or terminates or kills all that the command has started.
    pub fn signal(&mut self, guest: &Guest, signal: CommandSignal) -> Result<()> {
        let tree = ProcessTree {
            reaper_pid: self.reaper_reports.is_some().then_some(self.reaper_pid),
            session: self.pid.unwrap_or(self.reaper_pid),
        };
        match signal {
            CommandSignal::Interrupt => {
                if let Some(group) = signal::to_pid(tree.session) {
                    signal::send_to_group(group, process::Signal::INT);
                }
            }
            CommandSignal::Terminate => {
                tree.signal(guest, process::Signal::TERM)?;
            }
            CommandSignal::Kill => {
                self.was_killed = true;
                tree.kill(guest)?;
            }
        }
        Ok(())
    }

    /// Moves the deadline later, by the time for which the sandbox was paused.
    pub fn postpone_deadline(&mut self, delay: Duration) {
        if let Some(deadline) = &mut self.deadline {
            *deadline += delay;
        }
    }

    /// Returns when the command needs attention even if nothing happens: at its deadline, when a follower has
    /// lagged for too long, or when a batch of output is due.
    pub fn next_timer(&self) -> Option<Instant> {
        let lag_ends = self.lagging_since.map(|since| since + MAX_FOLLOWER_LAG);
        [self.deadline, lag_ends, self.batcher.timer()].into_iter().flatten().min()
    }

    /// Kills the command if its deadline has passed.
    pub fn enforce_deadline(&mut self, guest: &Guest) {
        if self.deadline.is_none_or(|deadline| deadline > Instant::now()) {
            return;
        }
        // A command whose processes have all ended, and which only waits for its reader, was in time.
        self.timed_out = self.reaper_reports.is_some();
        self.deadline = match self.signal(guest, CommandSignal::Kill) {
            Ok(()) => None,
            Err(_) => Some(Instant::now() + KILL_RETRY_DELAY),
        };
    }

    /// Returns whether the command has started and every follower has room for more.
    fn can_send_output(&self, connection: Option<&HostConnection>) -> bool {
        let has_room = |&channel: &u32| connection.is_some_and(|connection| connection.has_room(channel));
        self.pid.is_some() && self.followers.iter().all(has_room)
    }

    /// Returns an interpreter's control socket, unless text from it is waiting already.
    fn readable_control_socket(&self) -> Option<&OwnedFd> {
        if self.stdio_mode == StdioMode::Interpreter && self.control_text.is_none() {
            self.input.as_ref()
        } else {
            None
        }
    }

    /// Adds what the event loop must poll for.
    pub fn add_poll_fds<'a>(&'a self, connection: Option<&HostConnection>, polled: &mut Vec<PollFd<'a>>) {
        polled.extend(self.reaper_reports.iter().map(|reports| PollFd::new(reports, PollFlags::IN)));
        if self.can_send_output(connection) && self.batcher.timer().is_none() {
            let outputs = self.outputs.iter().map(|output| &output.pipe.reader);
            polled.extend(
                outputs.chain(self.readable_control_socket()).map(|fd| PollFd::new(fd, PollFlags::IN)),
            );
        }
    }

    /// Passes on the reaper's reports and the command's output. Returns whether the command is over, and the
    /// followers have been told so.
    pub fn pump(&mut self, mut connection: Option<&mut HostConnection>) -> bool {
        if let Err(error) = self.read_reaper_reports(connection.as_deref_mut()) {
            self.broadcast(connection, &Frame::Message(failure_reply(&error)));
            return true;
        }
        if let Some(connection) = connection.as_deref_mut() {
            self.drop_lagging_followers(connection);
        }
        // An ordinary command lasts while any process holds its pipes, since that process may still write.
        let waits_for_pipes = matches!(self.stdio_mode, StdioMode::Pipes { .. }) && !self.was_killed;
        let ends_when_drained = self.exit_reason.is_some() && !waits_for_pipes;
        let is_batched = waits_for_pipes && self.exit_reason.is_none();
        self.batcher.check_timer();
        while self.can_send_output(connection.as_deref()) {
            if is_batched && !self.batcher.should_read(self.outputs.iter().map(|output| &output.pipe)) {
                break;
            }
            let read_control = self.read_control_socket();
            let sent_output = self.send_one_chunk_each(connection.as_deref_mut());
            let made_progress = read_control || sent_output;
            if self.outputs.iter().all(|output| output.bytes_before_control == 0)
                && let Some(text) = self.control_text.take()
            {
                self.broadcast_reply(connection.as_deref_mut(), LongLivedReply::InterpreterMessage(text));
            }
            if let Some(exit_reason) = self.exit_reason
                && (self.outputs.is_empty() || (ends_when_drained && !made_progress))
            {
                self.broadcast_reply(
                    connection,
                    LongLivedReply::Ended { reason: exit_reason, timed_out: self.timed_out },
                );
                return true;
            }
            // With no follower there is no window to fill, so nothing else would end the loop for a flood.
            if !made_progress || self.followers.is_empty() {
                return ends_when_drained;
            }
        }
        false
    }

    fn broadcast(&self, connection: Option<&mut HostConnection>, frame: &Frame<Reply>) {
        let Some(connection) = connection else { return };
        for &channel in &self.followers {
            connection.send(channel, frame);
        }
    }

    fn broadcast_reply(&self, connection: Option<&mut HostConnection>, reply: LongLivedReply) {
        self.broadcast(connection, &Frame::Message(Reply::LongLived(reply)));
    }

    /// Reads the reports that have arrived. An error means that the command never started.
    fn read_reaper_reports(&mut self, mut connection: Option<&mut HostConnection>) -> Result<()> {
        while let Some(reports) = &self.reaper_reports {
            match reports.receive().map(|(report, _)| report) {
                Ok(ReaperReport::Started { pid }) => {
                    self.pid = Some(pid);
                    let spawned = LongLivedReply::Spawned { pid, is_terminal: self.is_terminal() };
                    self.broadcast_reply(connection.as_deref_mut(), spawned);
                }
                Ok(ReaperReport::Ended(exit_reason)) => self.exit_reason = Some(exit_reason),
                Ok(ReaperReport::FailedToStart { kind, message }) => bail!(GuestError::new(kind, message)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) if self.pid.is_none() => {
                    bail!(GuestError::new(FailureKind::Sandbox, "the command did not start"))
                }
                Err(_) => {
                    self.reaper_reports = None;
                    // A reaper that goes without reporting an end has been killed.
                    self.exit_reason.get_or_insert(ExitReason::Signal(9));
                }
            }
        }
        Ok(())
    }

    /// Fails the followers that have held up the others for too long.
    fn drop_lagging_followers(&mut self, connection: &mut HostConnection) {
        let ready = self.followers.iter().filter(|&&channel| connection.has_room(channel)).count();
        if ready == 0 || ready == self.followers.len() {
            self.lagging_since = None;
            return;
        }
        if self.lagging_since.get_or_insert_with(Instant::now).elapsed() < MAX_FOLLOWER_LAG {
            return;
        }
        self.lagging_since = None;
        let message = "this reader fell behind another of the same command; connect again";
        let error = GuestError::new(FailureKind::Busy, message).into();
        let lagging: Vec<_> =
            self.followers.extract_if(.., |channel| !connection.has_room(*channel)).collect();
        for channel in lagging {
            connection.fail(channel, &error);
        }
    }

    /// Reads from an interpreter's control socket, and notes how much output must go before that text.
    /// Returns whether the socket had text or has ended.
    fn read_control_socket(&mut self) -> bool {
        let Some(socket) = self.readable_control_socket() else { return false };
        let mut bytes = [0; MAX_CONTROL_BYTES];
        match rustix::io::read(socket, &mut bytes) {
            Err(Errno::AGAIN) => return false,
            Ok(0) | Err(_) => self.input = None,
            Ok(length) => {
                self.control_text = Some(String::from_utf8_lossy(&bytes[..length]).into_owned());
                for output in &mut self.outputs {
                    output.bytes_before_control =
                        rustix::io::ioctl_fionread(&output.pipe.reader).unwrap_or(0);
                }
            }
        }
        true
    }

    /// Sends up to one chunk from each output in turn, while there is room. Returns whether it sent any.
    fn send_one_chunk_each(&mut self, mut connection: Option<&mut HostConnection>) -> bool {
        let mut has_sent = false;
        for _ in 0..self.outputs.len() {
            if !self.can_send_output(connection.as_deref()) {
                break;
            }
            let mut output = self.outputs.remove(0);
            let mut bytes = Vec::with_capacity(CHUNK_BYTES);
            match rustix::io::read(&output.pipe.reader, spare_capacity(&mut bytes)) {
                Err(Errno::AGAIN) => output.bytes_before_control = 0,
                // The output has ended, which a terminal reports as an error.
                Ok(0) | Err(_) => continue,
                Ok(length) => {
                    output.bytes_before_control = output.bytes_before_control.saturating_sub(length as u64);
                    has_sent = true;
                    self.broadcast(connection.as_deref_mut(), &Frame::Data(output.pipe.stream, bytes));
                }
            }
            self.outputs.push(output);
        }
        has_sent
    }
}

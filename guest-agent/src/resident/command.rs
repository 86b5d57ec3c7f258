//! A running command, and the channels that follow it.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use flashpan_confine::tube::Tube;
use flashpan_protocol::resident::{Signal, Size, Spawn, Tell, Wiring};
use flashpan_protocol::{Blame, CHUNK, Ending, Frame, Reply, Stream};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{self, Pid};

use super::shepherd::{self, Flock, Report, Started};
use crate::fault::Fault;
use crate::guest::Guest;
use crate::link::Link;

/// How long a follower that has stopped reading may hold up one that has not.
const LAG: Duration = Duration::from_secs(1);
/// Escaped as JSON, this much still fits a frame.
const MAX_SAID: usize = CHUNK / 8;

#[derive(Debug)]
pub struct Command {
    pid: Option<u32>,
    shepherd: u32,
    /// Absent once the shepherd has gone.
    reports: Option<Tube>,
    ending: Option<Ending>,
    wiring: Wiring,
    label: String,
    deadline: Option<Instant>,
    timed_out: bool,
    was_killed: bool,
    input: Option<OwnedFd>,
    outputs: Vec<Output>,
    /// It waits for the output that was written before it.
    said: Option<String>,
    followers: Vec<u32>,
    lagging: Option<Instant>,
}

#[derive(Debug)]
struct Output {
    stream: Stream,
    pipe: OwnedFd,
    /// The bytes that must be sent before what was said, or before the end.
    owed: u64,
}

impl Command {
    pub fn new(
        Started { shepherd, reports, input, outputs }: Started,
        spawn: Spawn,
        channel: u32,
    ) -> Command {
        Command {
            pid: None,
            shepherd,
            reports: Some(reports),
            ending: None,
            wiring: spawn.wiring,
            label: spawn.label,
            deadline: spawn.lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime)),
            timed_out: false,
            was_killed: false,
            input,
            outputs: outputs.into_iter().map(|(stream, pipe)| Output { stream, pipe, owed: 0 }).collect(),
            said: None,
            followers: vec![channel],
            lagging: None,
        }
    }

    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    fn is_terminal(&self) -> bool {
        matches!(self.wiring, Wiring::Terminal(_))
    }

    pub fn describe(&self) -> Option<Tell> {
        self.pid.map(|pid| Tell::Running { pid, label: self.label.clone() })
    }

    pub fn follow(&mut self, link: &mut Link, channel: u32) {
        self.pid.inspect(|&pid| link.tell(channel, Tell::Spawned { pid, is_terminal: self.is_terminal() }));
        self.followers.push(channel);
    }

    /// `None` stands for all.
    pub fn unfollow(&mut self, channel: Option<u32>) {
        self.followers.retain(|&follower| channel.is_some_and(|channel| channel != follower));
    }

    pub fn input(&self) -> Result<&OwnedFd, Fault> {
        let closed =
            || Fault(Blame::Invalid, "its input is closed; start the command with `stdin` on".into());
        self.input.as_ref().ok_or_else(closed)
    }

    pub fn close_input(&mut self) -> Result<()> {
        ensure!(
            !self.is_terminal(),
            Fault(Blame::Invalid, "a terminal's input stays open; send it Ctrl-D".into())
        );
        self.input = None;
        Ok(())
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        ensure!(self.is_terminal(), Fault(Blame::Invalid, "that command has no terminal".into()));
        Ok(shepherd::resize(self.input()?, size)?)
    }

    pub fn signal(&mut self, guest: &Guest, signal: Signal) -> Result<()> {
        self.was_killed |= signal == Signal::Kill;
        let flock = Flock {
            shepherd: self.reports.as_ref().map(|_| self.shepherd),
            session: self.pid.unwrap_or(self.shepherd),
        };
        match signal {
            Signal::Terminate => flock.signal(guest, process::Signal::TERM).map(drop),
            Signal::Kill => flock.kill(guest),
            Signal::Interrupt => {
                // The group may be empty.
                let _ = Pid::from_raw(flock.session.cast_signed())
                    .map(|group| process::kill_process_group(group, process::Signal::INT));
                Ok(())
            }
        }
    }

    pub fn postpone(&mut self, time: Duration) {
        self.deadline = self.deadline.map(|deadline| deadline + time);
    }

    pub fn due(&self) -> Option<Instant> {
        self.deadline.into_iter().chain(self.lagging.map(|since| since + LAG)).min()
    }

    pub fn hold_to_deadline(&mut self, guest: &Guest) {
        if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            // One that has ended, and only waits for its reader, was in time.
            self.timed_out = self.reports.is_some();
            self.deadline = self.signal(guest, Signal::Kill).err().map(|_| Instant::now() + LAG);
        }
    }

    fn may_read(&self, link: Option<&Link>) -> bool {
        self.pid.is_some()
            && self.followers.iter().all(|&channel| link.is_some_and(|link| link.has_room(channel)))
    }

    fn control(&self) -> Option<&OwnedFd> {
        self.input.as_ref().filter(|_| self.wiring == Wiring::Interpreter && self.said.is_none())
    }

    pub fn interest<'a>(&'a self, link: Option<&Link>, watched: &mut Vec<PollFd<'a>>) {
        watched.extend(self.reports.iter().map(|reports| PollFd::new(reports, PollFlags::IN)));
        if self.may_read(link) {
            let readable = self.outputs.iter().map(|output| &output.pipe).chain(self.control());
            watched.extend(readable.map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        }
    }

    fn send(&self, link: &mut Option<&mut Link>, frame: &Frame<Reply>) {
        link.iter_mut().for_each(|link| self.followers.iter().for_each(|&channel| link.send(channel, frame)));
    }

    fn tell(&self, link: &mut Option<&mut Link>, tell: Tell) {
        self.send(link, &Frame::Message(Reply::Resident(tell)));
    }

    /// Returns whether it is over, and has said so.
    pub fn pump(&mut self, mut link: Option<&mut Link>) -> bool {
        if let Err(Fault(blame, message)) = self.hear_shepherd(&mut link) {
            self.send(&mut link, &Frame::Message(Reply::Failed { message, blame }));
            return true;
        }
        link.iter_mut().for_each(|link| self.drop_laggards(link));
        // An ordinary command lasts while anything holds its pipes, since that may still write.
        let lingers = matches!(self.wiring, Wiring::Pipes { .. }) && !self.was_killed;
        let is_leaving = self.ending.is_some() && !lingers;
        while self.may_read(link.as_deref()) {
            let has_moved = self.hear_control() | self.move_output(&mut link);
            if let Some(text) = self.said.take_if(|_| self.outputs.iter().all(|output| output.owed == 0)) {
                self.tell(&mut link, Tell::Said(text));
            }
            if let (Some(ending), true) = (self.ending, self.outputs.is_empty() || (is_leaving && !has_moved))
            {
                self.tell(&mut link, Tell::Ended { ending, timed_out: self.timed_out });
                return true;
            } else if !has_moved || self.followers.is_empty() {
                // With no follower, nothing else would end the loop for a flood.
                return is_leaving;
            }
        }
        false
    }

    fn hear_shepherd(&mut self, link: &mut Option<&mut Link>) -> Result<(), Fault> {
        while let Some(reports) = &self.reports {
            match reports.receive() {
                Ok((Report::Started(pid), _)) => {
                    self.pid = Some(pid);
                    self.tell(link, Tell::Spawned { pid, is_terminal: self.is_terminal() });
                }
                Ok((Report::Ended(ending), _)) => self.ending = Some(ending),
                Ok((Report::Failed(blame, message), _)) => return Err(Fault(blame, message)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) if self.pid.is_none() => {
                    return Err(Fault(Blame::Sandbox, "the command did not start".into()));
                }
                Err(_) => (self.reports, self.ending) = (None, self.ending.or(Some(Ending::Signal(9)))),
            }
        }
        Ok(())
    }

    fn drop_laggards(&mut self, link: &mut Link) {
        let ready = self.followers.iter().filter(|&&channel| link.has_room(channel)).count();
        self.lagging =
            (1..self.followers.len()).contains(&ready).then(|| self.lagging.unwrap_or_else(Instant::now));
        if self.lagging.take_if(|since| since.elapsed() >= LAG).is_some() {
            let fault = Fault(
                Blame::Busy,
                "this reader fell behind another of the same command; connect again".into(),
            );
            let (fault, behind) =
                (fault.into(), self.followers.extract_if(.., |channel| !link.has_room(*channel)));
            behind.collect::<Vec<_>>().into_iter().for_each(|channel| link.fail(channel, &fault));
        }
    }

    fn hear_control(&mut self) -> bool {
        let mut bytes = [0; MAX_SAID];
        match self.control().map(|control| rustix::io::read(control, &mut bytes)) {
            None | Some(Err(Errno::AGAIN)) => return false,
            Some(Ok(0) | Err(_)) => self.input = None,
            Some(Ok(length)) => {
                self.said = Some(String::from_utf8_lossy(&bytes[..length]).into_owned());
                for output in &mut self.outputs {
                    output.owed = rustix::io::ioctl_fionread(&output.pipe).unwrap_or(0);
                }
            }
        }
        true
    }

    /// One piece from each stream in turn, while there is room. Returns whether there was any.
    fn move_output(&mut self, link: &mut Option<&mut Link>) -> bool {
        let mut has_moved = false;
        for _ in 0..self.outputs.len() {
            if !self.may_read(link.as_deref()) {
                break;
            }
            let (mut output, mut bytes) = (self.outputs.remove(0), Vec::with_capacity(CHUNK));
            match rustix::io::read(&output.pipe, spare_capacity(&mut bytes)) {
                Err(Errno::AGAIN) => output.owed = 0,
                // A terminal's end is an error.
                Ok(0) | Err(_) => continue,
                Ok(length) => {
                    (output.owed, has_moved) = (output.owed.saturating_sub(length as u64), true);
                    self.send(link, &Frame::Data(output.stream, bytes));
                }
            }
            self.outputs.push(output);
        }
        has_moved
    }
}

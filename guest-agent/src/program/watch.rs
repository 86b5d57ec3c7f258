//! Answering the calls that a program's filter holds back, and telling the host about them.

use std::collections::VecDeque;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use flashpan_confine::seccomp::{Answer, Call, Listener, Notice, PathArgument};
use flashpan_protocol::{Act, MAX_OBSERVATIONS, MAX_OBSERVED, Observation, Reply};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::caller::Caller;
use super::seal::Seal;
use crate::link::Link;

/// Every program tries these, and does without.
const PROBES: [&str; 4] = ["clone3", "openat2", "fchmodat2", "ioctl"];

#[derive(Debug)]
pub struct Watch {
    /// Dropped once every process that it could hear from has gone.
    listener: Option<Listener>,
    seal: Seal,
    started: Instant,
    /// The first exec is the agent's own fork's, whose memory is closed even to the agent.
    first_command: Option<String>,
    unsent: VecDeque<Observation>,
    observed: usize,
}

impl Watch {
    pub fn new(listener: OwnedFd, seal: Seal, started: Instant, first_command: Option<String>) -> Watch {
        let listener = Some(Listener::new(listener, seal.profile.unwrap_or_default()));
        Watch { listener, seal, started, first_command, unsent: VecDeque::new(), observed: 0 }
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        self.listener.as_ref().map(|listener| PollFd::new(listener, PollFlags::IN))
    }

    /// Answers one call, if one is waiting. One at a time, a flood of them starves nothing else.
    pub fn attend(&mut self) -> Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        let mut state = [PollFd::new(listener, PollFlags::IN)];
        rustix::event::poll(&mut state, Some(&Default::default()))?;
        if state[0].revents().contains(PollFlags::HUP) {
            self.listener = None;
        } else if state[0].revents().contains(PollFlags::IN)
            && let Ok(notice) = listener.receive()
        {
            let caller = Caller::new(notice.thread);
            let answer = self.decide(&notice, &caller);
            let seen = self.describe(&notice, &caller, matches!(answer, Answer::Fail(_)));
            // The caller may have been killed.
            if listener.answer(&notice, answer).is_ok() {
                self.first_command = None;
                self.observed += usize::from(seen.is_some());
                self.unsent.extend(seen.filter(|_| self.observed <= MAX_OBSERVATIONS));
            }
        }
        Ok(())
    }

    fn decide(&self, notice: &Notice, caller: &Caller) -> Answer {
        match (&notice.call, &self.seal.guard) {
            // Tools take this for a file system without attributes, and carry on quietly.
            (Call::Unlisted, _) if notice.name.ends_with("xattr") => Answer::Fail(Errno::NOTSUP),
            (Call::Unlisted, _) | (Call::Forbidden, None) => Answer::Fail(Errno::NOSYS),
            // A program on the host has no terminal or device, so this is what nearly all would get anyway.
            (Call::Forbidden, _) if notice.name == "ioctl" => Answer::Fail(Errno::NOTTY),
            (Call::Spawn | Call::InternetSocket | Call::Forbidden, _) => Answer::Fail(Errno::PERM),
            (_, Some(guard)) => guard.decide(notice, caller).unwrap_or_else(Answer::Fail),
            (_, None) => Answer::Proceed,
        }
    }

    /// Without `trace`, only what the policy itself refused is worth reporting.
    fn describe(&self, notice: &Notice, caller: &Caller, mut refused: bool) -> Option<Observation> {
        let trace = self.seal.profile.is_some_and(|profile| profile.trace);
        let show = |path: Option<PathBuf>| path.map_or("?".into(), |path| path.display().to_string());
        let paths =
            |paths: &[PathArgument]| paths.iter().map(|path| show(caller.path(*path))).collect::<Vec<_>>();
        let (act, mut target) = match &notice.call {
            Call::Spawn => (Act::Spawn, String::new()),
            Call::Exec { .. } if self.first_command.is_some() => {
                (Act::Exec, self.first_command.clone().filter(|_| trace)?)
            }
            Call::Exec { path, argv } => {
                let path = caller.path(*path);
                // A search of `PATH` tries many that are not there.
                let file = path.as_ref().map(fs::metadata).transpose().ok()?;
                refused = self
                    .seal
                    .commands
                    .as_ref()
                    .zip(file)
                    .is_some_and(|(allowed, file)| !allowed.include(&file));
                (trace || refused).then(|| {
                    (Act::Exec, show(path) + &if trace { caller.arguments(*argv) } else { String::new() })
                })?
            }
            Call::InternetSocket => (Act::Connect, String::new()),
            _ if !trace || PROBES.contains(&&*notice.name) => return None,
            Call::Open { path, .. } => {
                (Act::Write, Some(show(caller.path(*path))).filter(|path| path != "/dev/null")?)
            }
            Call::Change { paths: each, .. } => (Act::Write, paths(each).join(" -> ")),
            Call::Connect { address, length } => (Act::Connect, caller.socket_address(*address, *length)?),
            _ => refused.then(|| (Act::Syscall, String::new()))?,
        };
        target.truncate((0..=MAX_OBSERVED).rev().find(|&end| target.is_char_boundary(end)).unwrap_or(0));
        Some(Observation { at: self.started.elapsed(), act, call: notice.name.to_string(), target, refused })
    }

    /// Returns whether all has been sent.
    pub fn pump(&mut self, link: &mut Link, channel: u32) -> bool {
        while link.has_room(channel)
            && let Some(observation) = self.unsent.pop_front()
        {
            link.reply(channel, Reply::Observed(observation));
        }
        self.unsent.is_empty()
    }

    pub fn unreported(&self) -> u64 {
        self.observed.saturating_sub(MAX_OBSERVATIONS) as u64
    }
}

//! A program's seccomp filter can hold a system call until the agent answers. The agent refuses the call or
//! lets it proceed, and tells the host what it observed.

use std::collections::VecDeque;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use flashpan_confine::seccomp::{
    PathArgument, SeccompListener, SeccompNotification, SeccompResponse, Syscall,
};
use flashpan_protocol::{MAX_OBSERVATION_BYTES, MAX_OBSERVATIONS, Observation, ObservationKind, Reply};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use crate::connection::HostConnection;
use crate::restrictions::calling_thread::CallingThread;
use crate::restrictions::prepared::PreparedRestrictions;

/// Every program tries these calls and does without them, so they are not reported.
const FEATURE_PROBES: [&str; 4] = ["clone3", "openat2", "fchmodat2", "ioctl"];

/// A `SyscallSupervisor` answers the seccomp notifications of one program.
#[derive(Debug)]
pub struct SyscallSupervisor {
    /// This is dropped once every process under the filter has gone.
    listener: Option<SeccompListener>,
    restrictions: PreparedRestrictions,
    started_at: Instant,
    /// The command line of the program's first `exec`, until that call is answered. The agent's own fork
    /// makes that call, and its memory is closed even to the agent.
    first_exec: Option<String>,
    unsent: VecDeque<Observation>,
    /// How many observations there have been, including those beyond the limit.
    observed_count: usize,
}

/// An `ObservedCall` is what there is to report about one call.
struct ObservedCall {
    kind: ObservationKind,
    /// The command line, path or address that the call is about.
    target: String,
    refused: bool,
}

impl SyscallSupervisor {
    /// Takes over the listener of the filter of a program that started at `started_at`.
    pub fn new(
        listener: OwnedFd,
        restrictions: PreparedRestrictions,
        started_at: Instant,
        first_exec: Option<String>,
    ) -> SyscallSupervisor {
        SyscallSupervisor {
            listener: Some(SeccompListener::new(listener, restrictions.seccomp_profile.unwrap_or_default())),
            restrictions,
            started_at,
            first_exec,
            unsent: VecDeque::new(),
            observed_count: 0,
        }
    }

    /// Returns what the event loop must poll for.
    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        self.listener.as_ref().map(|listener| PollFd::new(listener, PollFlags::IN))
    }

    /// Answers one call, if one is waiting. Taken one at a time, a flood of calls starves nothing else.
    pub fn answer_one(&mut self) -> Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        let mut polled = [PollFd::new(listener, PollFlags::IN)];
        rustix::event::poll(&mut polled, Some(&Default::default()))?;
        let events = polled[0].revents();
        if events.contains(PollFlags::HUP) {
            self.listener = None;
            return Ok(());
        }
        if !events.contains(PollFlags::IN) {
            return Ok(());
        }
        // Receiving and answering both fail if the calling thread has been killed.
        let Ok(notification) = listener.receive() else { return Ok(()) };
        let caller = CallingThread::open(notification.thread);
        let response = self.decide(&notification, &caller);
        let observation = self.observe(&notification, &caller, &response);
        if listener.answer(&notification, response).is_err() {
            return Ok(());
        }
        self.first_exec = None;
        if let Some(observation) = observation {
            self.observed_count += 1;
            if self.observed_count <= MAX_OBSERVATIONS {
                self.unsent.push_back(observation);
            }
        }
        Ok(())
    }

    /// Sends as many observations as the channel has room for, and returns whether none is left.
    pub fn send_observations(&mut self, connection: &mut HostConnection, channel: u32) -> bool {
        while connection.has_room(channel)
            && let Some(observation) = self.unsent.pop_front()
        {
            connection.reply(channel, Reply::Observed(observation));
        }
        self.unsent.is_empty()
    }

    /// Returns how many observations were dropped for being beyond the limit.
    pub fn unreported_count(&self) -> u64 {
        self.observed_count.saturating_sub(MAX_OBSERVATIONS) as u64
    }

    fn decide(&self, notification: &SeccompNotification, caller: &CallingThread) -> SeccompResponse {
        match (&notification.call, &self.restrictions.host_guard) {
            // Tools take this for a file system without attributes, and carry on quietly.
            (Syscall::Unlisted, _) if notification.name.ends_with("xattr") => {
                SeccompResponse::Fail(Errno::NOTSUP)
            }
            (Syscall::Unlisted, _) | (Syscall::Forbidden, None) => SeccompResponse::Fail(Errno::NOSYS),
            // A program on the host has no terminal or device, so this is what nearly all would get anyway.
            (Syscall::Forbidden, _) if notification.name == "ioctl" => SeccompResponse::Fail(Errno::NOTTY),
            (Syscall::Spawn | Syscall::InternetSocket | Syscall::Forbidden, _) => {
                SeccompResponse::Fail(Errno::PERM)
            }
            (_, Some(guard)) => guard.decide(notification, caller).unwrap_or_else(SeccompResponse::Fail),
            (_, None) => SeccompResponse::Proceed,
        }
    }

    fn is_tracing(&self) -> bool {
        self.restrictions.seccomp_profile.is_some_and(|profile| profile.trace)
    }

    /// Returns what to tell the host about a call, if anything.
    fn observe(
        &self,
        notification: &SeccompNotification,
        caller: &CallingThread,
        response: &SeccompResponse,
    ) -> Option<Observation> {
        let ObservedCall { kind, mut target, refused } = self.describe(notification, caller, response)?;
        target.truncate(
            (0..=MAX_OBSERVATION_BYTES).rev().find(|&end| target.is_char_boundary(end)).unwrap_or(0),
        );
        Some(Observation {
            at: self.started_at.elapsed(),
            kind,
            call: notification.name.to_string(),
            target,
            refused,
        })
    }

    /// Without a trace, only what the policy itself refused is worth describing.
    fn describe(
        &self,
        notification: &SeccompNotification,
        caller: &CallingThread,
        response: &SeccompResponse,
    ) -> Option<ObservedCall> {
        let refused = matches!(response, SeccompResponse::Fail(_));
        let observed = |kind: ObservationKind, target: String| Some(ObservedCall { kind, target, refused });
        let read_path = |path: &PathArgument| display_path(caller.read_path(*path).as_deref());
        match &notification.call {
            Syscall::Spawn => observed(ObservationKind::Spawn, String::new()),
            Syscall::Exec { path, argv } => match &self.first_exec {
                Some(command) if self.is_tracing() => observed(ObservationKind::Exec, command.clone()),
                Some(_) => None,
                None => self.describe_exec(caller, *path, *argv),
            },
            Syscall::InternetSocket => observed(ObservationKind::Connect, String::new()),
            _ if !self.is_tracing() || FEATURE_PROBES.contains(&&*notification.name) => None,
            Syscall::Open { path, .. } => {
                let path = read_path(path);
                if path == "/dev/null" { None } else { observed(ObservationKind::Write, path) }
            }
            Syscall::Change { paths, .. } => {
                observed(ObservationKind::Write, paths.iter().map(read_path).collect::<Vec<_>>().join(" -> "))
            }
            Syscall::Connect { address, length } => {
                observed(ObservationKind::Connect, caller.read_socket_address(*address, *length)?)
            }
            _ if refused => observed(ObservationKind::Syscall, String::new()),
            _ => None,
        }
    }

    /// Landlock decides an `exec` after the agent has let it proceed, so a refusal is predicted here.
    fn describe_exec(&self, caller: &CallingThread, path: PathArgument, argv: u64) -> Option<ObservedCall> {
        let path = caller.read_path(path);
        let mut refused = false;
        if let Some(path) = &path {
            // A search of `PATH` tries many files that do not exist.
            let file = fs::metadata(path).ok()?;
            refused =
                self.restrictions.allowed_commands.as_ref().is_some_and(|allowed| !allowed.contains(&file));
        }
        let mut target = display_path(path.as_deref());
        if self.is_tracing() {
            target.push_str(&caller.read_arguments(argv));
        } else if !refused {
            return None;
        }
        Some(ObservedCall { kind: ObservationKind::Exec, target, refused })
    }
}

/// Returns a path as text, or `?` for one that could not be read.
fn display_path(path: Option<&Path>) -> String {
    path.map_or("?".into(), |path| path.display().to_string())
}

//! A long-lived sandbox runs many commands at once, with files, ports and nested cells beside them.
//!
//! The agent itself only moves bytes. Whatever follows a path that the sandbox's code could have changed is
//! done by a fork that has given up the agent's descriptors and privileges.

mod acting_user;
mod background;
mod change_lock;
mod command;
mod command_reaper;
mod dir_watch;
mod file_archive;
mod file_checkpoint;
mod file_entry;
mod file_tasks;
mod file_worker;
mod nested_cells;
mod offline_resolver;
mod process_tree;
mod relay;
mod setup;
mod staged_file;
mod usage;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flashpan_protocol::long_lived::{
    LongLivedConfig, LongLivedReply, LongLivedRequest, MAX_COMMANDS, MAX_OPEN_STREAMS,
};
use flashpan_protocol::{FailureKind, Frame, Reply, Request};
use rustix::event::PollFd;

use self::background::BackgroundTasks;
use self::command::RunningCommand;
use self::relay::ChannelRelay;
use self::setup::LongLivedSetup;
use crate::connection::HostConnection;
use crate::error::GuestError;
use crate::guest::{Guest, GuestIsolation};

const NOT_LONG_LIVED: &str = "this is no long-lived sandbox";

/// A `LongLivedHandler` handles the requests that only a long-lived sandbox takes. In any other sandbox it
/// stays empty.
#[derive(Debug, Default)]
pub struct LongLivedHandler {
    /// This is `None` until the host makes the sandbox a long-lived one.
    active: Option<ActiveSandbox>,
    commands: Vec<RunningCommand>,
    /// The open relays, by channel.
    relays: HashMap<u32, ChannelRelay>,
    frozen: Option<Freeze>,
}

/// An `ActiveSandbox` holds what exists once the sandbox has been set up.
#[derive(Debug)]
struct ActiveSandbox {
    setup: LongLivedSetup,
    background: BackgroundTasks,
}

#[derive(Debug)]
struct Freeze {
    since: Instant,
    scope: FreezeScope,
}

/// A `FreezeScope` says what the agent holds still while the sandbox is paused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FreezeScope {
    /// The commands' deadlines are held. Stopping the processes is left to the host.
    Deadlines,
    DeadlinesAndProcesses,
}

impl LongLivedHandler {
    /// Makes the sandbox a long-lived one.
    pub fn set_up(&mut self, guest: &mut Guest, settings: &LongLivedConfig) -> Result<()> {
        ensure!(self.active.is_none(), "it is settled already");
        let setup = LongLivedSetup::apply(guest, settings)?;
        let background = BackgroundTasks::start(guest, &setup)?;
        self.active = Some(ActiveSandbox { setup, background });
        Ok(())
    }

    fn active(&self) -> Result<&ActiveSandbox> {
        self.active.as_ref().context(NOT_LONG_LIVED)
    }

    /// Handles the request that opens a channel.
    pub fn handle_request(
        &mut self,
        guest: &Guest,
        connection: &mut HostConnection,
        channel: u32,
        request: LongLivedRequest,
    ) -> Result<()> {
        match request {
            LongLivedRequest::Spawn(spawn) => {
                ensure_below_limit(self.commands.len(), MAX_COMMANDS, "commands")?;
                let (reaper, stdio) = command_reaper::start(guest, &self.active()?.setup, &spawn)?;
                self.commands.push(RunningCommand::new(reaper, stdio, *spawn, channel));
            }
            LongLivedRequest::Follow { pid } => self.find_command(pid)?.add_follower(connection, channel),
            LongLivedRequest::CloseInput { pid } => {
                self.find_command(pid)?.close_input()?;
                connection.reply(channel, Reply::Done);
            }
            LongLivedRequest::Signal { pid, signal } => {
                self.find_command(pid)?.signal(guest, signal)?;
                connection.reply(channel, Reply::Done);
            }
            LongLivedRequest::Resize { pid, size } => {
                self.find_command(pid)?.resize(size)?;
                connection.reply(channel, Reply::Done);
            }
            LongLivedRequest::WriteInput { pid } => self.open_relay(channel, |handler| {
                Ok(ChannelRelay::to_command_input(handler.find_command(pid)?.input()?.try_clone()?))
            })?,
            LongLivedRequest::ListCommands => self.open_relay(channel, |handler| {
                Ok(ChannelRelay::of_replies(
                    handler.commands.iter().filter_map(RunningCommand::describe).collect(),
                ))
            })?,
            LongLivedRequest::File { user, path, operation } => self.open_relay(channel, |handler| {
                let setup = &handler.active()?.setup;
                ChannelRelay::to_file_worker(file_tasks::start(
                    guest,
                    setup,
                    user.as_deref(),
                    &path,
                    operation,
                )?)
            })?,
            LongLivedRequest::Connect { port } => {
                self.open_relay(channel, |_| ChannelRelay::to_port(port))?;
                connection.reply(channel, Reply::Started);
            }
            LongLivedRequest::Save => {
                self.open_relay(channel, |_| ChannelRelay::to_file_worker(file_checkpoint::save(guest)?))?;
            }
            LongLivedRequest::Restore { disk_bytes } => self.open_relay(channel, |_| {
                ChannelRelay::to_file_worker(file_checkpoint::restore(guest, disk_bytes)?)
            })?,
            LongLivedRequest::Usage => {
                connection.reply_long_lived(channel, LongLivedReply::Usage(usage::measure(guest)?))
            }
            LongLivedRequest::Lookups { within } => {
                let names = self.active()?.background.resolver.names_asked_within(within);
                connection.reply_long_lived(channel, LongLivedReply::Lookups(names));
            }
            LongLivedRequest::Freeze { stop } => {
                let scope = if stop { FreezeScope::DeadlinesAndProcesses } else { FreezeScope::Deadlines };
                self.freeze(guest, scope)?;
                connection.reply(channel, Reply::Done);
            }
            LongLivedRequest::Thaw => {
                self.thaw(guest)?;
                connection.reply(channel, Reply::Done);
            }
            LongLivedRequest::ResumeAfterSnapshot { entropy, since_epoch } => {
                let GuestIsolation::Vm(vm) = &guest.isolation else { bail!("this is no microVM") };
                vm.refresh_after_restore(&entropy, since_epoch)?;
                self.thaw(guest)?;
                connection.reply(channel, Reply::Done);
            }
            // The server handles these two itself.
            LongLivedRequest::Configure(_) | LongLivedRequest::PrepareSnapshot => {
                bail!("that request is out of place")
            }
        }
        Ok(())
    }

    fn find_command(&mut self, pid: u32) -> Result<&mut RunningCommand, GuestError> {
        let found = self.commands.iter_mut().find(|command| command.pid() == Some(pid));
        found.ok_or_else(|| {
            GuestError::new(FailureKind::NotFound, format!("no running command has the pid {pid}"))
        })
    }

    /// Binds `channel` to the relay that `open` makes, if there is room for another.
    fn open_relay(
        &mut self,
        channel: u32,
        open: impl FnOnce(&mut Self) -> Result<ChannelRelay>,
    ) -> Result<()> {
        ensure_below_limit(self.relays.len(), MAX_OPEN_STREAMS, "open files, watches and connections")?;
        let relay = open(self)?;
        self.relays.insert(channel, relay);
        Ok(())
    }

    /// Holds the sandbox still until the host thaws it. The background tasks rest meanwhile, and the file
    /// workers change nothing.
    pub fn freeze(&mut self, guest: &Guest, scope: FreezeScope) -> Result<()> {
        if self.frozen.is_none() {
            if let Some(active) = &self.active {
                active.setup.change_lock.hold();
            }
            self.frozen = Some(Freeze { since: Instant::now(), scope });
        }
        if scope == FreezeScope::DeadlinesAndProcesses {
            guest.set_stopped(true)?;
        }
        Ok(())
    }

    /// Kills every process, but no file worker in the middle of a change, since the shares are written back next.
    pub fn kill_all(&self, guest: &Guest) -> Result<()> {
        let Some(active) = &self.active else { return Ok(()) };
        active.setup.change_lock.hold();
        let killed = guest.kill_all();
        if self.frozen.is_none() {
            active.setup.change_lock.release();
        }
        killed
    }

    fn thaw(&mut self, guest: &Guest) -> Result<()> {
        let Some(freeze) = self.frozen.take() else { return Ok(()) };
        if let Some(active) = &self.active {
            active.setup.change_lock.release();
        }
        for command in &mut self.commands {
            command.postpone_deadline(freeze.since.elapsed());
        }
        if freeze.scope == FreezeScope::DeadlinesAndProcesses {
            guest.set_stopped(false)?;
        }
        Ok(())
    }

    /// Consumes a frame that is for one of the relays, and returns any other. A frame that closes a channel
    /// is both acted on and returned.
    pub fn intercept_frame(&mut self, channel: u32, frame: Frame<Request>) -> Option<Frame<Request>> {
        match (frame, self.relays.get_mut(&channel)) {
            (Frame::Data(_, bytes), Some(relay)) => relay.queue_input(bytes),
            (Frame::End, Some(relay)) => relay.end_input(),
            (Frame::Close, _) => {
                self.relays.remove(&channel);
                for command in &mut self.commands {
                    command.remove_follower(channel);
                }
                return Some(Frame::Close);
            }
            (frame, _) => return Some(frame),
        }
        None
    }

    /// Drops what was bound to the channels of a connection that has ended. The commands go on running.
    pub fn close_all_channels(&mut self) {
        self.relays.clear();
        for command in &mut self.commands {
            command.remove_all_followers();
        }
    }

    /// Adds what the event loop must poll for.
    pub fn add_poll_fds<'a>(&'a self, connection: Option<&HostConnection>, polled: &mut Vec<PollFd<'a>>) {
        for command in &self.commands {
            command.add_poll_fds(connection, polled);
        }
        for (&channel, relay) in &self.relays {
            polled.extend(relay.poll_fd(connection.is_some_and(|connection| connection.has_room(channel))));
        }
        if let Some(background) = self.running_background() {
            polled.extend(background.poll_fds());
        }
    }

    fn running_background(&self) -> Option<&BackgroundTasks> {
        if self.frozen.is_some() {
            return None;
        }
        Some(&self.active.as_ref()?.background)
    }

    /// Returns how long the event loop may sleep, or `None` if only an event can change anything.
    pub fn poll_timeout(&self) -> Option<Duration> {
        let background_timer = self.running_background()?.next_timer();
        let next =
            self.commands.iter().filter_map(RunningCommand::next_timer).chain(background_timer).min()?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    /// Does the work that is due, and moves as many bytes as the channels have room for.
    pub fn pump(&mut self, guest: &Guest, mut connection: Option<&mut HostConnection>) {
        if let Some(active) = &mut self.active
            && self.frozen.is_none()
        {
            active.background.run_once(guest, &active.setup);
            for command in &mut self.commands {
                command.enforce_deadline(guest);
            }
        }
        self.commands.retain_mut(|command| !command.pump(connection.as_deref_mut()));
        if let Some(connection) = connection {
            self.relays.retain(|&channel, relay| {
                let pumped = relay.pump(connection, channel);
                !connection.has_ended(channel, pumped)
            });
        }
    }
}

fn ensure_below_limit(count: usize, limit: usize, what: &str) -> Result<(), GuestError> {
    if count >= limit {
        return Err(GuestError::new(
            FailureKind::Busy,
            format!("the sandbox has {limit} {what} already; end some"),
        ));
    }
    Ok(())
}

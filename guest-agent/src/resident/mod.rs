//! A long-lived sandbox: many commands at once, with files, ports and cells beside them.
//!
//! The agent itself only moves bytes. Whatever follows a path that the sandbox's code could have changed is done by a
//! fork that has given up the agent's descriptors and privileges.

mod archive;
mod cell;
mod command;
mod conduit;
mod entry;
mod errand;
mod files;
mod house;
mod lookups;
mod shepherd;
mod usage;
mod watch;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flashpan_protocol::resident::{Ask, MAX_COMMANDS, MAX_CONDUITS, Settings, Tell};
use flashpan_protocol::{Blame, Frame, Reply, Request};
use rustix::event::PollFd;
use rustix::process::{Pid, Signal};

use self::command::Command;
use self::conduit::Conduit;
use self::house::House;
use crate::fault::Fault;
use crate::guest::{Guest, Wall};
use crate::link::Link;

#[derive(Debug, Default)]
pub struct Resident {
    house: Option<House>,
    commands: Vec<Command>,
    conduits: HashMap<u32, Conduit>,
    /// Since when, and whether it was the agent that stopped the processes.
    frozen: Option<(Instant, bool)>,
}

impl Resident {
    pub fn settle(&mut self, guest: &mut Guest, settings: &Settings) -> Result<()> {
        ensure!(self.house.is_none(), "it is settled already");
        House::build(guest, settings).map(|house| self.house = Some(house))
    }

    pub fn is_settled(&self) -> bool {
        self.house.is_some()
    }

    fn house(&self) -> Result<&House> {
        self.house.as_ref().context("this is no long-lived sandbox")
    }

    fn command(&mut self, pid: u32) -> Result<&mut Command, Fault> {
        let found = self.commands.iter_mut().find(|command| command.pid() == Some(pid));
        found.ok_or_else(|| Fault(Blame::NotFound, format!("no running command has the pid {pid}")))
    }

    pub fn open(&mut self, guest: &Guest, link: &mut Link, channel: u32, ask: Ask) -> Result<()> {
        let done = match ask {
            Ask::Spawn(spawn) => {
                has_room(self.commands.len(), MAX_COMMANDS, "commands")?;
                let started = shepherd::start(guest, self.house()?, &spawn)?;
                self.commands.push(Command::new(started, *spawn, channel));
                return Ok(());
            }
            Ask::Follow { pid } => {
                self.command(pid)?.follow(link, channel);
                return Ok(());
            }
            Ask::Usage => Reply::Resident(Tell::Usage(usage::measure(guest)?)),
            Ask::Lookups { within } => Reply::Resident(Tell::Lookups(self.house()?.lookups.within(within))),
            Ask::Feed { .. }
            | Ask::File { .. }
            | Ask::Dial { .. }
            | Ask::Save
            | Ask::Restore { .. }
            | Ask::Commands => {
                has_room(self.conduits.len(), MAX_CONDUITS, "open files, watches and connections")?;
                let conduit = self.conduit(guest, ask)?;
                conduit.is_socket().then(|| link.reply(channel, Reply::Started));
                self.conduits.insert(channel, conduit);
                return Ok(());
            }
            ask => self.act(guest, ask).map(|()| Reply::Done)?,
        };
        link.reply(channel, done);
        Ok(())
    }

    fn conduit(&mut self, guest: &Guest, ask: Ask) -> Result<Conduit> {
        match ask {
            Ask::Feed { pid } => Ok(Conduit::sink(self.command(pid)?.input()?.try_clone()?)),
            Ask::File { user, path, task } => {
                files::start(guest, self.house()?, user.as_deref(), &path, task)
            }
            Ask::Dial { port } => Conduit::dial(port),
            Ask::Save => archive::save(guest),
            Ask::Restore { disk_bytes } => archive::restore(guest, disk_bytes),
            _ => Ok(Conduit::listing(self.commands.iter().filter_map(Command::describe).collect())),
        }
    }

    fn act(&mut self, guest: &Guest, ask: Ask) -> Result<()> {
        match ask {
            Ask::CloseInput { pid } => self.command(pid)?.close_input(),
            Ask::Signal { pid, signal } => self.command(pid)?.signal(guest, signal),
            Ask::Resize { pid, size } => self.command(pid)?.resize(size),
            Ask::Freeze { stop } => self.freeze(guest, stop),
            Ask::Thaw => self.thaw(guest),
            Ask::Renew { entropy, since_epoch } => {
                let Wall::Vm(machine) = &guest.wall else { bail!("this is no microVM") };
                machine.wake(&entropy, since_epoch).and_then(|()| self.thaw(guest))
            }
            _ => bail!("that request is out of place"),
        }
    }

    pub fn freeze(&mut self, guest: &Guest, stop: bool) -> Result<()> {
        self.frozen.get_or_insert((Instant::now(), stop));
        if stop { set_stopped(guest, true) } else { Ok(()) }
    }

    fn thaw(&mut self, guest: &Guest) -> Result<()> {
        let Some((since, was_stopped)) = self.frozen.take() else { return Ok(()) };
        self.commands.iter_mut().for_each(|command| command.postpone(since.elapsed()));
        if was_stopped { set_stopped(guest, false) } else { Ok(()) }
    }

    /// Gives back a frame that is none of its business.
    pub fn take(&mut self, channel: u32, frame: Frame<Request>) -> Option<Frame<Request>> {
        match (frame, self.conduits.get_mut(&channel)) {
            (Frame::Data(_, bytes), Some(conduit)) => conduit.feed(bytes),
            (Frame::End, Some(conduit)) => conduit.end_input(),
            (Frame::Close, _) => {
                self.conduits.remove(&channel);
                self.commands.iter_mut().for_each(|command| command.unfollow(Some(channel)));
                return Some(Frame::Close);
            }
            (frame, _) => return Some(frame),
        }
        None
    }

    pub fn forget_channels(&mut self) {
        self.conduits.clear();
        self.commands.iter_mut().for_each(|command| command.unfollow(None));
    }

    pub fn interest<'a>(&'a self, link: Option<&Link>, watched: &mut Vec<PollFd<'a>>) {
        self.commands.iter().for_each(|command| command.interest(link, watched));
        let has_room = |channel: u32| link.is_some_and(|link| link.has_room(channel));
        watched.extend(
            self.conduits.iter().filter_map(|(&channel, conduit)| conduit.interest(has_room(channel))),
        );
        self.awake_house().inspect(|house| watched.extend(house.interest()));
    }

    fn awake_house(&self) -> Option<&House> {
        self.house.as_ref().filter(|_| self.frozen.is_none())
    }

    /// How long the event loop may sleep.
    pub fn next_check(&self) -> Option<Duration> {
        let due = self.commands.iter().filter_map(Command::due).chain(self.awake_house()?.due).min();
        due.map(|moment| moment.saturating_duration_since(Instant::now()))
    }

    pub fn pump(&mut self, guest: &Guest, mut link: Option<&mut Link>) {
        if let (Some(house), None) = (&mut self.house, self.frozen) {
            house.attend(guest);
            self.commands.iter_mut().for_each(|command| command.hold_to_deadline(guest));
        }
        self.commands.retain_mut(|command| !command.pump(link.as_deref_mut()));
        if let Some(link) = link {
            self.conduits.retain(|&channel, conduit| {
                !conduit.pump(link, channel).inspect_err(|error| link.fail(channel, error)).unwrap_or(true)
            });
        }
    }
}

fn has_room(count: usize, most: usize, what: &str) -> Result<(), Fault> {
    let full = || Fault(Blame::Busy, format!("the sandbox has {most} {what} already; end some"));
    (count < most).then_some(()).ok_or_else(full)
}

fn set_stopped(guest: &Guest, is_stopped: bool) -> Result<()> {
    if let Wall::Vm(machine) = &guest.wall {
        return machine.group.set_frozen(is_stopped);
    }
    ensure!(std::process::id() == 1, "only the init of a container may signal all processes");
    // Group 1 is how `kill(-1)` is spelled here. Finding no process is no failure.
    let _ =
        rustix::process::kill_process_group(Pid::INIT, if is_stopped { Signal::STOP } else { Signal::CONT });
    Ok(())
}

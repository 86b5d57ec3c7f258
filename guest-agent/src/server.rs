//! The agent's event loop: requests in, replies out, one program at a time.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flashpan_confine::mount;
use flashpan_confine::process::Reaper;
use flashpan_protocol::resident::Ask;
use flashpan_protocol::{Access, Frame, GuestPath, Node, REJOIN_PORT, Reply, Request, Restrictions, VERSION};
use rustix::event::{PollFd, PollFlags};
use vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockListener};

use crate::cell;
use crate::changes::Look;
use crate::collect::Collection;
use crate::export::Export;
use crate::guest::{Guest, Wall};
use crate::link::Link;
use crate::program::{self, Program, Seal};
use crate::resident::Resident;
use crate::upload::{self, Upload};

#[derive(Debug)]
pub struct Server {
    guest: Guest,
    reaper: Reaper,
    /// It outlives any connection.
    program: Option<Program>,
    write_failed: bool,
    /// The writable shares, as they were when the program started.
    looks: Vec<(GuestPath, Look)>,
    /// For the last command's restrictions.
    mounted: Vec<PathBuf>,
    resident: Resident,
}

/// All that ends with a connection.
#[derive(Debug)]
struct Session {
    link: Link,
    uploads: HashMap<u32, Upload>,
    collections: HashMap<u32, Collection>,
    export: Option<(u32, Export)>,
    /// The channel that the program's streams are bound to.
    attached: Option<u32>,
    /// A new cell is to take the connection over.
    is_parting: bool,
    /// The channel that has asked to be ready for a snapshot.
    parking: Option<u32>,
}

impl Session {
    fn new(socket: OwnedFd) -> Result<Session> {
        Ok(Session {
            link: Link::new(socket)?,
            uploads: HashMap::new(),
            collections: HashMap::new(),
            export: None,
            attached: None,
            is_parting: false,
            parking: None,
        })
    }

    fn has_parted(&mut self) -> bool {
        self.is_parting && self.link.is_flushed()
    }
}

/// Gives `error` as the answer to every request, until the host hangs up.
pub fn refuse(socket: OwnedFd, error: &anyhow::Error) -> Result<()> {
    let mut session = Session::new(socket)?;
    loop {
        rustix::event::poll(&mut [session.link.interest()], None)?;
        for (channel, _) in session.link.receive()? {
            session.link.fail(channel, error);
        }
        session.link.flush()?;
    }
}

fn accept(listener: &VsockListener) -> Option<OwnedFd> {
    let (stream, _) = listener.accept().ok().filter(|(_, peer)| peer.cid() == VMADDR_CID_HOST)?;
    stream.as_fd().try_clone_to_owned().ok()
}

impl Server {
    pub fn new(guest: Guest, reaper: Reaper) -> Server {
        Server {
            guest,
            reaper,
            program: None,
            write_failed: false,
            looks: Vec::new(),
            mounted: Vec::new(),
            resident: Resident::default(),
        }
    }

    /// Serves until the host hangs up, or asks for another cell, and returns which. It leaves no process behind.
    pub fn serve_one(mut self, socket: OwnedFd) -> Result<bool> {
        let (mut session, mut outcome) = (Some(Session::new(socket)?), Ok(()));
        while session.as_mut().is_some_and(|session| !session.has_parted()) && outcome.is_ok() {
            outcome = self.turn(&mut session, None).map(drop);
        }
        self.guest.clear(&self.reaper, drop).and(outcome).map(|()| session.is_some())
    }

    /// Serves the host's newest connection, since a snapshot cuts the old one.
    pub fn serve_forever(mut self, listener: VsockListener) -> Result<()> {
        let mut session = None;
        loop {
            if self.turn(&mut session, Some(&listener))?
                && let Some(socket) = accept(&listener)
            {
                self.resident.forget_channels();
                session = Some(Session::new(socket)?);
            }
            if let Some(parked) = session.take_if(|session| session.parking.is_some()) {
                session = self.park(parked, &listener)?;
            }
            if let (Some(parted), Wall::Vm(machine)) =
                (session.take_if(Session::has_parted), &mut self.guest.wall)
            {
                let python = machine.python.take();
                drop(listener);
                self.guest.clear(&self.reaper, drop)?;
                mount::enter(&self.guest.pristine.take().context("this microVM has no cells")?)?;
                return cell::keep(self.guest, python, parted.link.into_socket());
            }
        }
    }

    /// Does nothing until the snapshot has been taken. The session goes on in the original, and not in a clone.
    fn park(&mut self, mut session: Session, listener: &VsockListener) -> Result<Option<Session>> {
        let rejoin = VsockListener::bind_with_cid_port(VMADDR_CID_ANY, REJOIN_PORT)?;
        self.resident.freeze(&self.guest, true)?;
        // A disk that cannot be frozen is still right beside the memory.
        let is_frozen = mount::set_frozen(self.guest.scratch()?.as_fd(), true).is_ok();
        session.parking.take().inspect(|&channel| session.link.reply(channel, Reply::Done));
        // If the host has gone, its next connection is waited for all the same.
        let _ = session.link.drain();
        let mut watched = [listener, &rejoin].map(|socket| PollFd::new(socket, PollFlags::IN));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
        if is_frozen {
            mount::set_frozen(self.guest.scratch()?.as_fd(), false)?;
        }
        let socket = (!watched[1].revents().is_empty()).then(|| accept(&rejoin)).flatten();
        socket.map(|socket| session.link.rejoin(socket).map(|()| session)).transpose()
    }

    /// Waits for something to happen and deals with it. Returns whether the listener has a caller.
    fn turn(&mut self, session: &mut Option<Session>, listener: Option<&VsockListener>) -> Result<bool> {
        let mut watched = vec![PollFd::new(&self.reaper, PollFlags::IN)];
        // A cell has no listener.
        let python = self.guest.cells_python().map(AsFd::as_fd);
        let second = listener.map(AsFd::as_fd).or(python);
        watched.extend(second.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)));
        watched.extend(session.as_ref().map(|session| session.link.interest()));
        if let Some(program) = &self.program {
            let has_room = session.as_ref().is_some_and(|s| s.attached.is_some_and(|id| s.link.has_room(id)));
            watched.extend(program.interest(has_room));
        }
        self.resident.interest(session.as_ref().map(|session| &session.link), &mut watched);
        let patience = self.program.as_ref().and_then(Program::next_check).or(self.resident.next_check());
        let patience = patience.map(TryInto::try_into).transpose()?;
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, patience.as_ref()))?;
        let child_ended = !watched[0].revents().is_empty();
        let called = second.is_some() && !watched[1].revents().is_empty();

        if let Some(python) = self.guest.cells_python().filter(|_| called) {
            let worker = python.reaped()?;
            self.program.iter_mut().for_each(|program| program.reaped(worker));
        }

        if child_ended {
            for child in self.reaper.ended() {
                self.guest.worker.take_if(|worker| worker.pid == child.pid);
                if let Some(program) = &mut self.program {
                    program.reaped(child);
                }
            }
        }
        if let Some(program) = &mut self.program {
            program.supervise(&self.guest, &self.reaper)?;
        }
        session.take_if(|session| self.exchange(session).is_err());
        if session.is_none() {
            self.resident.forget_channels();
            self.resident.pump(&self.guest, None);
        }
        Ok(called)
    }

    /// An error ends the connection.
    fn exchange(&mut self, session: &mut Session) -> Result<()> {
        for (channel, frame) in session.link.receive()? {
            if let Err(error) = self.handle(session, channel, frame) {
                self.write_failed |= session.uploads.remove(&channel).is_some();
                session.link.fail(channel, &error);
            }
        }
        if let (Some(program), Some(channel)) = (&mut self.program, session.attached)
            && program.pump(&self.guest, &mut session.link, channel)?
        {
            (self.program, session.attached) = (None, None);
        }
        for (channel, mut collection) in std::mem::take(&mut session.collections) {
            match collection.pump(&mut session.link, channel) {
                Ok(true) => {}
                Ok(false) => drop(session.collections.insert(channel, collection)),
                Err(error) => session.link.fail(channel, &error),
            }
        }
        if let Some((channel, mut export)) = session.export.take() {
            match export.pump(&mut session.link, channel) {
                Ok(is_done) => session.export = (!is_done).then_some((channel, export)),
                Err(error) => session.link.fail(channel, &error),
            }
        }
        self.resident.pump(&self.guest, Some(&mut session.link));
        session.link.flush()
    }

    fn handle(&mut self, session: &mut Session, channel: u32, frame: Frame<Request>) -> Result<()> {
        let Some(frame) = self.resident.take(channel, frame) else { return Ok(()) };
        let program = self.program.as_mut().filter(|_| session.attached == Some(channel));
        match (frame, program) {
            (Frame::Message(request), _) => return self.open(session, channel, request),
            (Frame::Data(_, bytes), Some(program)) => program.pipes.feed(bytes),
            (Frame::End, Some(program)) => program.pipes.end_input(),
            (Frame::Close, Some(_)) => session.attached = None,
            (Frame::Data(_, bytes), None) => {
                if let Some(upload) = session.uploads.get_mut(&channel) {
                    upload.write(&bytes)?;
                    session.link.acknowledge(channel, bytes.len());
                }
            }
            (Frame::End, None) => {
                session.uploads.get(&channel).map(Upload::finish).transpose()?;
                if session.uploads.remove(&channel).is_some() {
                    session.link.reply(channel, Reply::Done);
                }
            }
            (Frame::Close, None) => {
                self.write_failed |= session.uploads.remove(&channel).is_some();
                session.collections.remove(&channel);
                session.export.take_if(|(exporting, _)| *exporting == channel);
            }
            (Frame::Credit(_), _) => {}
        }
        Ok(())
    }

    fn look_at_shares(&mut self, asked: &Restrictions) -> Result<()> {
        let writable = asked.copied.iter().filter(|(_, access)| *access == Access::ReadWrite);
        let looks = writable.map(|(share, _)| Ok((share.clone(), Look::at(&self.guest, share)?)));
        looks.collect::<Result<_>>().map(|looks| self.looks = looks)
    }

    fn open(&mut self, session: &mut Session, channel: u32, request: Request) -> Result<()> {
        match request {
            Request::Hello => session.link.reply(channel, Reply::Hello { version: VERSION }),
            Request::Wake { entropy, since_epoch, cells } => {
                let (Wall::Vm(machine), None) = (&self.guest.wall, &self.guest.cell) else {
                    bail!("this is no microVM");
                };
                machine.wake(&entropy, since_epoch)?;
                if self.guest.scratch.is_none() {
                    self.guest.scratch = Some(machine.enter(&self.guest.config)?);
                }
                session.is_parting = cells;
                session.link.reply(channel, Reply::Done);
            }
            Request::Leave => {
                ensure!(self.guest.cell.is_some() && self.program.is_none(), "this is no idle cell");
                session.is_parting = true;
                session.link.reply(channel, Reply::Done);
            }
            Request::Preload => {
                ensure!(self.program.is_none(), "a program is running already");
                self.guest.preload()?;
                session.link.reply(channel, Reply::Done);
            }
            Request::Find { path } => {
                let is_there = self.guest.locate(&(&path).into()).symlink_metadata().is_ok();
                session.link.reply(channel, if is_there { Reply::File { path } } else { Reply::Done });
            }
            Request::Flush => {
                rustix::fs::syncfs(self.guest.scratch()?)?;
                session.link.reply(channel, Reply::Done);
            }
            Request::Write { path, executable } => {
                let node =
                    Node::File { mode: if executable { 0o755 } else { 0o644 }, modified: Duration::ZERO };
                self.open(session, channel, Request::Place { path: (&path).into(), node })?;
            }
            Request::Place { path, node } => {
                let upload =
                    Upload::create(&self.guest, &path, &node).inspect_err(|_| self.write_failed = true)?;
                session.uploads.insert(channel, upload);
            }
            Request::UseProxy { authority } => {
                ensure!(!matches!(self.guest.wall, Wall::Host(_)), "these files are the host's");
                upload::use_proxy(authority.as_deref())?;
                session.link.reply(channel, Reply::Done);
            }
            Request::Run(mut run) => {
                ensure!(self.program.is_none(), "a program is running already");
                ensure!(!self.write_failed && session.uploads.is_empty(), "a file was not written");
                program::settle_command(&self.guest, &mut run)?;
                let seal = Seal::prepare(&self.guest, &run, &mut self.mounted)?;
                self.look_at_shares(&run.restrictions)?;
                self.program = Some(Program::start(&mut self.guest, &self.reaper, *run, seal)?);
                session.attached = Some(channel);
                session.link.reply(channel, Reply::Started);
            }
            Request::Kill => {
                (self.program.is_some() || self.resident.is_settled())
                    .then(|| self.guest.kill_all())
                    .transpose()?;
                session.link.reply(channel, Reply::Done);
            }
            Request::Collect(collect) => {
                let workspace = self.guest.locate(&GuestPath::workspace());
                session.collections.insert(channel, Collection::find(&workspace, &collect)?);
            }
            Request::Changes { share } => {
                let (_, look) =
                    self.looks.iter().find(|(path, _)| *path == share).context("no such share")?;
                session.collections.insert(channel, look.changes(&self.guest, &share)?);
            }
            Request::Export => {
                ensure!(self.program.is_none(), "the step is still running");
                session.export = Some((channel, Export::start(&self.guest)?));
            }
            Request::Resident(Ask::Settle(settings)) => {
                ensure!(!self.write_failed && session.uploads.is_empty(), "a file was not written");
                self.resident.settle(&mut self.guest, &settings)?;
                self.look_at_shares(&settings.restrictions)?;
                session.link.reply(channel, Reply::Done);
            }
            Request::Resident(Ask::Park) => session.parking = Some(channel),
            Request::Resident(ask) => self.resident.open(&self.guest, &mut session.link, channel, ask)?,
        }
        Ok(())
    }
}

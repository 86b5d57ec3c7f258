//! The agent's event loop: requests in, replies out, one program at a time.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flashpan_confine::process::Reaper;
use flashpan_protocol::{Access, Blame, Frame, GuestPath, Node, Reply, Request, VERSION};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use vsock::{VMADDR_CID_HOST, VsockListener};

use crate::cell;
use crate::changes::Look;
use crate::collect::Collection;
use crate::export::Export;
use crate::guest::{Guest, Lacking, Misfit, Wall};
use crate::link::Link;
use crate::program::{self, Program, Seal};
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
        })
    }

    fn has_parted(&mut self) -> bool {
        self.is_parting && self.link.is_flushed()
    }

    fn fail(&mut self, channel: u32, error: &anyhow::Error) {
        let errno = error.downcast_ref::<io::Error>().and_then(Errno::from_io_error);
        let blame = match errno.or(error.downcast_ref().copied()) {
            _ if error.is::<Misfit>() => Blame::Policy,
            _ if error.is::<Lacking>() => Blame::Image,
            Some(Errno::NOSPC) => Blame::DiskFull,
            _ => Blame::Sandbox,
        };
        self.link.reply(channel, Reply::Failed { message: format!("{error:#}"), blame });
    }
}

/// Gives `error` as the answer to every request, until the host hangs up.
pub fn refuse(socket: OwnedFd, error: &anyhow::Error) -> Result<()> {
    let mut session = Session::new(socket)?;
    loop {
        rustix::event::poll(&mut [session.link.interest()], None)?;
        for (channel, _) in session.link.receive()? {
            session.fail(channel, error);
        }
        session.link.flush()?;
    }
}

impl Server {
    pub fn new(guest: Guest, reaper: Reaper) -> Server {
        Server { guest, reaper, program: None, write_failed: false, looks: Vec::new(), mounted: Vec::new() }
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
                && let Ok((stream, peer)) = listener.accept()
                && peer.cid() == VMADDR_CID_HOST
            {
                session = Some(Session::new(stream.as_fd().try_clone_to_owned()?)?);
            }
            if let (Some(parted), Wall::Vm(machine)) =
                (session.take_if(Session::has_parted), &mut self.guest.wall)
            {
                let python = machine.python.take();
                drop(listener);
                self.guest.clear(&self.reaper, drop)?;
                return cell::keep(self.guest, python, parted.link.into_socket());
            }
        }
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
        let patience =
            self.program.as_ref().and_then(Program::next_check).map(TryInto::try_into).transpose()?;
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
        Ok(called)
    }

    /// An error ends the connection.
    fn exchange(&mut self, session: &mut Session) -> Result<()> {
        for (channel, frame) in session.link.receive()? {
            if let Err(error) = self.handle(session, channel, frame) {
                self.write_failed |= session.uploads.remove(&channel).is_some();
                session.fail(channel, &error);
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
                Err(error) => session.fail(channel, &error),
            }
        }
        if let Some((channel, mut export)) = session.export.take() {
            match export.pump(&mut session.link, channel) {
                Ok(is_done) => session.export = (!is_done).then_some((channel, export)),
                Err(error) => session.fail(channel, &error),
            }
        }
        session.link.flush()
    }

    fn handle(&mut self, session: &mut Session, channel: u32, frame: Frame<Request>) -> Result<()> {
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

    fn open(&mut self, session: &mut Session, channel: u32, request: Request) -> Result<()> {
        match request {
            Request::Hello => session.link.reply(channel, Reply::Hello { version: VERSION }),
            Request::Wake { entropy, since_epoch, cells } => {
                let (Wall::Vm(machine), None) = (&self.guest.wall, &self.guest.scratch) else {
                    bail!("already awake");
                };
                machine.wake(&entropy, since_epoch)?;
                self.guest.scratch = (!cells).then(|| machine.enter(&self.guest.config)).transpose()?;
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
                let writable =
                    run.restrictions.copied.iter().filter(|(_, access)| *access == Access::ReadWrite);
                let looks = writable.map(|(share, _)| Ok((share.clone(), Look::at(&self.guest, share)?)));
                self.looks = looks.collect::<Result<_>>()?;
                self.program = Some(Program::start(&mut self.guest, &self.reaper, *run, seal)?);
                session.attached = Some(channel);
                session.link.reply(channel, Reply::Started);
            }
            Request::Attach => {
                self.program.as_mut().context("there is no program")?.pipes.forget_credit();
                session.attached = Some(channel);
                session.link.reply(channel, Reply::Started);
            }
            Request::Kill => {
                self.program.as_ref().map(|_| self.guest.kill_all()).transpose()?;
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
        }
        Ok(())
    }
}

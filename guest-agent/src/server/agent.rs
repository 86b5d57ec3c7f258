//! The agent hands each frame from the host to the part that handles it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flashpan_confine::process::Reaper;
use flashpan_protocol::long_lived::LongLivedRequest;
use flashpan_protocol::{Frame, GuestPath, Reply, Request, ShareEntry, VERSION};

use super::ReadySources;
use super::session::{HostSession, OpenExport};
use crate::guest::{Guest, GuestIsolation};
use crate::long_lived::LongLivedHandler;
use crate::rewind::handler::{IncomingCases, RewindingCell};
use crate::rootfs::etc;
use crate::rootfs::private::{self, RootKind};
use crate::rootfs::scratch::ScratchSpace;
use crate::run::handler::RunningProgram;
use crate::run::link::Link;
use crate::sys::clock;
use crate::transfer::download::FileDownload;
use crate::transfer::export::LayerExport;
use crate::transfer::share_changes::ShareBaselines;
use crate::transfer::upload::FileUpload;

/// A `GuestAgent` is the state that outlives any one connection. It runs one program at a time.
#[derive(Debug)]
pub struct GuestAgent {
    pub guest: Guest,
    pub reaper: Reaper,
    pub program: Option<RunningProgram>,
    /// This is set once the cell has been asked to run cases.
    rewinding: Option<RewindingCell>,
    pub long_lived: LongLivedHandler,
    /// Once an upload has failed nothing may start, since the host does not wait for its uploads before
    /// it asks.
    upload_failed: bool,
    shares: ShareBaselines,
    /// The mounts that were made for the last run's restrictions.
    policy_mounts: Vec<PathBuf>,
}

impl GuestAgent {
    /// Makes an idle agent, which from now on hears of its children's ends through its reaper.
    pub fn new(guest: Guest) -> Result<GuestAgent> {
        Ok(GuestAgent {
            guest,
            reaper: Reaper::new()?,
            program: None,
            rewinding: None,
            long_lived: LongLivedHandler::default(),
            upload_failed: false,
            shares: ShareBaselines::default(),
            policy_mounts: Vec::new(),
        })
    }

    /// Reaps the children that have ended.
    pub fn reap_children(&mut self) {
        for child in self.reaper.ended() {
            if self.guest.idle_worker.as_ref().is_some_and(|worker| worker.pid == child.pid) {
                self.guest.idle_worker = None;
            }
            if let Some(program) = &mut self.program {
                program.record_reaped(child);
            }
        }
    }

    /// Reads the zygote's report that this cell's worker, which is the zygote's child, has ended.
    pub fn reap_cell_worker(&mut self) -> Result<()> {
        let Some(zygote) = self.guest.cell_zygote() else { return Ok(()) };
        let worker = zygote.receive_worker_exit()?;
        if let Some(program) = &mut self.program {
            program.record_reaped(worker);
        }
        Ok(())
    }

    /// Handles the frames that have arrived, and sends what every channel has ready. An error ends the
    /// connection.
    pub(super) fn exchange_frames(&mut self, session: &mut HostSession, ready: &ReadySources) -> Result<()> {
        let mut frames = if ready.host { session.connection.receive()? } else { Vec::new() };
        while !frames.is_empty() {
            for (channel, frame) in frames.drain(..) {
                if let Err(error) = self.handle_frame(session, channel, frame) {
                    self.abort_upload(session, channel);
                    session.connection.fail(channel, &error);
                }
            }
            if let Some(cases) = session.cases.take_if(|cases| cases.is_complete) {
                let connection = &mut session.connection;
                frames =
                    RewindingCell::serve(&mut self.rewinding, &self.guest, &self.reaper, connection, &cases);
            }
        }
        if let (Some(program), Some(channel)) = (&mut self.program, session.run_channel)
            && program.pump(&self.guest, &mut session.connection, channel, ready.program)?
        {
            self.program = None;
            session.run_channel = None;
        }
        if let Some(link) = &mut session.link {
            link.pump(&mut session.connection, self.program.is_some(), ready.link)?;
        }
        session.pump_downloads();
        self.long_lived.pump(&self.guest, Some(&mut session.connection));
        session.connection.flush()
    }

    fn handle_frame(&mut self, session: &mut HostSession, channel: u32, frame: Frame<Request>) -> Result<()> {
        let Some(frame) = self.long_lived.intercept_frame(channel, frame) else { return Ok(()) };
        let Some(frame) = session.intercept_link_frame(channel, frame) else { return Ok(()) };
        let Some(frame) = session.intercept_cases_frame(channel, frame) else { return Ok(()) };
        let program = if session.run_channel == Some(channel) { self.program.as_mut() } else { None };
        match (frame, program) {
            (Frame::Message(request), _) => self.handle_request(session, channel, request)?,
            (Frame::Data(_, bytes), Some(program)) => program.queue_input(bytes),
            (Frame::End, Some(program)) => program.end_input(),
            (Frame::Close, Some(_)) => session.run_channel = None,
            (Frame::Data(_, bytes), None) => session.write_upload(channel, &bytes)?,
            (Frame::End, None) => session.finish_upload(channel)?,
            (Frame::Close, None) => {
                self.abort_upload(session, channel);
                session.downloads.remove(&channel);
                if session.export.as_ref().is_some_and(|export| export.channel == channel) {
                    session.export = None;
                }
            }
            (Frame::Credit(_), _) => {}
        }
        Ok(())
    }

    /// Handles the request that opens a channel.
    fn handle_request(&mut self, session: &mut HostSession, channel: u32, request: Request) -> Result<()> {
        match request {
            Request::Hello => {
                let since_epoch = matches!(self.guest.isolation, GuestIsolation::Vm(_)).then(clock::now);
                session.connection.reply(channel, Reply::Hello { version: VERSION, since_epoch });
            }
            Request::AdjustClock { micros } => {
                ensure!(matches!(self.guest.isolation, GuestIsolation::Vm(_)), "this clock is the host's");
                clock::adjust(micros)?;
                session.connection.reply(channel, Reply::Done);
            }
            Request::Link(placement) => {
                session.link = Some(Link::open(channel, placement, self.guest.program_user())?);
            }
            Request::RunCases(request) => {
                let cell = self.guest.cell.as_ref().context("this is no cell")?;
                ensure!(!cell.has_run_program, "a program has run in this cell");
                session.cases =
                    Some(IncomingCases { channel, request: *request, data: Vec::new(), is_complete: false });
            }
            Request::Run(run) => {
                ensure!(self.rewinding.is_none(), "this cell runs only rewound cases");
                if let Some(cell) = &mut self.guest.cell {
                    cell.has_run_program = true;
                }
                ensure!(self.program.is_none(), "a program is running already");
                self.ensure_files_written(session)?;
                self.program = Some(RunningProgram::start(
                    &mut self.guest,
                    &self.reaper,
                    *run,
                    &mut self.policy_mounts,
                    &mut self.shares,
                    session.link.as_mut(),
                )?);
                session.run_channel = Some(channel);
                session.connection.reply(channel, Reply::Started);
            }
            Request::RenewTimeLimits => {
                if let Some(program) = &mut self.program {
                    program.renew_time_limits();
                }
            }
            Request::Kill => {
                match &mut self.program {
                    Some(program) => program.kill(&self.guest)?,
                    // The request has ended the cases by arriving.
                    None if self.rewinding.is_some() => {}
                    None => self.long_lived.kill_all(&self.guest)?,
                }
                session.connection.reply(channel, Reply::Done);
            }
            Request::InitClone { entropy, since_epoch, cells } => {
                self.wake_vm(&entropy, since_epoch)?;
                session.wants_next_cell = cells;
                session.connection.reply(channel, Reply::Done);
            }
            Request::NextCell => {
                ensure!(self.guest.cell.is_some() && self.program.is_none(), "this is no idle cell");
                session.wants_next_cell = true;
                session.connection.reply(channel, Reply::Done);
            }
            Request::Preload => {
                ensure!(self.program.is_none(), "a program is running already");
                self.guest.ensure_idle_worker()?;
                session.connection.reply(channel, Reply::Done);
            }
            Request::Flush => {
                rustix::fs::syncfs(self.guest.scratch()?)?;
                session.connection.reply(channel, Reply::Done);
            }
            Request::UseProxy { authority } => {
                ensure!(
                    !matches!(self.guest.isolation, GuestIsolation::Host(_)),
                    "these files are the host's"
                );
                etc::use_proxy(authority.as_deref())?;
                session.connection.reply(channel, Reply::Done);
            }
            Request::Find { path } => {
                let exists = self.guest.resolve(&(&path).into()).symlink_metadata().is_ok();
                session.connection.reply(channel, if exists { Reply::File { path } } else { Reply::Done });
            }
            Request::Write { path, executable } => {
                let mode = if executable { 0o755 } else { 0o644 };
                let entry = ShareEntry::File { mode, modified: Duration::ZERO };
                self.start_upload(session, channel, &(&path).into(), &entry)?;
            }
            Request::WriteShareEntry { path, entry } => self.start_upload(session, channel, &path, &entry)?,
            Request::Collect(request) => {
                session
                    .downloads
                    .insert(channel, FileDownload::of_matches(&self.guest.workspace(), &request)?);
            }
            Request::CollectShareChanges { share, everything } => {
                session.downloads.insert(channel, self.shares.changes(&self.guest, &share, everything)?);
            }
            Request::ExportLayer => {
                ensure!(self.program.is_none(), "the step is still running");
                session.export = Some(OpenExport { channel, layer: LayerExport::start(&self.guest)? });
            }
            Request::LongLived(LongLivedRequest::Configure(settings)) => {
                self.ensure_files_written(session)?;
                self.long_lived.set_up(&mut self.guest, &settings)?;
                self.shares = ShareBaselines::record(&self.guest, &settings.restrictions)?;
                session.connection.reply(channel, Reply::Done);
            }
            Request::LongLived(LongLivedRequest::PrepareSnapshot) => session.snapshot_channel = Some(channel),
            Request::LongLived(request) => {
                self.long_lived.handle_request(&self.guest, &mut session.connection, channel, request)?;
            }
        }
        Ok(())
    }

    /// Makes a restored microVM differ from its siblings. The first time, it also enters the private root.
    fn wake_vm(&mut self, entropy: &[u8; 32], since_epoch: Duration) -> Result<()> {
        let (GuestIsolation::Vm(vm), None) = (&self.guest.isolation, &self.guest.cell) else {
            bail!("this is no microVM");
        };
        vm.refresh_after_restore(entropy, since_epoch)?;
        if self.guest.scratch.is_none() {
            let scratch = ScratchSpace::on_disk("/run/disk")?;
            private::enter(RootKind::Vm, &self.guest.config)?;
            self.guest.scratch = Some(scratch);
        }
        Ok(())
    }

    fn start_upload(
        &mut self,
        session: &mut HostSession,
        channel: u32,
        path: &GuestPath,
        entry: &ShareEntry,
    ) -> Result<()> {
        let upload = FileUpload::create(&self.guest, path, entry);
        self.upload_failed |= upload.is_err();
        session.uploads.insert(channel, upload?);
        Ok(())
    }

    /// Drops the channel's upload, if it has one, and counts that as a failure.
    fn abort_upload(&mut self, session: &mut HostSession, channel: u32) {
        if session.uploads.remove(&channel).is_some() {
            self.upload_failed = true;
        }
    }

    fn ensure_files_written(&self, session: &HostSession) -> Result<()> {
        ensure!(!self.upload_failed && session.uploads.is_empty(), "a file was not written");
        Ok(())
    }
}

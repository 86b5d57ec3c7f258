//! A session is the part of the agent's state that ends with a connection.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use anyhow::Result;
use flashpan_protocol::{CHUNK_BYTES, Frame, Reply, Request};

use crate::connection::HostConnection;
use crate::rewind::handler::IncomingCases;
use crate::run::link::Link;
use crate::transfer::download::FileDownload;
use crate::transfer::export::LayerExport;
use crate::transfer::upload::FileUpload;

/// A `HostSession` is one connection to the host, with the transfers that are open on its channels.
#[derive(Debug)]
pub struct HostSession {
    pub connection: HostConnection,
    /// The open uploads, by channel.
    pub uploads: HashMap<u32, FileUpload>,
    /// The open downloads, by channel.
    pub downloads: HashMap<u32, FileDownload>,
    pub export: Option<OpenExport>,
    /// The channel that the program's streams are bound to.
    pub run_channel: Option<u32>,
    /// The link of the next or the latest program. It outlives that program, until the host closes its channel.
    pub link: Option<Link>,
    pub cases: Option<IncomingCases>,
    /// The channel on which the host has asked the agent to get ready for a snapshot.
    pub snapshot_channel: Option<u32>,
    /// Whether a fresh cell is to take over the connection.
    pub wants_next_cell: bool,
}

/// An `OpenExport` is a layer that is being sent, with its channel.
#[derive(Debug)]
pub struct OpenExport {
    pub channel: u32,
    pub layer: LayerExport,
}

impl HostSession {
    /// Starts a session on a connected socket.
    pub fn new(socket: OwnedFd) -> Result<HostSession> {
        Ok(HostSession {
            connection: HostConnection::new(socket)?,
            uploads: HashMap::new(),
            downloads: HashMap::new(),
            export: None,
            run_channel: None,
            link: None,
            cases: None,
            snapshot_channel: None,
            wants_next_cell: false,
        })
    }

    /// Returns whether the host has asked for a fresh cell, and has been sent every reply.
    pub fn is_ready_for_next_cell(&self) -> bool {
        self.wants_next_cell && self.connection.is_flushed()
    }

    /// Returns whether the program has a channel with room for output.
    pub fn run_channel_has_room(&self) -> bool {
        self.run_channel.is_some_and(|channel| self.connection.has_room(channel))
    }

    /// Handles a frame that belongs to the link's channel, and returns any other.
    pub fn intercept_link_frame(&mut self, channel: u32, frame: Frame<Request>) -> Option<Frame<Request>> {
        let Some(link) = self.link.as_mut().filter(|link| link.channel == channel) else {
            return Some(frame);
        };
        match frame {
            Frame::Data(_, bytes) => link.queue_input(bytes),
            Frame::End => link.end_input(),
            Frame::Close => self.link = None,
            Frame::Message(_) | Frame::Credit(_) => {}
        }
        None
    }

    /// Handles a frame that belongs to a request to run cases, and returns any other.
    pub fn intercept_cases_frame(&mut self, channel: u32, frame: Frame<Request>) -> Option<Frame<Request>> {
        let Some(cases) = self.cases.as_mut().filter(|cases| cases.channel == channel) else {
            return Some(frame);
        };
        match frame {
            Frame::Data(_, bytes) => {
                cases.data.extend_from_slice(&bytes);
                // A shorter frame is the last, and credit for it would wake the host in vain.
                if bytes.len() == CHUNK_BYTES {
                    self.connection.acknowledge(channel, bytes.len());
                }
            }
            Frame::End => cases.is_complete = true,
            Frame::Close => self.cases = None,
            Frame::Message(_) | Frame::Credit(_) => {}
        }
        None
    }

    /// Writes a data frame to the channel's upload, if it has one.
    pub fn write_upload(&mut self, channel: u32, bytes: &[u8]) -> Result<()> {
        if let Some(upload) = self.uploads.get_mut(&channel) {
            upload.write(bytes)?;
            self.connection.acknowledge(channel, bytes.len());
        }
        Ok(())
    }

    /// Completes the channel's upload, if it has one. An upload that fails stays open, for the caller
    /// to abort.
    pub fn finish_upload(&mut self, channel: u32) -> Result<()> {
        if let Some(upload) = self.uploads.get(&channel) {
            upload.finish()?;
            self.uploads.remove(&channel);
            self.connection.reply(channel, Reply::Done);
        }
        Ok(())
    }

    /// Sends as much of each download and of the export as its channel has room for, and drops those that
    /// have ended or failed.
    pub fn pump_downloads(&mut self) {
        let connection = &mut self.connection;
        self.downloads.retain(|&channel, download| {
            let progress = download.pump(connection, channel);
            !connection.has_ended(channel, progress)
        });
        if let Some(export) = &mut self.export {
            let progress = export.layer.pump(connection, export.channel);
            if connection.has_ended(export.channel, progress) {
                self.export = None;
            }
        }
    }
}

//! An export sends the host what a build step changed, as an image layer.

use std::io::Read;

use anyhow::{Result, ensure};
use flashpan_layer::{TarPacker, select};
use flashpan_protocol::{CHUNK_BYTES, Frame, Reply, Stream};

use crate::connection::HostConnection;
use crate::guest::Guest;

/// The agent writes these paths in a build, so they are no part of what a step changed.
const WRITTEN_BY_AGENT: [&str; 3] = ["etc/hosts", "etc/resolv.conf", "sys"];

/// A `LayerExport` is a layer's tar that is being sent.
#[derive(Debug)]
pub struct LayerExport {
    tar: TarPacker,
}

impl LayerExport {
    /// Selects the changes in the overlay's upper directory. It changes the agent's working directory.
    pub fn start(guest: &Guest) -> Result<LayerExport> {
        ensure!(guest.config.is_build, "only a build's changes can be exported");
        // No path leads to the scratch space any longer.
        rustix::process::fchdir(guest.scratch()?)?;
        Ok(LayerExport { tar: TarPacker::new(select::overlay_changes("upper".as_ref(), &WRITTEN_BY_AGENT)?) })
    }

    /// Sends as much as the channel has room for, and returns whether everything has been sent.
    pub fn pump(&mut self, connection: &mut HostConnection, channel: u32) -> Result<bool> {
        while connection.has_room(channel) {
            let mut bytes = Vec::with_capacity(CHUNK_BYTES);
            if self.tar.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut bytes)? == 0 {
                connection.reply(channel, Reply::Collected { truncated: false });
                return Ok(true);
            }
            connection.send(channel, &Frame::Data(Stream::Main, bytes));
        }
        Ok(false)
    }
}

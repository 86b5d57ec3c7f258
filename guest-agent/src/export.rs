//! Sending back what a build step changed.

use std::io::Read;

use anyhow::{Result, ensure};
use flashpan_layer::{Packer, select};
use flashpan_protocol::{CHUNK, Frame, Reply, Stream};

use crate::guest::Guest;
use crate::link::Link;

/// The agent wrote these, and not the step.
pub const OWN: [&str; 3] = ["etc/hosts", "etc/resolv.conf", "sys"];

#[derive(Debug)]
pub struct Export(Packer);

impl Export {
    pub fn start(guest: &Guest) -> Result<Export> {
        ensure!(guest.config.is_build, "only a build's changes can be exported");
        // No path leads to the scratch space any longer.
        rustix::process::fchdir(guest.scratch()?)?;
        Ok(Export(Packer::new(select::changes("upper".as_ref(), &OWN)?)))
    }

    /// Sends as much as the channel has room for. Returns whether all has gone.
    pub fn pump(&mut self, link: &mut Link, channel: u32) -> Result<bool> {
        while link.has_room(channel) {
            let mut bytes = Vec::with_capacity(CHUNK);
            if self.0.by_ref().take(CHUNK as u64).read_to_end(&mut bytes)? == 0 {
                link.reply(channel, Reply::Collected { truncated: false });
                return Ok(true);
            }
            link.send(channel, &Frame::Data(Stream::Main, bytes));
        }
        Ok(false)
    }
}

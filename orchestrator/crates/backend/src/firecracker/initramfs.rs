//! The initramfs that carries the agent into a microVM.

use std::io::Write;

use anyhow::Result;
use flashpan_host::agent_executable::AgentExecutable;
use flashpan_protocol::GuestConfig;

const REGULAR_FILE: u32 = 0o100_000;

/// Returns a cpio archive that holds the agent as `/init`, and its configuration.
pub fn build(config: &GuestConfig) -> Result<Vec<u8>> {
    let config = serde_json::to_vec(config)?;
    let mut archive = Vec::new();
    for (inode, (name, mode, content)) in
        (1..).zip([("init", 0o700, AgentExecutable::get()?.bytes), ("config.json", 0o600, &config)])
    {
        let header = cpio::NewcBuilder::new(name).ino(inode).mode(REGULAR_FILE | mode);
        let mut file = header.write(&mut archive, u32::try_from(content.len())?);
        file.write_all(content)?;
        file.finish()?;
    }
    Ok(cpio::newc::trailer(archive)?)
}

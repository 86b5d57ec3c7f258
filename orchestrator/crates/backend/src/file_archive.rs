//! A container's checkpoint: an archive of all that differs from its image, which the agent writes and reads.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use flashpan_host::scaled_timeout;
use flashpan_protocol::long_lived::LongLivedRequest;
use flashpan_protocol::{CHUNK_BYTES, Reply, Request};
use tokio::time::timeout;

use crate::agent::{AgentClient, ChannelEvent};
use crate::run_blocking;

const ARCHIVE: &str = "files.archive";
/// An archive in version 1 has this name. The agent tells the versions apart by their content.
const ARCHIVE_VERSION_1: &str = "files.tar";

/// The room allowed for `/dev/shm`, and for the names and attributes that a small disk can hold.
const EXTRA_BYTES: u64 = 512 << 20;

/// Writes the archive of a sandbox whose disk holds `disk_bytes` to `dir`.
pub async fn save(agent: &AgentClient, dir: &Path, disk_bytes: u64) -> Result<()> {
    // The archive has no holes and no second copy of a file, so only an agent that lies can exceed this.
    let mut bytes_left = 2 * disk_bytes + EXTRA_BYTES;
    let mut channel = agent.open(Request::LongLived(LongLivedRequest::Save));
    let mut archive = File::create(dir.join(ARCHIVE))?;
    loop {
        match timeout(scaled_timeout(60), channel.next()).await.context("saving the files")?? {
            ChannelEvent::Data(_, bytes) => {
                bytes_left = bytes_left
                    .checked_sub(bytes.len() as u64)
                    .context("the agent sent more than its disk can hold")?;
                archive.write_all(&bytes)?;
            }
            ChannelEvent::Reply(Reply::Done) => return Ok(()),
            ChannelEvent::Reply(_) => bail!("the agent answered out of turn"),
        }
    }
}

/// Unpacks the archive in `dir` in a new sandbox whose disk holds `disk_bytes`.
pub async fn restore(agent: &AgentClient, dir: &Path, disk_bytes: u64) -> Result<()> {
    let mut channel = agent.open(Request::LongLived(LongLivedRequest::Restore { disk_bytes }));
    let name = if dir.join(ARCHIVE_VERSION_1).exists() { ARCHIVE_VERSION_1 } else { ARCHIVE };
    let mut archive = File::open(dir.join(name))?;
    let mut buffer = vec![0; 16 * CHUNK_BYTES];
    while let length @ 1.. = run_blocking(|| archive.read(&mut buffer))? {
        let sending = channel.send(&buffer[..length]);
        timeout(scaled_timeout(60), sending).await.context("restoring the files")??;
    }
    channel.input().end();
    timeout(scaled_timeout(60), channel.expect(&Reply::Done)).await.context("restoring the files")?
}

//! A long-lived sandbox at one moment, from which others can start. It lies in the cache until it is stored.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use flashpan_backend::Sandbox;
use flashpan_backend::agent::Event;
use flashpan_backend::firecracker::Shape;
use flashpan_egress::Names;
use flashpan_host::scaled_timeout;
use flashpan_host::store::copy::link_or_copy;
use flashpan_protocol::resident::Ask;
use flashpan_protocol::{CHUNK, Reply, Request};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::base::Base;
use super::body::Body;
use super::shelf::{Claim, Stored};
use super::{LongLivedSandboxes, Record};
use crate::Error;

const LAYER: &str = "files.tar";
const HEADER_BYTES: u64 = 256 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Kept {
    /// A microVM's.
    pub shape: Option<Shape>,
    /// Where its memory can load, if that was saved.
    pub lineage: Option<String>,
    pub names: Names,
    files: Vec<String>,
}

#[derive(Debug)]
pub struct Checkpoint {
    pub dir: TempDir,
    pub kept: Kept,
    pub base: Base,
}

impl Checkpoint {
    /// Made ahead of holding the sandbox still, so that a full disk is found while it still runs.
    pub fn room(residents: &LongLivedSandboxes, body: &mut Body) -> Result<TempDir, Error> {
        let memory_mib = body.sandbox.microvm().map_or(0, |(vmm, _)| vmm.shape().memory_mib);
        residents.scheduler.resources.disk.in_both(memory_mib.into())?;
        tempfile::tempdir_in(residents.scheduler.pools.tiers.scratch_dir())
            .map_err(|error| Error::Broken(error.into()))
    }

    /// Whether or not it fails, the sandbox is held still until [`Body::go_on`].
    pub async fn take(body: &mut Body, dir: TempDir, memory: bool) -> Result<Checkpoint> {
        let (shape, lineage) = match body.sandbox.microvm() {
            Some((vmm, agent)) => (Some(vmm.shape()), vmm.save(agent, dir.path(), memory).await?),
            None => {
                body.freeze().await?;
                // Sparse files and headers take more than the disk holds.
                let room = 2 * body.job.limits.disk_bytes() + HEADER_BYTES;
                save_files(&body.sandbox, &dir.path().join(LAYER), room).await.map(|()| (None, None))?
            }
        };
        let files = fs::read_dir(dir.path())?
            .flatten()
            .filter_map(|file| file.file_name().into_string().ok())
            .collect();
        let kept = Kept { shape, lineage, names: body.uplink.names(), files };
        Ok(Checkpoint { dir, kept, base: body.base.clone() })
    }

    pub async fn store(
        &self,
        residents: &LongLivedSandboxes,
        claim: &mut Claim,
        record: Record,
        name: Option<String>,
    ) -> Result<()> {
        let image = self.base.pin(residents, &claim.dir).await?;
        block_in_place(|| {
            self.kept.copy(self.dir.path(), &claim.dir)?;
            claim.commit(&Stored { record, kept: self.kept.clone(), image, name })
        })
    }

    pub async fn load(residents: &LongLivedSandboxes, stored: &Stored, from: &Path) -> Result<Checkpoint> {
        let dir = tempfile::tempdir_in(residents.scheduler.pools.tiers.scratch_dir())?;
        block_in_place(|| stored.kept.copy(from, dir.path()))?;
        Ok(Checkpoint {
            dir,
            kept: stored.kept.clone(),
            base: Base::open(residents, &stored.image, from).await?,
        })
    }

    /// Gives a new container the saved files.
    pub async fn restore_files(&self, sandbox: &Sandbox, disk_bytes: u64) -> Result<()> {
        let mut channel = sandbox.agent.open(Request::Resident(Ask::Restore { disk_bytes }));
        let (mut layer, mut bytes) = (File::open(self.dir.path().join(LAYER))?, vec![0; 16 * CHUNK]);
        while let length @ 1.. = block_in_place(|| layer.read(&mut bytes))? {
            timeout(scaled_timeout(60), channel.send(&bytes[..length]))
                .await
                .context("restoring the files")??;
        }
        channel.input().end();
        timeout(scaled_timeout(60), channel.expect(&Reply::Done)).await.context("restoring the files")?
    }
}

impl Kept {
    fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        self.files.iter().try_for_each(|name| link_or_copy(&from.join(name), &to.join(name)))
    }
}

async fn save_files(sandbox: &Sandbox, to: &Path, mut room: u64) -> Result<()> {
    let (mut channel, mut layer) = (sandbox.agent.open(Request::Resident(Ask::Save)), File::create(to)?);
    loop {
        match timeout(scaled_timeout(60), channel.next()).await.context("saving the files")?? {
            Event::Data(_, bytes) => {
                room = room
                    .checked_sub(bytes.len() as u64)
                    .context("its sparse files are too large to save; remove them")?;
                layer.write_all(&bytes)?;
            }
            Event::Reply(Reply::Done) => return Ok(()),
            Event::Reply(_) => bail!("the agent answered out of turn"),
        }
    }
}

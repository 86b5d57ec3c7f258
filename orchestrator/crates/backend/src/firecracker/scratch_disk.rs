//! A microVM's scratch disk. An empty file system is a few blocks among holes, so each empty disk is written from
//! memory.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flashpan_host::shortage::FlatError;
use flashpan_host::store::copy::copy_sparse;
use flashpan_host::{last_lines, tools};
use rustix::fs::SeekFrom;

const BLOCK: usize = 4096;

/// An `EmptyDisk` is the content of a freshly formatted disk.
#[derive(Debug)]
pub struct EmptyDisk {
    bytes: u64,
    /// The blocks that are not all zeroes, by their offset.
    blocks: BTreeMap<u64, Vec<u8>>,
}

/// A `ScratchDisk` is what a new microVM's scratch disk starts as.
#[derive(Debug)]
pub enum ScratchDisk {
    Empty(Arc<EmptyDisk>),
    /// A copy of this file, which is a snapshot's or a checkpoint's disk.
    Saved(PathBuf),
}

impl ScratchDisk {
    /// Creates the disk's file at `path`.
    pub fn write_to(&self, path: &Path) -> Result<()> {
        match self {
            ScratchDisk::Empty(disk) => disk.write_to(path),
            ScratchDisk::Saved(saved) => copy_sparse(saved, path).map(drop),
        }
    }
}

/// `EmptyDisks` keeps one [`EmptyDisk`] of each size.
#[derive(Debug, Default)]
pub struct EmptyDisks(tokio::sync::Mutex<HashMap<u32, Arc<EmptyDisk>>>);

impl EmptyDisks {
    /// Returns an empty disk with room for at least `disk_mib`. The first of each size is formatted in `dir`.
    pub async fn get(&self, disk_mib: u32, dir: &Path) -> Result<Arc<EmptyDisk>> {
        let mut disks = self.0.lock().await;
        if let Some(disk) = disks.get(&disk_mib) {
            return Ok(Arc::clone(disk));
        }
        let dir = dir.to_owned();
        let disk = Arc::new(tokio::task::spawn_blocking(move || EmptyDisk::format(disk_mib, &dir)).await??);
        disks.insert(disk_mib, Arc::clone(&disk));
        Ok(disk)
    }
}

impl EmptyDisk {
    fn format(disk_mib: u32, dir: &Path) -> Result<EmptyDisk> {
        tools::require("making a scratch disk", tools::FOR_DISKS)?;
        let file = flashpan_host::durable::stage_in(dir)?;
        // The file system's own tables come on top.
        let inodes = flashpan_protocol::inode_limit(u64::from(disk_mib) << 20);
        let bytes = (u64::from(disk_mib + 96) << 20) + inodes * 256;
        file.as_file().set_len(bytes)?;
        let output = Command::new("mke2fs")
            .env("PATH", tools::search_path())
            .args(["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-N", &inodes.to_string()])
            .args(["-O", "^has_journal,^resize_inode,sparse_super2"])
            .args(["-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0"])
            .arg(file.path())
            .output()
            .context("running mke2fs")?;
        ensure!(
            output.status.success(),
            FlatError::from_other_process(format!("mke2fs failed: {}", last_lines(&output.stderr, 5)))
        );

        let mut blocks = BTreeMap::new();
        let mut offset = 0;
        while let Ok(start) = rustix::fs::seek(&file, SeekFrom::Data(offset)) {
            let mut block = vec![0; BLOCK];
            file.as_file().read_exact_at(&mut block, start)?;
            if block.iter().any(|&byte| byte != 0) {
                blocks.insert(start, block);
            }
            offset = start + BLOCK as u64;
        }
        Ok(EmptyDisk { bytes, blocks })
    }

    fn write_to(&self, path: &Path) -> Result<()> {
        let file = File::create_new(path)?;
        file.set_len(self.bytes)?;
        for (offset, block) in &self.blocks {
            file.write_all_at(block, *offset)?;
        }
        Ok(())
    }
}

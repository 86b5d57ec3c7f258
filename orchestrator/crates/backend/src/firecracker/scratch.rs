//! Empty scratch disks. An empty file system is a few blocks among holes, so each is written from memory.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flashpan_host::store::copy::copy_sparse;
use flashpan_host::{last_lines, tools};
use rustix::fs::SeekFrom;

const BLOCK: usize = 4096;

#[derive(Debug)]
pub struct Template {
    bytes: u64,
    blocks: Vec<(u64, Vec<u8>)>,
}

#[derive(Debug)]
pub enum Disk {
    Empty(Arc<Template>),
    Saved(PathBuf),
}

impl Disk {
    pub fn write_to(&self, path: &Path) -> Result<()> {
        match self {
            Disk::Empty(template) => template.write_to(path),
            Disk::Saved(saved) => copy_sparse(saved, path).map(drop),
        }
    }
}

#[derive(Debug, Default)]
pub struct Templates(tokio::sync::Mutex<HashMap<u32, Arc<Template>>>);

impl Templates {
    /// A file system with room for at least `disk_mib`, made in `dir` the first time.
    pub async fn get(&self, disk_mib: u32, dir: &Path) -> Result<Arc<Template>> {
        let mut made = self.0.lock().await;
        if let Some(template) = made.get(&disk_mib) {
            return Ok(Arc::clone(template));
        }
        let dir = dir.to_owned();
        let template =
            Arc::new(tokio::task::spawn_blocking(move || Template::format(disk_mib, &dir)).await??);
        made.insert(disk_mib, Arc::clone(&template));
        Ok(template)
    }
}

impl Template {
    fn format(disk_mib: u32, dir: &Path) -> Result<Template> {
        tools::require("making a scratch disk", tools::FOR_DISKS)?;
        let file = tempfile::NamedTempFile::new_in(dir)?;
        // The file system's own tables come on top.
        let inodes = flashpan_protocol::inodes(u64::from(disk_mib) << 20);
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
        ensure!(output.status.success(), "mke2fs failed: {}", last_lines(&output.stderr, 5));

        let (mut blocks, mut offset) = (Vec::new(), 0);
        while let Ok(start) = rustix::fs::seek(&file, SeekFrom::Data(offset)) {
            let mut block = vec![0; BLOCK];
            file.as_file().read_exact_at(&mut block, start)?;
            if block.iter().any(|&byte| byte != 0) {
                blocks.push((start, block));
            }
            offset = start + BLOCK as u64;
        }
        Ok(Template { bytes, blocks })
    }

    fn write_to(&self, path: &Path) -> Result<()> {
        let file = File::create_new(path)?;
        file.set_len(self.bytes)?;
        Ok(self.blocks.iter().try_for_each(|(offset, block)| file.write_all_at(block, *offset))?)
    }
}

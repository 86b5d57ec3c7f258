//! The file system that takes a sandbox's writes. It is made ahead of the request, then cut to size.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use flashpan_confine::mount;
use flashpan_protocol::inodes;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags};

use crate::root::SCRATCH;

/// On ext4 a write can fail with a few blocks left.
const EXT4_SLACK: u64 = 8;

const FIRST_FREE: &str = "first-free-blocks";
const EXT4_RESERVE: &str = "/sys/fs/ext4/vdb/reserved_clusters";

#[derive(Debug)]
pub struct Scratch {
    root: OwnedFd,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Memory {
        settings: OwnedFd,
    },
    Disk {
        free_blocks: u64,
        block_bytes: u64,
    },
    /// The host made it at its size.
    Sized,
}

impl Scratch {
    pub fn in_memory() -> Result<Scratch> {
        let mount = || -> rustix::io::Result<Scratch> {
            let settings = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            for (key, value) in [("size", "1g"), ("nr_inodes", &inodes(0).to_string()), ("mode", "755")] {
                rustix::mount::fsconfig_set_string(&settings, key, value)?;
            }
            rustix::mount::fsconfig_create(&settings)?;
            let root =
                rustix::mount::fsmount(&settings, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
            rustix::mount::move_mount(&root, "", CWD, SCRATCH, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            Ok(Scratch { root, kind: Kind::Memory { settings } })
        };
        mount().context("mounting the scratch space")
    }

    pub fn on_disk(device: &str) -> Result<Scratch> {
        // The disk dies with the VM, so nothing is done in the background to keep it tidy.
        let options = "noinit_itable,nobarrier,no_prefetch_block_bitmaps";
        mount::new("ext4", device, SCRATCH, mount::INERT | mount::MountFlags::NOATIME, options)?;
        let root = OwnedFd::from(File::open(SCRATCH)?);
        let space = rustix::fs::fstatvfs(&root)?;
        // A disk that has been used before must still be cut to the same size.
        let free_blocks = match fs::read_to_string(format!("{SCRATCH}/{FIRST_FREE}")).map(|text| text.parse())
        {
            Ok(Ok(blocks)) => blocks,
            _ => space.f_bfree,
        };
        Ok(Scratch { root, kind: Kind::Disk { free_blocks, block_bytes: space.f_frsize } })
    }

    /// Readies a disk for being saved and mounted again.
    pub fn keep(&self) -> Result<()> {
        let Kind::Disk { free_blocks, .. } = self.kind else { return Ok(()) };
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.root, FIRST_FREE, flags, Mode::RUSR)?;
        Ok(rustix::io::write(file, free_blocks.to_string().as_bytes()).map(drop)?)
    }

    pub fn sized_already(root: &Path) -> Result<Scratch> {
        Ok(Scratch { root: File::open(root)?.into(), kind: Kind::Sized })
    }

    /// Fails with `ENOSPC` if more than `bytes` is in use already.
    pub fn limit(&self, bytes: u64) -> Result<()> {
        match &self.kind {
            Kind::Sized => Ok(()),
            Kind::Memory { settings } => {
                rustix::mount::fsconfig_set_string(settings, "size", bytes.to_string())?;
                rustix::mount::fsconfig_set_string(settings, "nr_inodes", inodes(bytes).to_string())?;
                let resized = rustix::mount::fsconfig_reconfigure(settings);
                Ok(resized.map_err(|error| if error == Errno::INVAL { Errno::NOSPC } else { error })?)
            }
            Kind::Disk { free_blocks, block_bytes } => {
                // Reserving the excess takes no I/O, unlike resizing.
                let excess = free_blocks.checked_sub(bytes / block_bytes).context("the disk is too small")?;
                fs::write(EXT4_RESERVE, excess.to_string()).context("limiting the disk")?;
                let fits = rustix::fs::fstatvfs(&self.root)?.f_bfree >= excess;
                Ok(if fits { Ok(()) } else { Err(Errno::NOSPC) }?)
            }
        }
    }

    pub fn used_bytes(&self) -> Result<u64> {
        let space = rustix::fs::fstatvfs(&self.root)?;
        let empty = if let Kind::Disk { free_blocks, .. } = self.kind { free_blocks } else { space.f_blocks };
        Ok(empty.saturating_sub(space.f_bfree) * space.f_frsize)
    }

    pub fn is_full(&self) -> Result<bool> {
        let space = rustix::fs::fstatvfs(&self.root)?;
        let slack = if matches!(self.kind, Kind::Disk { .. }) { EXT4_SLACK } else { 0 };
        // Some file systems count no inodes.
        Ok(space.f_bavail <= slack || (space.f_ffree == 0 && space.f_files > 0))
    }
}

impl AsFd for Scratch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}

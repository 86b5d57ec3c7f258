//! Scratch space is the file system that takes a sandbox's writes.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use flashpan_confine::mount;
use flashpan_protocol::inode_limit;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags};

/// This is where scratch space is mounted in the shared root.
pub const SCRATCH_DIR: &str = "/run/scratch";

/// On ext4 a write can fail with this many blocks left.
const EXT4_SLACK_BLOCKS: u64 = 8;

/// A restore gets this much more room than the saved files were limited to.
const RESTORE_SLACK_BYTES: u64 = 64 << 20;

/// This file on a saved disk records how many blocks were free when the disk was new.
const INITIAL_FREE_BLOCKS_FILE: &str = "first-free-blocks";
const EXT4_RESERVED_CLUSTERS: &str = "/sys/fs/ext4/vdb/reserved_clusters";

/// A `ScratchSpace` is a mounted scratch file system. It is made ahead of the request, then cut to size.
#[derive(Debug)]
pub struct ScratchSpace {
    root: OwnedFd,
    backing: Backing,
}

#[derive(Debug)]
enum Backing {
    /// A tmpfs, with the file system context through which it is resized, and the least that it is cut to.
    Memory { fs_context: OwnedFd, min_bytes: u64, min_inodes: u64 },
    /// A microVM's ext4 disk.
    Disk { initial_free_blocks: u64, block_bytes: u64 },
    /// A directory that the host made, and that the agent does not resize.
    Presized,
}

impl ScratchSpace {
    /// Mounts a new tmpfs at [`SCRATCH_DIR`].
    pub fn in_memory() -> Result<ScratchSpace> {
        let mount = || -> rustix::io::Result<ScratchSpace> {
            let fs_context = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            for (key, value) in [("size", "1g"), ("nr_inodes", &inode_limit(0).to_string()), ("mode", "755")]
            {
                rustix::mount::fsconfig_set_string(&fs_context, key, value)?;
            }
            rustix::mount::fsconfig_create(&fs_context)?;
            let root =
                rustix::mount::fsmount(&fs_context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
            rustix::mount::move_mount(&root, "", CWD, SCRATCH_DIR, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            Ok(ScratchSpace { root, backing: Backing::Memory { fs_context, min_bytes: 0, min_inodes: 0 } })
        };
        mount().context("mounting the scratch space")
    }

    /// Mounts the ext4 file system on `device` at [`SCRATCH_DIR`].
    pub fn on_disk(device: &str) -> Result<ScratchSpace> {
        // The disk dies with the VM, so nothing is done in the background to keep it tidy.
        let options = "noinit_itable,nobarrier,no_prefetch_block_bitmaps";
        mount::new("ext4", device, SCRATCH_DIR, mount::NOSUID_NODEV | mount::MountFlags::NOATIME, options)?;
        let root = OwnedFd::from(File::open(SCRATCH_DIR)?);
        let space = rustix::fs::fstatvfs(&root)?;
        // A disk that has been used before must still be cut to the same size.
        let recorded = fs::read_to_string(format!("{SCRATCH_DIR}/{INITIAL_FREE_BLOCKS_FILE}")).ok();
        let initial_free_blocks = recorded.and_then(|text| text.parse().ok()).unwrap_or(space.f_bfree);
        Ok(ScratchSpace { root, backing: Backing::Disk { initial_free_blocks, block_bytes: space.f_frsize } })
    }

    /// Opens a directory that the host has made as scratch space.
    pub fn presized(root: &Path) -> Result<ScratchSpace> {
        Ok(ScratchSpace { root: File::open(root)?.into(), backing: Backing::Presized })
    }

    /// Records on a disk how much room it started with, so that it can be saved and mounted again.
    pub fn record_initial_size(&self) -> Result<()> {
        let Backing::Disk { initial_free_blocks, .. } = self.backing else { return Ok(()) };
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.root, INITIAL_FREE_BLOCKS_FILE, flags, Mode::RUSR)?;
        rustix::io::write(file, initial_free_blocks.to_string().as_bytes())?;
        Ok(())
    }

    /// Limits the space to `bytes`. It fails with `ENOSPC` if more than that is in use already.
    pub fn set_limit(&self, bytes: u64) -> Result<()> {
        match &self.backing {
            Backing::Presized => Ok(()),
            Backing::Memory { fs_context, min_bytes, min_inodes } => {
                resize_tmpfs(fs_context, bytes.max(*min_bytes), inode_limit(bytes).max(*min_inodes))
            }
            Backing::Disk { initial_free_blocks, block_bytes } => {
                // Reserving the excess takes no I/O, unlike resizing.
                let excess =
                    initial_free_blocks.checked_sub(bytes / block_bytes).context("the disk is too small")?;
                fs::write(EXT4_RESERVED_CLUSTERS, excess.to_string()).context("limiting the disk")?;
                if rustix::fs::fstatvfs(&self.root)?.f_bfree < excess {
                    return Err(Errno::NOSPC.into());
                }
                Ok(())
            }
        }
    }

    /// Makes room for files that may have filled a space of `bytes`, and for what the overlay needs while they are
    /// written. [`ScratchSpace::set_limit`] takes it back.
    pub fn make_room_to_restore(&self, bytes: u64) -> Result<()> {
        let Backing::Memory { fs_context, .. } = &self.backing else { return Ok(()) };
        resize_tmpfs(fs_context, bytes + RESTORE_SLACK_BYTES, 4 * inode_limit(bytes))
    }

    /// Has every later limit leave room for the restored files, since they can exceed the limit that they were saved
    /// under by the agent's own files.
    pub fn keep_restored_files(&mut self) -> Result<()> {
        let space = rustix::fs::fstatvfs(&self.root)?;
        let used_bytes = self.used_bytes()?;
        if let Backing::Memory { min_bytes, min_inodes, .. } = &mut self.backing {
            *min_bytes = used_bytes;
            *min_inodes = space.f_files - space.f_ffree;
        }
        Ok(())
    }

    /// Returns how much has been written.
    pub fn used_bytes(&self) -> Result<u64> {
        let space = rustix::fs::fstatvfs(&self.root)?;
        let free_when_empty = match self.backing {
            Backing::Disk { initial_free_blocks, .. } => initial_free_blocks,
            Backing::Memory { .. } | Backing::Presized => space.f_blocks,
        };
        Ok(free_when_empty.saturating_sub(space.f_bfree) * space.f_frsize)
    }

    /// Returns whether the blocks or the inodes have run out.
    pub fn is_full(&self) -> Result<bool> {
        let space = rustix::fs::fstatvfs(&self.root)?;
        let slack = if matches!(self.backing, Backing::Disk { .. }) { EXT4_SLACK_BLOCKS } else { 0 };
        // Some file systems count no inodes.
        Ok(space.f_bavail <= slack || (space.f_ffree == 0 && space.f_files > 0))
    }
}

fn resize_tmpfs(fs_context: &OwnedFd, bytes: u64, inodes: u64) -> Result<()> {
    rustix::mount::fsconfig_set_string(fs_context, "size", bytes.to_string())?;
    rustix::mount::fsconfig_set_string(fs_context, "nr_inodes", inodes.to_string())?;
    Ok(rustix::mount::fsconfig_reconfigure(fs_context).map_err(|error| match error {
        Errno::INVAL => Errno::NOSPC,
        other => other,
    })?)
}

impl AsFd for ScratchSpace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}

//! Checks of whether microVMs can run on this host.
//!
//! Only a guest that has booted proves that they can, so the cheap checks come first, before a kernel is built in vain.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use flashpan_host::store::cache::{self, Cache};
use flashpan_host::{HostError, setup_host_cure};
use flashpan_image::kernel;

use super::console::ConsoleError;
use super::damage;
use super::release::FirecrackerRelease;

const LIFETIME: Duration = Duration::from_secs(3600);

/// Checks that this user can use a KVM that boots Flashpan's guest kernel.
pub fn check_host() -> Result<(), HostError> {
    if Path::new("/sys/module/kvm_pvm").exists() && kernel::supplied().is_none() {
        return Err(HostError::new(
            "this host's KVM is the PVM flavour, which cannot boot a stock guest kernel",
            "use a host with hardware virtualisation, or set FLASHPAN_KERNEL to a PVM guest kernel",
        ));
    }
    let Err(error) = File::options().read(true).write(true).open("/dev/kvm") else { return Ok(()) };
    Err(match error.kind() {
        ErrorKind::PermissionDenied => HostError::new(
            "this user may not open /dev/kvm",
            format!("{}, which adds you to the kvm group, and log in again", setup_host_cure()),
        ),
        _ => HostError::new(
            format!("/dev/kvm cannot be opened ({error})"),
            "enable virtualisation in the firmware, or nested virtualisation in a cloud VM, \
             and run `sudo modprobe kvm_intel` or `kvm_amd`",
        )
        .caused_by(&error),
    })
}

/// A `BootFailureRecord` remembers a boot that failed, so that choosing a tier does not wait for that boot again. It
/// holds for an hour, or until Firecracker or the kernel changes.
#[derive(Debug)]
pub struct BootFailureRecord(PathBuf);

impl BootFailureRecord {
    /// Opens the record for this host, Firecracker and kernel. There is none while Firecracker is not installed.
    pub fn open(cache: &Cache) -> Result<Option<BootFailureRecord>> {
        let Some(release) = FirecrackerRelease::find(cache)? else { return Ok(None) };
        let key = cache::key(&[
            &rustix::system::uname().nodename().to_string_lossy(),
            &cache::file_identity(&release.firecracker)?,
            &kernel::key()?,
        ]);
        Ok(Some(BootFailureRecord(cache.kind_dir("verdicts")?.join(key))))
    }

    /// Returns the recorded failure, if there is one and it is recent.
    pub fn failure(&self) -> Option<HostError> {
        let age = fs::metadata(&self.0).ok()?.modified().ok()?.elapsed().ok()?;
        let cause = fs::read_to_string(&self.0).ok().filter(|_| age < LIFETIME)?;
        Some(HostError::new(
            format!("earlier, {cause}"),
            "run `flashpan doctor`, which tries again and shows more",
        ))
    }

    /// Records a failed boot, or with `None` clears the record.
    pub fn record(&self, failure: Option<&anyhow::Error>) -> Result<()> {
        // A failure that did not come from a running Firecracker is quick to find again, and may have been cured since.
        // So may a shortage.
        if failure.is_some_and(damage::is_shortage) {
            return Ok(());
        }
        match failure.and_then(|error| error.downcast_ref()) {
            Some(ConsoleError { cause, .. }) => fs::write(&self.0, cause)?,
            None if self.0.exists() => fs::remove_file(&self.0)?,
            None => {}
        }
        Ok(())
    }
}

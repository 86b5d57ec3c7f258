//! A long-lived sandbox's limits and restrictions are set up once, and then hold for every command.

use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, bail};
use flashpan_confine::mount;
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::Confinement;
use flashpan_confine::seccomp::{SeccompProfile, SyscallFilter};
use flashpan_protocol::long_lived::LongLivedConfig;
use flashpan_protocol::{User, network};
use rustix::io::Errno;
use rustix::process::Signal;

use super::change_lock::ChangeLock;
use super::offline_resolver;
use crate::guest::{Guest, GuestIsolation};
use crate::restrictions::allowed_commands::AllowedCommands;
use crate::restrictions::{confinement, mounts};
use crate::sys::files::replace;
use crate::sys::{free_pages, signal};

/// This variable carries `PATH` through a login shell's start-up. Debian's `/etc/profile` would otherwise
/// replace the image's or the caller's.
pub const LOGIN_PATH_VARIABLE: &str = "FLASHPAN_PATH";
const LOGIN_PROFILE: &str = "PATH=${FLASHPAN_PATH:-$PATH}\nunset FLASHPAN_PATH\n";

/// A `LongLivedSetup` holds what every command of a long-lived sandbox is started with.
#[derive(Debug)]
pub struct LongLivedSetup {
    pub settings: LongLivedConfig,
    /// This is `/bin/bash`, or `/bin/sh` if the image has no bash.
    pub shell: String,
    pub change_lock: ChangeLock,
    filter: SyscallFilter,
    /// A second filter, which refuses new processes, if the policy forbids them.
    no_spawn_filter: Option<SyscallFilter>,
    landlock_ruleset: Option<OwnedFd>,
}

impl LongLivedSetup {
    /// Writes the sandbox's own files, applies its limits, makes its mounts and compiles its filters.
    pub fn apply(guest: &mut Guest, settings: &LongLivedConfig) -> Result<LongLivedSetup> {
        // The preloaded Python serves nothing in a long-lived sandbox.
        if let Some(worker) = guest.idle_worker.take() {
            signal::send(worker.pid, Signal::KILL);
        }
        match &mut guest.isolation {
            GuestIsolation::Vm(vm) => {
                vm.zygote = None;
                free_pages::report_small_blocks();
            }
            GuestIsolation::Container { .. } => {
                mounts::cover_with_text("/proc/sys/kernel/random/boot_id", &settings.boot_id)?;
            }
            GuestIsolation::Oci { .. } => {}
            GuestIsolation::Host(_) => bail!("a long-lived sandbox needs an image"),
        }
        write_support_files(settings);
        guest.scratch()?.record_initial_size()?;
        if settings.is_restored
            && let Some(scratch) = &mut guest.scratch
        {
            scratch.keep_restored_files()?;
        }
        match guest.apply_limits(&settings.limits) {
            // Files that filled a microVM's disk before they were saved do so again.
            Err(error) if settings.is_restored && error.downcast_ref() == Some(&Errno::NOSPC) => {}
            applied => applied?,
        }

        let restrictions = &settings.restrictions;
        let shell = String::from(if Path::new("/bin/bash").is_file() { "/bin/bash" } else { "/bin/sh" });
        let existing_shell = Some(&shell).filter(|shell| Path::new(shell).is_file());
        let commands = AllowedCommands::find(guest, existing_shell, restrictions)?;
        mounts::apply(guest, restrictions, commands.as_ref())?;
        if settings.root {
            mount::allow_setuid("/")?;
            // Otherwise root and the sandbox's user would not find each other's processes.
            rustix::mount::mount_remount(
                "/proc",
                mount::NOSUID_NODEV | mount::MountFlags::NOEXEC,
                "hidepid=off",
            )?;
        }
        let profile = SeccompProfile {
            strict: restrictions.strict_filter,
            limits_commands: commands.is_some(),
            long_lived_or_build: true,
            ..SeccompProfile::default()
        };
        Ok(LongLivedSetup {
            settings: settings.clone(),
            shell,
            change_lock: ChangeLock::new()?,
            filter: SyscallFilter::for_profile(&profile, false)?,
            no_spawn_filter: if restrictions.no_spawn { Some(SyscallFilter::no_spawn()?) } else { None },
            landlock_ruleset: commands.as_ref().map(AllowedCommands::landlock_ruleset).transpose()?,
        })
    }

    /// Returns the confinement for a command that runs as `user`.
    pub fn confinement(&self, guest: &Guest, user: User) -> Result<Confinement> {
        let base = confinement::base(guest, &self.settings.limits, Some(user))?;
        Ok(Confinement {
            namespaces: guest.cgroup.is_some().then_some(Namespaces::NEWCGROUP),
            keeps_install_capabilities: user.uid == 0,
            allows_setuid: self.settings.root,
            landlock: self.landlock_ruleset.as_ref().map(OwnedFd::try_clone).transpose()?,
            deny_filter: self.no_spawn_filter.clone(),
            filter: Some(self.filter.clone()),
            ..base
        })
    }
}

/// Writes the resolver's settings, the login profile and Flashpan's own executables. Failures are ignored,
/// because a disk that was saved full must still open.
fn write_support_files(settings: &LongLivedConfig) {
    let resolvers =
        format!("nameserver {}\nnameserver {}\n", network::IPV4.gateway, offline_resolver::ADDRESS);
    let _ = replace("/etc/resolv.conf", &resolvers);
    let _ = replace("/etc/profile.d/00-flashpan.sh", LOGIN_PROFILE);
    for (path, text) in &settings.support_files {
        if replace(path, text).is_ok() {
            let _ = fs::set_permissions(path, Permissions::from_mode(0o755));
        }
    }
}

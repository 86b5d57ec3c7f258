//! A run's restrictions are prepared before its program starts. The program enters the Landlock ruleset and
//! the seccomp filter as its last steps before it runs, and can undo neither.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::Result;
use flashpan_confine::seccomp::{SeccompProfile, SyscallFilter};
use flashpan_confine::{landlock, mount};
use flashpan_protocol::RunRequest;

use super::allowed_commands::AllowedCommands;
use super::host_guard::HostSyscallGuard;
use super::{host_paths, mounts};
use crate::guest::{Guest, GuestIsolation};

/// A `PreparedRestrictions` holds what is left to apply to one run's program, once the mounts have been made.
#[derive(Debug, Default)]
pub struct PreparedRestrictions {
    pub landlock_ruleset: Option<OwnedFd>,
    /// With `None` the program has no seccomp filter at all.
    pub seccomp_profile: Option<SeccompProfile>,
    /// With `None` the program may execute any file.
    pub allowed_commands: Option<AllowedCommands>,
    /// This is set for a confined program on the host.
    pub host_guard: Option<HostSyscallGuard>,
    /// Whether a filter here can pass calls to the agent to decide.
    can_notify: bool,
}

impl PreparedRestrictions {
    /// Makes the mounts and the Landlock ruleset that the run's restrictions call for.
    ///
    /// `policy_mounts` lists the mounts of the sandbox's previous run, which was a compiler's. They are
    /// undone, and the list then holds this run's.
    pub fn prepare(
        guest: &Guest,
        run: &RunRequest,
        policy_mounts: &mut Vec<PathBuf>,
    ) -> Result<PreparedRestrictions> {
        let restrictions = &run.restrictions;
        let allows_setuid = guest.build_allows_setuid();
        let mut prepared = PreparedRestrictions {
            seccomp_profile: Some(SeccompProfile {
                strict: restrictions.strict_filter,
                on_host: matches!(guest.isolation, GuestIsolation::Host(_)),
                no_spawn: restrictions.no_spawn,
                limits_commands: restrictions.commands.is_some(),
                trace: restrictions.trace,
                long_lived_or_build: allows_setuid,
            }),
            can_notify: !matches!(guest.isolation, GuestIsolation::Oci { is_gvisor: true }) && !allows_setuid,
            ..PreparedRestrictions::default()
        };

        if let GuestIsolation::Host(host) = &guest.isolation {
            host_paths::link_shares(guest, restrictions)?;
            if !host.is_confined {
                return Ok(PreparedRestrictions::default());
            }
            let access = host_paths::access(guest, host, restrictions);
            prepared.landlock_ruleset = Some(landlock::only_paths(&access.grants, &access.hidden)?);
            prepared.host_guard = Some(HostSyscallGuard::new(host, access));
            return Ok(prepared);
        }

        for path in policy_mounts.drain(..).rev() {
            mount::detach(&path)?;
        }
        prepared.allowed_commands = AllowedCommands::find(guest, run.argv.first(), restrictions)?;
        *policy_mounts = mounts::apply(guest, restrictions, prepared.allowed_commands.as_ref())?;
        if allows_setuid {
            mount::allow_setuid("/")?;
        }
        if let Some(commands) = &prepared.allowed_commands {
            prepared.landlock_ruleset = Some(commands.landlock_ruleset()?);
        }
        Ok(prepared)
    }

    /// Compiles the filter for a process that has inherited none.
    pub fn filter(&self) -> Result<Option<SyscallFilter>> {
        let Some(profile) = &self.seccomp_profile else { return Ok(None) };
        let notifies = self.can_notify && *profile != SeccompProfile::default();
        Ok(Some(SyscallFilter::for_profile(profile, notifies)?))
    }

    /// Compiles the filter for a process that has inherited the default one, unless the run needs no other.
    pub fn filter_beyond_default(&self) -> Result<Option<SyscallFilter>> {
        if self.seccomp_profile == Some(SeccompProfile::default()) { Ok(None) } else { self.filter() }
    }
}

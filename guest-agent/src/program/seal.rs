//! The last things that are done to a program before it runs, none of which it can undo.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::Result;
use flashpan_confine::seccomp::{Filter, Profile};
use flashpan_confine::{landlock, mount};
use flashpan_protocol::{GuestConfig, Label, Run};

use super::commands::Commands;
use super::guard::Guard;
use super::mounts;
use crate::guest::{Guest, Wall};

#[derive(Debug, Default)]
pub struct Seal {
    pub landlock: Option<OwnedFd>,
    /// `None` is no filter at all.
    pub profile: Option<Profile>,
    pub commands: Option<Commands>,
    pub guard: Option<Guard>,
    can_listen: bool,
}

impl Seal {
    /// Also sets the sandbox's limits, and makes the mounts that the restrictions call for, in place of those
    /// that were `mounted` for a compiler.
    pub fn prepare(guest: &Guest, run: &Run, mounted: &mut Vec<PathBuf>) -> Result<Seal> {
        let asked = &run.restrictions;
        let profile = Profile {
            strict: asked.strict_filter,
            on_host: matches!(guest.wall, Wall::Host(_)),
            no_spawn: asked.no_spawn,
            commands: asked.commands.is_some(),
            trace: asked.trace,
            resident: guest.lets_steps_gain(),
        };
        let can_listen = !matches!(guest.wall, Wall::Oci { is_gvisor: true }) && !profile.resident;
        let mut seal = Seal { profile: Some(profile), can_listen, ..Seal::default() };
        guest.limit(&run.limits)?;
        if let Wall::Host(host) = &guest.wall {
            host.link_shares(guest, asked)?;
            if !host.confined {
                return Ok(Seal::default());
            }
            let (grants, hidden) = host.reach(guest, asked);
            seal.landlock = Some(landlock::only_paths(&grants, &hidden)?);
            seal.guard = Some(Guard::new(host, grants, hidden));
        } else {
            mounted.drain(..).rev().try_for_each(|path| mount::detach(&path))?;
            seal.commands = Commands::find(guest, run.argv.first(), asked)?;
            *mounted = mounts::restrict(guest, asked, seal.commands.as_ref())?;
            profile.resident.then(|| mount::allow_setuid("/")).transpose()?;
            seal.landlock = seal.commands.as_ref().map(Commands::ruleset).transpose()?;
        }
        Ok(seal)
    }

    /// What is still to be installed in a process that has, or has not, `inherited` the default filter.
    pub fn filter(&self, inherited: bool) -> Result<Option<Filter>> {
        let needed = self.profile.filter(|profile| !inherited || *profile != Profile::default());
        needed
            .map(|profile| Filter::of(&profile, self.can_listen && profile != Profile::default()))
            .transpose()
    }
}

/// The file, and the request, by which a process has its next `exec` confined by the operator's label.
pub fn label_on_exec(config: &GuestConfig) -> Option<(CString, String)> {
    config.label.as_ref().map(|label| match label {
        Label::AppArmor(profile) => (c"/proc/self/attr/apparmor/exec".into(), format!("exec {profile}")),
        Label::SeLinux(context) => (c"/proc/self/attr/exec".into(), context.clone()),
    })
}

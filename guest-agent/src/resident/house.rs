//! What holds for every command of a long-lived sandbox, and is set up once.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use flashpan_confine::mount;
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::Confinement;
use flashpan_confine::seccomp::{Filter, Profile};
use flashpan_layer::{account, furnish};
use flashpan_protocol::resident::Settings;
use flashpan_protocol::{Blame, User, WORKSPACE, network};
use rustix::event::PollFd;
use rustix::io::Errno;
use rustix::process::{Resource, Signal};

use super::cell::Cells;
use super::lookups::{self, Lookups};
use super::{shepherd, usage};
use crate::fault::Fault;
use crate::guest::{Guest, Wall};
use crate::program::commands::Commands;
use crate::program::{self, mounts, spawn};
use crate::upload::replace;

/// Debian's `/etc/profile` would otherwise give a login shell another `PATH` than the image's or the caller's.
pub const KEPT_PATH: &str = "FLASHPAN_PATH";
const PROFILE: &str = "PATH=${FLASHPAN_PATH:-$PATH}\nunset FLASHPAN_PATH\n";

#[derive(Debug)]
pub struct House {
    pub settings: Settings,
    pub shell: String,
    pub lookups: Lookups,
    /// When the memory is next looked at, where the kernel does not hold it to the limit.
    pub due: Option<Instant>,
    filter: Filter,
    refusals: Option<Filter>,
    landlock: Option<OwnedFd>,
    cells: Option<Cells>,
}

/// The account that a request acts for.
#[derive(Debug)]
pub struct Tenant {
    pub user: User,
    pub env: BTreeMap<String, String>,
    home: PathBuf,
    /// Where commands start.
    start: PathBuf,
}

impl Tenant {
    pub fn locate(&self, path: &str) -> PathBuf {
        let rest = path.strip_prefix("~/").unwrap_or(if path == "~" { "" } else { path });
        if path.is_empty() { self.start.clone() } else { self.home.join(rest).components().collect() }
    }
}

impl House {
    pub fn build(guest: &mut Guest, settings: &Settings) -> Result<House> {
        // Nothing here is served by the loaded interpreter.
        guest.worker.take().inspect(|worker| shepherd::send(worker.pid, Signal::KILL));
        match &mut guest.wall {
            Wall::Vm(machine) => machine.python = None,
            Wall::Container { .. } => mounts::show("/proc/sys/kernel/random/boot_id", &settings.boot_id)?,
            Wall::Oci { .. } => {}
            Wall::Host(_) => bail!("a long-lived sandbox needs an image"),
        }
        // A disk that was saved full must still open, so none of these is a reason to fail.
        let resolvers = format!("nameserver {}\nnameserver {}\n", network::IPV4.gateway, lookups::ADDRESS);
        let _ =
            replace("/etc/resolv.conf", &resolvers).and(replace("/etc/profile.d/00-flashpan.sh", PROFILE));
        for (path, text) in &settings.support {
            let _ =
                replace(path, text).and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)));
        }
        guest.scratch()?.keep()?;
        // Files that filled the disk before they were saved do so again.
        guest.limit(&settings.limits).or_else(|error| {
            if error.downcast_ref() == Some(&Errno::NOSPC) && settings.is_restored {
                Ok(())
            } else {
                Err(error)
            }
        })?;
        let asked = &settings.restrictions;
        let shell = String::from(if Path::new("/bin/bash").is_file() { "/bin/bash" } else { "/bin/sh" });
        let commands = Commands::find(guest, Some(&shell).filter(|shell| Path::new(shell).is_file()), asked)?;
        mounts::restrict(guest, asked, commands.as_ref())?;
        if settings.root {
            mount::allow_setuid("/")?;
            // Otherwise neither user would find the other's processes.
            rustix::mount::mount_remount("/proc", mount::INERT | mount::MountFlags::NOEXEC, "hidepid=off")?;
        }
        let profile = Profile {
            strict: asked.strict_filter,
            commands: commands.is_some(),
            resident: true,
            ..Profile::default()
        };
        // A cell would get round either.
        let has_cells = guest.pristine.is_some() && !asked.no_spawn && commands.is_none();
        Ok(House {
            settings: settings.clone(),
            shell,
            lookups: Lookups::open(),
            due: (!matches!(guest.wall, Wall::Vm(_))).then(Instant::now),
            filter: Filter::of(&profile, false)?,
            refusals: asked.no_spawn.then(Filter::no_spawn).transpose()?,
            landlock: commands.as_ref().map(Commands::ruleset).transpose()?,
            cells: has_cells.then(Cells::open).transpose().context("listening for cells")?,
        })
    }

    pub fn tenant(&self, guest: &Guest, name: Option<&str>) -> Result<Tenant, Fault> {
        let config = &guest.config;
        let (mut user, mut env, mut home) = (config.user, config.env.clone(), config.home.clone());
        // Clients say `user` for whoever the default is.
        let found = name.map(|name| (name, account::find("/".as_ref(), name).ok()));
        match found {
            Some((_, Some(account))) if account.user.uid != user.uid => {
                if !self.settings.root {
                    let why = "this sandbox has no root, and so no other user than its own; leave `user` out";
                    return Err(Fault(Blame::Denied, why.into()));
                }
                env.extend(furnish::usual_env(&account).into_iter().filter(|(name, _)| name != "PATH"));
                (user, home) = (account.user, env["HOME"].clone().into());
            }
            Some((name, None)) if name != "user" => {
                return Err(Fault(
                    Blame::NoUser,
                    format!("invalid username: '{name:.80}' is not in /etc/passwd"),
                ));
            }
            _ => {}
        }
        let start = if config.workspace == Path::new(WORKSPACE) { &home } else { &config.workspace }.clone();
        Ok(Tenant { user, env, home, start })
    }

    pub fn confinement(&self, guest: &Guest, user: User) -> Result<Confinement> {
        let limits = &self.settings.limits;
        let mut rlimits = spawn::rlimits(limits.stack_bytes);
        rlimits.extend(spawn::process_rlimit(guest, limits).map(|count| (Resource::Nproc, count, count)));
        Ok(Confinement {
            cgroup: guest.entrances().iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?,
            namespaces: guest.cgroup.is_some().then_some(Namespaces::NEWCGROUP),
            rlimits,
            label: program::label_on_exec(&guest.config),
            user: Some((user.uid, user.gid)),
            installs: user.uid == 0,
            may_gain: self.settings.root,
            landlock: self.landlock.as_ref().map(OwnedFd::try_clone).transpose()?,
            refusals: self.refusals.clone(),
            filter: Some(self.filter.clone()),
            ..Confinement::default()
        })
    }

    pub fn interest(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.lookups.interest().into_iter().chain(self.cells.iter().map(Cells::interest))
    }

    pub fn attend(&mut self, guest: &Guest) {
        self.lookups.answer();
        if let Some(mut cells) = self.cells.take() {
            cells.admit(guest, self);
            self.cells = Some(cells);
        }
        if self.due.is_some_and(|due| due <= Instant::now()) {
            // What cannot be read now is read at the next look.
            let _ = usage::hold_memory(guest, guest.memory_limit(&self.settings.limits));
            self.due = Some(Instant::now() + usage::INTERVAL);
        }
    }
}

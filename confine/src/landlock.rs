//! Landlock rulesets. They are made by the agent, and entered by the program as nearly its last step.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, Scope,
};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::check;

/// An older kernel enforces what it knows of these rights.
const NEWEST: ABI = ABI::V6;

/// The kernel's version of Landlock; 0 if it has none.
pub fn version() -> i64 {
    // SAFETY: with this flag the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, 1usize) }.max(0)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grant {
    Read,
    /// Everything but devices and sockets.
    Write,
}

impl Grant {
    fn rights(self) -> BitFlags<AccessFs> {
        use AccessFs::{
            MakeDir, MakeFifo, MakeReg, MakeSym, Refer, RemoveDir, RemoveFile, Truncate, WriteFile,
        };
        match self {
            Grant::Read => AccessFs::from_read(NEWEST),
            Grant::Write => {
                Grant::Read.rights()
                    | WriteFile
                    | Truncate
                    | MakeReg
                    | MakeDir
                    | MakeSym
                    | MakeFifo
                    | RemoveFile
                    | RemoveDir
                    | Refer
            }
        }
    }
}

/// Allows running these files and no others, and restricts nothing else.
pub fn only_execute(files: &[PathBuf]) -> Result<OwnedFd> {
    let mut ruleset = Ruleset::default().handle_access(AccessFs::Execute | AccessFs::Refer)?.create()?;
    // Any ruleset forbids moving a file to another directory unless it says otherwise.
    allow(&mut ruleset, Path::new("/"), AccessFs::Refer.into())?;
    for file in files {
        allow(&mut ruleset, file, AccessFs::Execute.into())?;
    }
    descriptor(ruleset)
}

/// Allows these paths less the `hidden` ones, and no others. No path may lead through a link. Where the
/// kernel can, it also forbids TCP, and signals and abstract sockets that lead out.
pub fn only_paths(grants: &[(PathBuf, Grant)], hidden: &[PathBuf]) -> Result<OwnedFd> {
    let mut ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(AccessNet::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?;
    for (path, grant) in grants {
        allow_around(&mut ruleset, path, grant.rights(), hidden)?;
    }
    descriptor(ruleset)
}

/// Rights only add up towards the leaves, so a hole is made by granting everything beside it.
fn allow_around(
    ruleset: &mut RulesetCreated,
    path: &Path,
    rights: BitFlags<AccessFs>,
    hidden: &[PathBuf],
) -> Result<()> {
    if hidden.iter().any(|hole| path.starts_with(hole)) {
        return Ok(());
    }
    let holes: Vec<_> = hidden.iter().filter(|hole| hole.starts_with(path)).collect();
    if holes.is_empty() {
        return allow(ruleset, path, rights);
    }
    if !holes.iter().any(|hole| hole.is_dir()) {
        allow(ruleset, path, AccessFs::ReadDir.into())?;
    }
    let mut entries =
        fs::read_dir(path).into_iter().flatten().flatten().filter(|entry| !entry.path().is_symlink());
    entries.try_for_each(|entry| allow_around(ruleset, &entry.path(), rights, hidden))
}

fn allow(ruleset: &mut RulesetCreated, path: &Path, mut rights: BitFlags<AccessFs>) -> Result<()> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let file = match rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Err(Errno::NOENT) => return Ok(()),
        opened => File::from(opened.with_context(|| format!("opening {}", path.display()))?),
    };
    if !file.metadata()?.is_dir() {
        rights &= AccessFs::from_file(NEWEST);
    }
    ruleset.add_rule(PathBeneath::new(file, rights))?;
    Ok(())
}

fn descriptor(ruleset: RulesetCreated) -> Result<OwnedFd> {
    Option::from(ruleset).context("this kernel has no Landlock")
}

/// Needs `no_new_privs`. Allocates nothing.
pub fn enter(ruleset: &OwnedFd) -> io::Result<()> {
    // SAFETY: the call takes a descriptor and flags.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }).map(drop)
}

//! This module builds Landlock rulesets. The agent makes a ruleset, and the program enters it just before `exec`.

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

use crate::errno::check;

/// Rulesets ask for the rights of this ABI. An older kernel enforces those that it knows.
const NEWEST: ABI = ABI::V6;

/// Returns the kernel's Landlock ABI version, or 0 if it has no Landlock.
pub fn version() -> i64 {
    // SAFETY: with this flag the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, 1usize) }.max(0)
}

/// A `Grant` is the access that a ruleset allows below one path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grant {
    /// Allows reading and running files, and listing directories.
    Read,
    /// Also allows every change, except creating devices and sockets.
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

/// Returns a ruleset that allows running these files and no others, and restricts nothing else.
pub fn only_execute(files: &[PathBuf]) -> Result<OwnedFd> {
    let mut ruleset = Ruleset::default().handle_access(AccessFs::Execute | AccessFs::Refer)?.create()?;
    // Any ruleset forbids moving a file to another directory unless it says otherwise.
    allow(&mut ruleset, Path::new("/"), AccessFs::Refer.into())?;
    for file in files {
        allow(&mut ruleset, file, AccessFs::Execute.into())?;
    }
    descriptor(ruleset)
}

/// Returns a ruleset that allows the granted paths, except the `hidden` ones, and no others.
///
/// No path may lead through a symbolic link. Where the kernel supports it, the ruleset also forbids TCP, and signals
/// and abstract sockets that lead out of the sandbox.
pub fn only_paths(grants: &[(PathBuf, Grant)], hidden: &[PathBuf]) -> Result<OwnedFd> {
    let mut ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(AccessNet::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?;
    for (path, grant) in grants {
        allow_except(&mut ruleset, path, grant.rights(), hidden)?;
    }
    descriptor(ruleset)
}

/// Allows `path` except for the `hidden` paths below it. Landlock cannot take rights away below a directory, so a
/// path is hidden by granting everything beside it.
fn allow_except(
    ruleset: &mut RulesetCreated,
    path: &Path,
    rights: BitFlags<AccessFs>,
    hidden: &[PathBuf],
) -> Result<()> {
    if hidden.iter().any(|hidden| path.starts_with(hidden)) {
        return Ok(());
    }
    let hidden_below: Vec<_> = hidden.iter().filter(|hidden| hidden.starts_with(path)).collect();
    if hidden_below.is_empty() {
        return allow(ruleset, path, rights);
    }
    if !hidden_below.iter().any(|hidden| hidden.is_dir()) {
        allow(ruleset, path, AccessFs::ReadDir.into())?;
    }
    let Ok(entries) = fs::read_dir(path) else { return Ok(()) };
    for child in entries.flatten().map(|entry| entry.path()) {
        if !child.is_symlink() {
            allow_except(ruleset, &child, rights, hidden)?;
        }
    }
    Ok(())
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

/// Restricts the calling thread with `ruleset`, which requires `no_new_privs`. It allocates nothing, so it is safe
/// between `fork` and `exec`.
pub fn enter(ruleset: &OwnedFd) -> io::Result<()> {
    // SAFETY: the call takes a descriptor and flags.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })?;
    Ok(())
}

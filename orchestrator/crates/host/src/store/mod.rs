//! What Flashpan keeps on disk.

pub mod cache;
pub mod copy;
pub mod home;
pub mod keys;
pub mod operator_ids;
pub mod room;
pub mod run_dir;
mod seal;

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::helper::Helper;
use crate::setting;

/// `variable`, else Flashpan's directory in the XDG one, which is at `fallback` in the home by default.
fn locate(variable: &str, xdg: &str, fallback: &str) -> Result<PathBuf> {
    let base = setting(xdg).map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(fallback)));
    let dir = setting(variable).map(PathBuf::from).or_else(|| Some(base?.join("flashpan")));
    Ok(std::path::absolute(dir.with_context(|| format!("there is no home directory; set {variable}"))?)?)
}

pub fn make_private_dir(dir: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("making {}", dir.display()))
}

/// Also removes files that belong to the user's subordinate ids. A missing tree is no error.
pub fn remove_tree(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let mut helper = Helper::build("rm")?;
            helper.command.arg("-rf").arg(dir);
            helper.run_blocking()
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
    .with_context(|| format!("removing {}", dir.display()))
}

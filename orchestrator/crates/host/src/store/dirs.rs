//! Finding, making and removing Flashpan's directories.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::environment::env_var;
use crate::helper::Helper;

/// Returns the directory that `variable` names, or else `flashpan` in an XDG base directory.
///
/// That base is named by `xdg_variable`, and is otherwise `xdg_default` in the user's home directory.
pub(super) fn locate(variable: &str, xdg_variable: &str, xdg_default: &str) -> Result<PathBuf> {
    let dir = if let Some(dir) = env_var(variable) {
        PathBuf::from(dir)
    } else if let Some(base) = env_var(xdg_variable) {
        Path::new(&base).join("flashpan")
    } else {
        let home =
            std::env::home_dir().with_context(|| format!("there is no home directory; set {variable}"))?;
        home.join(xdg_default).join("flashpan")
    };
    Ok(std::path::absolute(dir)?)
}

/// Makes a directory and its missing parents, so that only this user can enter them.
pub fn make_private_dir(dir: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("making {}", dir.display()))
}

/// Removes a directory tree, including files that belong to the user's subordinate ids. A missing tree is no error.
pub fn remove_tree(dir: &Path) -> Result<()> {
    let removed = match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let mut helper = Helper::program_as_image_root("rm")?;
            helper.command.arg("-rf").arg(dir);
            helper.run_blocking()
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    };
    removed.with_context(|| format!("removing {}", dir.display()))
}

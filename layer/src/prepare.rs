//! This module prepares an unpacked image for sandboxes, so that any image can be used.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashpan_protocol::{CPU_COUNT_VARIABLES, USER_ID, User, WORKSPACE};
use serde::{Deserialize, Serialize};

use crate::account::{self, Account};
use crate::resolve::{is_dir, remove, resolve};
use crate::select;

/// Raise this version when the preparation changes, so that cached trees are made again.
pub const VERSION: &str = "1";

const MOUNT_POINTS: [&str; 4] = ["dev", "proc", "run", "sys"];
const HOME: &str = "/home/user";

/// Programs get this `PATH` if their image sets none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Root's home has these entries before anything is installed there.
const SKELETON: [&str; 3] = [".bashrc", ".profile", ".ssh"];
/// A directory that holds one of these belongs to the system, and is never given to the user.
const SYSTEM_DIRS: [&str; 7] = ["bin", "etc", "lib", "sbin", "usr/bin", "usr/lib", "usr/local/bin"];

/// These lines of `/etc/hosts` give every sandbox its names for itself.
pub const HOSTS: &str = "127.0.0.1\tlocalhost sandbox\n::1\tlocalhost\n";

/// A `PrepareConfig` holds what an image's configuration says about its programs, and the files to add.
#[derive(Debug, Serialize, Deserialize)]
pub struct PrepareConfig {
    /// This is the image's `USER[:GROUP]`.
    pub user: String,
    pub working_dir: String,
    pub env: BTreeMap<String, String>,
    /// These files of Flashpan's own are added to the tree. Each has its path, then its content.
    #[serde(rename = "support")]
    pub support_files: Vec<(PathBuf, String)>,
}

/// A `PreparedTree` says how programs run in a prepared tree. It is stored in the cache beside the tree.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PreparedTree {
    pub user: User,
    /// Neither this path nor `home` has a symbolic link.
    pub workspace: PathBuf,
    pub home: PathBuf,
    pub env: BTreeMap<String, String>,
}

/// Returns the variables that a program gets unless its image sets them.
pub fn default_env(account: &Account) -> BTreeMap<String, String> {
    let name = account.name.clone().unwrap_or_else(|| account.user.uid.to_string());
    let home = account.home.clone().unwrap_or("/".into());
    let pairs = [("PATH", DEFAULT_PATH.into()), ("HOME", home), ("USER", name.clone()), ("LOGNAME", name)];
    pairs.map(|(name, value)| (name.to_owned(), value)).into()
}

/// Makes the directories that a sandbox mounts on, along with `/etc` and the temporary directories. No mount point is
/// left a symbolic link, since a mount would follow it.
pub fn make_mount_points(root: &Path) -> Result<()> {
    for full_path in MOUNT_POINTS.map(|name| root.join(name)) {
        if !full_path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            remove(&full_path)?;
            fs::create_dir(&full_path)?;
        }
    }
    // The agent writes below `/sys`, so that directory must start empty.
    remove(&root.join("sys"))?;
    fs::create_dir(root.join("sys"))?;
    make_dir(root, "/etc".as_ref())?;
    open_to_all(root, "/".as_ref())?;
    for name in ["/tmp", "/var/tmp"] {
        let full_path = root.join(make_dir(root, name.as_ref())?);
        fs::set_permissions(full_path, Permissions::from_mode(0o1777))?;
    }
    Ok(())
}

/// Adds what sandboxes rely on to an unpacked image: mount points, an unprivileged user, a home, a workspace, and
/// the files for name resolution.
pub fn prepare_tree(root: &Path, config: PrepareConfig) -> Result<PreparedTree> {
    make_mount_points(root)?;
    let image_account = account::find(root, &config.user)?;
    let replaces_root = image_account.user.uid == 0;
    let mut account = if replaces_root { replacement_for_root(root, image_account)? } else { image_account };
    complete_account(root, &mut account)?;
    let env = program_env(root, &account, config.env)?;

    let workspace = make_workspace(root, &config.working_dir)?;
    let home = make_dir(root, env["HOME"].as_ref())?;
    for dir in [&workspace, &home] {
        open_to_all(root, dir)?;
        lchown(root.join(dir), Some(account.user.uid), Some(account.user.gid))?;
        if replaces_root && !SYSTEM_DIRS.iter().any(|system_dir| Path::new(system_dir).starts_with(dir)) {
            chown_roots_files(&root.join(dir), account.user)?;
        }
    }
    // An image that was made for root may keep its programs below /root.
    for dir in env["PATH"].split(':').filter(|dir| is_dir(root, dir.as_ref())) {
        open_to_all(root, dir.as_ref())?;
    }
    write_resolver_files(root)?;
    for (path, text) in &config.support_files {
        write(root, path, text)?;
    }
    let absolute = |resolved| Path::new("/").join(resolved);
    Ok(PreparedTree { user: account.user, workspace: absolute(workspace), home: absolute(home), env })
}

/// Returns the unprivileged account that programs get when their image would run them as root. It takes over root's
/// home if the image has installed something there.
fn replacement_for_root(root: &Path, roots_account: Account) -> Result<Account> {
    let roots_home = roots_account.home.unwrap_or("/root".into());
    let mut account = account::find(root, &USER_ID.to_string())?;
    if account.name.is_none() {
        account.user = User::with_uid_and_gid(USER_ID);
    }
    let names = select::names_in(&root.join(resolve(root, roots_home.as_ref())?)).unwrap_or_default();
    if names.iter().any(|name| !SKELETON.iter().any(|known| name == known)) {
        account.home = Some(roots_home);
    }
    Ok(account)
}

/// Gives the account a usable home, and a row in `/etc/passwd` if it has none.
fn complete_account(root: &Path, account: &mut Account) -> Result<()> {
    let is_usable = |home: &String| {
        resolve(root, home.as_ref())
            .is_ok_and(|resolved| can_belong_to_user(&resolved) && root.join(resolved).is_dir())
    };
    if !account.home.as_ref().is_some_and(is_usable) {
        account.home = Some(HOME.into());
    }
    if account.name.is_none() {
        account.name = Some(add_account(root, account)?);
    }
    Ok(())
}

/// Returns the environment that programs start with: the defaults, overridden by the image's variables.
fn program_env(
    root: &Path,
    account: &Account,
    image_env: BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>> {
    let mut env = default_env(account);
    env.insert("LANG".into(), "C.UTF-8".into());
    env.extend(image_env);
    // Most runs have one CPU, and a preloaded interpreter can serve a run only if these variables match.
    env.extend(CPU_COUNT_VARIABLES.map(|name| (name.into(), "1".into())));
    if !env["HOME"].starts_with('/') || !can_belong_to_user(&resolve(root, env["HOME"].as_ref())?) {
        env.insert("HOME".into(), HOME.into());
    }
    Ok(env)
}

/// Adds the sandbox's own names to `/etc/hosts`, and empties `/etc/resolv.conf`.
fn write_resolver_files(root: &Path) -> Result<()> {
    let hosts = account::read_text_file(root, "/etc/hosts");
    if !hosts.contains(HOSTS) {
        write(root, "/etc/hosts".as_ref(), &format!("{HOSTS}{hosts}"))?;
    }
    write(root, "/etc/resolv.conf".as_ref(), "")
}

/// Returns whether a program could be given this directory: it is not the root, and nothing is mounted over it.
fn can_belong_to_user(resolved: &Path) -> bool {
    let is_mounted = ["dev", "proc", "sys"].iter().any(|name| resolved.starts_with(name));
    !resolved.as_os_str().is_empty() && !is_mounted
}

/// Makes the workspace and returns its resolved path. The image's working directory serves as the workspace, and
/// `/workspace` becomes a link to it unless the image uses that path for something else.
fn make_workspace(root: &Path, working_dir: &str) -> Result<PathBuf> {
    let mut named = resolve(root, working_dir.as_ref())?;
    let default_dir = root.join(&WORKSPACE[1..]);
    if named.as_os_str().is_empty() {
        named = resolve(root, WORKSPACE.as_ref())?;
    }
    ensure!(
        can_belong_to_user(&named),
        "the working directory {working_dir:?} lies in a mount; choose another"
    );
    let resolved = make_dir(root, &named)?;
    if !resolved.starts_with(&WORKSPACE[1..])
        && (default_dir.symlink_metadata().is_err() || fs::remove_dir(&default_dir).is_ok())
    {
        symlink(Path::new("/").join(&resolved), default_dir)?;
    }
    Ok(resolved)
}

/// Gives `user` every file below `dir` that root owns.
fn chown_roots_files(dir: &Path, user: User) -> Result<()> {
    for full_path in select::all_files(dir)?.into_iter().filter_map(|item| item.source) {
        if full_path.symlink_metadata()?.uid() == 0 {
            lchown(full_path, Some(user.uid), Some(user.gid))?;
        }
    }
    Ok(())
}

/// Adds the account to `/etc/passwd`, and its group to `/etc/group` if that is missing. Returns the name it was given.
fn add_account(root: &Path, account: &Account) -> Result<String> {
    let User { uid, gid } = account.user;
    let home = account.home.as_deref().unwrap_or(HOME);
    let passwd = account::read_text_file(root, "/etc/passwd");
    let groups = account::read_text_file(root, "/etc/group");
    let is_free = [&passwd, &groups].iter().all(|table| account::find_row(table, "user").is_none());
    let name = if is_free { "user".into() } else { format!("user{uid}") };
    let append_row =
        |table: &str, row: String| table.lines().chain([row.as_str(), ""]).collect::<Vec<_>>().join("\n");
    write(
        root,
        "/etc/passwd".as_ref(),
        &append_row(&passwd, format!("{name}:x:{uid}:{gid}::{home}:/bin/sh")),
    )?;
    if account::find_row(&groups, &gid.to_string()).is_none_or(|(_, fields)| fields.is_empty()) {
        write(root, "/etc/group".as_ref(), &append_row(&groups, format!("{name}:x:{gid}:")))?;
    }
    Ok(name)
}

/// Makes a directory in the tree, and returns its resolved path.
fn make_dir(root: &Path, path: &Path) -> Result<PathBuf> {
    let resolved = resolve(root, path)?;
    fs::create_dir_all(root.join(&resolved)).with_context(|| {
        format!("sandboxes need a directory at {path:?}, and the image has a file in the way")
    })?;
    Ok(resolved)
}

/// Lets anyone reach and list a directory.
fn open_to_all(root: &Path, dir: &Path) -> Result<()> {
    for full_path in resolve(root, dir)?.ancestors().map(|part| root.join(part)) {
        let mode = full_path.metadata()?.mode();
        if mode & 0o111 != 0o111 {
            fs::set_permissions(full_path, Permissions::from_mode(mode | 0o755))?;
        }
    }
    Ok(())
}

/// Writes a file in the tree, replacing whatever is at `path`, even a symbolic link.
fn write(root: &Path, path: &Path, text: &str) -> Result<()> {
    let dir = make_dir(root, path.parent().unwrap_or(path))?;
    let full_path = root.join(dir).join(path.file_name().unwrap_or_default());
    remove(&full_path).and_then(|()| fs::write(&full_path, text)).with_context(|| format!("writing {path:?}"))
}

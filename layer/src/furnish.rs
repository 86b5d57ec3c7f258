//! Adding to a tree what sandboxes count on, so that any image will do.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashpan_protocol::{CPU_COUNTS, USER_ID, User, WORKSPACE};
use serde::{Deserialize, Serialize};

use crate::account::{self, Account};
use crate::resolve::{remove, resolve};
use crate::select;

/// Raised when furnishing changes, so that trees are made again.
pub const VERSION: &str = "1";

const MOUNT_POINTS: [&str; 4] = ["dev", "proc", "run", "sys"];
const HOME: &str = "/home/user";
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What root's home has before anything is installed there.
const SKELETON: [&str; 3] = [".bashrc", ".profile", ".ssh"];
/// A directory that holds one of these is the system's, and no application's.
const SYSTEM: [&str; 7] = ["bin", "etc", "lib", "sbin", "usr/bin", "usr/lib", "usr/local/bin"];

/// The names that every sandbox has for itself.
pub const HOSTS: &str = "127.0.0.1\tlocalhost sandbox\n::1\tlocalhost\n";

/// What the image's configuration says.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub user: String,
    pub working_dir: String,
    pub env: BTreeMap<String, String>,
    /// Flashpan's own files, by path.
    pub support: Vec<(PathBuf, String)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Furnished {
    pub user: User,
    /// Both without links.
    pub workspace: PathBuf,
    pub home: PathBuf,
    pub env: BTreeMap<String, String>,
}

/// The variables that a program gets where the image sets none.
pub fn usual_env(account: &Account) -> BTreeMap<String, String> {
    let name = account.name.clone().unwrap_or_else(|| account.user.uid.to_string());
    let home = account.home.clone().unwrap_or("/".into());
    let pairs = [("PATH", PATH.into()), ("HOME", home), ("USER", name.clone()), ("LOGNAME", name)];
    pairs.map(|(name, value)| (name.to_owned(), value)).into()
}

/// Each is a real directory afterwards, since a mount would follow a link.
pub fn mount_points(root: &Path) -> Result<()> {
    for place in MOUNT_POINTS.map(|name| root.join(name)) {
        if !place.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            remove(&place).and_then(|()| fs::create_dir(&place))?;
        }
    }
    // The agent writes below it.
    remove(&root.join("sys")).and_then(|()| fs::create_dir(root.join("sys")))?;
    make_dir(root, "/etc".as_ref())?;
    open_to_all(root, "/".as_ref())?;
    for name in ["/tmp", "/var/tmp"] {
        let place = root.join(make_dir(root, name.as_ref())?);
        fs::set_permissions(place, Permissions::from_mode(0o1777))?;
    }
    Ok(())
}

pub fn furnish(root: &Path, plan: Plan) -> Result<Furnished> {
    mount_points(root)?;
    let mut account = account::find(root, &plan.user)?;
    let stands_for_root = account.user.uid == 0;
    if stands_for_root {
        let roots_home = account.home.take().unwrap_or("/root".into());
        account = account::find(root, &USER_ID.to_string())?;
        if account.name.is_none() {
            account.user = User::both(USER_ID);
        }
        let names = select::names_in(&root.join(resolve(root, roots_home.as_ref())?)).unwrap_or_default();
        if names.iter().any(|name| !SKELETON.iter().any(|known| name == known)) {
            account.home = Some(roots_home);
        }
    }

    let is_usable = |home: &String| {
        resolve(root, home.as_ref()).is_ok_and(|real| can_be_own(&real) && root.join(real).is_dir())
    };
    account.home = account.home.filter(is_usable).or(Some(HOME.into()));
    if account.name.is_none() {
        account.name = Some(add_account(root, &account)?);
    }
    let mut env = usual_env(&account);
    env.insert("LANG".into(), "C.UTF-8".into());
    env.extend(plan.env);
    // As most runs set them, so that a preloaded interpreter can serve those.
    env.extend(CPU_COUNTS.map(|name| (name.into(), "1".into())));
    if !env["HOME"].starts_with('/') || !can_be_own(&resolve(root, env["HOME"].as_ref())?) {
        env.insert("HOME".into(), HOME.into());
    }

    let workspace = make_workspace(root, &plan.working_dir)?;
    let home = make_dir(root, env["HOME"].as_ref())?;
    for dir in [&workspace, &home] {
        open_to_all(root, dir)?;
        lchown(root.join(dir), Some(account.user.uid), Some(account.user.gid))?;
        if stands_for_root && !SYSTEM.iter().any(|part| Path::new(part).starts_with(dir)) {
            hand_over(&root.join(dir), account.user)?;
        }
    }
    // An image that was made for root may keep its programs below /root.
    for dir in env["PATH"].split(':').filter(|dir| crate::is_dir(root, dir.as_ref())) {
        open_to_all(root, dir.as_ref())?;
    }
    let hosts = account::read(root, "/etc/hosts");
    if !hosts.contains(HOSTS) {
        write(root, "/etc/hosts".as_ref(), &format!("{HOSTS}{hosts}"))?;
    }
    write(root, "/etc/resolv.conf".as_ref(), "")?;
    for (path, text) in &plan.support {
        write(root, path, text)?;
    }
    let absolute = |real| Path::new("/").join(real);
    Ok(Furnished { user: account.user, workspace: absolute(workspace), home: absolute(home), env })
}

/// Whether a program could be given this directory.
fn can_be_own(real: &Path) -> bool {
    let is_mounted = ["dev", "proc", "sys"].iter().any(|name| real.starts_with(name));
    !real.as_os_str().is_empty() && !is_mounted
}

/// The image's working directory serves as the workspace, and `/workspace` leads to it unless it is in use.
fn make_workspace(root: &Path, working_dir: &str) -> Result<PathBuf> {
    let (mut named, usual) = (resolve(root, working_dir.as_ref())?, root.join(&WORKSPACE[1..]));
    if named.as_os_str().is_empty() {
        named = resolve(root, WORKSPACE.as_ref())?;
    }
    ensure!(can_be_own(&named), "the working directory {working_dir:?} lies in a mount; choose another");
    let real = make_dir(root, &named)?;
    if !real.starts_with(&WORKSPACE[1..])
        && (usual.symlink_metadata().is_err() || fs::remove_dir(&usual).is_ok())
    {
        symlink(Path::new("/").join(&real), usual)?;
    }
    Ok(real)
}

/// Gives the user what root owned there.
fn hand_over(dir: &Path, user: User) -> Result<()> {
    for place in select::whole(dir)?.into_iter().filter_map(|item| item.source) {
        if place.symlink_metadata()?.uid() == 0 {
            lchown(place, Some(user.uid), Some(user.gid))?;
        }
    }
    Ok(())
}

fn add_account(root: &Path, account: &Account) -> Result<String> {
    let (User { uid, gid }, home) = (account.user, account.home.as_deref().unwrap_or(HOME));
    let (passwd, groups) = (account::read(root, "/etc/passwd"), account::read(root, "/etc/group"));
    let is_free = [&passwd, &groups].iter().all(|table| account::row(table, "user").is_none());
    let name = if is_free { "user".into() } else { format!("user{uid}") };
    let with =
        |table: &str, row: String| table.lines().chain([row.as_str(), ""]).collect::<Vec<_>>().join("\n");
    write(root, "/etc/passwd".as_ref(), &with(&passwd, format!("{name}:x:{uid}:{gid}::{home}:/bin/sh")))?;
    if account::row(&groups, &gid.to_string()).is_none_or(|(_, fields)| fields.is_empty()) {
        write(root, "/etc/group".as_ref(), &with(&groups, format!("{name}:x:{gid}:")))?;
    }
    Ok(name)
}

/// Returns its path without links.
fn make_dir(root: &Path, path: &Path) -> Result<PathBuf> {
    let real = resolve(root, path)?;
    fs::create_dir_all(root.join(&real)).with_context(|| {
        format!("sandboxes need a directory at {path:?}, and the image has a file in the way")
    })?;
    Ok(real)
}

/// Lets anyone reach and list a directory.
fn open_to_all(root: &Path, dir: &Path) -> Result<()> {
    for place in resolve(root, dir)?.ancestors().map(|part| root.join(part)) {
        let mode = place.metadata()?.mode();
        if mode & 0o111 != 0o111 {
            fs::set_permissions(place, Permissions::from_mode(mode | 0o755))?;
        }
    }
    Ok(())
}

/// Replaces what is there, a link too.
fn write(root: &Path, path: &Path, text: &str) -> Result<()> {
    let dir = make_dir(root, path.parent().unwrap_or(path))?;
    let place = root.join(dir).join(path.file_name().unwrap_or_default());
    remove(&place).and_then(|()| fs::write(&place, text)).with_context(|| format!("writing {path:?}"))
}

//! This module maps a sandbox's uids and gids to the host's.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{getegid, geteuid};

/// An image may use this many ids.
pub const RANGE_SIZE: u32 = 65536;

/// The files of root's images have host ids from here upwards, above the ranges that `useradd` and systemd hand out.
pub const ROOT_BASE: u32 = 1_900_000_000;

/// Each jailed microVM and each confined process leases one host id, from here upwards.
pub const LEASED_BASE: u32 = ROOT_BASE + 2 * RANGE_SIZE;

/// Each tenant of a server that runs as root leases one of [`TENANT_RANGES`] ranges, from here upwards.
pub const TENANT_BASE: u32 = LEASED_BASE + RANGE_SIZE;

/// The last range ends below 2^31, from where some programs take an id for a negative number.
pub const TENANT_RANGES: u32 = 3072;

/// An `IdMap` says which of the host's ids stand for the ids in a user namespace.
///
/// Its `Debug` text is part of the cache key of an unpacked image, so changing that unpacks every image again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IdMap {
    /// Ids 0 to 65535 are the host's ids from `uid` and `gid` upwards.
    Range { uid: u32, gid: u32 },
    /// Id 0 is the caller's own, and no other id is mapped.
    Single,
}

impl IdMap {
    /// Returns a range if this user can map one, and otherwise the single id.
    pub fn detect() -> IdMap {
        if geteuid().is_root() {
            return IdMap::Range { uid: ROOT_BASE, gid: ROOT_BASE };
        }
        let uid = geteuid().as_raw().to_string();
        let name = Command::new("id").arg("-un").output().map(|id| id.stdout).unwrap_or_default();
        let name = String::from_utf8_lossy(&name);
        let range = |path| subordinate_range(&fs::read_to_string(path).ok()?, &[name.trim(), &uid]);
        let has_helper = Command::new("newuidmap").output().is_ok();
        match (range("/etc/subuid"), range("/etc/subgid")) {
            (Some(uid), Some(gid)) if has_helper => IdMap::Range { uid, gid },
            _ => IdMap::Single,
        }
    }

    /// Writes this map for `pid`, which has just made a user namespace.
    ///
    /// `with_own_ids` also maps the caller's ids, just past the range, so that a build can reach the caller's files.
    /// A sandbox never gets them.
    pub fn apply(self, pid: u32, with_own_ids: bool) -> Result<()> {
        let own_uid = geteuid().as_raw();
        let own_gid = getegid().as_raw();
        let IdMap::Range { uid, gid } = self else {
            fs::write(format!("/proc/{pid}/setgroups"), "deny").context("denying setgroups")?;
            return write_maps(pid, &format!("0 {own_uid} 1"), &format!("0 {own_gid} 1"));
        };
        let mut uid_map = format!("0 {uid} {RANGE_SIZE}");
        let mut gid_map = format!("0 {gid} {RANGE_SIZE}");
        if with_own_ids {
            uid_map += &format!("\n{RANGE_SIZE} {own_uid} 1");
            gid_map += &format!("\n{RANGE_SIZE} {own_gid} 1");
        }
        if own_uid == 0 {
            return write_maps(pid, &uid_map, &gid_map);
        }
        run_map_helper("newuidmap", pid, &uid_map)?;
        run_map_helper("newgidmap", pid, &gid_map)
    }
}

/// Runs the setuid program through which a user other than root maps a range of ids.
fn run_map_helper(helper: &str, pid: u32, map: &str) -> Result<()> {
    let output = Command::new(helper).arg(pid.to_string()).args(map.split_whitespace()).output();
    let output = output.with_context(|| format!("running {helper}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// Writes the `uid_map` and `gid_map` files of `pid` directly.
pub fn write_maps(pid: u32, uid_map: &str, gid_map: &str) -> Result<()> {
    fs::write(format!("/proc/{pid}/uid_map"), uid_map).context("mapping uids")?;
    fs::write(format!("/proc/{pid}/gid_map"), gid_map).context("mapping gids")
}

/// Parses `/etc/subuid` or `/etc/subgid`, and returns the owner, first id and count of each entry.
pub fn subordinate_entries(text: &str) -> impl Iterator<Item = (&str, u32, u32)> {
    text.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        Some((fields.next()?, fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
    })
}

/// Returns the start of the first range that is granted to one of `owners` and is large enough for an image.
pub fn subordinate_range(text: &str, owners: &[&str]) -> Option<u32> {
    subordinate_entries(text)
        .find(|(owner, _, count)| owners.contains(owner) && *count >= RANGE_SIZE)
        .map(|(_, start, _)| start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_large_enough_range_of_the_user_is_taken() {
        let text = "# note\nother:100000:65536\nme:200000:10\n1000:300000:65536\r\nme:400000:65536\n";
        assert_eq!(subordinate_range(text, &["me", "1000"]), Some(300_000));
        assert_eq!(subordinate_range(text, &["nobody"]), None);
    }
}

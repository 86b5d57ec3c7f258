//! Which of the host's ids stand for a sandbox's.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{getegid, geteuid};

/// How many ids an image may use.
pub const RANGE: u32 = 65536;

/// Where root's containers get their ids: above the ranges that `useradd` and systemd hand out.
const ROOT_BASE: u32 = 1_900_000_000;

/// Where jailed microVMs and confined processes get theirs, one each.
pub const LEASED_BASE: u32 = ROOT_BASE + 2 * RANGE;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IdMap {
    /// Ids 0 to 65535 are those from `uid` and `gid` upwards.
    Range { uid: u32, gid: u32 },
    /// Id 0 is the caller's own, and there is no other.
    Single,
}

impl IdMap {
    /// The best that this user can have.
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

    /// Gives the map to `pid`, which has just made a user namespace.
    ///
    /// `with_own` adds the caller's ids just past the range, so that a build can reach the caller's
    /// files. A sandbox never gets it.
    pub fn apply(self, pid: u32, with_own: bool) -> Result<()> {
        let (own_uid, own_gid) = (geteuid().as_raw(), getegid().as_raw());
        let IdMap::Range { uid, gid } = self else {
            fs::write(format!("/proc/{pid}/setgroups"), "deny").context("denying setgroups")?;
            return write_maps(pid, &format!("0 {own_uid} 1"), &format!("0 {own_gid} 1"));
        };
        let map = |base, own| match with_own {
            true => format!("0 {base} {RANGE}\n{RANGE} {own} 1"),
            false => format!("0 {base} {RANGE}"),
        };
        if own_uid == 0 {
            return write_maps(pid, &map(uid, own_uid), &map(gid, own_gid));
        }
        for (helper, map) in [("newuidmap", map(uid, own_uid)), ("newgidmap", map(gid, own_gid))] {
            let output = Command::new(helper).arg(pid.to_string()).args(map.split_whitespace()).output();
            let output = output.with_context(|| format!("running {helper}"))?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        }
        Ok(())
    }
}

pub fn write_maps(pid: u32, uids: &str, gids: &str) -> Result<()> {
    fs::write(format!("/proc/{pid}/uid_map"), uids).context("mapping uids")?;
    fs::write(format!("/proc/{pid}/gid_map"), gids).context("mapping gids")
}

/// The entries of `/etc/subuid` or `/etc/subgid`: owner, first id and count.
pub fn subordinate_entries(text: &str) -> impl Iterator<Item = (&str, u32, u32)> {
    text.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        Some((fields.next()?, fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
    })
}

/// The start of the first range large enough for an image that is granted to one of `owners`.
pub fn subordinate_range(text: &str, owners: &[&str]) -> Option<u32> {
    subordinate_entries(text)
        .find(|(owner, _, count)| owners.contains(owner) && *count >= RANGE)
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

//! This module finds the control group that this process was started in.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::group::ControlGroup;

impl ControlGroup {
    /// Returns the caller's own group. The error names the controller that is missing.
    pub fn current() -> Result<ControlGroup> {
        let membership = fs::read_to_string("/proc/self/cgroup").context("this kernel has no cgroups")?;
        let mounts = fs::read_to_string("/proc/self/mountinfo")?;
        let find = |controller| locate(&membership, &mounts, controller);
        if let Some(memory) = find(Some("memory")) {
            let need =
                |name| find(Some(name)).with_context(|| format!("the {name} controller is not mounted"));
            let cpu = find(Some("cpu")).filter(|dir| dir.join("cpu.cfs_quota_us").exists());
            return Ok(ControlGroup::V1 { memory, pids: need("pids")?, cpuacct: need("cpuacct")?, cpu });
        }
        let dir = find(None).context("the memory controller is not mounted")?;
        let available = fs::read_to_string(dir.join("cgroup.controllers"))?;
        let has = |name| available.split_whitespace().any(|controller| controller == name);
        for name in ["memory", "pids"] {
            ensure!(has(name), "the {name} controller is not available in {}", dir.display());
        }
        Ok(ControlGroup::V2 { cpu: has("cpu"), dir })
    }
}

/// Returns the directory of the caller's group for a v1 `controller`, or with `None` for v2.
///
/// `membership` is the text of `/proc/self/cgroup`, and `mounts` is the text of `/proc/self/mountinfo`.
fn locate(membership: &str, mounts: &str, controller: Option<&str>) -> Option<PathBuf> {
    let has_controller = |list: &str| list.split(',').any(|name| name == controller.unwrap_or(""));
    let group = membership.lines().find_map(|line| {
        let (_hierarchy_id, rest) = line.split_once(':')?;
        let (controllers, path) = rest.split_once(':')?;
        has_controller(controllers).then_some(Path::new(path))
    })?;
    // A later mount hides an earlier one at the same place.
    mounts.lines().rev().find_map(|line| {
        let (mount, file_system) = line.split_once(" - ")?;
        let mut mount_fields = mount.split(' ');
        let root = mount_fields.nth(3)?;
        let mount_point = mount_fields.next()?;
        let mut file_system_fields = file_system.split(' ');
        let file_system_type = file_system_fields.next()?;
        let is_wanted = match controller {
            Some(_) => file_system_type == "cgroup" && has_controller(file_system_fields.nth(1)?),
            None => file_system_type == "cgroup2",
        };
        if !is_wanted {
            return None;
        }
        let below_root = group.strip_prefix(root).ok()?;
        Some(Path::new(mount_point).components().chain(below_root.components()).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMBERSHIP: &str = "4:memory:/docker/abc/job\n2:cpu,cpuacct:/\n0::/user.slice\n";
    const MOUNTS: &str = "\
30 25 0:26 /docker/abc /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory
31 25 0:27 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
32 25 0:28 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw,nsdelegate
";

    fn find(controller: Option<&str>) -> Option<String> {
        locate(MEMBERSHIP, MOUNTS, controller).map(|path| path.display().to_string())
    }

    #[test]
    fn a_mount_of_a_subtree_is_accounted_for() {
        assert_eq!(find(Some("memory")).unwrap(), "/sys/fs/cgroup/memory/job");
    }

    #[test]
    fn controllers_may_share_a_mount() {
        assert_eq!(find(Some("cpuacct")).unwrap(), "/sys/fs/cgroup/cpu,cpuacct");
    }

    #[test]
    fn the_unified_hierarchy_is_found_beside_v1() {
        assert_eq!(find(None).unwrap(), "/sys/fs/cgroup/unified/user.slice");
    }

    #[test]
    fn a_missing_controller_is_not_found() {
        assert_eq!(find(Some("pids")), None);
    }
}

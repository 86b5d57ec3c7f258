//! `flashpan doctor --production` checks whether this host and this configuration are fit to face strangers' code
//! for months.

use std::fs;
use std::net::ToSocketAddrs;
use std::os::unix::fs::MetadataExt;

use flashpan_host::HostError;
use flashpan_host::store::cache::Cache;
use flashpan_host::store::disk_reserve::free_bytes;
use flashpan_host::store::home::Home;
use flashpan_image::{BASE, shipped};
use rustix::process::Resource;
use serde::Serialize;

use crate::config::Config;

const MIN_OPEN_FILES: u64 = 65_536;
const MIN_FREE_GIB: u64 = 10;
const MAX_IMAGE_DAYS: u64 = 30;

/// A `ProductionCheck` is the result of one check. It has no problem if it passed.
#[derive(Debug, Serialize)]
pub struct ProductionCheck {
    pub name: &'static str,
    pub problem: Option<HostError>,
}

fn check(name: &'static str, has_failed: bool, cause: impl Into<String>, cure: &str) -> ProductionCheck {
    ProductionCheck { name, problem: has_failed.then(|| HostError::new(cause, cure)) }
}

/// Runs every check. `enforced` has the controls that held on the strongest tier that works.
pub fn check_all(home: &Home, cache: &Cache, config: &Config, enforced: &[&str]) -> Vec<ProductionCheck> {
    let mut checks = check_isolation(enforced);
    checks.extend(check_kernel(|path| fs::read_to_string(path).unwrap_or_default(), cpu_vulnerabilities()));
    checks.extend(check_storage(home, cache));
    checks.extend(check_settings(home, config));
    checks
}

fn check_isolation(enforced: &[&str]) -> Vec<ProductionCheck> {
    let lacks = |control| !enforced.contains(&control);
    vec![
        check(
            "tier",
            lacks("kvm"),
            "tier vm does not work, and a container shares the host's kernel",
            "see its cure above",
        ),
        check(
            "cgroup",
            lacks("cgroup"),
            "there is no cgroup, so limits are weak and a shortage of memory cannot be traced to a sandbox",
            "run Flashpan with `Delegate=yes`, as packaging/flashpan.service does",
        ),
        check(
            "firecracker",
            !lacks("kvm") && lacks("vmm_seccomp"),
            "this Firecracker is not the pinned release, so its own filter is not known to be on",
            "take it off PATH, unset FLASHPAN_FIRECRACKER and run `flashpan setup`",
        ),
    ]
}

/// A `CpuVulnerability` is a flaw of CPUs that the kernel knows of.
struct CpuVulnerability {
    name: String,
    /// What the kernel says about it on this host, such as "Vulnerable" or "Mitigation: ...".
    state: String,
}

fn cpu_vulnerabilities() -> Vec<CpuVulnerability> {
    let files = fs::read_dir("/sys/devices/system/cpu/vulnerabilities").into_iter().flatten().flatten();
    files
        .filter_map(|file| {
            let name = file.file_name().into_string().ok()?;
            Some(CpuVulnerability { name, state: fs::read_to_string(file.path()).ok()? })
        })
        .collect()
}

/// Checks what Firecracker itself advises for tenants who distrust each other.
fn check_kernel(
    read: impl Fn(&str) -> String,
    vulnerabilities: Vec<CpuVulnerability>,
) -> Vec<ProductionCheck> {
    let mut unmitigated: Vec<_> = vulnerabilities
        .into_iter()
        .filter(|vulnerability| vulnerability.state.starts_with("Vulnerable"))
        .map(|vulnerability| vulnerability.name)
        .collect();
    unmitigated.sort();
    vec![
        check(
            "cpu",
            !unmitigated.is_empty(),
            format!("the kernel reports no mitigation for {}", unmitigated.join(", ")),
            "update the kernel and the microcode",
        ),
        check(
            "smt",
            read("/sys/devices/system/cpu/smt/active").trim() == "1",
            "two sandboxes can share a core, and spy on each other through it",
            "boot with `nosmt`",
        ),
        check(
            "ksm",
            read("/sys/kernel/mm/ksm/run").trim() == "1",
            "the kernel merges equal pages, which can tell one sandbox what another holds",
            "write 0 to /sys/kernel/mm/ksm/run",
        ),
        check(
            "swap",
            read("/proc/swaps").lines().count() > 1,
            "swap is on, so memory can stay on a disk",
            "run `swapoff -a`, and take it out of /etc/fstab",
        ),
    ]
}

fn check_storage(home: &Home, cache: &Cache) -> Vec<ProductionCheck> {
    let free_gib = [home.dir(), cache.dir()].into_iter().filter_map(free_bytes).min().unwrap_or(0) >> 30;
    let files = rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let home_metadata = fs::metadata(home.dir()).ok();
    let days = base_image_age_days(cache).unwrap_or(0);
    vec![
        check(
            "files",
            files < MIN_OPEN_FILES,
            format!("only {files} files may be open"),
            "raise `LimitNOFILE` to 65536 or more",
        ),
        check(
            "disk",
            free_gib < MIN_FREE_GIB,
            format!("FLASHPAN_HOME or FLASHPAN_CACHE has only {free_gib} GiB free"),
            "leave 10 GiB for the log and the snapshots, and more for jobs and paused sandboxes",
        ),
        check(
            "home",
            home_metadata.is_some_and(|metadata| metadata.mode() & 0o077 != 0),
            format!("other users can enter {}", home.dir().display()),
            "run `chmod 700` on it",
        ),
        check(
            "image",
            days > MAX_IMAGE_DAYS,
            format!("the base image is {days} days old, and nothing updates it"),
            "run `flashpan image build base`, and likewise for the others",
        ),
    ]
}

fn base_image_age_days(cache: &Cache) -> Option<u64> {
    let path = cache.dir().join(shipped::SHIPPED).join(shipped::find(BASE)?.key());
    Some(fs::metadata(path).ok()?.modified().ok()?.elapsed().ok()?.as_secs() / 86_400)
}

fn check_settings(home: &Home, config: &Config) -> Vec<ProductionCheck> {
    let Config { server, ceilings, .. } = config;
    let fault = config.check(home).err();
    let is_public = server
        .address()
        .to_socket_addrs()
        .is_ok_and(|mut addresses| addresses.any(|address| !address.ip().is_loopback()));
    vec![
        check(
            "config",
            fault.is_some(),
            fault.map(|fault| format!("{fault:#}")).unwrap_or_default(),
            "correct it",
        ),
        check(
            "tls",
            is_public && server.tls_cert.is_none(),
            format!("keys and code would cross the network to {} in the clear", server.address()),
            "set `server.tls_cert` and `server.tls_key`, or listen on loopback behind a proxy that has TLS",
        ),
        check(
            "ceilings",
            ceilings.timeout.is_none() || ceilings.limits.memory_mib.is_none(),
            "one request may take an hour, or 16 GiB",
            "set `ceilings.timeout` and `ceilings.limits.memory_mib` in the file that --config names",
        ),
        check(
            "audit",
            config.audit.is_some_and(|audit| !audit.enabled),
            "no receipts are kept",
            "remove `audit.enabled = false`",
        ),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failing(checks: Vec<ProductionCheck>) -> Vec<&'static str> {
        checks.into_iter().filter_map(|check| check.problem.and(Some(check.name))).collect()
    }

    #[test]
    fn each_of_the_kernels_settings_is_judged() {
        let state = |text: &str| vec![CpuVulnerability { name: "mds".into(), state: text.into() }];
        assert_eq!(failing(check_kernel(|_| "0\n".into(), state("Mitigation: Clear CPU buffers"))), [""; 0]);
        let bad = |path: &str| if path == "/proc/swaps" { "Filename\n/swap\n" } else { "1\n" }.into();
        assert_eq!(
            failing(check_kernel(bad, state("Vulnerable: no microcode"))),
            ["cpu", "smt", "ksm", "swap"]
        );
    }

    #[test]
    fn only_the_pinned_firecracker_in_a_cgroup_is_full_isolation() {
        assert_eq!(failing(check_isolation(&["kvm", "vmm_seccomp", "cgroup"])), [""; 0]);
        assert_eq!(failing(check_isolation(&["kvm"])), ["cgroup", "firecracker"]);
        assert_eq!(failing(check_isolation(&["namespaces", "cgroup"])), ["tier"]);
    }
}

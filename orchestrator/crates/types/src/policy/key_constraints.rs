//! Derives an API key's constraints, in which the key's own ceilings hold as well as the server's.
//!
//! A key's ceilings can only take away. Nothing in them grants what the server's do not.

use std::collections::BTreeSet;

use flashpan_protocol::ShareAccess;

use super::compile::RequestedCompile;
use super::constraints::Constraints;
use super::egress_rule::EgressRule;
use super::error::InvalidRequest;
use super::limits::RequestedLimits;
use super::request::{Level, RequestedFilesystem, RequestedNetwork, RequestedPolicy, Syscalls};
use super::resolved::Policy;
use super::run_options::RunOptions;
use super::share::Share;

/// Combines two `RequestedLimits` field by field, with a function that is generic over the fields' types.
macro_rules! combine_limits {
    ($combine:ident, $one:expr, $other:expr) => {
        RequestedLimits {
            cpus: $combine($one.cpus, $other.cpus),
            cpu_time: $combine($one.cpu_time, $other.cpu_time),
            memory_mib: $combine($one.memory_mib, $other.memory_mib),
            disk_mib: $combine($one.disk_mib, $other.disk_mib),
            processes: $combine($one.processes, $other.processes),
            stack_mib: $combine($one.stack_mib, $other.stack_mib),
            output_bytes: $combine($one.output_bytes, $other.output_bytes),
        }
    };
}

impl Constraints {
    /// Returns the constraints for a key that has `key_ceilings`, on a server that has these constraints.
    pub fn for_key(&self, key_ceilings: &RunOptions) -> Result<Constraints, InvalidRequest> {
        let is_local = false;
        let key = Constraints::new(RunOptions::default(), key_ceilings.clone(), is_local)?;
        let mut merged = Constraints::new(RunOptions::default(), merge_ceilings(self, &key), is_local)?;
        merged.defaults = lower_defaults(&self.defaults, &merged)?;
        merged.policy_ceiling.server_roots = self.share_roots().cloned().collect();
        merged.internet_by_default = self.internet_by_default;
        merged.secrets.clone_from(&self.secrets);
        merged.scrub_patterns.clone_from(&self.scrub_patterns);
        merged.unshareable_paths.clone_from(&self.unshareable_paths);
        Ok(merged)
    }
}

/// Returns ceilings that allow only what both the server's and the key's allow.
fn merge_ceilings(server: &Constraints, key: &Constraints) -> RunOptions {
    let mut policy = server.ceilings.policy.clone();
    policy.level = key.ceilings.policy.level.or(policy.level);
    if policy.commands.allow.is_none() {
        policy.commands.allow.clone_from(&key.ceilings.policy.commands.allow);
    }
    add_restrictions(&mut policy, &key.policy_ceiling.resolved);
    merge_network(&mut policy.network, server, key);
    merge_filesystem(&mut policy.filesystem, server, key);
    RunOptions {
        timeout: lower_ceiling(server.ceilings.timeout, key.ceilings.timeout),
        limits: combine_limits!(lower_ceiling, server.ceilings.limits, key.ceilings.limits),
        compile: merge_compile(&server.ceilings, &key.ceilings),
        policy,
    }
}

fn merge_network(merged: &mut RequestedNetwork, server: &Constraints, key: &Constraints) {
    let server_network = &server.policy_ceiling.resolved.network;
    let key_network = &key.policy_ceiling.resolved.network;
    let key_written = &key.ceilings.policy;
    if key_written.network.allow.is_some() {
        merged.allow = Some(common_hosts(&server_network.allow, &key_network.allow));
    }
    // This level has traffic limits of its own, which count as if the key had named them.
    let is_light = key_written.level == Some(Level::Light);
    macro_rules! merge {
        ($field:ident) => {
            let key_ceiling = key_written.network.$field.or(is_light.then_some(key_network.$field));
            merged.$field = lower_ceiling(Some(server_network.$field), key_ceiling);
        };
    }
    merge!(max_connections);
    merge!(max_bytes);
    merge!(requests_per_minute);
}

fn merge_filesystem(merged: &mut RequestedFilesystem, server: &Constraints, key: &Constraints) {
    let server_roots = &server.policy_ceiling.resolved.shares;
    let key_roots = &key.policy_ceiling.resolved.shares;
    let key_written = &key.ceilings.policy.filesystem;
    let limits_reading = key_written.read_only.is_some();
    // A key that may read only some roots must not be able to read the others by asking to write them.
    let limits_writing = limits_reading || key_written.read_write.is_some();

    let writable = common_roots(
        server_roots,
        if limits_writing { key_roots } else { server_roots },
        ShareAccess::ReadWrite,
    );
    let mut readable = common_roots(
        server_roots,
        if limits_reading { key_roots } else { server_roots },
        ShareAccess::ReadOnly,
    );
    // Listing a root twice could exceed the limit on the length of a list.
    readable.retain(|root| !writable.contains(root));
    merged.read_write = Some(writable);
    merged.read_only = Some(readable);
    merged.blocked.get_or_insert_default().extend(key_written.blocked.iter().flatten().cloned());
}

fn merge_compile(server: &RunOptions, key: &RunOptions) -> RequestedCompile {
    let for_server = effective_compile_ceilings(server);
    let for_key = effective_compile_ceilings(key);
    let has_own_timeout = server.compile.timeout.is_some() || key.compile.timeout.is_some();
    RequestedCompile {
        timeout: if has_own_timeout { lower_ceiling(for_server.timeout, for_key.timeout) } else { None },
        memory_mib: lower_ceiling(for_server.memory_mib, for_key.memory_mib),
    }
}

/// Lowers the server's defaults to the `merged` ceilings, so that a request that names nothing is never refused.
fn lower_defaults(defaults: &RunOptions, merged: &Constraints) -> Result<RunOptions, InvalidRequest> {
    let ceilings = &merged.ceilings;
    Ok(RunOptions {
        timeout: lower_default(defaults.timeout, ceilings.timeout),
        limits: combine_limits!(lower_default, defaults.limits, ceilings.limits),
        compile: RequestedCompile {
            timeout: lower_default(defaults.compile.timeout, ceilings.compile.timeout.or(ceilings.timeout)),
            memory_mib: lower_default(
                defaults.compile.memory_mib,
                effective_compile_ceilings(ceilings).memory_mib,
            ),
        },
        policy: lower_default_policy(defaults.policy.clone(), merged)?,
    })
}

fn lower_default_policy(
    mut policy: RequestedPolicy,
    merged: &Constraints,
) -> Result<RequestedPolicy, InvalidRequest> {
    let ceiling = &merged.policy_ceiling;
    let default_hosts = Policy::new(policy.clone().with_level_expanded())?.network.allow;
    add_restrictions(&mut policy, &ceiling.resolved);

    let network = &mut policy.network;
    let permitted = &ceiling.resolved.network;
    if !default_hosts.iter().all(|rule| ceiling.could_allow(Some(rule))) {
        network.allow = Some(common_hosts(&default_hosts, &permitted.allow));
    }
    network.max_connections = lower_default(network.max_connections, Some(permitted.max_connections));
    network.max_bytes = lower_default(network.max_bytes, Some(permitted.max_bytes));
    network.requests_per_minute =
        lower_default(network.requests_per_minute, Some(permitted.requests_per_minute));

    let is_permitted = |text: &str, access| {
        Share::new(text, access).and_then(|mut share| ceiling.apply_to_share(&mut share)).is_ok()
    };
    if let Some(shares) = &mut policy.filesystem.read_only {
        shares.retain(|text| is_permitted(text, ShareAccess::ReadOnly));
    }
    if let Some(shares) = &mut policy.filesystem.read_write {
        shares.retain(|text| is_permitted(text, ShareAccess::ReadWrite));
    }
    Ok(policy)
}

/// Switches on in `policy` every restriction that `ceiling` imposes, and drops the commands that it does not list.
fn add_restrictions(policy: &mut RequestedPolicy, ceiling: &Policy) {
    if !ceiling.spawn {
        policy.spawn = Some(false);
    }
    if ceiling.syscalls == Syscalls::Strict {
        policy.syscalls = Some(Syscalls::Strict);
    }
    for (switch, is_imposed) in [
        (&mut policy.filesystem.read_only_root, ceiling.read_only_root),
        (&mut policy.trace, ceiling.trace),
        (&mut policy.scrub, ceiling.scrub),
        (&mut policy.validate, ceiling.validate),
    ] {
        if is_imposed {
            *switch = Some(true);
        }
    }
    if let (Some(names), Some(allowed)) = (&mut policy.commands.allow, &ceiling.commands) {
        names.retain(|name| allowed.contains(name));
    }
}

/// Returns the lower of two ceilings, where `None` is no ceiling.
fn lower_ceiling<T: PartialOrd>(one: Option<T>, other: Option<T>) -> Option<T> {
    match (one, other) {
        (Some(one), Some(other)) => Some(if other < one { other } else { one }),
        (one, other) => one.or(other),
    }
}

/// Lowers a default to its ceiling. A default that is absent stays absent.
fn lower_default<T: PartialOrd>(default: Option<T>, ceiling: Option<T>) -> Option<T> {
    lower_ceiling(Some(default?), ceiling)
}

/// Returns the ceilings that bind the compiler: its own, or else the program's.
fn effective_compile_ceilings(ceilings: &RunOptions) -> RequestedCompile {
    let RunOptions { timeout, limits, compile, .. } = ceilings;
    RequestedCompile {
        timeout: compile.timeout.or(lower_ceiling(*timeout, limits.cpu_time)),
        memory_mib: compile.memory_mib.or(limits.memory_mib),
    }
}

/// Returns the entries of a `network.allow` that allows only what both lists allow.
fn common_hosts(one: &[EgressRule], other: &[EgressRule]) -> Vec<String> {
    let common = one.iter().flat_map(|rule| other.iter().filter_map(|other| rule.intersection(other)));
    let distinct: BTreeSet<_> = common.map(|rule| rule.to_string()).collect();
    distinct.into_iter().collect()
}

/// Returns the roots below which both lists permit `access`. Where one root lies below another, that is the inner one.
fn common_roots(server_roots: &[Share], key_roots: &[Share], access: ShareAccess) -> Vec<String> {
    let mut common = BTreeSet::new();
    for server_root in server_roots.iter().filter(|root| root.permits(access)) {
        for key_root in key_roots.iter().filter(|root| root.permits(access)) {
            if key_root.host.starts_with(&server_root.host) {
                common.insert(key_root.host.to_string_lossy().into_owned());
            } else if server_root.host.starts_with(&key_root.host) {
                common.insert(server_root.host.to_string_lossy().into_owned());
            }
        }
    }
    common.into_iter().collect()
}

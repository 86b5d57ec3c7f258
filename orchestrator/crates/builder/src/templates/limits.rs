//! Derives the limits and network of a template's build from the operator's ceilings.

use flashpan_types::policy::{
    Constraints, EgressRule, InvalidRequest, Limits, MEMORY_RANGE_MIB, NetworkPolicy, RequestedLimits,
    RequestedNetwork, RequestedPolicy, RunOptions, Syscalls,
};
use serde_json::json;

/// This is the least memory that an image's label may give.
const MIN_MEMORY_MIB: u32 = 128;

/// `TemplateResources` holds the CPUs and memory that the caller asks for the template's sandboxes.
#[derive(Debug, Clone, Copy, Default)]
pub struct TemplateResources {
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
}

/// Returns `default`, or the ceiling if that is lower.
fn capped<T: PartialOrd>(default: T, ceiling: Option<T>) -> Option<T> {
    Some(ceiling.filter(|ceiling| *ceiling < default).unwrap_or(default))
}

/// `StepConstraints` holds the limits and the network of every `RUN` in one build.
#[derive(Debug)]
pub(super) struct StepConstraints {
    pub limits: Limits,
    pub network: NetworkPolicy,
}

impl StepConstraints {
    /// Returns whether both give a step the same limits and network.
    pub fn is_same_as(&self, other: &StepConstraints) -> bool {
        self.limits == other.limits && json!(self.network) == json!(other.network)
    }

    /// Returns the limits that the ceilings leave for a step, with all the hosts that any request could allow.
    pub fn new(
        constraints: &Constraints,
        resources: TemplateResources,
    ) -> Result<StepConstraints, InvalidRequest> {
        let RunOptions { timeout, limits: max_limits, policy: widest, .. } = constraints.ceilings();
        if let Some(field) = unenforceable_ceiling(widest) {
            let message = format!(
                "the ceiling `ceilings.policy.{field}` cannot be held in a build; ask the operator to run `flashpan image build`"
            );
            return Err(InvalidRequest::new(InvalidRequest::CEILING_EXCEEDED, message));
        }
        if resources.memory_mib.is_some_and(|mib| mib < MIN_MEMORY_MIB) {
            let message = format!("`memoryMB` must be from {MIN_MEMORY_MIB} to {}", MEMORY_RANGE_MIB.end());
            return Err(InvalidRequest::new("invalid_limit", message));
        }
        let limits = RequestedLimits {
            cpus: resources
                .cpus
                .map(f64::from)
                .or(capped(if flashpan_host::cpus() > 1 { 2.0 } else { 1.0 }, max_limits.cpus)),
            cpu_time: None,
            memory_mib: resources.memory_mib.or(capped(2048, max_limits.memory_mib)),
            disk_mib: capped(8192, max_limits.disk_mib),
            processes: capped(1024, max_limits.processes),
            stack_mib: capped(8, max_limits.stack_mib),
            output_bytes: capped(64 << 20, max_limits.output_bytes),
        };
        // With no list, only the operator's private server lets a request allow anything.
        let unlisted = || {
            constraints
                .could_allow(Some(&EgressRule::PUBLIC))
                .then(|| EgressRule::PUBLIC.to_string())
                .into_iter()
                .collect()
        };
        let allow = Some(widest.network.allow.clone().unwrap_or_else(unlisted));
        let network = RequestedNetwork { allow, ..widest.network.clone() };
        let policy = RequestedPolicy { network, ..RequestedPolicy::default() };
        let (limits, policy) = constraints.apply(RunOptions {
            timeout: capped(3600.0, *timeout),
            limits,
            policy,
            ..RunOptions::default()
        })?;
        // With secrets a step would be given the proxy's certificate authority, and the image would keep it.
        Ok(StepConstraints { limits, network: NetworkPolicy { secrets: Vec::new(), ..policy.network } })
    }
}

/// Returns the name of a restriction that the operator imposes on every program, and that a build step would get
/// round.
fn unenforceable_ceiling(policy: &RequestedPolicy) -> Option<&'static str> {
    let files = &policy.filesystem;
    let restrictions = [
        ("spawn", policy.spawn == Some(false)),
        ("syscalls", policy.syscalls == Some(Syscalls::Strict)),
        ("commands.allow", policy.commands.allow.is_some()),
        ("filesystem.blocked", files.blocked.as_ref().is_some_and(|paths| !paths.is_empty())),
        ("filesystem.read_only_root", files.read_only_root == Some(true)),
        ("trace", policy.trace == Some(true)),
        ("scrub", policy.scrub == Some(true)),
        ("validate", policy.validate == Some(true)),
    ];
    restrictions.into_iter().find_map(|(field, is_imposed)| is_imposed.then_some(field))
}

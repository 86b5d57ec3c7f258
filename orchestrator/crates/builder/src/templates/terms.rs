//! What the operator's ceilings leave for a build.

use flashpan_types::policy::{
    Constraints, InvalidRequest, Limits, MEMORY_RANGE, Network, RequestedLimits, RequestedNetwork,
    RequestedPolicy, Rule, RunOptions, Syscalls,
};

/// The least that an image's label may give.
const MIN_MEMORY_MIB: u32 = 128;

/// What the template's sandboxes are to have, as the caller named it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Size {
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
}

fn lowered<T: PartialOrd>(usual: T, ceiling: Option<T>) -> Option<T> {
    Some(ceiling.filter(|most| *most < usual).unwrap_or(usual))
}

/// The limits of each step, and all the hosts that any request could allow.
pub fn for_build(terms: &Constraints, size: Size) -> Result<(Limits, Network), InvalidRequest> {
    let RunOptions { timeout, limits: most, policy: widest, .. } = terms.ceilings();
    if let Some(field) = restriction(widest) {
        let message = format!(
            "the ceiling `ceilings.policy.{field}` cannot be held in a build; ask the operator to run `flashpan image build`"
        );
        return Err(InvalidRequest::new(InvalidRequest::CEILING, message));
    }
    if size.memory_mib.is_some_and(|mib| mib < MIN_MEMORY_MIB) {
        let message = format!("`memoryMB` must be from {MIN_MEMORY_MIB} to {}", MEMORY_RANGE.end());
        return Err(InvalidRequest::new("invalid_limit", message));
    }
    let limits = RequestedLimits {
        cpus: size
            .cpus
            .map(f64::from)
            .or(lowered(if flashpan_host::cpus() > 1 { 2.0 } else { 1.0 }, most.cpus)),
        cpu_time: None,
        memory_mib: size.memory_mib.or(lowered(2048, most.memory_mib)),
        disk_mib: lowered(8192, most.disk_mib),
        processes: lowered(1024, most.processes),
        stack_mib: lowered(8, most.stack_mib),
        output_bytes: lowered(64 << 20, most.output_bytes),
    };
    // With no list, only the operator's private server lets a request allow anything.
    let unlisted =
        || terms.could_allow(Some(&Rule::PUBLIC)).then(|| Rule::PUBLIC.to_string()).into_iter().collect();
    let allow = Some(widest.network.allow.clone().unwrap_or_else(unlisted));
    let network = RequestedNetwork { allow, ..widest.network.clone() };
    let policy = RequestedPolicy { network, ..RequestedPolicy::default() };
    let (limits, policy) = terms.apply(RunOptions {
        timeout: lowered(3600.0, *timeout),
        limits,
        policy,
        ..RunOptions::default()
    })?;
    // With secrets a step would be given the proxy's authority, and the image would keep it.
    Ok((limits, Network { secrets: Vec::new(), ..policy.network }))
}

/// One that the operator imposes on every program, and that a step would get round.
fn restriction(policy: &RequestedPolicy) -> Option<&'static str> {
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

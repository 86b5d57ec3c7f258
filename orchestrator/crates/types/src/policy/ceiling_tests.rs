//! Checks that, for any defaults, ceilings, key and request, what is granted is within the server's and the key's
//! ceilings.

use flashpan_protocol::ShareAccess;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const HOSTS: &[&str] =
    &["'*'", "'*:443'", "'a.test'", "'*.a.test:80-443'", "'b.a.test:443'", "'10.0.0.0/8'", "'10.0.0.1'"];
const ROOTS: &[&str] = &["'/srv'", "'/srv/a'", "'/srv/a/b'", "'/srv/ab'", "'/opt'"];
const NUMBERS: &[&str] = &[
    "timeout",
    "limits.cpus",
    "limits.cpu_time",
    "limits.memory_mib",
    "limits.disk_mib",
    "limits.processes",
    "limits.stack_mib",
    "limits.output_bytes",
    "compile.timeout",
    "compile.memory_mib",
    "policy.network.max_bytes",
    "policy.network.max_connections",
    "policy.network.requests_per_minute",
];
const SWITCHES: &[&str] = &["spawn", "trace", "scrub", "validate", "filesystem.read_only_root"];

/// Generates options in which a few fields are set.
fn any_options() -> impl Strategy<Value = RunOptions> {
    let list = |field: &'static str, entries: &'static [&'static str]| {
        prop::sample::subsequence(entries, 0..=2)
            .prop_map(move |chosen| (format!("policy.{field}"), format!("[{}]", chosen.join(","))))
    };
    let word = |field: &'static str, words: &'static [&'static str]| {
        prop::sample::select(words).prop_map(move |word| (format!("policy.{field}"), format!("'{word}'")))
    };
    let field = prop_oneof![
        5 => (prop::sample::select(NUMBERS), 16..20u32).prop_map(|(field, value)| (field.into(), value.to_string())),
        2 => (prop::sample::select(SWITCHES), any::<bool>()).prop_map(|(field, value)| (format!("policy.{field}"), value.to_string())),
        4 => list("network.allow", HOSTS),
        2 => list("filesystem.read_only", ROOTS),
        2 => list("filesystem.read_write", ROOTS),
        1 => list("filesystem.blocked", &["'/etc/a'", "'/etc/b'"]),
        1 => list("commands.allow", &["'ls'", "'cat'", "'curl'"]),
        1 => word("level", &["strict", "standard", "light", "minimal"]),
        1 => word("syscalls", &["strict", "default"]),
    ];
    prop::collection::vec(field, 0..6).prop_map(|fields| {
        let distinct: std::collections::BTreeMap<_, _> = fields.into_iter().collect();
        let lines: String = distinct.iter().map(|(field, value)| format!("{field} = {value}\n")).collect();
        toml::from_str(&lines).unwrap()
    })
}

/// Asserts that a grant is within every field that `ceilings` name. It shares no logic with the code that grants.
fn assert_within_ceilings(
    ceilings: &RunOptions,
    constraints: &Constraints,
    limits: &Limits,
    policy: &Policy,
) {
    let assert_at_most =
        |value: f64, max: Option<f64>| assert!(max.is_none_or(|max| value <= max), "{value} > {max:?}");
    let max = &ceilings.limits;
    let named = ceilings.policy.clone().with_level_expanded();
    assert_at_most(limits.timeout.as_secs_f64(), ceilings.timeout);
    assert_at_most(limits.cpu_time.as_secs_f64(), max.cpu_time);
    assert_at_most(limits.cpus, max.cpus);
    assert_at_most(limits.output_bytes as f64, max.output_bytes.map(|bytes| bytes as f64));
    assert_at_most(policy.network.max_bytes as f64, named.network.max_bytes.map(|bytes| bytes as f64));
    let compile = constraints.compile_limits(&RequestedCompile::default(), limits).unwrap();
    assert_at_most(compile.timeout.as_secs_f64(), ceilings.compile.timeout.or(ceilings.timeout));
    for (value, max) in [
        (limits.memory_mib.unwrap_or(DEFAULT_MEMORY_MIB), max.memory_mib),
        (
            compile.memory_mib.unwrap_or(compile::MIN_DEFAULT_MEMORY_MIB),
            ceilings.compile.memory_mib.or(max.memory_mib),
        ),
        (limits.disk_mib, max.disk_mib),
        (limits.processes, max.processes),
        (limits.stack_mib, max.stack_mib),
        (policy.network.max_connections, named.network.max_connections),
        (policy.network.requests_per_minute, named.network.requests_per_minute),
    ] {
        assert_at_most(value.into(), max.map(f64::from));
    }

    let ceiling_policy = Policy::new(named.clone()).unwrap();
    let restrictions = |of: &Policy| {
        [!of.spawn, of.syscalls == Syscalls::Strict, of.read_only_root, of.trace, of.scrub, of.validate]
    };
    assert!(
        restrictions(policy)
            .into_iter()
            .zip(restrictions(&ceiling_policy))
            .all(|(is_kept, is_imposed)| is_kept || !is_imposed)
    );
    assert!(ceiling_policy.blocked.iter().all(|path| policy.blocks(path)));
    if let Some(listed) = &ceiling_policy.commands {
        assert!(policy.commands.as_ref().is_some_and(|names| names.iter().all(|name| listed.contains(name))));
    }
    for rule in policy
        .network
        .allow
        .iter()
        .chain(&policy.network.operator_allow)
        .filter(|_| named.network.allow.is_some())
    {
        assert!(ceiling_policy.network.allow.iter().any(|listed| listed.covers(rule)), "{rule}");
    }
    for share in &policy.shares {
        let is_writable = share.access == ShareAccess::ReadWrite;
        let is_named =
            named.filesystem.read_only.is_some() || (is_writable && named.filesystem.read_write.is_some());
        let holds = |root: &Share| {
            share.host.starts_with(&root.host) && (!is_writable || root.access == ShareAccess::ReadWrite)
        };
        assert!(!is_named || ceiling_policy.shares.iter().any(holds), "{share:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_granted_above_a_ceiling(defaults in any_options(), mut server in any_options(), key in any_options(), requested in any_options()) {
        let Ok(constraints) = Constraints::new(defaults, server.clone(), false).or_else(|_| Constraints::new(RunOptions::default(), server.clone(), false)) else {
            return Ok(());
        };
        let Ok(for_key) = Constraints::new(RunOptions::default(), key.clone(), false).map(|_| constraints.for_key(&key).unwrap()) else {
            return Ok(());
        };
        // A server that names no hosts or roots allows none.
        server.policy = server.policy.with_level_expanded();
        server.policy.network.allow.get_or_insert_default();
        server.policy.filesystem.read_only.get_or_insert_default();
        let granted_by_default = for_key.apply(RunOptions::default()).unwrap();
        for (limits, policy) in for_key.apply(requested.clone()).into_iter().chain([granted_by_default]) {
            assert_within_ceilings(&server, &for_key, &limits, &policy);
            assert_within_ceilings(&key, &for_key, &limits, &policy);
        }
        if let Ok((limits, policy)) = constraints.apply(requested.clone()) {
            assert_within_ceilings(&server, &constraints, &limits, &policy);
        }
        // A key with no ceilings loses nothing.
        let granted = |constraints: &Constraints| constraints.apply(requested.clone()).map(|(limits, policy)| (limits, serde_json::json!(policy))).ok();
        prop_assert_eq!(granted(&constraints.for_key(&RunOptions::default()).unwrap()), granted(&constraints));
    }
}

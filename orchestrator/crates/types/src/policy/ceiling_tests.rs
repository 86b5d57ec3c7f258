//! Whatever the defaults, the ceilings, a key's ceilings and the request, what is granted is within both ceilings.

use flashpan_protocol::Access;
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

/// A few fields, as TOML.
fn wishes() -> impl Strategy<Value = RunOptions> {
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

/// Written apart from the code that grants. Only what `ceilings` name is looked at.
fn check(ceilings: &RunOptions, terms: &Constraints, limits: &Limits, policy: &Policy) {
    let within =
        |value: f64, most: Option<f64>| assert!(most.is_none_or(|most| value <= most), "{value} > {most:?}");
    let (most, named) = (&ceilings.limits, ceilings.policy.clone().expanded());
    within(limits.timeout.as_secs_f64(), ceilings.timeout);
    within(limits.cpu_time.as_secs_f64(), most.cpu_time);
    within(limits.cpus, most.cpus);
    within(limits.output_bytes as f64, most.output_bytes.map(|bytes| bytes as f64));
    within(policy.network.max_bytes as f64, named.network.max_bytes.map(|bytes| bytes as f64));
    let compile = terms.compile_limits(&RequestedCompile::default(), limits).unwrap();
    within(compile.timeout.as_secs_f64(), ceilings.compile.timeout.or(ceilings.timeout));
    for (value, most) in [
        (limits.memory_mib.unwrap_or(DEFAULT_MEMORY_MIB), most.memory_mib),
        (compile.memory_mib.unwrap_or(compile::MEMORY_MIB), ceilings.compile.memory_mib.or(most.memory_mib)),
        (limits.disk_mib, most.disk_mib),
        (limits.processes, most.processes),
        (limits.stack_mib, most.stack_mib),
        (policy.network.max_connections, named.network.max_connections),
        (policy.network.requests_per_minute, named.network.requests_per_minute),
    ] {
        within(value.into(), most.map(f64::from));
    }

    let widest = Policy::new(named.clone()).unwrap();
    let restrictions = |of: &Policy| {
        [!of.spawn, of.syscalls == Syscalls::Strict, of.read_only_root, of.trace, of.scrub, of.validate]
    };
    assert!(
        restrictions(policy)
            .into_iter()
            .zip(restrictions(&widest))
            .all(|(is_kept, is_imposed)| is_kept || !is_imposed)
    );
    assert!(widest.blocked.iter().all(|path| policy.blocks(path)));
    if let Some(listed) = &widest.commands {
        assert!(policy.commands.as_ref().is_some_and(|names| names.iter().all(|name| listed.contains(name))));
    }
    for rule in
        policy.network.allow.iter().chain(&policy.network.opened).filter(|_| named.network.allow.is_some())
    {
        assert!(widest.network.allow.iter().any(|listed| listed.covers(rule)), "{rule}");
    }
    for share in &policy.shares {
        let is_writable = share.access == Access::ReadWrite;
        let is_named =
            named.filesystem.read_only.is_some() || (is_writable && named.filesystem.read_write.is_some());
        let holds = |root: &Share| {
            share.host.starts_with(&root.host) && (!is_writable || root.access == Access::ReadWrite)
        };
        assert!(!is_named || widest.shares.iter().any(holds), "{share:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_granted_above_a_ceiling(defaults in wishes(), mut server in wishes(), key in wishes(), asked in wishes()) {
        let Ok(terms) = Constraints::new(defaults, server.clone(), false).or_else(|_| Constraints::new(RunOptions::default(), server.clone(), false)) else {
            return Ok(());
        };
        let Ok(narrowed) = Constraints::new(RunOptions::default(), key.clone(), false).map(|_| terms.narrowed(&key).unwrap()) else {
            return Ok(());
        };
        // A server that names no hosts or roots allows none.
        server.policy = server.policy.expanded();
        server.policy.network.allow.get_or_insert_default();
        server.policy.filesystem.read_only.get_or_insert_default();
        let silent = narrowed.apply(RunOptions::default()).unwrap();
        for (limits, policy) in narrowed.apply(asked.clone()).into_iter().chain([silent]) {
            [&server, &key].into_iter().for_each(|ceilings| check(ceilings, &narrowed, &limits, &policy));
        }
        terms.apply(asked.clone()).iter().for_each(|(limits, policy)| check(&server, &terms, limits, policy));
        // A key with no ceilings loses nothing.
        let same = |terms: &Constraints| terms.apply(asked.clone()).map(|(limits, policy)| (limits, serde_json::json!(policy))).ok();
        prop_assert_eq!(same(&terms.narrowed(&RunOptions::default()).unwrap()), same(&terms));
    }
}

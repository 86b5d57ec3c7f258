//! One key's terms: the server's, under that key's own ceilings as well. A key can only lose by them.

use flashpan_protocol::Access;

use super::{
    Constraints, InvalidRequest, Level, Policy, RequestedCompile, RequestedLimits, RequestedPolicy, Rule,
    RunOptions, Share, Syscalls,
};

fn lower<T: PartialOrd>(one: Option<T>, other: Option<T>) -> Option<T> {
    match (one, other) {
        (Some(one), Some(other)) => Some(if other < one { other } else { one }),
        (one, other) => one.or(other),
    }
}

/// For a default, which stays absent if it was.
fn held<T: PartialOrd>(value: Option<T>, most: Option<T>) -> Option<T> {
    lower(Some(value?), most)
}

fn combine(one: &RequestedLimits, other: &RequestedLimits, is_default: bool) -> RequestedLimits {
    macro_rules! each {
        ($($field:ident),*) => {
            RequestedLimits { $($field: if is_default { held } else { lower }(one.$field, other.$field)),* }
        };
    }
    each!(cpus, cpu_time, memory_mib, disk_mib, processes, stack_mib, output_bytes)
}

/// What holds the compiler, whichever ceiling that is.
fn for_compiler(ceilings: &RunOptions) -> RequestedCompile {
    let RunOptions { timeout, limits, compile, .. } = ceilings;
    RequestedCompile {
        timeout: compile.timeout.or(lower(*timeout, limits.cpu_time)),
        memory_mib: compile.memory_mib.or(limits.memory_mib),
    }
}

fn distinct(entries: impl Iterator<Item = String>) -> Vec<String> {
    entries.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

fn shared_hosts(one: &[Rule], other: &[Rule]) -> Vec<String> {
    let shared = one.iter().flat_map(|rule| other.iter().filter_map(|other| rule.shared_with(other)));
    distinct(shared.map(|rule| rule.to_string()))
}

/// The roots of the `server` that allow the `access`, cut down to the `key`'s if it names any.
fn shared_roots(server: &Policy, key: Option<&Policy>, access: Access) -> Vec<String> {
    let own: Vec<_> = key.unwrap_or(server).shares.iter().collect();
    let allows = |root: &&Share| root.access == Access::ReadWrite || access == Access::ReadOnly;
    let pairs = server.shares.iter().filter(allows).flat_map(|outer| {
        own.iter().copied().filter(allows).filter_map(|inner| {
            let pair = [(&outer.host, &inner.host), (&inner.host, &outer.host)];
            pair.into_iter().find(|(above, below)| below.starts_with(above)).map(|(_, below)| below)
        })
    });
    distinct(pairs.map(|root| root.to_string_lossy().into_owned()))
}

/// With every restriction that `imposing` has.
fn restrict(policy: &mut RequestedPolicy, imposing: &Policy) {
    policy.spawn = (!imposing.spawn).then_some(false).or(policy.spawn);
    policy.syscalls = Some(imposing.syscalls).filter(|own| *own == Syscalls::Strict).or(policy.syscalls);
    for (field, is_imposed) in [
        (&mut policy.filesystem.read_only_root, imposing.read_only_root),
        (&mut policy.trace, imposing.trace),
        (&mut policy.scrub, imposing.scrub),
        (&mut policy.validate, imposing.validate),
    ] {
        *field = is_imposed.then_some(true).or(*field);
    }
    if let (Some(names), Some(listed)) = (&mut policy.commands.allow, &imposing.commands) {
        names.retain(|name| listed.contains(name));
    }
}

impl Constraints {
    pub fn narrowed(&self, ceilings: &RunOptions) -> Result<Constraints, InvalidRequest> {
        let key = Constraints::new(RunOptions::default(), ceilings.clone(), false)?;
        let mut terms = Constraints::new(RunOptions::default(), self.ceilings_with(&key), false)?;
        terms.defaults = terms.fitted(&self.defaults)?;
        terms.is_online = self.is_online;
        terms.outer_roots = self.roots().cloned().collect();
        terms.secrets.clone_from(&self.secrets);
        terms.patterns.clone_from(&self.patterns);
        terms.guarded.clone_from(&self.guarded);
        Ok(terms)
    }

    fn ceilings_with(&self, key: &Constraints) -> RunOptions {
        let (ours, theirs) = (&self.ceilings, &key.ceilings);
        let (named, mut policy) = (&theirs.policy, ours.policy.clone());
        policy.level = named.level.or(policy.level);
        policy.commands.allow = policy.commands.allow.or_else(|| named.commands.allow.clone());
        restrict(&mut policy, &key.widest);

        let (network, [outer, inner]) = (&mut policy.network, [self, key].map(|terms| &terms.widest.network));
        if named.network.allow.is_some() {
            network.allow = Some(shared_hosts(&outer.allow, &inner.allow));
        }
        let is_light = named.level == Some(Level::Light);
        macro_rules! caps {
            ($($field:ident),*) => {
                $(network.$field = lower(Some(outer.$field), named.network.$field.or(is_light.then_some(inner.$field)));)*
            };
        }
        caps!(max_connections, max_bytes, requests_per_minute);

        let (files, roots) = (&mut policy.filesystem, &named.filesystem);
        // A key that is kept to some roots for reading may not read the others by writing.
        let is_kept = roots.read_only.is_some() || roots.read_write.is_some();
        files.read_write =
            Some(shared_roots(&self.widest, is_kept.then_some(&key.widest), Access::ReadWrite));
        let reading = roots.read_only.as_ref().map(|_| &key.widest);
        let mut readable = shared_roots(&self.widest, reading, Access::ReadOnly);
        // Listing one twice could exceed the limit on a list.
        readable.retain(|root| !files.read_write.iter().flatten().any(|writable| writable == root));
        files.read_only = Some(readable);
        files.blocked.get_or_insert_default().extend(roots.blocked.iter().flatten().cloned());

        let (one, other) = (for_compiler(ours), for_compiler(theirs));
        RunOptions {
            timeout: lower(ours.timeout, theirs.timeout),
            limits: combine(&ours.limits, &theirs.limits, false),
            compile: RequestedCompile {
                timeout: ours
                    .compile
                    .timeout
                    .or(theirs.compile.timeout)
                    .and(lower(one.timeout, other.timeout)),
                memory_mib: lower(one.memory_mib, other.memory_mib),
            },
            policy,
        }
    }

    /// The server's defaults give way to these ceilings, so that a silent request is never refused.
    fn fitted(&self, defaults: &RunOptions) -> Result<RunOptions, InvalidRequest> {
        let (most, mut policy) = (&self.ceilings, defaults.policy.clone());
        let expanded = Policy::new(policy.clone().expanded())?;
        restrict(&mut policy, &self.widest);
        let (network, widest) = (&mut policy.network, &self.widest.network);
        if !expanded.network.allow.iter().all(|rule| self.could_allow(Some(rule))) {
            network.allow = Some(shared_hosts(&expanded.network.allow, &widest.allow));
        }
        network.max_connections = held(network.max_connections, Some(widest.max_connections));
        network.max_bytes = held(network.max_bytes, Some(widest.max_bytes));
        network.requests_per_minute = held(network.requests_per_minute, Some(widest.requests_per_minute));
        let files = &mut policy.filesystem;
        for (shares, access) in
            [(&mut files.read_only, Access::ReadOnly), (&mut files.read_write, Access::ReadWrite)]
        {
            let fits = |text: &String| {
                Share::new(text, access).and_then(|mut share| self.hold_share(&mut share)).is_ok()
            };
            shares.iter_mut().for_each(|shares| shares.retain(fits));
        }
        Ok(RunOptions {
            timeout: held(defaults.timeout, most.timeout),
            limits: combine(&defaults.limits, &most.limits, true),
            compile: RequestedCompile {
                timeout: held(defaults.compile.timeout, most.compile.timeout.or(most.timeout)),
                memory_mib: held(defaults.compile.memory_mib, for_compiler(most).memory_mib),
            },
            policy,
        })
    }
}

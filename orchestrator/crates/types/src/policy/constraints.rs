//! The operator's defaults and ceilings, and what they make of a request.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use flashpan_protocol::Access;
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

use super::limits::DEFAULT_MEMORY_MIB;
use super::{
    InvalidRequest, Level, Limits, Policy, RequestedCompile, RequestedLimits, RequestedPolicy, Rule, Secret,
    Share, Syscalls, quote,
};

/// The parts of a request that have defaults and ceilings, which are written the same way.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RunOptions {
    pub timeout: Option<f64>,
    pub limits: RequestedLimits,
    pub compile: RequestedCompile,
    pub policy: RequestedPolicy,
}

#[derive(Debug, Default)]
pub struct Constraints {
    pub(super) defaults: RunOptions,
    pub(super) ceilings: RunOptions,
    /// The ceilings' policy, read. Its shares are the roots.
    pub(super) widest: Policy,
    /// The server's roots, if these are one key's terms.
    pub(super) outer_roots: Vec<PathBuf>,
    /// The caller is the operator, so what the ceilings leave unsaid is the caller's to choose.
    is_local: bool,
    /// Long-lived sandboxes reach public hosts unless they say otherwise.
    pub is_online: bool,
    pub secrets: Vec<Secret>,
    pub patterns: Vec<Regex>,
    /// No share may hold these or lie in them.
    pub guarded: Vec<PathBuf>,
}

fn exceeds(what: impl Display, ceiling: &str, cure: impl Display) -> InvalidRequest {
    InvalidRequest::new(
        InvalidRequest::CEILING,
        format!("{what} exceeds the ceiling `ceilings.{ceiling}`; {cure}"),
    )
}

/// A value that someone named is refused, and a built-in one is lowered.
pub(super) fn cap<T: PartialOrd + Display + Copy>(
    field: &str,
    named: Option<T>,
    built_in: T,
    ceiling: Option<T>,
) -> Result<Option<T>, InvalidRequest> {
    match (named, ceiling) {
        (Some(value), Some(most)) if value > most => {
            Err(exceeds(format!("`{field}` of {value}"), field, format!("ask for at most {most}")))
        }
        (None, Some(most)) if built_in > most => Ok(Some(most)),
        _ => Ok(named),
    }
}

fn hold_cap<T: PartialOrd + Display + Copy>(
    field: &str,
    named: Option<T>,
    value: &mut T,
    ceiling: Option<T>,
) -> Result<(), InvalidRequest> {
    *value = cap(&format!("policy.network.{field}"), named, *value, ceiling)?.unwrap_or(*value);
    Ok(())
}

fn listing<T: Display>(entries: impl IntoIterator<Item = T>) -> String {
    let entries: Vec<_> = entries.into_iter().take(20).map(|entry| entry.to_string()).collect();
    if entries.is_empty() { "it is empty".into() } else { format!("it has {}", entries.join(", ")) }
}

impl Constraints {
    pub fn new(
        defaults: RunOptions,
        mut ceilings: RunOptions,
        is_local: bool,
    ) -> Result<Constraints, InvalidRequest> {
        ceilings.policy = ceilings.policy.expanded();
        let within = |table: &str, error: InvalidRequest| {
            InvalidRequest::new(error.code, format!("in `{table}`: {error}"))
        };
        if [&defaults, &ceilings].iter().any(|wishes| wishes.policy.network.secrets.is_some()) {
            return Err(InvalidRequest::policy("an operator's secrets go in `[[secrets]]`"));
        }
        Limits::new(ceilings.timeout, &ceilings.limits)
            .and(ceilings.compile.check())
            .map_err(|error| within("ceilings", error))?;
        let widest = Policy::new(ceilings.policy.clone()).map_err(|error| within("ceilings", error))?;
        let terms = Constraints { defaults, ceilings, widest, is_local, ..Constraints::default() };
        let plain = terms.apply(RunOptions::default());
        let compiled =
            plain.and_then(|(limits, _)| terms.compile_limits(&RequestedCompile::default(), &limits));
        compiled.map_err(|error| within("defaults", error))?;
        Ok(terms)
    }

    /// With their level expanded.
    pub fn ceilings(&self) -> &RunOptions {
        &self.ceilings
    }

    /// The directories that shares may come from.
    pub fn roots(&self) -> impl Iterator<Item = &PathBuf> {
        self.widest.shares.iter().map(|root| &root.host)
    }

    /// Whether a request could allow these hosts, or with `None` any at all.
    pub fn could_allow(&self, hosts: Option<&Rule>) -> bool {
        self.is_open()
            || self.widest.network.allow.iter().any(|listed| hosts.is_none_or(|hosts| listed.covers(hosts)))
    }

    fn is_open(&self) -> bool {
        self.is_local && self.ceilings.policy.network.allow.is_none()
    }

    pub fn apply(&self, asked: RunOptions) -> Result<(Limits, Policy), InvalidRequest> {
        Ok((self.limits(asked.timeout, &asked.limits)?, self.policy(asked.policy)?))
    }

    /// Fills in a time and a memory limit that are customary, and so give way to the ceilings.
    pub fn suggest(&self, mut asked: RunOptions, timeout: f64, memory_mib: u32) -> RunOptions {
        asked.timeout.get_or_insert(timeout.min(self.ceilings.timeout.unwrap_or(timeout)));
        asked
            .limits
            .memory_mib
            .get_or_insert(memory_mib.min(self.ceilings.limits.memory_mib.unwrap_or(memory_mib)));
        asked
    }

    pub fn compile_limits(
        &self,
        asked: &RequestedCompile,
        program: &Limits,
    ) -> Result<Limits, InvalidRequest> {
        asked.limits(program, &self.defaults, &self.ceilings)
    }

    fn limits(&self, timeout: Option<f64>, asked: &RequestedLimits) -> Result<Limits, InvalidRequest> {
        // A value that no server takes is a mistake, and not a matter for this one's ceilings.
        Limits::new(timeout, asked)?;
        let (default, most, built_in) = (&self.defaults.limits, &self.ceilings.limits, Limits::default());
        let timeout = cap(
            "timeout",
            timeout.or(self.defaults.timeout),
            built_in.timeout.as_secs_f64(),
            self.ceilings.timeout,
        )?;
        let mut limits = Limits::new(
            timeout,
            &RequestedLimits {
                cpus: cap("limits.cpus", asked.cpus.or(default.cpus), built_in.cpus, most.cpus)?,
                cpu_time: cap("limits.cpu_time", asked.cpu_time.or(default.cpu_time), 0.0, most.cpu_time)?,
                memory_mib: cap(
                    "limits.memory_mib",
                    asked.memory_mib.or(default.memory_mib),
                    DEFAULT_MEMORY_MIB,
                    most.memory_mib,
                )?,
                disk_mib: cap(
                    "limits.disk_mib",
                    asked.disk_mib.or(default.disk_mib),
                    built_in.disk_mib,
                    most.disk_mib,
                )?,
                processes: cap(
                    "limits.processes",
                    asked.processes.or(default.processes),
                    built_in.processes,
                    most.processes,
                )?,
                stack_mib: cap(
                    "limits.stack_mib",
                    asked.stack_mib.or(default.stack_mib),
                    built_in.stack_mib,
                    most.stack_mib,
                )?,
                output_bytes: cap(
                    "limits.output_bytes",
                    asked.output_bytes.or(default.output_bytes),
                    built_in.output_bytes,
                    most.output_bytes,
                )?,
            },
        )?;
        limits.memory_ceiling = most.memory_mib;
        // Its default follows from the others.
        limits.cpu_time = limits.cpu_time.min(most.cpu_time.map_or(Duration::MAX, Duration::from_secs_f64));
        Ok(limits)
    }

    fn policy(&self, asked: RequestedPolicy) -> Result<Policy, InvalidRequest> {
        // A level that the caller names takes the place of the operator's.
        let mut defaults = self.defaults.policy.clone();
        if asked.level == Some(Level::Light) {
            // Its caps are not in its preset, so that a ceiling lowers them and does not refuse them.
            defaults.network = Default::default();
        }
        let defaults = if asked.level.is_some() { defaults } else { defaults.expanded() };
        // A restriction that the ceilings impose is the default too. What they merely permit is not.
        let mut imposed =
            RequestedPolicy { level: None, network: Default::default(), ..self.ceilings.policy.clone() };
        (imposed.filesystem.read_only, imposed.filesystem.read_write, imposed.filesystem.blocked) =
            (None, None, None);
        let wanted = asked.expanded().over(defaults).over(imposed);

        let mut policy = Policy::new(wanted.clone())?;
        policy.blocked.extend(self.widest.blocked.iter().cloned());
        policy.blocked_on_host.clone_from(&self.widest.blocked);
        policy.check()?;
        self.hold_restrictions(&policy)?;
        self.hold_network(&mut policy, &wanted)?;
        policy.shares.iter_mut().try_for_each(|share| self.hold_share(share))?;
        policy.counts_on_wall |= self.widest.counts_on_wall;
        policy.patterns = if policy.scrub { self.patterns.clone() } else { Vec::new() };
        Ok(policy)
    }

    fn hold_restrictions(&self, policy: &Policy) -> Result<(), InvalidRequest> {
        let restrictions = |policy: &Policy| {
            [
                ("spawn", !policy.spawn),
                ("syscalls", policy.syscalls == Syscalls::Strict),
                ("filesystem.read_only_root", policy.read_only_root),
                ("trace", policy.trace),
                ("scrub", policy.scrub),
                ("validate", policy.validate),
            ]
        };
        for ((field, is_kept), (_, is_imposed)) in
            restrictions(policy).into_iter().zip(restrictions(&self.widest))
        {
            if is_imposed && !is_kept {
                return Err(exceeds(
                    format!("this value of `{field}`"),
                    &format!("policy.{field}"),
                    "leave it out",
                ));
            }
        }
        if let Some(listed) = &self.widest.commands
            && let Some(name) = policy.commands.iter().flatten().find(|name| !listed.contains(name))
        {
            return Err(exceeds(
                format!("the command {}", quote(name)),
                "policy.commands.allow",
                listing(listed),
            ));
        }
        Ok(())
    }

    fn hold_network(&self, policy: &mut Policy, wanted: &RequestedPolicy) -> Result<(), InvalidRequest> {
        let (network, widest) = (&mut policy.network, &self.widest.network);
        network.opened = if self.is_open() { network.allow.clone() } else { widest.allow.clone() };
        if let Some(rule) =
            network.allow.iter().find(|rule| !network.opened.iter().any(|listed| listed.covers(rule)))
        {
            let what = match wanted.level {
                Some(Level::Light) if *rule == Rule::PUBLIC => {
                    "level light, which allows all public hosts,".into()
                }
                _ => format!("the host {rule}"),
            };
            let flag =
                if Rule::PUBLIC.covers(rule) { ", or start the server with `--allow-internet`" } else { "" };
            let cure = format!("{}. The operator can list it there{flag}", listing(&widest.allow));
            return Err(exceeds(what, "policy.network.allow", cure));
        }

        // On a server, a cap that the ceilings do not name cannot be raised.
        let (named, most) = (&wanted.network, &self.ceilings.policy.network);
        let is_capped = !self.is_local || self.ceilings.policy.level.is_some();
        let connections = most.max_connections.or(is_capped.then_some(widest.max_connections));
        let bytes = most.max_bytes.or(is_capped.then_some(widest.max_bytes));
        let requests = most.requests_per_minute.or(is_capped.then_some(widest.requests_per_minute));
        hold_cap("max_connections", named.max_connections, &mut network.max_connections, connections)?;
        hold_cap("max_bytes", named.max_bytes, &mut network.max_bytes, bytes)?;
        hold_cap(
            "requests_per_minute",
            named.requests_per_minute,
            &mut network.requests_per_minute,
            requests,
        )?;

        network
            .secrets
            .extend(self.secrets.iter().filter(|secret| secret.is_reachable(&network.allow)).cloned());
        Ok(())
    }

    pub(super) fn hold_share(&self, share: &mut Share) -> Result<(), InvalidRequest> {
        let listed = &self.ceilings.policy.filesystem;
        if self.is_local && listed.read_only.is_none() && listed.read_write.is_none() {
            return Ok(());
        }
        // What may be written may be read.
        let roots = self
            .widest
            .shares
            .iter()
            .filter(|root| root.access == Access::ReadWrite || share.access == Access::ReadOnly);
        let Some(root) = roots.clone().map(|root| &root.host).find(|root| share.host.starts_with(root))
        else {
            let cure = format!(
                "a share must lie below one of its roots, and {}",
                listing(roots.map(|root| root.host.display()))
            );
            let what = format!("the share {}", quote(&share.host.to_string_lossy()));
            return Err(exceeds(what, &format!("policy.{}", Share::field(share.access)), cure));
        };
        let outer = self.outer_roots.iter().find(|outer| root.starts_with(outer));
        share.roots = outer.into_iter().chain([root]).cloned().collect();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wishes(text: &str) -> RunOptions {
        toml::from_str(text).unwrap()
    }

    fn apply(defaults: &str, ceilings: &str, asked: &str) -> Result<(Limits, Policy), InvalidRequest> {
        Constraints::new(wishes(defaults), wishes(ceilings), false)?.apply(wishes(asked))
    }

    #[test]
    fn a_request_may_tighten_each_ceiling_but_not_exceed_it() {
        for (field, ceiling, tighter, wider) in [
            ("timeout", "5", "4", "6"),
            ("limits.cpus", "2", "0.5", "2.5"),
            ("limits.cpu_time", "2", "2", "3"),
            ("limits.memory_mib", "64", "32", "65"),
            ("limits.disk_mib", "9", "8", "10"),
            ("limits.processes", "9", "8", "10"),
            ("limits.stack_mib", "9", "8", "10"),
            ("limits.output_bytes", "9", "0", "10"),
            ("policy.network.allow", "['*.a.test:443']", "['b.a.test:443']", "['b.a.test']"),
            ("policy.network.max_connections", "9", "8", "10"),
            ("policy.network.max_bytes", "9", "8", "10"),
            ("policy.network.requests_per_minute", "9", "8", "10"),
            ("policy.commands.allow", "['ls', 'cat']", "['ls']", "['ls', 'curl']"),
            ("policy.spawn", "false", "false", "true"),
            ("policy.syscalls", "'strict'", "'strict'", "'default'"),
            ("policy.trace", "true", "true", "false"),
            ("policy.scrub", "true", "true", "false"),
            ("policy.validate", "true", "true", "false"),
            ("policy.filesystem.read_only_root", "true", "true", "false"),
            ("policy.filesystem.read_only", "['/srv/a']", "['/srv/a/b:x']", "['/srv/ab']"),
            ("policy.filesystem.read_write", "['/srv/a']", "['/srv/a']", "['/srv']"),
        ] {
            let ask = |value| apply("", &format!("{field} = {ceiling}"), &format!("{field} = {value}"));
            ask(tighter).unwrap();
            let error = ask(wider).unwrap_err();
            assert!(
                error.code == InvalidRequest::CEILING
                    && error.message.contains(&format!("`ceilings.{field}`")),
                "{error}"
            );
        }
    }

    #[test]
    fn a_silent_request_gets_what_the_ceilings_impose_and_nothing_that_they_permit() {
        let ceilings = "timeout = 5\nlimits = { memory_mib = 64, cpu_time = 2, disk_mib = 4096 }\n[policy]\nspawn = false\n\
            network = { allow = ['*'], max_bytes = 9 }\nfilesystem = { read_write = ['/srv'], blocked = ['/etc/a'] }";
        let (limits, policy) = apply("", ceilings, "policy.filesystem.blocked = []").unwrap();
        assert_eq!(
            (limits.timeout.as_secs(), limits.cpu_time.as_secs(), limits.memory_mib, limits.disk_mib),
            (5, 2, Some(64), 1024)
        );
        assert_eq!((policy.spawn, policy.network.max_bytes, policy.blocked.len()), (false, 9, 1));
        assert!(!policy.has_network() && policy.shares.is_empty());
    }

    #[test]
    fn fields_override_a_level_and_a_callers_level_replaces_the_operators() {
        let policy = |defaults, asked| apply(defaults, "policy.network.allow = ['*']", asked).unwrap().1;
        let eased = policy("", "policy = { level = 'strict', spawn = true }");
        assert!(eased.spawn && eased.read_only_root);
        assert!(!policy("policy.level = 'strict'", "").spawn);
        assert!(policy("policy.level = 'strict'", "policy.level = 'standard'").spawn);
        assert!(!policy("policy.network.allow = ['a.test']", "policy.level = 'strict'").has_network());
        let light = policy("policy.network.requests_per_minute = 900", "policy.level = 'light'");
        assert_eq!(light.network.requests_per_minute, 300);
    }

    #[test]
    fn ceilings_apply_to_what_a_level_expands_to() {
        assert!(apply("", "", "policy.level = 'light'").unwrap_err().message.contains("--allow-internet"));
        assert!(!apply("", "policy.level = 'strict'", "policy.level = 'standard'").unwrap().1.spawn);
    }

    #[test]
    fn a_root_for_reading_is_not_one_for_writing() {
        apply("", "policy.filesystem.read_write = ['/srv']", "policy.filesystem.read_only = ['/srv']")
            .unwrap();
        apply("", "policy.filesystem.read_only = ['/srv']", "policy.filesystem.read_write = ['/srv']")
            .unwrap_err();
    }

    #[test]
    fn defaults_above_the_ceilings_are_refused_at_once() {
        let error = Constraints::new(wishes("timeout = 9"), wishes("timeout = 5"), false).unwrap_err();
        assert!(error.message.starts_with("in `defaults`"));
    }

    #[test]
    fn a_local_callers_list_is_honoured_unless_a_ceiling_is_named() {
        let asked = "policy = { network.allow = ['10.0.0.1'], filesystem.read_write = ['/srv'] }";
        let local = |ceilings| {
            Constraints::new(RunOptions::default(), wishes(ceilings), true).unwrap().apply(wishes(asked))
        };
        assert_eq!(local("").unwrap().1.network.opened.len(), 1);
        local("policy.network.allow = []").unwrap_err();
        local("policy.filesystem.read_only = ['/srv']").unwrap_err();
    }
}

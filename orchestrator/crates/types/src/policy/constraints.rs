//! The operator's defaults and ceilings, which turn the options of a request into the limits and the policy of a run.

use std::path::PathBuf;

use regex::bytes::Regex;

use super::compile::RequestedCompile;
use super::egress_rule::EgressRule;
use super::error::InvalidRequest;
use super::limit_ceilings::{compiler_limits, program_limits};
use super::limits::Limits;
use super::policy_ceiling::PolicyCeiling;
use super::resolved::Policy;
use super::run_options::RunOptions;
use super::secret::Secret;

/// `Constraints` holds the defaults that fill in what a request leaves out, and the ceilings that it may not exceed.
#[derive(Debug, Default)]
pub struct Constraints {
    pub(super) defaults: RunOptions,
    pub(super) ceilings: RunOptions,
    /// This is the parsed form of `ceilings.policy`.
    pub(super) policy_ceiling: PolicyCeiling,
    /// Long-lived sandboxes may reach public hosts unless their requests say otherwise.
    pub internet_by_default: bool,
    /// These are the operator's secrets. A run gets each one whose host it may reach.
    pub secrets: Vec<Secret>,
    /// Scrubbing removes whatever matches one of these from a run's output.
    pub scrub_patterns: Vec<Regex>,
    /// No share may contain one of these host paths, or lie inside one.
    pub unshareable_paths: Vec<PathBuf>,
}

impl Constraints {
    /// Checks that the ceilings are valid and that the defaults are within them.
    ///
    /// `is_local` says that the caller is the operator at the command line, who may choose any host, share or traffic
    /// limit that the ceilings do not mention. On a server, those are closed or held to their defaults.
    pub fn new(
        defaults: RunOptions,
        mut ceilings: RunOptions,
        is_local: bool,
    ) -> Result<Constraints, InvalidRequest> {
        if defaults.policy.network.secrets.is_some() || ceilings.policy.network.secrets.is_some() {
            return Err(InvalidRequest::policy("an operator's secrets go in `[[secrets]]`"));
        }
        let in_ceilings = |error: InvalidRequest| error.prefixed("in `ceilings`");
        Limits::new(ceilings.timeout, &ceilings.limits).map_err(in_ceilings)?;
        ceilings.compile.check_ranges().map_err(in_ceilings)?;
        ceilings.policy = ceilings.policy.with_level_expanded();
        let policy_ceiling = PolicyCeiling::new(ceilings.policy.clone(), is_local).map_err(in_ceilings)?;
        let constraints = Constraints { defaults, ceilings, policy_ceiling, ..Constraints::default() };

        // A request that names nothing gets the defaults, so trying one checks them.
        let in_defaults = |error: InvalidRequest| error.prefixed("in `defaults`");
        let (limits, _) = constraints.apply(RunOptions::default()).map_err(in_defaults)?;
        constraints.compile_limits(&RequestedCompile::default(), &limits).map_err(in_defaults)?;
        Ok(constraints)
    }

    /// Returns the limits and the policy for a request, or an error if the request is invalid or above a ceiling.
    pub fn apply(&self, requested: RunOptions) -> Result<(Limits, Policy), InvalidRequest> {
        let limits = program_limits(&requested, &self.defaults, &self.ceilings)?;
        let mut policy = self.policy_ceiling.apply(requested.policy, &self.defaults.policy)?;
        let reachable = self.secrets.iter().filter(|secret| secret.is_reachable(&policy.network.allow));
        policy.network.secrets.extend(reachable.cloned());
        if policy.scrub {
            policy.scrub_patterns.clone_from(&self.scrub_patterns);
        }
        Ok((limits, policy))
    }

    /// Returns the compiler's limits, for a program that was granted the limits `program`.
    pub fn compile_limits(
        &self,
        requested: &RequestedCompile,
        program: &Limits,
    ) -> Result<Limits, InvalidRequest> {
        compiler_limits(requested, program, &self.defaults, &self.ceilings)
    }

    /// Fills in a timeout and a memory limit where the request has none, such as the ones that a benchmark prescribes.
    ///
    /// The caller did not ask for these values, so they are lowered to the ceilings and not refused.
    pub fn with_fallback_limits(
        &self,
        mut requested: RunOptions,
        timeout: f64,
        memory_mib: u32,
    ) -> RunOptions {
        let timeout = timeout.min(self.ceilings.timeout.unwrap_or(timeout));
        let memory_mib = memory_mib.min(self.ceilings.limits.memory_mib.unwrap_or(memory_mib));
        requested.timeout.get_or_insert(timeout);
        requested.limits.memory_mib.get_or_insert(memory_mib);
        requested
    }

    /// Returns the ceilings, with their level expanded.
    pub fn ceilings(&self) -> &RunOptions {
        &self.ceilings
    }

    /// Returns the host directories that shares may come from.
    pub fn share_roots(&self) -> impl Iterator<Item = &PathBuf> {
        self.policy_ceiling.resolved.shares.iter().map(|root| &root.host)
    }

    /// Says whether a request could allow these hosts or, for `None`, any host at all.
    pub fn could_allow(&self, hosts: Option<&EgressRule>) -> bool {
        self.policy_ceiling.could_allow(hosts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(text: &str) -> RunOptions {
        toml::from_str(text).unwrap()
    }

    fn apply(defaults: &str, ceilings: &str, requested: &str) -> Result<(Limits, Policy), InvalidRequest> {
        Constraints::new(options(defaults), options(ceilings), false)?.apply(options(requested))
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
                error.code == InvalidRequest::CEILING_EXCEEDED
                    && error.message.contains(&format!("`ceilings.{field}`")),
                "{error}"
            );
        }
    }

    #[test]
    fn an_empty_request_gets_what_the_ceilings_impose_and_nothing_that_they_permit() {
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
        let policy =
            |defaults, requested| apply(defaults, "policy.network.allow = ['*']", requested).unwrap().1;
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
        let error = Constraints::new(options("timeout = 9"), options("timeout = 5"), false).unwrap_err();
        assert!(error.message.starts_with("in `defaults`"));
    }

    #[test]
    fn a_local_callers_list_is_honoured_unless_a_ceiling_is_named() {
        let requested = "policy = { network.allow = ['10.0.0.1'], filesystem.read_write = ['/srv'] }";
        let local = |ceilings| {
            Constraints::new(RunOptions::default(), options(ceilings), true)
                .unwrap()
                .apply(options(requested))
        };
        assert_eq!(local("").unwrap().1.network.operator_allow.len(), 1);
        local("policy.network.allow = []").unwrap_err();
        local("policy.filesystem.read_only = ['/srv']").unwrap_err();
    }
}

//! Applies the operator's default policy and `ceilings.policy` to the policy that a request asks for.

use std::fmt::Display;
use std::path::PathBuf;

use super::egress_rule::EgressRule;
use super::error::{InvalidRequest, quote};
use super::limit_ceilings::apply_ceiling;
use super::request::{Level, RequestedFilesystem, RequestedNetwork, RequestedPolicy, Syscalls};
use super::resolved::{NetworkPolicy, Policy};
use super::share::Share;

/// A `PolicyCeiling` is the most permissive policy that a caller can be granted.
///
/// It *imposes* its restrictions, such as `spawn = false`, on every run. It only *permits* its hosts and its shares,
/// which a run gets if it asks for them. Its shares are the *roots* that a run's shares must lie below.
#[derive(Debug, Default)]
pub(super) struct PolicyCeiling {
    /// This is the ceiling as it was written, with its level expanded. It shows which fields were left out.
    written: RequestedPolicy,
    /// This is the same ceiling, parsed, and with the built-in defaults in the fields that were left out.
    pub resolved: Policy,
    /// If this is one key's ceiling, these are the server's roots.
    pub server_roots: Vec<PathBuf>,
    /// The caller is the operator at the command line, and may choose whatever the ceiling leaves out.
    is_local: bool,
}

impl PolicyCeiling {
    /// Parses a ceiling whose level has been expanded.
    pub fn new(written: RequestedPolicy, is_local: bool) -> Result<PolicyCeiling, InvalidRequest> {
        let resolved = Policy::new(written.clone())?;
        Ok(PolicyCeiling { written, resolved, server_roots: Vec::new(), is_local })
    }

    /// Returns the policy for a request, or an error if the request asks for more than this ceiling allows.
    pub fn apply(
        &self,
        requested: RequestedPolicy,
        defaults: &RequestedPolicy,
    ) -> Result<Policy, InvalidRequest> {
        let requested = self.fill_in(requested, defaults.clone());
        let mut policy = Policy::new(requested.clone())?;
        policy.blocked.extend(self.resolved.blocked.iter().cloned());
        policy.blocked_on_host.clone_from(&self.resolved.blocked);
        policy.requires_isolation |= self.resolved.requires_isolation;
        policy.check_consistency()?;
        self.check_restrictions(&policy)?;
        self.check_commands(&policy)?;
        self.apply_to_hosts(&mut policy.network, requested.level)?;
        self.apply_to_traffic_limits(&mut policy.network, &requested.network)?;
        for share in &mut policy.shares {
            self.apply_to_share(share)?;
        }
        Ok(policy)
    }

    /// Fills in what a request leaves out: from its level, then from the defaults, then from what the ceiling imposes.
    fn fill_in(&self, requested: RequestedPolicy, mut defaults: RequestedPolicy) -> RequestedPolicy {
        match requested.level {
            // The default level counts only if the caller names none.
            None => defaults = defaults.with_level_expanded(),
            // This level's traffic limits are not in its preset, so that a ceiling lowers them and does not refuse
            // them. The defaults' limits would therefore override them.
            Some(Level::Light) => defaults.network = RequestedNetwork::default(),
            Some(_) => {}
        }
        let imposed = RequestedPolicy {
            level: None,
            network: RequestedNetwork::default(),
            filesystem: RequestedFilesystem {
                read_only_root: self.written.filesystem.read_only_root,
                ..RequestedFilesystem::default()
            },
            ..self.written.clone()
        };
        requested.with_level_expanded().with_fallback(defaults).with_fallback(imposed)
    }

    /// Refuses a policy that switches off a restriction that the ceiling imposes.
    fn check_restrictions(&self, policy: &Policy) -> Result<(), InvalidRequest> {
        let check = |field: &str, is_restricted: fn(&Policy) -> bool| {
            if is_restricted(&self.resolved) && !is_restricted(policy) {
                let what = format!("this value of `{field}`");
                return Err(InvalidRequest::above_ceiling(what, &format!("policy.{field}"), "leave it out"));
            }
            Ok(())
        };
        check("spawn", |policy| !policy.spawn)?;
        check("syscalls", |policy| policy.syscalls == Syscalls::Strict)?;
        check("filesystem.read_only_root", |policy| policy.read_only_root)?;
        check("trace", |policy| policy.trace)?;
        check("scrub", |policy| policy.scrub)?;
        check("validate", |policy| policy.validate)
    }

    fn check_commands(&self, policy: &Policy) -> Result<(), InvalidRequest> {
        if let Some(allowed) = &self.resolved.commands
            && let Some(name) = policy.commands.iter().flatten().find(|name| !allowed.contains(name))
        {
            let what = format!("the command {}", quote(name));
            return Err(InvalidRequest::above_ceiling(what, "policy.commands.allow", describe_list(allowed)));
        }
        Ok(())
    }

    /// Says whether a request could allow these hosts or, for `None`, any host at all.
    pub fn could_allow(&self, hosts: Option<&EgressRule>) -> bool {
        let listed = &self.resolved.network.allow;
        self.permits_any_host() || listed.iter().any(|rule| hosts.is_none_or(|hosts| rule.covers(hosts)))
    }

    fn permits_any_host(&self) -> bool {
        self.is_local && self.written.network.allow.is_none()
    }

    /// Refuses hosts that the ceiling does not permit, and records in `network` which hosts it does permit.
    fn apply_to_hosts(
        &self,
        network: &mut NetworkPolicy,
        level: Option<Level>,
    ) -> Result<(), InvalidRequest> {
        let listed = &self.resolved.network.allow;
        network.operator_allow = if self.permits_any_host() { network.allow.clone() } else { listed.clone() };
        let is_permitted =
            |rule: &EgressRule| network.operator_allow.iter().any(|permitted| permitted.covers(rule));
        let Some(rule) = network.allow.iter().find(|rule| !is_permitted(rule)) else { return Ok(()) };

        let what = if level == Some(Level::Light) && *rule == EgressRule::PUBLIC {
            "level light, which allows all public hosts,".into()
        } else {
            format!("the host {rule}")
        };
        let or_flag = if EgressRule::PUBLIC.covers(rule) {
            ", or start the server with `--allow-internet`"
        } else {
            ""
        };
        let advice = format!("{}. The operator can list it there{or_flag}", describe_list(listed));
        Err(InvalidRequest::above_ceiling(what, "policy.network.allow", advice))
    }

    fn apply_to_traffic_limits(
        &self,
        network: &mut NetworkPolicy,
        requested: &RequestedNetwork,
    ) -> Result<(), InvalidRequest> {
        // On a server, or under a level, a limit that the ceiling leaves out cannot be raised above its default.
        let default_is_ceiling = !self.is_local || self.written.level.is_some();
        macro_rules! apply_to {
            ($field:ident) => {
                let default = default_is_ceiling.then_some(self.resolved.network.$field);
                let ceiling = self.written.network.$field.or(default);
                let name = concat!("policy.network.", stringify!($field));
                if let Some(granted) = apply_ceiling(name, requested.$field, network.$field, ceiling)? {
                    network.$field = granted;
                }
            };
        }
        apply_to!(max_connections);
        apply_to!(max_bytes);
        apply_to!(requests_per_minute);
        Ok(())
    }

    /// Refuses a share that lies below no root, and records in `share` the roots that it must stay below.
    pub fn apply_to_share(&self, share: &mut Share) -> Result<(), InvalidRequest> {
        let written = &self.written.filesystem;
        if self.is_local && written.read_only.is_none() && written.read_write.is_none() {
            return Ok(());
        }
        let access = share.access;
        let roots = || self.resolved.shares.iter().filter(|root| root.permits(access)).map(|root| &root.host);
        let Some(root) = roots().find(|root| share.host.starts_with(root)) else {
            let what = format!("the share {}", quote(&share.host.to_string_lossy()));
            let advice = format!(
                "a share must lie below one of its roots, and {}",
                describe_list(roots().map(|root| root.display()))
            );
            return Err(InvalidRequest::above_ceiling(
                what,
                &format!("policy.{}", Share::policy_field(access)),
                advice,
            ));
        };
        let server_root = self.server_roots.iter().find(|server_root| root.starts_with(server_root));
        share.roots = server_root.into_iter().chain([root]).cloned().collect();
        Ok(())
    }
}

/// Describes one of the ceiling's lists for an error message.
fn describe_list<T: Display>(entries: impl IntoIterator<Item = T>) -> String {
    let entries: Vec<_> = entries.into_iter().take(20).map(|entry| entry.to_string()).collect();
    if entries.is_empty() { "it is empty".into() } else { format!("it has {}", entries.join(", ")) }
}

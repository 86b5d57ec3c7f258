//! What was asked of a long-lived sandbox. It is held against its owner's ceilings each time that an instance starts.

use std::collections::BTreeMap;

use flashpan_backend::Capabilities;
use flashpan_host::HostError;
use flashpan_types::policy::{
    Constraints, Control, EgressRule, HostPattern, InvalidRequest, Level, Limits, Policy, RequestedLimits,
    RequestedPolicy, RequestedSecret, RunOptions, Tier, check_command, quote,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::settings::LongLivedSettings;
use crate::error::RuntimeError;

const MAX_DENIED: usize = 256;

/// How E2B's clients write "every address".
const ALL_ADDRESSES: &str = "0.0.0.0/0";

/// A `RequestedSandbox` is what a caller asked of a long-lived sandbox, before defaults and ceilings are applied.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RequestedSandbox {
    /// If the caller left it open, it is filled in at the first start, as `root` is.
    pub tier: Option<Tier>,
    pub root: Option<bool>,
    pub limits: RequestedLimits,
    pub policy: RequestedPolicy,
    pub egress: EgressRules,
    /// The variables that every command gets.
    pub env: BTreeMap<String, String>,
}

/// `EgressRules` are network rules in E2B's terms, which add to those of the policy.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct EgressRules {
    /// Whether all public hosts are allowed. `None` leaves that to the server.
    pub internet: Option<bool>,
    pub allow: Vec<String>,
    /// Addresses and CIDRs that are left out of the public hosts.
    pub deny: Vec<String>,
    pub secrets: Vec<RequestedSecret>,
}

/// An `InstanceSpec` holds the limits and the policy that an instance runs under.
#[derive(Debug, Clone)]
pub struct InstanceSpec {
    pub limits: Limits,
    pub policy: Policy,
}

impl InstanceSpec {
    /// Returns a control of the policy that root in the sandbox could lift, which is any but the egress proxy.
    fn control_that_root_lifts(&self) -> Option<Control> {
        self.policy.controls().find(|control| *control != Control::EgressProxy)
    }
}

impl RequestedSandbox {
    /// Returns whether the sandbox has root. That is known once it has started.
    pub(super) fn has_root(&self) -> bool {
        self.root == Some(true)
    }

    /// Returns whether the sandbox must be able to get a network later, even if it may reach nothing yet.
    pub(super) fn may_go_online(&self, constraints: &Constraints) -> bool {
        constraints.could_allow(None) && (self.egress.internet.is_some() || !self.egress.deny.is_empty())
    }

    /// Returns whether the policy says which hosts are allowed, and so excludes the rest.
    fn policy_lists_hosts(&self) -> bool {
        self.policy.network.allow.is_some() || self.policy.level == Some(Level::Strict)
    }

    /// Replaces the network rules, the policy's included. A sandbox that was kept from the public hosts stays so, unless
    /// the new rules say otherwise.
    pub(super) fn with_egress(mut self, egress: EgressRules) -> RequestedSandbox {
        let internet =
            egress.internet.or(self.egress.internet).or(self.policy_lists_hosts().then_some(false));
        self.policy.network.allow = None;
        self.policy.network.secrets = None;
        RequestedSandbox { egress: EgressRules { internet, ..egress }, ..self }
    }

    /// Returns what a sandbox gets that asks for `self` and starts from a snapshot. The snapshot fixes all but the
    /// network and the variables.
    pub(super) fn on_snapshot(
        self,
        mut snapshot: RequestedSandbox,
    ) -> Result<RequestedSandbox, InvalidRequest> {
        let policy_but_network = RequestedPolicy { network: Default::default(), ..self.policy.clone() };
        let asks_for_change = json!(self.limits) != json!(RequestedLimits::default())
            || json!(policy_but_network) != json!(RequestedPolicy::default())
            || self.tier.is_some_and(|tier| Some(tier) != snapshot.tier)
            || self.root.is_some_and(|root| Some(root) != snapshot.root);
        if asks_for_change {
            let message = "a snapshot fixes the tier, root, the limits and all of the policy but the network; leave those out";
            return Err(InvalidRequest::new("invalid_field", message));
        }
        snapshot.env.extend(self.env);
        snapshot.egress = self.egress;
        snapshot.policy.network = self.policy.network;
        Ok(snapshot)
    }

    /// Applies the owner's defaults and ceilings, and returns the limits and the policy that result.
    pub(super) fn resolve(&self, constraints: &Constraints) -> Result<InstanceSpec, RuntimeError> {
        let policy = self.policy_with_egress(constraints)?;
        let (limits, mut policy) =
            constraints.apply(RunOptions { limits: self.limits.clone(), policy, ..RunOptions::default() })?;
        policy.network.deny = parse_denied(&self.egress.deny)?;
        for (field, is_set) in
            [("trace", policy.trace), ("scrub", policy.scrub), ("validate", policy.validate)]
        {
            if is_set {
                let cause = format!("a long-lived sandbox cannot enforce `{field}`");
                return Err(RuntimeError::Unenforceable(HostError::new(
                    cause,
                    "leave that out, or use POST /execute",
                )));
            }
        }
        check_command(&[], &self.env)?;
        Ok(InstanceSpec { limits, policy })
    }

    /// Returns the requested policy with the allowed hosts and the secrets of the egress rules added to it.
    fn policy_with_egress(&self, constraints: &Constraints) -> Result<RequestedPolicy, InvalidRequest> {
        let EgressRules { internet, allow, deny, secrets } = &self.egress;
        let denies_all = deny.iter().any(|entry| entry == ALL_ADDRESSES);
        let leaves_hosts_open = !self.policy_lists_hosts() && (allow.is_empty() || !deny.is_empty());
        let allows_public = internet.unwrap_or(constraints.internet_by_default && leaves_hosts_open)
            && constraints.could_allow(Some(&EgressRule::PUBLIC))
            && !denies_all;
        if allows_public && let Some(name) = allow.iter().find(|entry| is_host_name(entry)) {
            let cure = "put 0.0.0.0/0 in `denyOut`, or leave the name out";
            return Err(InvalidRequest::policy(format!(
                "{} in `allowOut` would limit nothing, since all public hosts are allowed; {cure}",
                quote(name)
            )));
        }
        let mut hosts: Vec<String> = allow
            .iter()
            .map(|entry| if entry == ALL_ADDRESSES { "*".into() } else { entry.clone() })
            .collect();
        if allows_public {
            hosts.push("*".into());
        }
        let mut policy = self.policy.clone();
        if !hosts.is_empty() || *internet == Some(false) || denies_all {
            policy.network.allow.get_or_insert_default().extend(hosts);
        }
        policy.network.secrets.get_or_insert_default().extend(secrets.iter().cloned());
        Ok(policy)
    }

    /// Decides whether a new sandbox gets root. It does wherever it can, unless the caller declined. Asking for root
    /// where it cannot be had is an error.
    pub(super) fn decide_root(
        &self,
        spec: &InstanceSpec,
        backend: Capabilities,
        settings: &LongLivedSettings,
    ) -> Result<bool, RuntimeError> {
        let why_not = match spec.control_that_root_lifts() {
            Some(control) => format!("root could get round `{}`", control.names().1),
            None if !settings.root => "this server has `sandboxes.root` turned off".into(),
            None if !backend.has_root => {
                "root in a container needs subordinate uids, and no OCI runtime".into()
            }
            None => return Ok(self.root.unwrap_or(true)),
        };
        if self.has_root() {
            return Err(RuntimeError::Unenforceable(HostError::new(why_not, "leave `root` out")));
        }
        Ok(false)
    }

    /// Refuses to start a sandbox again that has root, if it could not be given root now.
    pub(super) fn check_root_still_allowed(
        &self,
        spec: &InstanceSpec,
        settings: &LongLivedSettings,
    ) -> Result<(), RuntimeError> {
        if !self.has_root() {
            return Ok(());
        }
        let why_not = match spec.control_that_root_lifts() {
            Some(control) => format!("a ceiling now imposes `{}`", control.names().1),
            None if !settings.root => "the server has `sandboxes.root` turned off".into(),
            None => return Ok(()),
        };
        let cause = format!("this sandbox has root, and {why_not}");
        Err(RuntimeError::Unenforceable(HostError::new(
            cause,
            "ask the operator to undo that, or create another",
        )))
    }
}

fn is_host_name(entry: &str) -> bool {
    entry
        .parse()
        .is_ok_and(|rule: EgressRule| matches!(rule.host, HostPattern::Name(_) | HostPattern::Suffix(_)))
}

fn parse_denied(entries: &[String]) -> Result<Vec<EgressRule>, InvalidRequest> {
    if entries.len() > MAX_DENIED {
        let message = format!("`denyOut` has {} entries; give at most {MAX_DENIED}", entries.len());
        return Err(InvalidRequest::policy(message));
    }
    let parse = |entry: &String| {
        let rule = entry.parse().ok().filter(|rule: &EgressRule| matches!(rule.host, HostPattern::Net(_)));
        rule.ok_or_else(|| {
            let message =
                format!("{} in `denyOut` is no address or CIDR; list names in `allowOut`", quote(entry));
            InvalidRequest::policy(message)
        })
    };
    entries.iter().map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(is_online: bool, internet: Option<bool>, allow: &[&str], deny: &[&str]) -> Option<String> {
        let mut ceilings = RunOptions::default();
        ceilings.policy.network.allow = is_online.then(|| vec!["*".into()]);
        let mut constraints =
            Constraints::new(RunOptions::default(), ceilings, false).expect("valid constraints");
        constraints.internet_by_default = is_online;
        let [allow, deny] = [allow, deny].map(|list| list.iter().copied().map(String::from).collect());
        let requested = RequestedSandbox {
            egress: EgressRules { internet, allow, deny, secrets: Vec::new() },
            ..RequestedSandbox::default()
        };
        let rules = requested.resolve(&constraints).ok()?.policy.network.allow;
        Some(rules.iter().map(EgressRule::to_string).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn the_flag_decides_the_default_and_the_ceiling() {
        assert_eq!(allowed(true, None, &[], &[]).as_deref(), Some("*"));
        assert_eq!(allowed(true, Some(false), &[], &[]).as_deref(), Some(""));
        assert_eq!(allowed(true, Some(true), &["a.example"], &["0.0.0.0/0"]).as_deref(), Some("a.example"));
        assert_eq!(allowed(false, Some(true), &[], &[]).as_deref(), Some(""));
        assert_eq!(allowed(false, None, &["a.example"], &[]), None);
        assert_eq!(allowed(true, None, &[], &["a.example"]), None);
    }

    #[test]
    fn a_list_of_hosts_never_opens_the_rest() {
        assert_eq!(allowed(true, None, &["a.example"], &[]).as_deref(), Some("a.example"));
        assert_eq!(allowed(true, Some(true), &["a.example"], &[]), None);
        let mut listing = RequestedSandbox::default();
        listing.policy.network.allow = Some(vec!["a.example".into()]);
        assert_eq!(listing.with_egress(EgressRules::default()).egress.internet, Some(false));
    }
}

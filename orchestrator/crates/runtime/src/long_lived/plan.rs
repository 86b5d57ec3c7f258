//! What was asked of a long-lived sandbox. It meets the operator's terms each time that the sandbox starts.

use std::collections::BTreeMap;

use flashpan_backend::Backend;
use flashpan_host::HostError;
use flashpan_types::language;
use flashpan_types::policy::{
    Constraints, Control, Host, InvalidRequest, Level, RequestedLimits, RequestedPolicy, RequestedSecret,
    Rule, RunOptions, RunSpec, Tier, quote,
};
use serde::{Deserialize, Serialize};

use crate::Error;

const MAX_DENIED: usize = 256;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Plan {
    /// Settled at its first start, as `root` is.
    pub tier: Option<Tier>,
    pub root: Option<bool>,
    pub limits: RequestedLimits,
    pub policy: RequestedPolicy,
    pub egress: Egress,
    pub env: BTreeMap<String, String>,
}

/// Network rules in E2B's terms, which add to the policy's.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Egress {
    pub internet: Option<bool>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub secrets: Vec<RequestedSecret>,
}

fn is_everything(entry: &str) -> bool {
    entry == "0.0.0.0/0"
}

impl Plan {
    /// Whether a microVM gets a network interface though it may reach nothing yet.
    pub(super) fn may_go_online(&self, terms: &Constraints) -> bool {
        terms.could_allow(None) && (self.egress.internet.is_some() || !self.egress.deny.is_empty())
    }

    fn lists_hosts(&self) -> bool {
        self.policy.network.allow.is_some() || self.policy.level == Some(Level::Strict)
    }

    /// The new rules take the place of the policy's too. One that was kept from the public hosts stays so unless they say.
    pub(super) fn with_egress(mut self, egress: Egress) -> Plan {
        let internet = egress.internet.or(self.egress.internet).or(self.lists_hosts().then_some(false));
        (self.policy.network.allow, self.policy.network.secrets) = (None, None);
        Plan { egress: Egress { internet, ..egress }, ..self }
    }

    /// It has no code, and stands for the sandbox wherever limits and a policy are wanted.
    pub(super) fn job(&self, image: &str, terms: &Constraints) -> Result<RunSpec, Error> {
        let (Egress { internet, allow, deny, secrets }, mut asked) = (&self.egress, self.policy.clone());
        let is_silent = !self.lists_hosts() && (allow.is_empty() || !deny.is_empty());
        let is_open = internet.unwrap_or(terms.is_online && is_silent)
            && terms.could_allow(Some(&Rule::PUBLIC))
            && !deny.iter().any(|entry| is_everything(entry));
        let is_name = |entry: &&String| {
            entry.parse().is_ok_and(|rule: Rule| matches!(rule.host, Host::Name(_) | Host::Suffix(_)))
        };
        if let Some(name) = allow.iter().find(is_name).filter(|_| is_open) {
            let cure = "put 0.0.0.0/0 in `denyOut`, or leave the name out";
            return Err(InvalidRequest::policy(format!(
                "{} in `allowOut` would limit nothing, since all public hosts are allowed; {cure}",
                quote(name)
            ))
            .into());
        }
        let listed = allow.iter().map(|entry| if is_everything(entry) { "*" } else { entry });
        let listed: Vec<_> = listed.chain(is_open.then_some("*")).map(String::from).collect();
        if !listed.is_empty() || *internet == Some(false) || deny.iter().any(|entry| is_everything(entry)) {
            asked.network.allow.get_or_insert_default().extend(listed);
        }
        asked.network.secrets.get_or_insert_default().extend(secrets.iter().cloned());
        let (limits, mut policy) = terms.apply(RunOptions {
            limits: self.limits.clone(),
            policy: asked,
            ..RunOptions::default()
        })?;
        policy.network.deny = denied(deny)?;
        let beyond = [("trace", policy.trace), ("scrub", policy.scrub), ("validate", policy.validate)];
        if let Some((field, _)) = beyond.into_iter().find(|(_, is_set)| *is_set) {
            let cause = format!("a long-lived sandbox cannot enforce `{field}`");
            return Err(Error::Unenforceable(HostError::new(cause, "leave that out, or use POST /execute")));
        }
        let mut job = RunSpec::new(language::python(), Vec::new(), limits, policy)?
            .with_command(Vec::new(), self.env.clone())?;
        job.image = Some(image.into());
        Ok(job)
    }

    /// Root could lift whatever the guest enforces.
    pub(super) fn grants_root(
        &self,
        job: &RunSpec,
        backend: &Backend,
        is_permitted: bool,
    ) -> Result<bool, Error> {
        let control = job.policy.controls().find(|control| *control != Control::Proxy);
        let why = match control {
            Some(control) => format!("root could get round `{}`", control.names().1),
            None if !is_permitted => "this server has `sandboxes.root` turned off".into(),
            None if !backend.has_root() => {
                "root in a container needs subordinate uids, and no OCI runtime".into()
            }
            None => return Ok(self.root.unwrap_or(true)),
        };
        if self.root == Some(true) {
            Err(Error::Unenforceable(HostError::new(why, "leave `root` out")))
        } else {
            Ok(false)
        }
    }
}

fn denied(entries: &[String]) -> Result<Vec<Rule>, InvalidRequest> {
    if entries.len() > MAX_DENIED {
        return Err(InvalidRequest::policy(format!(
            "`denyOut` has {} entries; give at most {MAX_DENIED}",
            entries.len()
        )));
    }
    let read = |entry: &String| {
        let rule = entry.parse().ok().filter(|rule: &Rule| matches!(rule.host, Host::Net(_)));
        rule.ok_or_else(|| {
            InvalidRequest::policy(format!(
                "{} in `denyOut` is no address or CIDR; list names in `allowOut`",
                quote(entry)
            ))
        })
    };
    entries.iter().map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(is_online: bool, internet: Option<bool>, allow: &[&str], deny: &[&str]) -> Option<String> {
        let mut ceilings = RunOptions::default();
        ceilings.policy.network.allow = is_online.then(|| vec!["*".into()]);
        let mut terms = Constraints::new(RunOptions::default(), ceilings, false).expect("valid terms");
        terms.is_online = is_online;
        let [allow, deny] = [allow, deny].map(|list| list.iter().copied().map(String::from).collect());
        let plan = Plan { egress: Egress { internet, allow, deny, secrets: Vec::new() }, ..Plan::default() };
        let rules = plan.job("base", &terms).ok()?.policy.network.allow;
        Some(rules.iter().map(Rule::to_string).collect::<Vec<_>>().join(" "))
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
        let mut listing = Plan::default();
        listing.policy.network.allow = Some(vec!["a.example".into()]);
        assert_eq!(listing.with_egress(Egress::default()).egress.internet, Some(false));
    }
}

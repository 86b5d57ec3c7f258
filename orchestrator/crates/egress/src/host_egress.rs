//! Requests that the host makes for a caller, held to the rules that the caller's sandboxes have.

use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, Weak};

use flashpan_audit::AuditLog;
use flashpan_host::http::{DestinationCheck, DownloadClient, RequestError};
use flashpan_types::policy::{Denial, NetworkPolicy, normalize_host_name};

use crate::filter::{Denied, EgressFilter};

/// A `HostEgress` lets the host make requests for a caller, such as a template's pull, under the caller's network
/// policy. Its clients make no further request once it has been dropped.
#[derive(Debug)]
pub struct HostEgress(Arc<EgressFilter>);

impl HostEgress {
    /// Applies `network` to the requests, and logs each decision under the run or build `id`.
    pub fn new(id: &str, network: &NetworkPolicy, log: &AuditLog) -> HostEgress {
        HostEgress(Arc::new(EgressFilter::new(id, network.clone(), log.clone())))
    }

    /// Returns a client that dials only the addresses that the policy admits.
    pub fn client(&self) -> DownloadClient {
        DownloadClient::restricted(PolicyCheck(Arc::downgrade(&self.0)))
    }

    /// Returns what has been denied so far.
    pub fn denials(&self) -> Vec<Denial> {
        self.0.denials()
    }
}

/// A `PolicyCheck` is asked before every request, whether to a registry, a redirect's target or a token service.
#[derive(Debug)]
struct PolicyCheck(Weak<EgressFilter>);

impl From<Denied> for RequestError {
    fn from(_: Denied) -> RequestError {
        RequestError::Denied
    }
}

impl DestinationCheck for PolicyCheck {
    fn admit(&self, host: &str, port: u16) -> Result<Vec<IpAddr>, RequestError> {
        let filter = self.0.upgrade().ok_or(Denied)?;
        let target = format!("{host}:{port}");
        let name = normalize_host_name(host);
        let literal: Option<IpAddr> = host.trim_matches(['[', ']']).parse().ok();
        let is_listed =
            filter.network.allow.iter().filter(|rule| rule.matches_port(Some(port))).any(|rule| {
                name.as_ref().is_some_and(|name| rule.matches_name(name))
                    || literal.is_some_and(|address| rule.matches_address(address))
            });
        if !is_listed {
            return Err(filter.deny_unlisted("connect", &target).into());
        }
        filter.count_request("connect", &target)?;

        let resolved = target.to_socket_addrs().map_err(RequestError::Unanswered)?;
        let resolved: Vec<_> = resolved.map(|address| address.ip().to_canonical()).collect();
        let admitted =
            filter.admissible_addresses("connect", &target, name.as_deref(), &resolved, Some(port))?;
        filter.allow("connect", &target, &admitted)?;
        Ok(admitted)
    }
}

#[cfg(test)]
mod tests {
    use flashpan_types::policy::Policy;

    use super::*;

    fn egress(allow: &str, opened: &str) -> HostEgress {
        let rules = |list: &str| list.split_whitespace().map(|rule| rule.parse().unwrap()).collect();
        let network =
            NetworkPolicy { allow: rules(allow), operator_allow: rules(opened), ..Policy::default().network };
        HostEgress::new("build", &network, &AuditLog::default())
    }

    /// Returns the admitted addresses, or the reason for the denial. Nothing is dialled.
    fn decide(egress: &HostEgress, host: &str, port: u16) -> Result<Vec<IpAddr>, String> {
        let check = PolicyCheck(Arc::downgrade(&egress.0));
        check.admit(host, port).map_err(|_| egress.denials().pop().unwrap().reason)
    }

    #[test]
    fn a_literal_needs_a_rule_for_its_address_and_port() {
        let egress = egress("127.0.0.1:5000", "127.0.0.1:5000");
        assert_eq!(decide(&egress, "127.0.0.1", 5000), Ok(vec![IpAddr::from([127, 0, 0, 1])]));
        assert_eq!(decide(&egress, "127.0.0.1", 5001), Err("not_allowed".into()));
        assert_eq!(decide(&egress, "[::1]", 5000), Err("not_allowed".into()));
    }

    #[test]
    fn a_private_address_needs_the_operators_listing_whether_named_or_literal() {
        for host in ["127.0.0.1", "localhost"] {
            let egress = egress("127.0.0.1:5000 localhost:5000", "");
            assert_eq!(decide(&egress, host, 5000), Err("private_address".into()), "{host}");
        }
    }

    #[test]
    fn nothing_is_admitted_once_the_egress_is_dropped() {
        let egress = egress("127.0.0.1:5000", "127.0.0.1:5000");
        let check = PolicyCheck(Arc::downgrade(&egress.0));
        drop(egress);
        assert!(matches!(check.admit("127.0.0.1", 5000), Err(RequestError::Denied)));
    }
}

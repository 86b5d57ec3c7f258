//! The entries of `network.allow`, each of which names some hosts and a range of ports.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Serialize, Serializer};

use super::address::{self, ClosedRange};
use super::error::{InvalidRequest, quote};

const EVERY_PORT: RangeInclusive<u16> = 1..=u16::MAX;

/// An `EgressRule` matches some hosts on a range of ports. It is written like `*.example.com:443` or `10.0.0.0/8`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EgressRule {
    pub host: HostPattern,
    ports: RangeInclusive<u16>,
}

/// A `HostPattern` is the part of an [`EgressRule`] that matches names or addresses.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HostPattern {
    /// `*` matches any name or address that is on the public internet.
    Public,
    /// This matches one normalised name.
    Name(String),
    /// `*.suffix` matches every name below the suffix, which is stored with its leading dot.
    Suffix(String),
    /// This matches one address, or a range of them.
    Net(IpNet),
}

/// Returns a host name in the spelling that rules compare: lower case, with no final dot. Returns `None` if it is no
/// name.
pub fn normalize_host_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // A resolver would take `2130706433` or `0x7f.1` for an address.
    let ends_in_number =
        name.rsplit('.').next().is_some_and(|last| last.starts_with(|c: char| c.is_ascii_digit()));
    (name.len() <= 253 && name.split('.').all(is_label) && !ends_in_number).then_some(name)
}

impl EgressRule {
    /// This is the rule `*`, which matches every public host on every port.
    pub const PUBLIC: EgressRule = EgressRule { host: HostPattern::Public, ports: EVERY_PORT };

    /// Says whether the rule matches `port`. Every rule matches `None`, which stands for any port.
    pub fn matches_port(&self, port: Option<u16>) -> bool {
        port.is_none_or(|port| self.ports.contains(&port))
    }

    /// Says whether the rule matches a normalised host name.
    pub fn matches_name(&self, name: &str) -> bool {
        match &self.host {
            HostPattern::Public => true,
            HostPattern::Name(own) => own == name,
            HostPattern::Suffix(suffix) => name.ends_with(suffix),
            HostPattern::Net(_) => false,
        }
    }

    /// Says whether the rule matches `address`, without regard to closed ranges.
    pub fn matches_address(&self, address: IpAddr) -> bool {
        match &self.host {
            HostPattern::Net(net) => net.contains(&address::unwrap_ipv4(address)),
            host => *host == HostPattern::Public,
        }
    }

    /// Says whether this rule, in the operator's list, opens an address that lies in the range `closed`.
    ///
    /// A rule that is wider than the closed range does not: whoever lists `0.0.0.0/0` does not mean the metadata
    /// service.
    pub fn opens(&self, address: IpAddr, closed: ClosedRange) -> bool {
        matches!(&self.host, HostPattern::Net(net) if closed.range.contains(net))
            && self.matches_address(address)
    }

    /// Returns the rule for what both rules allow, if the hosts of one are among the other's and their ports overlap.
    pub(super) fn intersection(&self, other: &EgressRule) -> Option<EgressRule> {
        let ports = *self.ports.start().max(other.ports.start())..=*self.ports.end().min(other.ports.end());
        if ports.is_empty() {
            return None;
        }
        let candidates =
            [self, other].map(|rule| EgressRule { host: rule.host.clone(), ports: ports.clone() });
        candidates.into_iter().find(|rule| self.covers(rule) && other.covers(rule))
    }

    /// Says whether this rule allows everything that `other` allows.
    pub fn covers(&self, other: &EgressRule) -> bool {
        let covers_hosts = match (&self.host, &other.host) {
            (HostPattern::Net(own), HostPattern::Net(net)) => {
                own.contains(net)
                    && address::closed_range_containing(*net).is_none_or(|closed| closed.range.contains(own))
            }
            (own, HostPattern::Net(net)) => {
                *own == HostPattern::Public && address::closed_range_containing(*net).is_none()
            }
            (own, HostPattern::Public) => *own == HostPattern::Public,
            (_, HostPattern::Name(name) | HostPattern::Suffix(name)) => self.matches_name(name),
        };
        covers_hosts && self.ports.contains(other.ports.start()) && self.ports.contains(other.ports.end())
    }
}

fn parse_host(text: &str) -> Option<HostPattern> {
    let net = text.parse::<IpNet>().ok().map(|net| net.trunc());
    let net = net.or_else(|| text.parse().ok().map(address::unwrap_ipv4).map(IpNet::from));
    Some(match (net, text.strip_prefix("*.")) {
        _ if text == "*" => HostPattern::Public,
        (Some(net), _) => HostPattern::Net(net),
        (None, Some(suffix)) => HostPattern::Suffix(format!(".{}", normalize_host_name(suffix)?)),
        (None, None) => HostPattern::Name(normalize_host_name(text)?),
    })
}

fn parse_rule(text: &str) -> Option<EgressRule> {
    let parse_bracketed_host = |host: &str| {
        parse_host(host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host))
    };
    if let Some(host) = parse_bracketed_host(text) {
        return Some(EgressRule { host, ports: EVERY_PORT });
    }
    let (host, ports) =
        text.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.starts_with('['))?;
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    let ports = first.parse().ok()?..=last.parse().ok()?;
    (*ports.start() > 0 && !ports.is_empty())
        .then_some(EgressRule { host: parse_bracketed_host(host)?, ports })
}

impl FromStr for EgressRule {
    type Err = InvalidRequest;

    fn from_str(text: &str) -> Result<EgressRule, InvalidRequest> {
        parse_rule(text).ok_or_else(|| {
            InvalidRequest::policy(format!(
                "{} is no host; write an ASCII name, `*.suffix`, an address or a CIDR, with no scheme or path, and \
                 optionally `:PORT` or `:FIRST-LAST` (put IPv6 in brackets before a port)",
                quote(text)
            ))
        })
    }
}

impl fmt::Display for EgressRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = match &self.host {
            HostPattern::Public => "*".into(),
            HostPattern::Name(name) => name.clone(),
            HostPattern::Suffix(suffix) => format!("*{suffix}"),
            HostPattern::Net(net) if net.prefix_len() == net.max_prefix_len() => net.addr().to_string(),
            HostPattern::Net(net) => net.to_string(),
        };
        if self.ports == EVERY_PORT {
            return out.write_str(&host);
        }
        let first = self.ports.start();
        let last = self.ports.end();
        let ports = if first == last { first.to_string() } else { format!("{first}-{last}") };
        if host.contains(':') { write!(out, "[{host}]:{ports}") } else { write!(out, "{host}:{ports}") }
    }
}

impl Serialize for EgressRule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(text: &str) -> EgressRule {
        text.parse().unwrap()
    }

    #[test]
    fn every_form_is_read_and_written_back() {
        let forms = "* *:443 a.test *.a.test:80-90 10.0.0.0/8 10.0.0.0/8:5432 192.0.2.1 fd00::/8 [fd00::/8]:80 [::1]:1";
        for text in forms.split(' ') {
            assert_eq!(rule(text).to_string(), text);
        }
        assert_eq!(rule("A.Test."), rule("a.test"));
        assert_eq!(rule("::ffff:10.0.0.1"), rule("10.0.0.1"));
    }

    #[test]
    fn what_is_no_host_is_refused() {
        let texts = ",https://a.test,a.test/x,a.test:0,a.test:9-1,a.test:65536,*a.test,a.*.test,*.,a..test,a b,é.test,\
            2130706433,0x7f.1,127.1,10.0.0.0/33,fd00::/8:80";
        for text in texts.split(',') {
            assert_eq!(text.parse::<EgressRule>().unwrap_err().code, "invalid_policy", "{text}");
        }
    }

    #[test]
    fn a_suffix_matches_whole_labels_below_it() {
        let matches = ["x.a.test", "y.x.a.test", "a.test", "xa.test", "a.test.x"]
            .map(|name| rule("*.a.test").matches_name(name));
        assert_eq!(matches, [true, true, false, false, false]);
    }

    #[test]
    fn a_rule_covers_only_what_it_allows() {
        for (wide, narrow) in [
            ("*", "*.a.test"),
            ("*", "192.0.2.0/24"),
            ("*.a.test", "*.b.a.test:1"),
            ("10.0.0.0/8", "10.1.0.0/16:80"),
        ] {
            assert!(rule(wide).covers(&rule(narrow)) && !rule(narrow).covers(&rule(wide)), "{wide} {narrow}");
        }
        for (one, other) in
            [("*", "10.0.0.1"), ("0.0.0.0/0", "10.0.0.1"), ("*.a.test", "a.test"), ("a.test:443", "a.test")]
        {
            assert!(!rule(one).covers(&rule(other)), "{one} {other}");
        }
    }

    #[test]
    fn only_a_listing_within_a_closed_range_opens_it() {
        let opens = |listed: &str, address: &str, is_own| {
            let address = address.parse().unwrap();
            rule(listed).opens(address, address::closed_range_of(address, is_own).unwrap())
        };
        assert!(opens("10.0.0.0/8", "10.0.0.5", false) && opens("10.0.0.0/24", "::ffff:10.0.0.5", false));
        assert!(opens("169.254.169.254", "169.254.169.254", false) && opens("10.0.0.5", "10.0.0.5", true));
        assert!(!opens("10.0.0.0/8", "10.0.0.5", true) && !opens("10.0.1.0/24", "10.0.0.5", false));
        for listed in ["*", "0.0.0.0/0", "169.254.0.0/16"] {
            assert!(!opens(listed, "169.254.169.254", false), "{listed}");
        }
    }
}

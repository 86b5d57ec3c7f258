//! The entry point for fuzzing the proxy's parsers.

use flashpan_audit::AuditLog;
use flashpan_types::policy::{EgressRule, Policy};
use futures_util::FutureExt;

use crate::filter::EgressFilter;
use crate::{dns, sniff, udp};

/// Feeds `bytes` to each parser. The filter allows no host, so nothing is looked up.
pub fn fuzz(bytes: &[u8]) {
    let _ = sniff::recognise(bytes);
    udp::destination(bytes);
    let filter = EgressFilter::new("fuzz", Policy::default().network, AuditLog::default());
    let answer = dns::answer(bytes, &filter).now_or_never().expect("it waited for a lookup");
    assert!(answer.is_none_or(|answer| answer[6..8] == [0, 0]), "a name that is not allowed has an address");
    if let Ok(rule) = String::from_utf8_lossy(bytes).parse::<EgressRule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule), "a rule is not read as it is written");
    }
}

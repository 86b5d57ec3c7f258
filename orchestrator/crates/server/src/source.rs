//! Telling apart callers who have shown no credential, and limiting the work that each may cause.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Mutex;

use flashpan_host::lock;
use flashpan_types::OwnerId;
use flashpan_types::policy::TokenBucket;

/// Sources share buckets by a secret hash, so that the table does not grow with their number.
const BUCKETS: usize = 1024;
/// All addresses together may do as much as this many, each at its limit.
const ADDRESSES_AT_THEIR_LIMIT: u32 = 4;

/// A `Source` is where a request is from, as far as is known before its credential has been checked.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Source {
    /// An earlier request on the connection had this owner's credential.
    Owner(OwnerId),
    Address(IpAddr),
    /// Another node sent it, and has applied its own limit to the caller.
    Peer,
}

/// Returns the address that stands for `ip` in limits. An IPv6 host has a whole /64 to choose from.
pub fn network_of(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        ip @ IpAddr::V4(_) => ip,
    }
}

/// A `SourceRateLimit` limits some work for each source, and for all addresses together.
#[derive(Debug)]
pub struct SourceRateLimit {
    hasher: RandomState,
    by_address: Vec<Mutex<TokenBucket>>,
    all_addresses: Mutex<TokenBucket>,
    /// Keys and peers have buckets of their own, which no number of addresses can empty.
    by_owner: Vec<Mutex<TokenBucket>>,
    peers: Mutex<TokenBucket>,
}

impl SourceRateLimit {
    /// Returns a limit of `per_minute` units of work for each source.
    pub fn new(per_minute: u32) -> SourceRateLimit {
        let bucket = |sources| Mutex::new(TokenBucket::new(per_minute * sources));
        SourceRateLimit {
            hasher: RandomState::new(),
            by_address: (0..BUCKETS).map(|_| bucket(1)).collect(),
            all_addresses: bucket(ADDRESSES_AT_THEIR_LIMIT),
            by_owner: (0..BUCKETS).map(|_| bucket(1)).collect(),
            peers: bucket(ADDRESSES_AT_THEIR_LIMIT),
        }
    }

    /// Takes one unit, and says whether the source had one left.
    pub fn try_take(&self, source: &Source) -> bool {
        let index = usize::try_from(self.hasher.hash_one(source) % BUCKETS as u64).unwrap_or(0);
        match source {
            Source::Owner(_) => lock(&self.by_owner[index]).try_take(),
            Source::Address(_) => {
                lock(&self.by_address[index]).try_take() && lock(&self.all_addresses).try_take()
            }
            Source::Peer => lock(&self.peers).try_take(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_from_one_address_leaves_the_others_their_rate_and_many_leave_keys_theirs() {
        let limit = SourceRateLimit::new(10);
        let flood = |source: Source| (0..100).filter(|_| limit.try_take(&source)).count();
        let address = |number: u8| Source::Address([10, 0, 0, number].into());
        assert_eq!(flood(address(0)), 10);
        assert_eq!((1..100).map(address).map(flood).sum::<usize>(), 30);
        assert_eq!(flood(Source::Owner("a".into())), 10);
    }

    #[test]
    fn an_ipv6_network_is_one_address() {
        let network = |ip: &str| network_of(ip.parse().unwrap()).to_string();
        assert_eq!(["2001:db8::1:2", "::ffff:10.0.0.1"].map(network), ["2001:db8::", "10.0.0.1"]);
    }
}

//! The proxy: the only way out of a sandbox that has a network.
//!
//! ```text
//!   lookup ──allowed name──▶ resolved here, checked, answered with an alias
//!   connect to an alias or an address ──allowed port and address──▶ dialled from the host ──▶ relayed
//! ```
//!
//! Each sandbox has sockets of its own, so whatever arrives on them is known to be that sandbox's.

#![forbid(unsafe_code)]

mod client;
mod dns;
mod http;
mod judge;
mod mask;
mod metered;
mod relay;
mod tls;

use std::sync::Arc;

use anyhow::Result;
use flashpan_host::gateway::Gateway;
use flashpan_host::scaled_timeout;
use flashpan_types::policy::Denial;
use tokio::net::{TcpListener, UdpSocket};
use tokio::task::JoinSet;

pub use self::client::Errand;
pub use self::judge::{Judge, Names};
pub use self::tls::Tls;

/// The proxy's service to one run. Dropping it cuts every connection.
#[derive(Debug)]
pub struct ProxySession {
    pub judge: Arc<Judge>,
    datagrams: Arc<UdpSocket>,
    tasks: JoinSet<()>,
}

impl ProxySession {
    pub fn start(gateway: Gateway, judge: Judge, tls: &Arc<Tls>) -> Result<ProxySession> {
        let (judge, mut tasks) = (Arc::new(judge), JoinSet::new());
        tasks.spawn(dns::serve(UdpSocket::from_std(gateway.resolver)?, Arc::clone(&judge)));
        let datagrams = Arc::new(UdpSocket::from_std(gateway.datagrams)?);
        tasks.spawn(dns::overhear(Arc::clone(&datagrams), Arc::clone(&judge)));
        for listener in gateway.listeners {
            tasks.spawn(relay::serve(TcpListener::from_std(listener)?, Arc::clone(&judge), Arc::clone(tls)));
        }
        Ok(ProxySession { judge, datagrams, tasks })
    }

    /// What was denied, and how many bytes passed. First, what the program sent as it ended gets through.
    pub async fn finish(mut self) -> (Vec<Denial>, u64) {
        drop(tokio::time::timeout(scaled_timeout(2), self.judge.sending.write()).await);
        self.tasks.shutdown().await;
        dns::overhear_the_rest(&self.datagrams, &self.judge);
        (self.judge.denials(), self.judge.bytes_moved())
    }
}

/// The judge allows no host, so nothing is looked up.
#[cfg(feature = "fuzz")]
pub fn fuzz(bytes: &[u8]) {
    drop(relay::recognise(bytes));
    dns::destination(bytes);
    let judge = Judge::new("fuzz", flashpan_types::policy::Policy::default().network, Default::default());
    let answer =
        futures_util::FutureExt::now_or_never(dns::answer(bytes, &judge)).expect("it waited for a lookup");
    assert!(answer.is_none_or(|answer| answer[6..8] == [0, 0]), "a name that is not allowed has an address");
    if let Ok(rule) = String::from_utf8_lossy(bytes).parse::<flashpan_types::policy::Rule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule), "a rule is not read as it is written");
    }
}

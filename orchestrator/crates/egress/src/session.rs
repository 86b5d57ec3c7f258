//! The tasks that serve one sandbox's sockets.

use std::sync::Arc;

use anyhow::Result;
use flashpan_host::gateway::Gateway;
use flashpan_host::scaled_timeout;
use flashpan_types::policy::Denial;
use tokio::net::{TcpListener, UdpSocket};
use tokio::task::JoinSet;

use crate::filter::EgressFilter;
use crate::tls::TlsInterceptor;
use crate::{dns, relay, udp};

/// A `ProxySession` serves the traffic of one run or one instance. Dropping it cuts every connection.
#[derive(Debug)]
pub struct ProxySession {
    pub filter: Arc<EgressFilter>,
    datagrams: Arc<UdpSocket>,
    tasks: JoinSet<()>,
}

impl ProxySession {
    /// Starts serving the gateway's sockets, with every decision left to `filter`.
    pub fn start(gateway: Gateway, filter: EgressFilter, tls: &Arc<TlsInterceptor>) -> Result<ProxySession> {
        let filter = Arc::new(filter);
        let mut tasks = JoinSet::new();
        tasks.spawn(dns::serve(UdpSocket::from_std(gateway.resolver)?, Arc::clone(&filter)));
        let datagrams = Arc::new(UdpSocket::from_std(gateway.datagrams)?);
        tasks.spawn(udp::report_datagrams(Arc::clone(&datagrams), Arc::clone(&filter)));
        for listener in gateway.listeners {
            tasks.spawn(relay::serve(TcpListener::from_std(listener)?, Arc::clone(&filter), Arc::clone(tls)));
        }
        Ok(ProxySession { filter, datagrams, tasks })
    }

    /// Lets through what the program sent as it ended, and then stops. Returns what was denied, and how many bytes passed.
    pub async fn finish(mut self) -> (Vec<Denial>, u64) {
        let _ = tokio::time::timeout(scaled_timeout(2), self.filter.sending.write()).await;
        self.tasks.shutdown().await;
        udp::report_queued_datagrams(&self.datagrams, &self.filter);
        (self.filter.denials(), self.filter.bytes_moved())
    }
}

//! Relays a sandbox's TCP connections.
//!
//! A connection's first bytes say how it is relayed. TLS and HTTP name a host, which must be allowed too, since one
//! address may serve many hosts.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::filter::{Denied, Destination, EgressFilter};
use crate::http::HttpRelay;
use crate::metered::{self, MeteredStream};
use crate::sniff::{Protocol, sniff};
use crate::tls::TlsInterceptor;
use crate::upstream::{dial, without_delay};

/// Accepts connections, and relays those that the filter admits, until the task is dropped.
pub async fn serve(listener: TcpListener, filter: Arc<EgressFilter>, tls: Arc<TlsInterceptor>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The host is out of descriptors, for now.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        // The connection was redirected here unchanged, so its local address is what the sandbox dialled.
        match stream.local_addr().map_err(|_| Denied).and_then(|dialled| filter.admit(dialled)) {
            Ok(target) => {
                connections.spawn(relay(stream, target, Arc::clone(&filter), Arc::clone(&tls)));
            }
            Err(Denied) => metered::reset_on_close(&stream),
        }
    }
}

async fn relay(stream: TcpStream, target: Destination, filter: Arc<EgressFilter>, tls: Arc<TlsInterceptor>) {
    let mut client = MeteredStream::new(without_delay(stream), Arc::clone(&filter), target.label());
    let Ok(mut server) = dial(&target, &filter).await else { return client.reset_on_close() };
    let protocol = match sniff(&mut client, &server).await {
        Ok(protocol) => protocol,
        Err(error) => {
            if error.kind() == io::ErrorKind::InvalidData {
                let message =
                    format!("the proxy cannot tell what host it names; use TLS 1.2 or later: {error}");
                filter.deny("connect", &target.label(), "tls", &message);
            }
            return client.reset_on_close();
        }
    };

    let has_secret = filter.network.secrets.iter().any(|secret| secret.is_for(&target.host, target.port));
    match protocol {
        Protocol::Http => return HttpRelay::new(target, filter, None, server).serve(client).await,
        Protocol::Tls(_) if has_secret => {
            match tls.accept(&target.host, client).await {
                Ok(client) => HttpRelay::new(target, filter, Some(tls), server).serve(client).await,
                Err(error) => {
                    let message = format!(
                        "the program must trust the proxy's certificate for a secret to be added: {error}"
                    );
                    filter.deny("connect", &target.label(), "tls", &message);
                }
            }
            return;
        }
        Protocol::Tls(Some(name)) if filter.check_claimed_host(&target, "connect", &name).is_err() => {
            return client.reset_on_close();
        }
        Protocol::Tls(_) | Protocol::Other => {}
    }
    if tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, 32 << 10, 32 << 10).await.is_err() {
        client.reset_on_close();
    }
}

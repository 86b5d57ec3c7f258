//! Sends a query to many nodes at once, and answers the queries of other nodes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::Message;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::node::{Node, query_subject};
use crate::queries::{NodeQuery, NodeRequirements};

/// A node works on at most this many capacity queries at once, and ignores any more.
const MAX_CAPACITY_QUERIES: usize = 256;
/// One query goes to at most this many peers at once.
const MAX_FAN_OUT: usize = 256;

impl Node {
    /// Sends `query` to every peer, and returns each reply that is not null with the id of its node.
    pub async fn query_peers<T: DeserializeOwned>(&self, query: &NodeQuery) -> Vec<(T, String)> {
        let query_peer = |peer: String| async move {
            let reply = self.query::<Option<T>>(&peer, query).await.flatten()?;
            Some((reply, peer))
        };
        let replies =
            futures_util::stream::iter(self.peers().await).map(query_peer).buffer_unordered(MAX_FAN_OUT);
        replies.collect::<Vec<_>>().await.into_iter().flatten().collect()
    }

    /// Asks up to `max_peers` random peers whether they meet `requirements`.
    ///
    /// Returns the load and the id of each that does, the least busy first.
    pub async fn capable_peers(
        &self,
        requirements: &NodeRequirements,
        max_peers: usize,
        timeout: Duration,
    ) -> Vec<(f64, String)> {
        let mut peers = self.peers().await;
        peers.retain(|peer| !self.cluster.is_draining(peer));
        peers.sort_by_cached_key(|_| flashpan_host::random::<4>());
        let query = &NodeQuery::Capacity(requirements.clone());
        let query_peer = |peer: String| async move {
            let reply = tokio::time::timeout(timeout, self.query::<Option<f64>>(&peer, query)).await.ok()?;
            Some((reply.flatten()?, peer))
        };
        let replies = futures_util::future::join_all(peers.into_iter().take(max_peers).map(query_peer)).await;
        let mut capable: Vec<_> = replies.into_iter().flatten().collect();
        capable.sort_by(|(one_load, _), (other_load, _)| one_load.total_cmp(other_load));
        capable
    }

    /// Starts a task that answers other nodes' queries with `handler`.
    pub async fn serve_queries<F: Future<Output = Value> + Send + 'static>(
        self: &Arc<Self>,
        handler: impl Fn(NodeQuery) -> F + Send + 'static,
    ) -> Result<()> {
        let cluster = Arc::clone(&self.cluster);
        let capacity_permits = Arc::new(Semaphore::new(MAX_CAPACITY_QUERIES));
        let mut requests = cluster.client.subscribe(query_subject(&self.id)).await?;
        tokio::spawn(async move {
            while let Some(Message { subject, reply, payload, .. }) = requests.next().await {
                let request = cluster.cipher.decrypt_json::<(String, NodeQuery)>(&subject, &payload);
                let Ok((nonce, query)) = request else { continue };
                let Some(reply_subject) = reply else { continue };
                // Only a capacity query may wait, and it must not keep the other kinds from being answered.
                let permit = if matches!(query, NodeQuery::Capacity(_)) {
                    let Ok(permit) = Arc::clone(&capacity_permits).try_acquire_owned() else { continue };
                    Some(permit)
                } else {
                    None
                };
                let response = handler(query);
                let cluster = Arc::clone(&cluster);
                tokio::spawn(async move {
                    let payload = cluster.cipher.encrypt_json(&nonce, &response.await);
                    let _ = cluster.client.publish(reply_subject, payload).await;
                    drop(permit);
                });
            }
        });
        Ok(())
    }
}

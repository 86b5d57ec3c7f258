//! Short questions that one node asks another, or all.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::{Message, Request};
use flashpan_host::scaled_timeout;
use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Semaphore;

use super::nodes::Node;

const MAX_ANSWERING: usize = 256;
const AT_ONCE: usize = 256;

/// What a node must have to run something.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Needs {
    /// The id of the caller's key.
    pub owner: OwnerId,
    /// A node that has not heard of a created key yet would take it for the operator's.
    pub is_created: bool,
    pub tier: Tier,
    pub images: Vec<String>,
}

/// Each is answered with what its comment says, or with null for no.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Question {
    /// The id of its process.
    IsThere,
    /// How busy it is, if it could run this.
    Room(Needs),
    /// The id of the key's sandbox, snapshot or build that has this name, or was made with this `Idempotency-Key`.
    Has { owner: OwnerId, name: Option<String>, request_key: Option<String> },
    /// The owner of its sandbox that would let this request in.
    Admits { method: String, uri: String, headers: Vec<(String, String)> },
}

impl Node {
    /// Absent if the node did not answer.
    pub async fn ask<T: DeserializeOwned>(&self, node: &str, question: &Question) -> Option<T> {
        let (cluster, subject) = (&self.cluster, format!("flashpan.node.{node}.ask"));
        // An answer is bound to its question by this, so an old one cannot be played again.
        let nonce = hex::encode(flashpan_host::random::<12>());
        let (payload, limit) = (cluster.seal.write(&subject, &(&nonce, question)), scaled_timeout(2));
        let asking =
            cluster.client.send_request(subject, Request::new().payload(payload).timeout(Some(limit)));
        let answer =
            tokio::time::timeout(limit, cluster.is_connected().then_some(asking)?).await.ok()?.ok()?;
        cluster.seal.read(&nonce, &answer.payload).ok()
    }

    /// The answers of all the other nodes that say yes, each with its node.
    pub async fn find<T: DeserializeOwned>(&self, question: &Question) -> Vec<(T, String)> {
        let ask = |node: String| async move { Some((self.ask::<Option<T>>(&node, question).await??, node)) };
        let answers = futures_util::stream::iter(self.peers().await).map(ask).buffer_unordered(AT_ONCE);
        answers.collect::<Vec<_>>().await.into_iter().flatten().collect()
    }

    /// Of a few other nodes taken at random, those that could run it, each with how busy it is. The least busy is first.
    pub async fn offers(&self, needs: &Needs, most: usize, limit: Duration) -> Vec<(f64, String)> {
        let (mut peers, question) = (self.peers().await, Question::Room(needs.clone()));
        peers.retain(|peer| !self.cluster.is_draining(peer));
        peers.sort_by_cached_key(|_| flashpan_host::random::<4>());
        let question = &question;
        let ask = |node: String| async move {
            Some((tokio::time::timeout(limit, self.ask::<Option<f64>>(&node, question)).await.ok()???, node))
        };
        let answers = futures_util::future::join_all(peers.into_iter().take(most).map(ask)).await;
        let mut offers: Vec<_> = answers.into_iter().flatten().collect();
        offers.sort_by(|one, other| one.0.total_cmp(&other.0));
        offers
    }

    pub async fn answer<F: Future<Output = Value> + Send + 'static>(
        self: &Arc<Self>,
        answer: impl Fn(Question) -> F + Send + 'static,
    ) -> Result<()> {
        let (cluster, turns) = (Arc::clone(&self.cluster), Arc::new(Semaphore::new(MAX_ANSWERING)));
        let mut questions = cluster.client.subscribe(format!("flashpan.node.{}.ask", self.id)).await?;
        tokio::spawn(async move {
            while let Some(Message { subject, reply, payload, .. }) = questions.next().await {
                let asked = cluster.seal.read::<(String, Question)>(&subject, &payload);
                let (Ok((nonce, question)), Some(reply)) = (asked, reply) else { continue };
                // Only this kind may wait, and it must not keep the others from being answered.
                let turn =
                    matches!(question, Question::Room(_)).then(|| Arc::clone(&turns).try_acquire_owned());
                let Ok(turn) = turn.transpose() else { continue };
                let (answer, cluster) = (answer(question), Arc::clone(&cluster));
                tokio::spawn(async move {
                    let payload = cluster.seal.write(&nonce, &answer.await);
                    drop((cluster.client.publish(reply, payload).await, turn));
                });
            }
        });
        Ok(())
    }
}

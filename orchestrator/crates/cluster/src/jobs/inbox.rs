//! Pulling one sample at a time on a subscription that is kept. `fetch` makes one for each, which costs NATS a tenth more CPU.

use anyhow::{Context, Result, bail};
use async_nats::jetstream::Message;
use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::consumer::pull::BatchConfig;
use async_nats::{StatusCode, Subscriber};
use futures_util::StreamExt;

use crate::Cluster;

/// For one job's queue.
#[derive(Debug, Default)]
pub struct Inbox(Option<(String, Subscriber)>);

impl Inbox {
    /// Absent if the queue is empty.
    pub async fn pull(&mut self, cluster: &Cluster, consumer: &PullConsumer) -> Result<Option<Message>> {
        // It is put back only with a sample, so that a late answer to one pull is never taken for the next's.
        let (subject, mut answers) = match self.0.take() {
            Some(kept) => kept,
            None => {
                let subject = cluster.client.new_inbox();
                (subject.clone(), cluster.client.subscribe(subject).await?)
            }
        };
        let one = BatchConfig { batch: 1, no_wait: true, ..Default::default() };
        consumer.request_batch(one, subject.clone().into()).await?;
        let message = answers.next().await.context("the connection to NATS is closed")?;
        match message.status.unwrap_or(StatusCode::OK) {
            StatusCode::OK => {
                self.0 = Some((subject, answers));
                Ok(Some(Message { message, context: cluster.jetstream.clone() }))
            }
            StatusCode::NOT_FOUND | StatusCode::TIMEOUT => Ok(None),
            status => bail!("its queue answers {status} {}", message.description.unwrap_or_default()),
        }
    }
}

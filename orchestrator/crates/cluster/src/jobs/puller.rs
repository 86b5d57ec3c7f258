//! Pulls one sample at a time on a subscription that is reused.
//!
//! The client's own `fetch` subscribes for each pull, which costs NATS a tenth more CPU.

use anyhow::{Context, Result, bail};
use async_nats::jetstream::Message;
use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::consumer::pull::BatchConfig;
use async_nats::{StatusCode, Subscriber};
use futures_util::StreamExt;

use crate::cluster::Cluster;

/// A `SamplePuller` pulls from one job's work queue for one worker.
#[derive(Debug, Default)]
pub struct SamplePuller {
    inbox: Option<ReplyInbox>,
}

#[derive(Debug)]
struct ReplyInbox {
    subject: String,
    replies: Subscriber,
}

impl SamplePuller {
    /// Returns the next sample's message, or `None` if the queue is empty.
    pub async fn pull(&mut self, cluster: &Cluster, consumer: &PullConsumer) -> Result<Option<Message>> {
        // The inbox is kept only after a sample, so that a late reply to one pull is never taken for the next one's.
        let mut inbox = match self.inbox.take() {
            Some(inbox) => inbox,
            None => {
                let subject = cluster.client.new_inbox();
                let replies = cluster.client.subscribe(subject.clone()).await?;
                ReplyInbox { subject, replies }
            }
        };
        let one_message = BatchConfig { batch: 1, no_wait: true, ..Default::default() };
        consumer.request_batch(one_message, inbox.subject.clone().into()).await?;
        let message = inbox.replies.next().await.context("the connection to NATS is closed")?;
        match message.status.unwrap_or(StatusCode::OK) {
            StatusCode::OK => {
                self.inbox = Some(inbox);
                Ok(Some(Message { message, context: cluster.jetstream.clone() }))
            }
            StatusCode::NOT_FOUND | StatusCode::TIMEOUT => Ok(None),
            status => bail!("its queue answers {status} {}", message.description.unwrap_or_default()),
        }
    }
}

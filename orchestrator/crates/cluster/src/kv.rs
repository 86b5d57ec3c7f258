//! Uses a JetStream stream as an encrypted key-value store: the last message on each subject is that key's value.

use std::time::SystemTime;

use anyhow::{Result, bail};
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{self, RawMessageError, RawMessageErrorKind, Stream};
use async_nats::jetstream::{Context, ErrorCode};
use futures_util::TryStreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cipher::{DecryptError, MessageCipher};

/// A write that expects this revision succeeds only if its key has no value yet.
pub const NEW_KEY: u64 = 0;

/// A `KvStream` is a handle to one stream, which need not exist yet.
#[derive(Debug, Clone)]
pub struct KvStream {
    jetstream: Context,
    cipher: MessageCipher,
    name: String,
    /// A key's subject is this prefix, which ends with a dot, and then the key.
    subject_prefix: String,
}

/// A `KvEntry` is one stored value with its key.
#[derive(Debug, Clone)]
pub struct KvEntry<T> {
    pub key: String,
    /// This is the message's sequence number in the stream.
    pub revision: u64,
    pub stored_at: SystemTime,
    pub value: T,
}

fn none_if_missing(message: Result<StreamMessage, RawMessageError>) -> Result<Option<StreamMessage>> {
    match message {
        Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
        message => Ok(Some(message?)),
    }
}

impl KvStream {
    /// Returns a handle. The path `job.ID` names the stream `FLASHPAN_JOB_ID`, on the subjects `flashpan.job.ID.>`.
    pub fn new(jetstream: &Context, cipher: &MessageCipher, path: &str) -> KvStream {
        KvStream {
            jetstream: jetstream.clone(),
            cipher: cipher.clone(),
            name: format!("flashpan_{path}").replace('.', "_").to_uppercase(),
            subject_prefix: format!("flashpan.{path}."),
        }
    }

    /// Returns the basic configuration with which the stream is created.
    pub fn config(&self, replicas: usize) -> stream::Config {
        stream::Config {
            name: self.name.clone(),
            subjects: vec![self.subject(">")],
            num_replicas: replicas,
            ..Default::default()
        }
    }

    /// Returns the NATS client's handle to the stream.
    pub async fn stream(&self) -> Result<Stream<()>> {
        Ok(self.jetstream.get_stream_no_info(&self.name).await?)
    }

    /// Returns the stream's configuration and state, or `None` if the stream does not exist.
    pub async fn info(&self) -> Result<Option<stream::Info>> {
        match self.jetstream.request(format!("STREAM.INFO.{}", self.name), &serde_json::json!({})).await? {
            Response::Ok(info) => Ok(Some(info)),
            Response::Err { error } if error.error_code() == ErrorCode::STREAM_NOT_FOUND => Ok(None),
            Response::Err { error } => bail!(error),
        }
    }

    /// Deletes the stream, if it exists.
    pub async fn delete_stream(&self) -> Result<()> {
        if let Err(error) = self.jetstream.delete_stream(&self.name).await
            && self.info().await?.is_some()
        {
            bail!(error);
        }
        Ok(())
    }

    fn subject(&self, key: &str) -> String {
        format!("{}{key}", self.subject_prefix)
    }

    /// Decrypts and parses a message of this stream.
    pub fn decode<T: DeserializeOwned>(&self, message: &StreamMessage) -> Result<KvEntry<T>> {
        Ok(KvEntry {
            key: message.subject.strip_prefix(&self.subject_prefix).unwrap_or_default().into(),
            revision: message.sequence,
            stored_at: message.time.into(),
            value: self.cipher.decrypt_json(&message.subject, &message.payload)?,
        })
    }

    /// Returns the latest value of `key`, from the stream's leader.
    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<KvEntry<T>>> {
        let message = self.stream().await?.get_last_raw_message_by_subject(&self.subject(key)).await;
        none_if_missing(message)?.map(|message| self.decode(&message)).transpose()
    }

    /// Returns a value that never changes. Any replica may answer, which is cheaper; if it lags, the leader is asked.
    pub async fn get_immutable<T: DeserializeOwned>(&self, key: &str) -> Result<Option<KvEntry<T>>> {
        match self.stream().await?.direct_get_last_for_subject(self.subject(key)).await {
            Ok(message) => self.decode(&message).map(Some),
            Err(_) => self.get(key).await,
        }
    }

    /// Returns the message with this sequence number, still encrypted, from any replica that has it.
    pub async fn message_at(&self, revision: u64) -> Result<Option<StreamMessage>> {
        let stream = self.stream().await?;
        match stream.direct_get(revision).await {
            Ok(message) => Ok(Some(message)),
            Err(_) => none_if_missing(stream.get_raw_message(revision).await),
        }
    }

    /// Returns the first entry after `revision`, and advances `revision` to it. Forged messages are skipped.
    pub async fn next<T: DeserializeOwned>(&self, revision: &mut u64) -> Result<Option<KvEntry<T>>> {
        let stream = self.stream().await?;
        let all_keys = self.subject(">");
        while let Some(message) =
            none_if_missing(stream.get_first_raw_message_by_subject(&all_keys, *revision + 1).await)?
        {
            *revision = message.sequence;
            match self.decode(&message) {
                Err(error) if error.is::<DecryptError>() => tracing::warn!("{error}"),
                entry => return entry.map(Some),
            }
        }
        Ok(None)
    }

    /// Stores `value` under `key`, and returns whether it was stored.
    ///
    /// With an `expected_revision` this is a compare-and-swap: that must be the key's last revision, or [`NEW_KEY`].
    pub async fn put(
        &self,
        key: &str,
        value: &impl Serialize,
        expected_revision: Option<u64>,
    ) -> Result<bool> {
        let subject = self.subject(key);
        let mut message = PublishMessage::build().payload(self.cipher.encrypt_json(&subject, value));
        if let Some(revision) = expected_revision {
            message = message.expected_last_subject_sequence(revision);
        }
        match self.jetstream.send_publish(subject, message).await?.await {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Purges `key` from the stream, and leaves no tombstone.
    pub async fn purge(&self, key: &str) -> Result<()> {
        self.stream().await?.purge().filter(self.subject(key)).await?;
        Ok(())
    }

    /// Returns the keys that match `pattern`, sorted. The pattern may have NATS's wildcards.
    pub async fn keys(&self, pattern: &str) -> Result<Vec<String>> {
        let subjects = self.stream().await?.info_with_subjects(self.subject(pattern)).await?;
        let mut keys: Vec<_> = subjects
            .map_ok(|(subject, _)| subject[self.subject_prefix.len()..].to_owned())
            .try_collect()
            .await?;
        keys.sort();
        Ok(keys)
    }
}

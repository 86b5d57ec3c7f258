//! Uses a JetStream stream as an encrypted key-value store: the last message on each subject is that key's value.

use std::time::SystemTime;

use anyhow::{Result, bail};
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{self, RawMessageError, RawMessageErrorKind, Stream};
use async_nats::jetstream::{Context, ErrorCode};
use axum::body::Bytes;
use futures_util::TryStreamExt;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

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
    /// This is true if any replica of the stream answers reads.
    has_direct_reads: bool,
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
    /// Returns a handle. The path `data.0` names the stream `FLASHPAN_DATA_0`, on the subjects `flashpan.data.0.>`.
    pub fn new(jetstream: &Context, cipher: &MessageCipher, path: &str) -> KvStream {
        KvStream {
            jetstream: jetstream.clone(),
            cipher: cipher.clone(),
            name: format!("flashpan_{path}").replace('.', "_").to_uppercase(),
            subject_prefix: format!("flashpan.{path}."),
            has_direct_reads: false,
        }
    }

    /// Returns a handle to another stream, on the same connection.
    pub fn other_stream(&self, name: String, subject_prefix: String) -> KvStream {
        KvStream { name, subject_prefix, has_direct_reads: false, ..self.clone() }
    }

    /// Says that the stream lets any replica answer reads. An old NATS ignores such a read on any other stream.
    pub fn with_direct_reads(self) -> KvStream {
        KvStream { has_direct_reads: true, ..self }
    }

    /// Returns a handle to the keys that start with `token` and a dot.
    pub fn below(&self, token: &str) -> KvStream {
        KvStream { subject_prefix: format!("{}{token}.", self.subject_prefix), ..self.clone() }
    }

    /// Returns the basic configuration with which the stream is created.
    pub fn config(&self, replicas: usize) -> stream::Config {
        stream::Config {
            name: self.name.clone(),
            subjects: vec![self.subject(">")],
            num_replicas: replicas,
            allow_direct: self.has_direct_reads,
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

    /// Returns the revision of the last message that the stream has stored, or 0 if the stream does not exist.
    pub async fn last_revision(&self) -> Result<u64> {
        Ok(self.info().await?.map_or(0, |info| info.state.last_sequence))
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

    /// Returns the subject of `key`.
    pub fn subject(&self, key: &str) -> String {
        format!("{}{key}", self.subject_prefix)
    }

    /// Returns the key of `message`, or `None` if the message is not below this handle.
    pub fn key_of<'a>(&self, message: &'a StreamMessage) -> Option<&'a str> {
        message.subject.strip_prefix(&self.subject_prefix)
    }

    /// Decrypts and parses a message of this stream.
    pub fn decode<T: DeserializeOwned>(&self, message: &StreamMessage) -> Result<KvEntry<T>> {
        Ok(KvEntry {
            key: self.key_of(message).unwrap_or_default().into(),
            revision: message.sequence,
            stored_at: message.time.into(),
            value: self.cipher.decrypt_json(&message.subject, &message.payload)?,
        })
    }

    /// Returns the last message of `key`, still encrypted, from the stream's leader.
    pub async fn last_message(&self, key: &str) -> Result<Option<StreamMessage>> {
        none_if_missing(self.stream().await?.get_last_raw_message_by_subject(&self.subject(key)).await)
    }

    /// Returns the revision of the latest value of `key`.
    pub async fn revision_of(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.last_message(key).await?.map(|message| message.sequence))
    }

    /// Returns the latest value of `key`, from the stream's leader.
    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<KvEntry<T>>> {
        self.last_message(key).await?.map(|message| self.decode(&message)).transpose()
    }

    /// Any replica may answer for a key that never changes, which is cheaper. If that replica lags, the leader is asked.
    async fn immutable_message(&self, key: &str) -> Result<Option<StreamMessage>> {
        if self.has_direct_reads
            && let Ok(message) = self.stream().await?.direct_get_last_for_subject(self.subject(key)).await
        {
            return Ok(Some(message));
        }
        self.last_message(key).await
    }

    /// Returns a value that never changes.
    pub async fn get_immutable<T: DeserializeOwned>(&self, key: &str) -> Result<Option<KvEntry<T>>> {
        self.immutable_message(key).await?.map(|message| self.decode(&message)).transpose()
    }

    /// Returns what [`KvStream::put_bytes`] stored.
    pub async fn get_bytes(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let message = self.immutable_message(key).await?;
        Ok(message.map(|message| self.cipher.decrypt(&message.subject, &message.payload)).transpose()?)
    }

    /// Returns the message with this sequence number, still encrypted, from any replica that has it.
    pub async fn message_at(&self, revision: u64) -> Result<Option<StreamMessage>> {
        let stream = self.stream().await?;
        if self.has_direct_reads
            && let Ok(message) = stream.direct_get(revision).await
        {
            return Ok(Some(message));
        }
        none_if_missing(stream.get_raw_message(revision).await)
    }

    /// Returns the first message after `revision` whose key matches `pattern`, from the stream's leader.
    pub async fn first_message_after(&self, pattern: &str, revision: u64) -> Result<Option<StreamMessage>> {
        let stream = self.stream().await?;
        none_if_missing(stream.get_first_raw_message_by_subject(self.subject(pattern), revision + 1).await)
    }

    /// Returns the first entry after `revision`, and advances `revision` to it. Forged messages are skipped.
    pub async fn next<T: DeserializeOwned>(&self, revision: &mut u64) -> Result<Option<KvEntry<T>>> {
        while let Some(message) = self.first_message_after(">", *revision).await? {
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
        self.publish(key, self.cipher.encrypt_json(&self.subject(key), value), expected_revision).await
    }

    /// Stores `bytes` under `key`, unless the key has a value already.
    pub async fn put_bytes(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        self.publish(key, self.cipher.encrypt(&self.subject(key), bytes), Some(NEW_KEY)).await?;
        Ok(())
    }

    /// Does what [`KvStream::put`] does with a payload that is stored as it is.
    pub async fn publish(&self, key: &str, payload: Bytes, expected_revision: Option<u64>) -> Result<bool> {
        let mut message = PublishMessage::build().payload(payload);
        if let Some(revision) = expected_revision {
            message = message.expected_last_subject_sequence(revision);
        }
        match self.jetstream.send_publish(self.subject(key), message).await?.await {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Removes the message with this sequence number, if it is there.
    ///
    /// Nothing is ever purged by subject. When a clustered nats-server 2.9 restarts, it replays such a purge without its
    /// subject, and so empties the stream. Nor does it give the purged bytes back to the account.
    pub async fn remove_at(&self, revision: u64) -> Result<()> {
        let request = serde_json::json!({"seq": revision, "no_erase": true});
        let subject = format!("STREAM.MSG.DELETE.{}", self.name);
        if let Response::<IgnoredAny>::Err { error } = self.jetstream.request(subject, &request).await?
            && none_if_missing(self.stream().await?.get_raw_message(revision).await)?.is_some()
        {
            bail!(error);
        }
        Ok(())
    }

    /// Removes `key` from the stream, and leaves no tombstone.
    pub async fn remove(&self, key: &str) -> Result<()> {
        // A value that is stored meanwhile is removed as well.
        while let Some(revision) = self.revision_of(key).await? {
            self.remove_at(revision).await?;
        }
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

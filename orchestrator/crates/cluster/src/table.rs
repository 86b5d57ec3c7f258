//! A JetStream stream as a table: the last message on each subject is that key's value.

use anyhow::{Result, bail};
use async_nats::jetstream::Context;
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use async_nats::jetstream::stream::{self, RawMessageError, RawMessageErrorKind, Stream};
use futures_util::TryStreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::seal::{Forged, Seal};

#[derive(Debug, Clone)]
pub struct Table {
    jetstream: Context,
    seal: Seal,
    name: String,
    /// Of its subjects, with the last dot.
    prefix: String,
}

#[derive(Debug, Clone)]
pub struct Entry<T> {
    pub key: String,
    /// Its place in the stream.
    pub revision: u64,
    pub stored: std::time::SystemTime,
    pub value: T,
}

fn found(message: Result<StreamMessage, RawMessageError>) -> Result<Option<StreamMessage>> {
    match message {
        Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
        message => Ok(Some(message?)),
    }
}

impl Table {
    /// `job.ID` is the stream `FLASHPAN_JOB_ID`, on the subjects `flashpan.job.ID.>`.
    pub fn new(jetstream: &Context, seal: &Seal, path: &str) -> Table {
        let prefix = format!("flashpan.{path}.");
        let name = format!("flashpan_{path}").replace('.', "_").to_uppercase();
        Table { jetstream: jetstream.clone(), seal: seal.clone(), name, prefix }
    }

    pub fn config(&self, replicas: usize) -> stream::Config {
        let (name, subjects) = (self.name.clone(), vec![format!("{}>", self.prefix)]);
        stream::Config { name, subjects, num_replicas: replicas, ..Default::default() }
    }

    pub async fn stream(&self) -> Result<Stream<()>> {
        Ok(self.jetstream.get_stream_no_info(&self.name).await?)
    }

    /// Absent if there is no such stream.
    pub async fn state(&self) -> Result<Option<stream::Info>> {
        use async_nats::jetstream::ErrorCode;
        use async_nats::jetstream::response::Response;
        match self.jetstream.request(format!("STREAM.INFO.{}", self.name), &serde_json::json!({})).await? {
            Response::Ok(info) => Ok(Some(info)),
            Response::Err { error } if error.error_code() == ErrorCode::STREAM_NOT_FOUND => Ok(None),
            Response::Err { error } => bail!(error),
        }
    }

    pub async fn destroy(&self) -> Result<()> {
        if let Err(error) = self.jetstream.delete_stream(&self.name).await
            && self.state().await?.is_some()
        {
            bail!(error);
        }
        Ok(())
    }

    fn subject(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn read<T: DeserializeOwned>(&self, message: &StreamMessage) -> Result<Entry<T>> {
        Ok(Entry {
            key: message.subject.strip_prefix(&self.prefix).unwrap_or_default().into(),
            revision: message.sequence,
            stored: message.time.into(),
            value: self.seal.read(&message.subject, &message.payload)?,
        })
    }

    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Entry<T>>> {
        let message = found(self.stream().await?.get_last_raw_message_by_subject(&self.subject(key)).await)?;
        message.map(|message| self.read(&message)).transpose()
    }

    /// For a value that never changes. Any replica may answer, which is cheaper, and one that lags is passed over.
    pub async fn get_fixed<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Entry<T>>> {
        match self.stream().await?.direct_get_last_for_subject(self.subject(key)).await {
            Ok(message) => self.read(&message).map(Some),
            Err(_) => self.get(key).await,
        }
    }

    pub async fn at(&self, revision: u64) -> Result<Option<StreamMessage>> {
        let stream = self.stream().await?;
        match stream.direct_get(revision).await {
            Ok(message) => Ok(Some(message)),
            Err(_) => found(stream.get_raw_message(revision).await),
        }
    }

    /// The first entry after `revision`, which is moved on. Forgeries are passed over.
    pub async fn next<T: DeserializeOwned>(&self, revision: &mut u64) -> Result<Option<Entry<T>>> {
        let (stream, all) = (self.stream().await?, self.subject(">"));
        while let Some(message) = found(stream.get_first_raw_message_by_subject(&all, *revision + 1).await)? {
            *revision = message.sequence;
            match self.read(&message) {
                Err(error) if error.is::<Forged>() => tracing::warn!("{error}"),
                entry => return entry.map(Some),
            }
        }
        Ok(None)
    }

    /// With a `revision`, only if that is the key's last, or is 0 and the key is new. Returns whether it was stored.
    pub async fn put(&self, key: &str, value: &impl Serialize, revision: Option<u64>) -> Result<bool> {
        let subject = self.subject(key);
        let mut message = PublishMessage::build().payload(self.seal.write(&subject, value));
        if let Some(revision) = revision {
            message = message.expected_last_subject_sequence(revision);
        }
        match self.jetstream.send_publish(subject, message).await?.await {
            Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(false),
            stored => Ok(stored.map(|_| true)?),
        }
    }

    pub async fn remove(&self, key: &str) -> Result<()> {
        Ok(self.stream().await?.purge().filter(self.subject(key)).await.map(drop)?)
    }

    /// In order. The pattern may have NATS's wildcards.
    pub async fn keys(&self, pattern: &str) -> Result<Vec<String>> {
        let subjects = self.stream().await?.info_with_subjects(self.subject(pattern)).await?;
        let mut keys: Vec<_> =
            subjects.map_ok(|(subject, _)| subject[self.prefix.len()..].to_owned()).try_collect().await?;
        keys.sort();
        Ok(keys)
    }
}

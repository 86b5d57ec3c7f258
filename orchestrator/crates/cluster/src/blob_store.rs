//! Stores large files in a stream, in the format of NATS's object stores.
//!
//! The NATS client's own object store reads through temporary consumers and deletes by purging. On an old NATS the first
//! hangs while a server is down, and the second loses data (see [`KvStream::remove_at`]).

use std::collections::HashSet;
use std::time::SystemTime;

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::kv::{KvStream, NEW_KEY};
use crate::scan::Scan;

const CHUNK_BYTES: usize = 128 << 10;

/// A `BlobStore` is a handle to one bucket. It neither encrypts nor checks what it holds.
#[derive(Debug, Clone)]
pub struct BlobStore {
    pub kv: KvStream,
    bucket: String,
}

/// A `BlobInfo` is stored after a blob's last chunk.
#[derive(Debug, Serialize, Deserialize)]
pub struct BlobInfo {
    pub name: String,
    bucket: String,
    /// This is the last token of the subject of the blob's chunks.
    nuid: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    chunks: u64,
    #[serde(default)]
    deleted: bool,
}

fn info_key(name: &str) -> String {
    format!("M.{}", URL_SAFE.encode(name))
}

fn chunk_key(nuid: &str) -> String {
    format!("C.{nuid}")
}

impl BlobStore {
    /// Returns a handle to the bucket with this name, on the connection that `sibling` uses.
    pub fn new(sibling: &KvStream, bucket: &str) -> BlobStore {
        let kv = sibling.other_stream(format!("OBJ_{bucket}"), format!("$O.{bucket}.")).with_direct_reads();
        BlobStore { kv, bucket: bucket.into() }
    }

    async fn info_at(&self, key: &str) -> Result<Option<BlobInfo>> {
        let message = self.kv.last_message(key).await?;
        let info = message.and_then(|message| serde_json::from_slice::<BlobInfo>(&message.payload).ok());
        Ok(info.filter(|info| !info.deleted))
    }

    /// Returns whether the bucket has the whole of this blob.
    pub async fn has(&self, name: &str) -> Result<bool> {
        Ok(self.info_at(&info_key(name)).await?.is_some())
    }

    /// Returns every blob that the bucket has.
    pub async fn list(&self) -> Result<Vec<BlobInfo>> {
        let mut blobs = Vec::new();
        for key in self.kv.keys("M.*").await? {
            blobs.extend(self.info_at(&key).await?);
        }
        Ok(blobs)
    }

    /// Stores a blob in chunks of at most `max_message_bytes`. If another node stores it first, that copy stays.
    pub async fn put(
        &self,
        name: &str,
        mut content: impl AsyncRead + Unpin,
        max_message_bytes: usize,
    ) -> Result<()> {
        let mut info = BlobInfo {
            name: name.into(),
            bucket: self.bucket.clone(),
            nuid: hex::encode(flashpan_host::random::<12>()),
            size: 0,
            chunks: 0,
            deleted: false,
        };
        loop {
            let mut chunk = Vec::new();
            (&mut content).take(CHUNK_BYTES.min(max_message_bytes) as u64).read_to_end(&mut chunk).await?;
            if chunk.is_empty() {
                break;
            }
            info.size += chunk.len() as u64;
            info.chunks += 1;
            self.kv.publish(&chunk_key(&info.nuid), chunk.into(), None).await?;
        }
        // An earlier release left a marker where it deleted a blob.
        let key = info_key(name);
        let replaced = self.kv.last_message(&key).await?.map_or(NEW_KEY, |message| message.sequence);
        if !self.has(name).await? {
            self.kv.publish(&key, serde_json::to_vec(&info)?.into(), Some(replaced)).await?;
        }
        Ok(())
    }

    /// Writes a blob to `out`, and returns whether the bucket had all of it. It stops soon after `max_bytes`.
    pub async fn read(
        &self,
        name: &str,
        out: &mut (impl AsyncWrite + Unpin),
        max_bytes: u64,
    ) -> Result<bool> {
        let Some(info) = self.info_at(&info_key(name)).await? else { return Ok(false) };
        let key = chunk_key(&info.nuid);
        let mut chunks = Scan::after(&self.kv, &key, 0).await?;
        let mut written = 0;
        while written < info.size.min(max_bytes)
            && let Some(batch) = chunks.next_batch().await?
        {
            for chunk in batch {
                out.write_all(&chunk.payload).await?;
                written += chunk.payload.len() as u64;
            }
        }
        out.flush().await?;
        Ok(written == info.size)
    }

    /// Removes a blob. If this is interrupted, [`BlobStore::remove_stray_chunks`] removes the rest.
    pub async fn remove(&self, blob: &BlobInfo) -> Result<()> {
        self.kv.remove(&info_key(&blob.name)).await?;
        Scan::after(&self.kv, &chunk_key(&blob.nuid), 0).await?.remove_all().await
    }

    /// Removes the chunks that belong to none of `blobs`, unless their upload has stored one since `cutoff`.
    pub async fn remove_stray_chunks(&self, blobs: &[BlobInfo], cutoff: SystemTime) -> Result<()> {
        let complete: HashSet<_> = blobs.iter().map(|blob| chunk_key(&blob.nuid)).collect();
        for key in self.kv.keys("C.*").await?.iter().filter(|key| !complete.contains(*key)) {
            let last_chunk_at = self.kv.last_message(key).await?.map(|chunk| SystemTime::from(chunk.time));
            if last_chunk_at.is_none_or(|time| time < cutoff) {
                Scan::after(&self.kv, key, 0).await?.remove_all().await?;
            }
        }
        Ok(())
    }
}

//! Reads the messages on some subjects of a stream that holds many others, in order and without a consumer.
//!
//! An old NATS may place a temporary consumer on a server that is down, and that consumer then never answers.

use anyhow::Result;
use async_nats::jetstream::message::StreamMessage;
use futures_util::future::try_join_all;
use tokio::sync::Semaphore;

use crate::kv::KvStream;

const FIRST_WINDOW: u64 = 4;
const MAX_WINDOW: u64 = 64;

/// A node removes this many batches at once. The turns are fair, so a large removal does not hold up a small one.
static REMOVAL_TURNS: Semaphore = Semaphore::const_new(4);

/// A `Scan` is a position in a stream.
///
/// Asking NATS for the next match takes a round trip for each message. So where matches lie close together, the scan
/// reads a window of revisions at once and drops what does not match.
#[derive(Debug)]
pub struct Scan<'a> {
    kv: &'a KvStream,
    pattern: &'a str,
    /// Every match up to this revision has been returned.
    revision: u64,
    end: u64,
    /// The next batch reads this many revisions, or if this is 0, asks for the next match.
    window: u64,
}

impl<'a> Scan<'a> {
    /// Starts after `revision`, and ends with what is stored now. `pattern` is a key, or a prefix and then `>`.
    pub async fn after(kv: &'a KvStream, pattern: &'a str, revision: u64) -> Result<Scan<'a>> {
        Ok(Scan { kv, pattern, revision, end: kv.last_revision().await?, window: 0 })
    }

    /// Ends the scan no later than at `revision`, which saves NATS a search through the rest of the stream.
    pub fn until(self, revision: u64) -> Scan<'a> {
        Scan { end: self.end.min(revision), ..self }
    }

    /// Returns the revision up to which the scan has read.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Returns the next matches, of which there may be none, or `None` at the end.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<StreamMessage>>> {
        if self.revision >= self.end {
            return Ok(None);
        }
        if self.window == 0 {
            let next = self.kv.first_message_after(self.pattern, self.revision).await?;
            let Some(message) = next.filter(|message| message.sequence <= self.end) else {
                self.revision = self.end;
                return Ok(None);
            };
            if message.sequence == self.revision + 1 {
                self.window = FIRST_WINDOW;
            }
            self.revision = message.sequence;
            return Ok(Some(vec![message]));
        }
        let last = self.end.min(self.revision + self.window);
        let read =
            try_join_all((self.revision + 1..=last).map(|revision| self.kv.message_at(revision))).await?;
        let matches: Vec<_> = read.into_iter().flatten().filter(|message| self.is_match(message)).collect();
        let is_dense = 2 * matches.len() as u64 >= last - self.revision;
        self.window = if is_dense { MAX_WINDOW.min(2 * self.window) } else { 0 };
        self.revision = last;
        Ok(Some(matches))
    }

    fn is_match(&self, message: &StreamMessage) -> bool {
        self.kv.key_of(message).is_some_and(|key| match self.pattern.strip_suffix('>') {
            Some(prefix) => key.starts_with(prefix),
            None => key == self.pattern,
        })
    }

    /// Removes every match from the stream.
    pub async fn remove_all(mut self) -> Result<()> {
        loop {
            let _turn = REMOVAL_TURNS.acquire().await?;
            let Some(batch) = self.next_batch().await? else { return Ok(()) };
            try_join_all(batch.iter().map(|message| self.kv.remove_at(message.sequence))).await?;
        }
    }
}

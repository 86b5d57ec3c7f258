//! Shares NATS's storage for jobs among keys.
//!
//! Each job has an entry `space.OWNER.ID.BYTES` beside its record, from before its first byte is stored until after its
//! last is removed. One listing of the subjects therefore gives every key's usage, and shows what a lost node left behind.

use std::collections::HashMap;

use anyhow::Result;
use flashpan_runtime::Principal;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cluster::Cluster;

/// A sample's result is expected to add this much to the sample's own row.
const RESULT_BYTES: u64 = 1024;
/// Jobs may take this much of a NATS account's own limit, so that there is room for keys and heartbeats.
const ACCOUNT_PERCENT: u64 = 80;

/// `JobSpace` is the part of a job's record that says how much of NATS's storage it has.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct JobSpace {
    pub problem_bytes: u64,
    /// The job's entry says this much. Its problems and results may grow to that.
    pub reserved_bytes: u64,
}

/// A `NoSpace` error means that a job would take more storage than is left for its key.
#[derive(Debug, thiserror::Error)]
#[error(
    "{whose} jobs may take {limit_mib} MiB in NATS, and would take {wanted_mib}; delete some, or have `cluster.job_storage_mib` raised"
)]
pub struct NoSpace {
    whose: &'static str,
    limit_mib: u64,
    wanted_mib: u64,
}

/// A `SpaceEntry` is one entry, as its key describes it.
#[derive(Debug)]
pub struct SpaceEntry {
    pub key: String,
    pub record_key: String,
    bytes: u64,
}

/// Returns what a new job reserves. Each sample is stored in the queue, and again in its result.
pub fn expected_bytes(input_bytes: u64, samples: u64) -> u64 {
    2 * input_bytes + samples * RESULT_BYTES
}

/// Returns the key of an entry of the job whose record has `record_key`.
fn entry_key(record_key: &str, bytes: impl std::fmt::Display) -> String {
    format!("space.{}.{bytes}", record_key.trim_start_matches("record."))
}

impl SpaceEntry {
    fn parse(key: String) -> Option<SpaceEntry> {
        let (job, bytes) = key.strip_prefix("space.")?.rsplit_once('.')?;
        Some(SpaceEntry { record_key: format!("record.{job}"), bytes: bytes.parse().ok()?, key })
    }
}

/// Returns the bytes of the jobs whose record keys start with `prefix`. A job has two entries while it changes its size.
fn usage(entries: &[SpaceEntry], prefix: &str) -> u64 {
    let mut by_job = HashMap::<&str, u64>::new();
    for entry in entries.iter().filter(|entry| entry.record_key.starts_with(prefix)) {
        let bytes = by_job.entry(&entry.record_key).or_default();
        *bytes = entry.bytes.max(*bytes);
    }
    by_job.into_values().fold(0, u64::saturating_add)
}

impl Cluster {
    /// Returns the entries of all jobs.
    pub(super) async fn space_entries(&self) -> Result<Vec<SpaceEntry>> {
        Ok(self.job_records.keys("space.*.*.*").await?.into_iter().filter_map(SpaceEntry::parse).collect())
    }

    async fn job_storage_limit(&self) -> Result<u64> {
        // The client's own type for this answer does not fit an old server's.
        let account: Value = self.jetstream.request("INFO", &json!({})).await?;
        let account_limit = account["limits"]["max_storage"].as_u64().filter(|bytes| *bytes > 0);
        // The account's limit counts every replica.
        let room =
            account_limit.map_or(u64::MAX, |bytes| bytes / 100 * ACCOUNT_PERCENT / self.replicas as u64);
        Ok(room.min(self.job_storage_bytes))
    }

    /// Adds an entry for the job, or fails with [`NoSpace`].
    ///
    /// The entry is stored before the usage is read, so two nodes cannot both take the last of the room.
    pub(super) async fn reserve_space(&self, owner: &Principal, record_key: &str, bytes: u64) -> Result<()> {
        self.renew_space(record_key, bytes).await?;
        let (entries, limit) = tokio::try_join!(self.space_entries(), self.job_storage_limit())?;
        let owner_prefix = &record_key[..=record_key.rfind('.').unwrap_or(0)];
        let held_by_others = usage(&entries, "").saturating_sub(usage(&entries, owner_prefix));
        let owner_limit =
            owner.share_beside(usize::try_from(limit)?, usize::try_from(held_by_others)?) as u64;
        for (whose, prefix, limit) in
            [("this key's", owner_prefix, owner_limit), ("the cluster's", "", limit)]
        {
            let wanted = usage(&entries, prefix);
            if wanted > limit {
                self.job_records.remove(&entry_key(record_key, bytes)).await?;
                return Err(
                    NoSpace { whose, limit_mib: limit >> 20, wanted_mib: wanted.div_ceil(1 << 20) }.into()
                );
            }
        }
        Ok(())
    }

    /// Stores the job's entry with the present time, whatever the limits say.
    pub(super) async fn renew_space(&self, record_key: &str, bytes: u64) -> Result<()> {
        self.job_records.put(&entry_key(record_key, bytes), &(), None).await?;
        Ok(())
    }

    /// Makes `bytes` the job's only entry whatever the limits say, or with `None`, removes them all.
    pub(super) async fn set_space(&self, record_key: &str, bytes: Option<u64>) -> Result<()> {
        if let Some(bytes) = bytes {
            self.renew_space(record_key, bytes).await?;
        }
        let kept = bytes.map(|bytes| entry_key(record_key, bytes));
        for key in self.job_records.keys(&entry_key(record_key, "*")).await? {
            if Some(&key) != kept.as_ref() {
                self.job_records.remove(&key).await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_counts_once_by_its_larger_entry_and_only_for_its_owner() {
        let entries = [("record.a.1", 5), ("record.a.1", 7), ("record.a.2", 20), ("record.ab.3", 100)]
            .map(|(record_key, bytes)| SpaceEntry::parse(entry_key(record_key, bytes)).unwrap());
        assert_eq!(entries[0].record_key, "record.a.1");
        assert_eq!(usage(&entries, "record.a."), 27);
        assert_eq!(usage(&entries, ""), 127);
    }
}

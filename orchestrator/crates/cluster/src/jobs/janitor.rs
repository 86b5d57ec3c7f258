//! Removing from NATS what has been kept long enough, and what a node left half made. One node does it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use flashpan_audit::time_of;
use futures_util::TryStreamExt;

use super::clerk::Clerk;
use super::vault::Vault;
use super::{Jobs, NOTICES, Stored};
use crate::Complaint;
use crate::nodes::choose;

/// Longer than any pause in storing a job, or in a node's following of the board that it would not notice.
const GRACE: Duration = Duration::from_secs(3600);

fn is_older(time: impl Into<SystemTime>, age: Duration) -> bool {
    time.into().elapsed().is_ok_and(|own| own > age)
}

impl Jobs {
    pub(super) async fn make_rounds(self: Arc<Self>, keep: Duration) {
        let (mut complaint, mut unnamed) = (Complaint::default(), HashMap::new());
        loop {
            tokio::time::sleep(keep.clamp(Duration::from_secs(1), Duration::from_secs(60))).await;
            complaint.about("clearing up in NATS", self.tidy(keep, &mut unnamed).await);
        }
    }

    async fn tidy(&self, keep: Duration, unnamed: &mut HashMap<String, Instant>) -> Result<()> {
        let (cluster, mut ids) = (&self.node.cluster, HashSet::new());
        let is_janitor = choose(&*self.node.up().await, "janitor") == Some(&self.node.id);
        for entry in cluster.board.below(NOTICES).into_values() {
            if entry.value.is_null() && is_older(entry.stored, GRACE) {
                if is_janitor {
                    cluster.board.table.remove(&entry.key).await?;
                }
                cluster.board.forget(&entry.key);
            }
        }
        if !is_janitor {
            unnamed.clear();
            return Ok(());
        }
        let streams: HashSet<_> = cluster.jetstream.stream_names().try_collect().await?;
        for key in cluster.records.keys("record.*.*").await? {
            let id = key.rsplit('.').next().unwrap_or_default();
            ids.insert(id.to_uppercase());
            // Its clerk was lost between the withdrawing and the ending.
            if streams.contains(&format!("FLASHPAN_WORK_{}", id.to_uppercase()))
                && let Some(job) = cluster.records.get::<Stored>(&key).await?
                && !self.is_announced(id).await?
            {
                Clerk::default().step(self, job, true).await?;
            }
            let has_expired =
                |ended: &String| humantime::parse_rfc3339(ended).is_ok_and(|ended| is_older(ended, keep));
            if time_of(id).is_some_and(|made| is_older(made, keep))
                && let Some(job) = cluster.records.get::<Stored>(&key).await?
                && job.value.record.ended.as_ref().is_some_and(has_expired)
            {
                self.delete(&job).await?;
            }
        }
        for name in streams {
            let Some(id) = name.strip_prefix("FLASHPAN_JOB_").filter(|id| !ids.contains(*id)) else {
                continue;
            };
            let vault = Vault::of(cluster, &id.to_lowercase());
            let states = [vault.table.state().await?, vault.queue.state().await?];
            if states
                .iter()
                .flatten()
                .all(|info| is_older(info.created.max(info.state.last_timestamp), GRACE))
            {
                vault.destroy().await?;
            }
        }
        self.host.mirror.collect_blobs(unnamed).await
    }
}

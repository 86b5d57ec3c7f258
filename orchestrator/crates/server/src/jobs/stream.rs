//! Streaming a job's results as JSON lines.
//!
//! If the job is deleted or the server stops, the stream ends with an error, so that no client takes it for complete.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use flashpan_cluster::jobs as cluster;
use flashpan_eval::{JobRecord, JobState, LocalJob, Row};
use flashpan_host::scaled_timeout;
use flashpan_runtime::Permit;
use tokio::task::block_in_place;

use crate::body::charged_bytes;
use crate::text::escape_line;

/// At most this many results, or jobs, are read at once.
pub const MAX_PAGE: usize = 1000;
/// A page has about 4 MiB of rows, and takes this much while it is read and rendered.
pub const PAGE_WORK_BYTES: usize = 16 << 20;
/// A stream gives up once the cluster's results have been unreadable for this long.
const MAX_OUTAGE_SECONDS: u32 = 120;

/// Returns a page's lines, which take over what `permit` holds.
fn json_lines(page: &[(u64, Row)], permit: &mut Permit) -> Bytes {
    let lines: String = page.iter().map(|(_, row)| escape_line(&row.to_string())).collect();
    charged_bytes(lines, permit.split_off())
}

/// Streams the results of a job in this server's home.
pub fn stream_local_results(
    store: flashpan_eval::JobStore,
    job: &LocalJob,
    from: u64,
    permit: Permit,
) -> Body {
    Body::from_stream(futures_util::stream::try_unfold(
        (store, job.watch(), from, permit),
        async |(store, mut record, from, mut permit)| {
            loop {
                permit.grow_in_turn(PAGE_WORK_BYTES).await;
                let JobRecord { state, is_idle, .. } = record.borrow_and_update().clone();
                let has_ended = state != JobState::Running;
                let page = block_in_place(|| store.result_page(from, MAX_PAGE, has_ended))
                    .map_err(io::Error::other)?;
                if let Some((last, _)) = page.last() {
                    return Ok(Some((json_lines(&page, &mut permit), (store, record, last + 1, permit))));
                }
                permit.resize(0);
                if has_ended {
                    return Ok(None);
                } else if is_idle || record.changed().await.is_err() {
                    return Err(io::Error::other("the job is no longer running here"));
                }
            }
        },
    ))
}

/// Streams the results of a job in the cluster, by polling.
pub fn stream_cluster_results(
    jobs: Arc<cluster::ClusterJobs>,
    job: cluster::ClusterJob,
    from: u64,
    permit: Permit,
) -> Body {
    Body::from_stream(futures_util::stream::try_unfold(
        (jobs, job, from, permit),
        |(jobs, mut job, from, mut permit)| async move {
            let mut last_read = Instant::now();
            while !jobs.is_stopping() && last_read.elapsed() < scaled_timeout(MAX_OUTAGE_SECONDS) {
                permit.grow_in_turn(PAGE_WORK_BYTES).await;
                if let Ok(page) = jobs.results(&job, from, MAX_PAGE).await {
                    last_read = Instant::now();
                    if let Some((last, _)) = page.last() {
                        return Ok(Some((json_lines(&page, &mut permit), (jobs, job, last + 1, permit))));
                    } else if job.value.record.state != JobState::Running {
                        return Ok(None);
                    }
                }
                permit.resize(0);
                tokio::time::sleep(Duration::from_millis(100)).await;
                match jobs.reload(&job).await {
                    Ok(Some(current)) => job = current,
                    Ok(None) => break,
                    Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                }
            }
            Err(io::Error::other("the job can no longer be followed here"))
        },
    ))
}

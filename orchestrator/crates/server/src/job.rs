//! A job as the routes have it: in this server's home, or in the cluster.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use flashpan_cluster::jobs as shared;
use flashpan_eval::{Batch, Record, Rejection, Row, State, Summary};
use flashpan_host::scaled_timeout;
use tokio::task::block_in_place;

use super::Caller;
use super::text::escape_line;

pub const MAX_PAGE: usize = 1000;
/// How long a stream tries to read results that there should be.
const OUTAGE_SECONDS: u32 = 120;

#[derive(Debug)]
pub enum Job {
    Own(Arc<Batch>),
    Shared(Arc<shared::Jobs>, Box<shared::Job>),
}

fn stored<T>(work: impl FnOnce() -> anyhow::Result<T>) -> Result<T, Rejection> {
    block_in_place(work).map_err(Rejection::Unstored)
}

fn lines(page: &[(u64, Row)]) -> String {
    page.iter().map(|(_, row)| escape_line(&row.to_string())).collect()
}

impl Job {
    /// Also returns whether it is new.
    pub async fn submit(
        caller: &Caller,
        body: impl io::Read + Send + 'static,
        token: Option<String>,
    ) -> Result<(Job, bool), Rejection> {
        let Some(jobs) = caller.relay.as_ref().map(|relay| Arc::clone(&relay.jobs)) else {
            return caller
                .jobs
                .submit(body, &caller.key, token)
                .await
                .map(|(batch, is_new)| (Job::Own(batch), is_new));
        };
        let ((taken, tier, upload), key) =
            (caller.jobs.take(body, &caller.key, token).await?, Arc::clone(&caller.key));
        // A caller who hangs up must not leave it half stored.
        let storing = tokio::spawn(async move {
            let ((job, is_new), _upload) = (jobs.submit(taken, tier, &key).await?, upload);
            Ok((Job::Shared(jobs, job.into()), is_new))
        });
        storing.await.map_err(anyhow::Error::from)?
    }

    /// One from before the server joined a cluster stays in its home.
    pub async fn find(caller: &Caller, id: &str) -> Result<Option<Job>, Rejection> {
        match (block_in_place(|| caller.jobs.get(id, &caller.key))?, &caller.relay) {
            (None, Some(relay)) => {
                let job = relay.jobs.get(id, &caller.key).await.map_err(Rejection::Unreached)?;
                Ok(job.map(|job| Job::Shared(Arc::clone(&relay.jobs), job.into())))
            }
            (own, _) => Ok(own.map(Job::Own)),
        }
    }

    /// The newest first.
    pub async fn list(caller: &Caller, before: Option<&str>, most: usize) -> Result<Vec<Record>, Rejection> {
        let mut all = caller.jobs.list(&caller.key, before, most);
        if let Some(relay) = &caller.relay {
            let more = relay.jobs.list(&caller.key, before, most).await.map_err(Rejection::Unreached)?;
            all.extend(more.into_iter().map(|job| job.value.record));
            all.sort_by(|one, other| other.id.cmp(&one.id));
        }
        Ok(all)
    }

    pub fn record(&self) -> Record {
        match self {
            Job::Own(batch) => batch.record(),
            Job::Shared(_, job) => job.value.record.clone(),
        }
    }

    pub async fn summary(&self, ks: &[u64]) -> Result<Summary, Rejection> {
        match self {
            Job::Own(batch) => stored(|| batch.summary(ks)),
            Job::Shared(jobs, job) => jobs.summary(job, ks).await.map_err(Rejection::Unreached),
        }
    }

    pub async fn cancel(self) -> Result<Job, Rejection> {
        match self {
            Job::Own(batch) => stored(|| batch.end(State::Cancelled, None)).map(|()| Job::Own(batch)),
            Job::Shared(jobs, job) => {
                let ending = tokio::spawn(async move { anyhow::Ok((jobs.cancel(*job).await?, jobs)) });
                let (job, jobs) = ending.await.map_err(anyhow::Error::from)?.map_err(Rejection::Unreached)?;
                Ok(Job::Shared(jobs, job.into()))
            }
        }
    }

    pub async fn delete(self, caller: &Caller) -> Result<(), Rejection> {
        match self {
            Job::Own(batch) => stored(|| caller.jobs.delete(&batch)),
            Job::Shared(jobs, job) => {
                let deleting = tokio::spawn(async move { jobs.delete(&job).await });
                deleting.await.map_err(anyhow::Error::from)?.map_err(Rejection::Unreached)
            }
        }
    }

    /// With where the next page starts, unless none can come.
    pub async fn page(&self, from: u64, most: usize) -> Result<(Vec<(u64, Row)>, Option<u64>), Rejection> {
        let Record { state, progress, .. } = self.record();
        let has_ended = state != State::Running;
        let page = match self {
            Job::Own(batch) => stored(|| batch.store()?.results(from, most, has_ended))?,
            Job::Shared(jobs, job) => jobs.results(job, from, most).await.map_err(Rejection::Unreached)?,
        };
        let next = page.last().map_or(from, |(index, _)| index + 1);
        let has_more = match self {
            _ if !has_ended => next < progress.samples,
            Job::Own(batch) => !stored(|| batch.store()?.results(next, 1, true))?.is_empty(),
            Job::Shared(_, job) => next < job.value.readable,
        };
        Ok((page, has_more.then_some(next)))
    }

    /// It breaks off, and so cannot be taken for whole, if the job is deleted or the server stops.
    pub fn stream(self, from: u64) -> Result<Body, Rejection> {
        Ok(match self {
            Job::Own(batch) => stream_own(stored(|| batch.store())?, &batch, from),
            Job::Shared(jobs, job) => stream_shared(jobs, *job, from),
        })
    }
}

fn stream_own(store: flashpan_eval::Store, batch: &Batch, from: u64) -> Body {
    Body::from_stream(futures_util::stream::try_unfold(
        (store, batch.watch(), from),
        async |(store, mut record, from)| {
            loop {
                let Record { state, is_idle, .. } = record.borrow_and_update().clone();
                let has_ended = state != State::Running;
                let page =
                    block_in_place(|| store.results(from, MAX_PAGE, has_ended)).map_err(io::Error::other)?;
                if let Some((last, _)) = page.last() {
                    return Ok(Some((lines(&page), (store, record, last + 1))));
                } else if has_ended {
                    return Ok(None);
                } else if is_idle || record.changed().await.is_err() {
                    return Err(io::Error::other("the job is no longer running here"));
                }
            }
        },
    ))
}

fn stream_shared(jobs: Arc<shared::Jobs>, job: shared::Job, from: u64) -> Body {
    Body::from_stream(futures_util::stream::try_unfold(
        (jobs, job, from),
        |(jobs, mut job, from)| async move {
            let mut heard = Instant::now();
            while !jobs.is_stopping() && heard.elapsed() < scaled_timeout(OUTAGE_SECONDS) {
                if let Ok(page) = jobs.results(&job, from, MAX_PAGE).await {
                    heard = Instant::now();
                    if let Some((last, _)) = page.last() {
                        return Ok(Some((lines(&page), (jobs, job, last + 1))));
                    } else if job.value.record.state != State::Running {
                        return Ok(None);
                    }
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
                match jobs.again(&job).await {
                    Ok(Some(now)) => job = now,
                    Ok(None) => break,
                    Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                }
            }
            Err(io::Error::other("the job can no longer be followed here"))
        },
    ))
}

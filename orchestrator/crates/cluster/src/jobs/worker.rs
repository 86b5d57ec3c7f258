//! Pulling samples from the jobs' queues, one at a time, and grading them.
//!
//! A sample stays in its queue until its result is stored. JetStream hands it to another node if this one stops saying
//! that it is at work. One that comes round again runs alone, so that if the node dies it is known whose doing that was.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flashpan_eval::{Grader, JobOptions, Row, Verdict, whole_row};
use flashpan_host::{lock, scaled_timeout, sized};
use flashpan_runtime::Error;
use tokio::sync::RwLockReadGuard;
use tokio::time::{sleep, timeout};

use super::Jobs;
use super::attempts::{Attempts, MAX_DEATHS};
use super::held::Held;
use super::inbox::Inbox;
use super::roster::Active;
use super::vault::{Graded, Lost, Work};
use crate::{BEAT, Complaint};

/// After a job's queue was found empty.
const IDLE: Duration = Duration::from_millis(500);
/// After it has handed a sample back, so that another node gets it.
const RESPITE: Duration = Duration::from_secs(10);
/// For each worker. So many samples are held only if NATS is refusing their results.
const MAX_HELD: usize = 128;
/// Less, so that one job whose results are refused does not hold up the rest.
const MAX_HELD_OF_A_JOB: usize = 32;

enum Handled {
    /// For another node.
    Left,
    Stored,
    Unstored(Graded),
}

impl Jobs {
    fn may_work(&self) -> bool {
        self.node.cluster.is_connected()
            && self.samples() < MAX_HELD * self.host.scheduler().capacity().workers
            && self.is_open()
    }

    pub(super) async fn work(self: Arc<Self>) {
        let (grading, mut complaint, mut held) =
            (&self.host.grading, Complaint::default(), None::<(String, Grader)>);
        loop {
            let woken = self.wake.notified();
            let shift = self.may_work().then(|| {
                self.roster.pick(|key| grading.principals.resolve(key).map_or(0, |owner| owner.max_running()))
            });
            let Some(shift) = shift.flatten() else {
                held = None;
                drop(timeout(IDLE, woken).await);
                continue;
            };
            let (job, until) = (&shift.1, Instant::now() + scaled_timeout(1));
            held.take_if(|(id, _)| *id != job.id);
            let (_, grader) = held.get_or_insert_with(|| {
                (job.id.clone(), Grader::new(grading, job.needs.tier, &job.needs.owner))
            });
            let (mut ending, mut inbox) = (job.has_ended.subscribe(), Inbox::default());
            while Instant::now() < until {
                let rest = tokio::select! {
                    rest = self.take_one(job, grader, &mut inbox) => rest,
                    _ = ending.wait_for(|has_ended| *has_ended) => break,
                };
                // A queue goes a moment before its job is known to have ended.
                let rest = if rest.is_err() && timeout(BEAT, ending.changed()).await.is_ok() {
                    Ok(Some(IDLE))
                } else {
                    rest
                };
                if let Some(rest) = complaint.about(&format!("job {}", job.id), rest).unwrap_or(Some(BEAT)) {
                    self.roster.rest(&job.id, rest);
                    break;
                }
            }
        }
    }

    /// Returns how long to leave the job alone, if it should be.
    async fn take_one(
        self: &Arc<Self>,
        job: &Arc<Active>,
        grader: &mut Grader,
        inbox: &mut Inbox,
    ) -> Result<Option<Duration>> {
        let (options, consumer) = job.tools.get().context("it is not ready")?;
        let company = match self.alone.try_read() {
            Ok(company) => company,
            Err(_) => {
                grader.rest();
                self.alone.read().await
            }
        };
        // That wait may have been long.
        if !self.may_work()
            || job.held.load(Ordering::Relaxed)
                >= MAX_HELD_OF_A_JOB * self.host.scheduler().capacity().workers
        {
            return Ok(Some(IDLE));
        }
        let pulled = timeout(self.node.cluster.lost, inbox.pull(&self.node.cluster, consumer)).await??;
        let Some(message) = pulled else { return Ok(Some(IDLE)) };
        let work = match self.node.cluster.seal.read::<Work>(&message.subject, &message.payload) {
            Ok(work) => work,
            Err(error) => return message.ack().await.map_err(anyhow::Error::from_boxed).and(Err(error)),
        };
        let (index, held, mut stopping) =
            (work.index, Held::new(self, message, job), self.is_stopping.subscribe());
        let handled = tokio::select! {
            handled = self.handle(job, grader, options, (&held, work), company) => handled,
            _ = stopping.wait_for(|is_stopping| *is_stopping) => Ok(Handled::Left),
            // On a full disk it would wait for room, which another node has now.
            () = held.keep(|| self.host.grading.disk.in_home(0).is_ok()) => Ok(Handled::Left),
        };
        match handled {
            Ok(Handled::Unstored(graded)) => held.finish(graded),
            Ok(Handled::Stored) => held.release(true).await?,
            Ok(Handled::Left) | Err(_) => {
                if held.has_come_round() {
                    Attempts::read(job, index).await?.write(job, index, None).await?;
                }
                return held.release(false).await.and(handled).map(|_| Some(RESPITE));
            }
        }
        Ok(None)
    }

    async fn handle(
        &self,
        job: &Active,
        grader: &mut Grader,
        options: &JobOptions,
        (held, Work { index, problem: number, sample }): (&Held, Work),
        company: RwLockReadGuard<'_, ()>,
    ) -> Result<Handled> {
        let (vault, mut is_deadly) = (&job.vault, false);
        let _turn = if held.has_come_round() {
            drop(company);
            if vault.has_result(index).await? {
                return Ok(Handled::Stored);
            }
            grader.rest();
            let mut attempts = Attempts::read(job, index).await?;
            is_deadly = attempts.is_deadly(&self.node).await?;
            let alone = self.alone.write().await;
            attempts.write(job, index, Some(&self.node)).await?;
            (None, Some(alone))
        } else {
            (Some(company), None)
        };
        let not_graded = |why: String| (Verdict::InternalError.row(&why), Some(why));
        let mut row = Row::default();
        let inputs = async {
            row = Row::parse(&vault.unpack(sample).await?)?;
            let cached = lock(&job.problems).cached(number);
            let Some(problem) = cached else {
                let text = vault.text(&format!("problem.{number}")).await?;
                return sized(text.len(), || lock(&job.problems).add(number, &Row::parse(&text)?, options));
            };
            Ok(problem)
        };
        let (fields, fault) = match inputs.await {
            Err(error) => not_graded(error.downcast::<Lost>()?.to_string()),
            Ok(_) if is_deadly => {
                let why = format!(
                    "it was set aside, since {MAX_DEATHS} nodes were lost while they ran nothing else"
                );
                tracing::error!("job {}, sample {index}: {why}", job.id);
                let mut fields = Verdict::InternalError.row(&why);
                fields.set("set_aside", true);
                (fields, None)
            }
            Ok(problem) => match grader.grade(&problem, &row, options).await {
                Ok(fields) => (fields, None),
                Err(error) => {
                    if !matches!(error, Error::Invalid(_))
                        && Attempts::may_pass_on(job, index, &self.node).await?
                    {
                        tracing::warn!("job {}, sample {index} is left to another node: {error}", job.id);
                        return Ok(Handled::Left);
                    }
                    not_graded(error.to_string())
                }
            },
        };
        let (verdict, row) = (fields.need("verdict")?, whole_row(row, fields, index).to_string());
        // A large one waits here for NATS, so that a worker has only one such.
        let mut complaint = Complaint::default();
        let row = loop {
            if let Some(row) = complaint.about("storing a result", vault.pack(row.clone()).await) {
                break row;
            }
            grader.rest();
            sleep(BEAT).await;
        };
        let graded = Graded { index, problem: number, verdict, fault, row };
        if !held.has_come_round() {
            return Ok(Handled::Unstored(graded));
        }
        // Before its turn ends, or the next sample's killing of this node would count against this one.
        grader.rest();
        vault.record(&graded).await;
        Ok(Handled::Stored)
    }
}

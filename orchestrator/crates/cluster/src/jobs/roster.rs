//! The jobs that are running, as one node has them: whether it can work on each, and whose turn it is.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::jetstream::consumer::PullConsumer;
use flashpan_eval::{JobOptions, Problems};
use flashpan_host::lock;
use flashpan_types::OwnerId;
use tokio::sync::{OnceCell, watch};
use tokio::time::{sleep, timeout};

use super::clerk::Clerk;
use super::vault::Vault;
use super::{Jobs, NOTICES, record_key};
use crate::calls::Needs;
use crate::nodes::choose;
use crate::{BEAT, Complaint};

const COUNTING: Duration = Duration::from_millis(100);
/// A job is announced just before it has its record.
const UNRECORDED: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct Active {
    pub id: String,
    pub needs: Needs,
    pub vault: Vault,
    pub has_ended: watch::Sender<bool>,
    /// Set once this node has been found fit for it.
    pub tools: OnceCell<(JobOptions, PullConsumer)>,
    pub problems: Mutex<Problems>,
    /// How many of its samples this node has.
    pub held: AtomicUsize,
}

#[derive(Debug)]
struct Line {
    job: Arc<Active>,
    workers: usize,
    is_fit: bool,
    /// When it last got a worker, or if that is to come, when it may have the next.
    due: Instant,
}

#[derive(Debug, Default)]
pub struct Roster(Mutex<BTreeMap<String, Line>>);

/// One worker's time on one job.
#[derive(Debug)]
pub struct Shift<'a>(&'a Roster, pub Arc<Active>);

impl Drop for Shift<'_> {
    fn drop(&mut self) {
        self.0.change(&self.1.id, |line| line.workers -= 1);
    }
}

impl Roster {
    fn change(&self, id: &str, change: impl FnOnce(&mut Line)) {
        lock(&self.0).get_mut(id).map(change);
    }

    pub fn rest(&self, id: &str, time: Duration) {
        self.change(id, |line| line.due = Instant::now() + time);
    }

    pub fn owners(&self) -> Vec<OwnerId> {
        lock(&self.0).values().map(|line| line.job.needs.owner.clone()).collect()
    }

    /// The key with the fewest workers comes first, then its job with the fewest, then the one that has waited longest.
    pub fn pick(&self, most: impl Fn(&OwnerId) -> usize) -> Option<Shift<'_>> {
        let (mut lines, now, mut by_key) = (lock(&self.0), Instant::now(), BTreeMap::<OwnerId, usize>::new());
        lines
            .values()
            .for_each(|line| *by_key.entry(line.job.needs.owner.clone()).or_default() += line.workers);
        let open = lines.values_mut().filter(|line| {
            let owner = &line.job.needs.owner;
            line.is_fit && line.due <= now && !*line.job.has_ended.borrow() && by_key[owner] < most(owner)
        });
        let line = open.min_by_key(|line| (by_key[&line.job.needs.owner], line.workers, line.due))?;
        (line.workers, line.due) = (line.workers + 1, now);
        Some(Shift(self, Arc::clone(&line.job)))
    }
}

impl Jobs {
    pub(super) async fn follow_notices(self: Arc<Self>) {
        let (board, mut changes) = (&self.node.cluster.board, self.node.cluster.board.changes());
        loop {
            let mut open = board.below(NOTICES);
            open.retain(|_, entry| !entry.value.is_null());
            for (id, line) in lock(&self.roster.0).iter() {
                open.remove(id).is_none().then(|| line.job.has_ended.send_replace(true));
            }
            for (id, needs) in open
                .into_iter()
                .filter_map(|(id, entry)| Some((id, serde_json::from_value(entry.value).ok()?)))
            {
                let (vault, (has_ended, tools, problems, held)) =
                    (Vault::of(&self.node.cluster, &id), Default::default());
                let job = Arc::new(Active { id: id.clone(), needs, vault, has_ended, tools, problems, held });
                lock(&self.roster.0).insert(
                    id,
                    Line { job: Arc::clone(&job), workers: 0, is_fit: false, due: Instant::now() },
                );
                tokio::spawn(Arc::clone(&self).attend(job));
            }
            drop(timeout(BEAT, changes.changed()).await);
        }
    }

    async fn attend(self: Arc<Self>, job: Arc<Active>) {
        tokio::select! { () = self.keep_books(&job) => {}, () = self.watch_fitness(&job) => {} }
        job.has_ended.send_replace(true);
        // It leaves only when no shift is left that would count it out.
        while lock(&self.roster.0).get(&job.id).is_some_and(|line| line.workers > 0) {
            sleep(COUNTING).await;
        }
        lock(&self.roster.0).remove(&job.id);
    }

    async fn watch_fitness(&self, job: &Active) {
        let mut complaint = Complaint::default();
        loop {
            let tools = async || anyhow::Ok((job.vault.value("options").await?, job.vault.consumer().await?));
            let is_fit = self.host.can_serve(&job.needs).await.is_ok()
                && complaint
                    .about(&format!("job {}", job.id), job.tools.get_or_try_init(tools).await)
                    .is_some();
            self.roster.change(&job.id, |line| line.is_fit = is_fit);
            self.wake.notify_waiters();
            sleep(BEAT).await;
        }
    }

    async fn keep_books(&self, job: &Active) {
        let (mut clerk, mut complaint, began) = (Clerk::default(), Complaint::default(), Instant::now());
        let mut ending = job.has_ended.subscribe();
        loop {
            let (has_ended, mut pause) = (*ending.borrow_and_update(), COUNTING);
            if choose(&*self.node.up().await, &job.id) == Some(&self.node.id) {
                let stepped = self.clerk_step(job, &mut clerk, has_ended, began).await;
                match complaint.about(&format!("job {}", job.id), stepped) {
                    Some(true) => return,
                    Some(false) => {}
                    None => pause = BEAT,
                }
            } else if has_ended {
                return;
            } else {
                (clerk, pause) = (Clerk::default(), BEAT);
            }
            drop(timeout(pause, ending.changed()).await);
        }
    }

    async fn clerk_step(
        &self,
        job: &Active,
        clerk: &mut Clerk,
        has_ended: bool,
        began: Instant,
    ) -> Result<bool> {
        let cluster = &self.node.cluster;
        match cluster
            .records
            .get(&record_key(job.needs.is_created.then_some(&job.needs.owner), &job.id))
            .await?
        {
            Some(entry) => clerk.step(self, entry, has_ended).await,
            None if !has_ended && began.elapsed() > UNRECORDED => self.withdraw(&job.id).await.map(|()| true),
            None => Ok(has_ended),
        }
    }
}

//! Clean sandboxes of one backend, started ahead of their callers. A sandbox is never put back.
//!
//! The pool always keeps sandboxes of the default spec ready. It also keeps those of a few other specs, for as long as
//! callers keep asking for them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use flashpan_backend::agent::AgentHandle;
use flashpan_backend::{Backend, RunPlatform, Sandbox, SandboxSpec, TeardownGuard, flatten_error};
use flashpan_host::metrics::{METRICS, labels};
use flashpan_host::{lock, memory, scaled_timeout, with_cure};
use futures_util::future::{join, join_all};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::tiers::ProvenBackend;

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

/// How often each ready sandbox is pinged, and how long it has to answer.
const HEALTH_CHECK_SECONDS: u32 = 10;

/// The most specs that are tracked besides the default one.
const MAX_OTHER_SPECS: usize = 3;

/// Sandboxes of a spec are kept ready once it has been asked for this often, with no pause as long as `IDLE_TIME`.
const MIN_REQUESTS: u32 = 4;
const IDLE_TIME: Duration = Duration::from_secs(120);

/// A `Pool` holds the ready sandboxes of one tenant, tier and image.
#[derive(Debug)]
pub struct Pool {
    pub platform: Arc<RunPlatform>,
    backend: Arc<Backend>,
    default_queue: ReadyQueue,
    /// The spec that was asked for most recently comes last.
    other_specs: Mutex<Vec<SpecDemand>>,
}

/// A `SpecDemand` records the requests for a spec that the default sandboxes cannot serve.
#[derive(Debug)]
struct SpecDemand {
    spec: SandboxSpec,
    requests: u32,
    last_request: Instant,
    queue: Option<ReadyQueue>,
}

/// A `ReadyQueue` holds the ready sandboxes of one spec, and owns the task that replaces them.
#[derive(Debug)]
struct ReadyQueue {
    ready: ReadySandboxes,
    /// How many sandboxes are kept ready.
    size: AtomicUsize,
    vacancies: Arc<Semaphore>,
    task: AbortHandle,
}

type ReadySandboxes = Arc<Mutex<VecDeque<ReadySandbox>>>;

#[derive(Debug)]
struct ReadySandbox {
    sandbox: Sandbox,
    /// The vacancy that this sandbox filled. Releasing it has another sandbox started.
    vacancy: Option<OwnedSemaphorePermit>,
}

impl Pool {
    /// Starts keeping `size` sandboxes ready. The backend's first sandbox is kept even if `size` is 0, since its caller
    /// is then already waiting.
    pub async fn start(proven: ProvenBackend, size: usize) -> Result<Pool> {
        let ProvenBackend { sandbox, backend, .. } = proven;
        if size > 0 {
            backend.warm_up(&sandbox, &SandboxSpec::default()).await?;
        }
        let backend = Arc::new(backend);
        let default_queue = ReadyQueue::start(&backend, SandboxSpec::default(), size, Some(sandbox));
        let platform = Arc::new(backend.platform());
        Ok(Pool { platform, backend, default_queue, other_specs: Mutex::default() })
    }

    /// Keeps `size` sandboxes ready from now on, if that is more than before.
    pub fn grow_to(&self, size: usize) {
        let before = self.default_queue.size.fetch_max(size, Ordering::Relaxed);
        self.default_queue.vacancies.add_permits(size.saturating_sub(before));
    }

    /// Returns the backend that starts this pool's sandboxes.
    pub fn backend(&self) -> &Arc<Backend> {
        &self.backend
    }

    /// Returns a ready sandbox if one can serve `spec`, and otherwise a new one. `slot` is released once that sandbox
    /// has been destroyed.
    pub async fn take(&self, spec: SandboxSpec, slot: TeardownGuard) -> Result<Sandbox> {
        let is_default = self.backend.can_serve(&SandboxSpec::default(), &spec);
        let ready = if is_default { self.default_queue.pop() } else { self.pop_other_spec(&spec) };
        METRICS.pool_takes.get_or_create(&labels([("ready", &ready.is_some())])).inc();
        if let Some(mut sandbox) = ready {
            sandbox.hold_until_destroyed(slot);
            return Ok(sandbox);
        }
        // The sandbox starts in a task of its own, so that a caller who hangs up does not waste a half-made snapshot.
        let backend = Arc::clone(&self.backend);
        tokio::spawn(async move {
            let mut sandbox = backend.create(&SandboxSpec { is_awaited: true, ..spec }).await?;
            sandbox.hold_until_destroyed(slot);
            Ok(sandbox)
        })
        .await?
    }

    /// Counts a request for `spec`, and returns a ready sandbox of it if there is one.
    fn pop_other_spec(&self, spec: &SandboxSpec) -> Option<Sandbox> {
        let mut demands = lock(&self.other_specs);
        let mut demand = match demands.iter().position(|demand| self.backend.can_serve(&demand.spec, spec)) {
            Some(index) => demands.remove(index),
            None => SpecDemand { spec: spec.clone(), requests: 0, last_request: Instant::now(), queue: None },
        };
        demand.requests = demand.requests.saturating_add(1);
        demand.last_request = Instant::now();
        if demand.requests >= MIN_REQUESTS && demand.queue.is_none() {
            let size = self.default_queue.size.load(Ordering::Relaxed);
            demand.queue = Some(ReadyQueue::start(&self.backend, demand.spec.clone(), size, None));
        }
        let sandbox = demand.queue.as_ref().and_then(ReadyQueue::pop);
        if demands.len() >= MAX_OTHER_SPECS {
            // The oldest spec that has no sandboxes goes, or else the oldest of all.
            let evicted = demands.iter().position(|demand| demand.queue.is_none());
            demands.remove(evicted.unwrap_or(0));
        }
        demands.push(demand);
        sandbox
    }

    /// Returns how many sandboxes are ready, of all specs.
    pub fn ready_count(&self) -> usize {
        let demands = lock(&self.other_specs);
        let queues = demands.iter().filter_map(|demand| demand.queue.as_ref()).chain([&self.default_queue]);
        queues.map(|queue| lock(&queue.ready).len()).sum()
    }

    /// Drops the sandboxes of the other specs that are idle, or of all other specs if the host is short of memory.
    pub fn drop_idle_specs(&self) {
        lock(&self.other_specs)
            .retain(|demand| demand.last_request.elapsed() < IDLE_TIME && !memory::is_short());
    }
}

impl ReadyQueue {
    fn start(backend: &Arc<Backend>, spec: SandboxSpec, size: usize, first: Option<Sandbox>) -> ReadyQueue {
        let vacancies = Arc::new(Semaphore::new(size));
        let ready = ReadySandboxes::default();
        if let Some(sandbox) = first {
            let vacancy = Arc::clone(&vacancies).try_acquire_owned().ok();
            lock(&ready).push_back(ReadySandbox { sandbox, vacancy });
        }
        let refilling = refill(Arc::clone(&ready), Arc::clone(backend), spec, Arc::clone(&vacancies));
        let task = tokio::spawn(join(refilling, check_health(Arc::clone(&ready))));
        ReadyQueue { ready, size: size.into(), vacancies, task: task.abort_handle() }
    }

    fn pop(&self) -> Option<Sandbox> {
        let mut ready = lock(&self.ready);
        ready.retain(|entry| {
            let is_alive = entry.sandbox.agent.is_connected();
            if !is_alive {
                report_dead_sandbox();
            }
            is_alive
        });
        let ReadySandbox { mut sandbox, vacancy } = ready.pop_front()?;
        // While the queue is at least half full, the replacement is started after the run, and does not compete with it.
        if let Some(vacancy) = vacancy
            && ready.len() * 2 >= self.size.load(Ordering::Relaxed)
        {
            sandbox.hold_until_destroyed(Arc::new(vacancy));
        }
        Some(sandbox)
    }
}

impl Drop for ReadyQueue {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Starts a sandbox for each vacancy, for ever. After a failure it waits, each time twice as long.
async fn refill(ready: ReadySandboxes, backend: Arc<Backend>, spec: SandboxSpec, vacancies: Arc<Semaphore>) {
    let mut backoff = FIRST_BACKOFF;
    while let Ok(vacancy) = Arc::clone(&vacancies).acquire_owned().await {
        while memory::is_short() {
            sleep(FIRST_BACKOFF).await;
        }
        match create_warm(&backend, &spec).await {
            Ok(sandbox) => {
                lock(&ready).push_back(ReadySandbox { sandbox, vacancy: Some(vacancy) });
                backoff = FIRST_BACKOFF;
            }
            Err(error) => {
                tracing::warn!("refilling the pool: {}", with_cure(&flatten_error(&error).into()));
                sleep(backoff).await;
                backoff = MAX_BACKOFF.min(backoff * 2);
            }
        }
    }
}

async fn create_warm(backend: &Backend, spec: &SandboxSpec) -> Result<Sandbox> {
    let sandbox = backend.create(spec).await?;
    backend.warm_up(&sandbox, spec).await?;
    Ok(sandbox)
}

/// Drops the ready sandboxes that have died or hung, for ever, so that they are replaced before a caller meets them.
async fn check_health(ready: ReadySandboxes) {
    loop {
        sleep(scaled_timeout(HEALTH_CHECK_SECONDS)).await;
        let agents: Vec<_> = lock(&ready).iter().map(|entry| entry.sandbox.agent.handle()).collect();
        let answers = join_all(agents.iter().map(answers_ping)).await;
        for (agent, _) in agents.iter().zip(answers).filter(|(_, has_answered)| !has_answered) {
            // A sandbox that has been taken meanwhile is for its caller to judge.
            let mut ready = lock(&ready);
            if let Some(index) = ready.iter().position(|entry| entry.sandbox.agent.handle().is_same(agent)) {
                ready.remove(index);
                report_dead_sandbox();
            }
        }
    }
}

async fn answers_ping(agent: &AgentHandle) -> bool {
    matches!(timeout(scaled_timeout(HEALTH_CHECK_SECONDS), agent.ping()).await, Ok(Ok(())))
}

fn report_dead_sandbox() {
    METRICS.sandboxes_lost.get_or_create(&labels([("cause", &"dead_in_pool")])).inc();
    tracing::warn!("a ready sandbox did not answer, and is being replaced");
}

#[cfg(test)]
mod tests {
    use flashpan_backend::BackendFactory;
    use flashpan_backend::fake::{Behavior, FakeBackend, Operation};
    use flashpan_image::BASE;
    use flashpan_types::policy::{Limits, Tier};

    use super::*;
    use crate::tiers::Tiers;

    /// Long enough for every task that can run to have run.
    const MOMENT: Duration = Duration::from_millis(1);

    async fn full_pool(size: usize) -> (Pool, FakeBackend) {
        let backend = FakeBackend::default();
        let tiers = Tiers::on(BackendFactory::fake(backend.clone()).unwrap());
        let pool = Pool::start(tiers.prove(Tier::Container, BASE).await.unwrap(), size).await.unwrap();
        sleep(MOMENT).await;
        (pool, backend)
    }

    async fn take(pool: &Pool, memory_mib: Option<u32>) -> Sandbox {
        let spec =
            SandboxSpec { limits: Limits { memory_mib, ..Limits::default() }, ..SandboxSpec::default() };
        let sandbox = pool.take(spec, Arc::new(())).await.unwrap();
        sleep(MOMENT).await;
        sandbox
    }

    #[tokio::test(start_paused = true)]
    async fn a_pool_that_is_nearly_full_refills_only_after_the_run() {
        let (pool, _) = full_pool(4).await;
        let sandbox = take(&pool, None).await;
        assert_eq!(pool.ready_count(), 3);
        drop(sandbox);
        sleep(MOMENT).await;
        assert_eq!(pool.ready_count(), 4);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pool_that_is_nearly_empty_refills_at_once() {
        let (pool, _) = full_pool(1).await;
        let _sandbox = take(&pool, None).await;
        assert_eq!(pool.ready_count(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_is_never_given_a_dead_sandbox() {
        let (pool, backend) = full_pool(2).await;
        backend.guests()[0].die();
        sleep(MOMENT).await;
        take(&pool, None).await.agent.ping().await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn dead_and_hung_sandboxes_are_replaced_unasked() {
        let (pool, backend) = full_pool(3).await;
        backend.guests()[0].die();
        backend.guests()[1].hang();
        sleep(2 * scaled_timeout(HEALTH_CHECK_SECONDS) + MOMENT).await;
        assert_eq!(
            (pool.ready_count(), backend.guests().len(), backend.attempts(Operation::Create)),
            (3, 3, 5)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn failed_starts_are_retried_ever_more_slowly_until_one_succeeds() {
        let (pool, backend) = full_pool(1).await;
        backend.script(Operation::Create, Behavior::Fail);
        let _sandbox = take(&pool, None).await;
        sleep(Duration::from_secs(30)).await;
        // The first sandbox, and attempts after 0, 0.2, 0.6, 1.4, 3, 6.2, 12.6 and 22.6 seconds.
        assert_eq!(backend.attempts(Operation::Create), 1 + 8);
        backend.script(Operation::Create, Behavior::Succeed);
        sleep(MAX_BACKOFF).await;
        assert_eq!(pool.ready_count(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn another_spec_is_kept_ready_while_it_is_in_demand() {
        let (pool, _) = full_pool(2).await;
        for _ in 1..MIN_REQUESTS {
            take(&pool, Some(512)).await;
        }
        assert_eq!(pool.ready_count(), 2);
        take(&pool, Some(512)).await;
        pool.drop_idle_specs();
        assert_eq!(pool.ready_count(), 4);
        sleep(IDLE_TIME).await;
        pool.drop_idle_specs();
        assert_eq!(pool.ready_count(), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn dropping_a_pool_destroys_its_sandboxes() {
        let (pool, backend) = full_pool(2).await;
        drop(pool);
        sleep(MOMENT).await;
        assert!(backend.guests().is_empty());
    }
}

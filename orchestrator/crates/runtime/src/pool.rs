//! Clean sandboxes, made ahead of their callers. None is ever put back.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_backend::agent::Opener;
use flashpan_backend::{Backend, Sandbox, SandboxSpec, TeardownGuard};
use flashpan_host::metrics::{METRICS, labels};
use flashpan_host::{lock, memory, scaled_timeout, with_cure};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;

use super::tiers::Proven;

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// How often each ready sandbox is asked whether it is there, and how long it has to answer.
const ROLL_CALL_SECONDS: u32 = 10;

/// Besides the default one.
const MAX_SHAPES: usize = 3;
/// A shape is stocked once it has been asked for this often, with no pause as long as `IDLE`.
const DEMAND: u32 = 4;
const IDLE: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct Pool {
    /// From [`Backend::platform`].
    pub platform: Arc<[serde_json::Value; 2]>,
    backend: Arc<Backend>,
    size: usize,
    usual: Shelf,
    /// The latest to be asked for comes last.
    others: Mutex<Vec<Shape>>,
}

#[derive(Debug)]
struct Shape {
    order: SandboxSpec,
    asked: u32,
    last_asked: Instant,
    shelf: Option<Shelf>,
}

/// Each sandbox holds the vacancy that it filled; releasing that asks for another.
type Ready = Arc<Mutex<VecDeque<(Sandbox, Option<OwnedSemaphorePermit>)>>>;

/// The ready sandboxes of one shape.
#[derive(Debug)]
struct Shelf {
    ready: Ready,
    size: usize,
    filler: AbortHandle,
}

impl Pool {
    /// The first sandbox is kept even in a pool of none, where its caller is already waiting.
    pub async fn start(Proven { sandbox, backend, .. }: Proven, size: usize) -> Result<Pool> {
        let sandbox =
            if size == 0 { sandbox } else { rehearse(sandbox, &backend, &SandboxSpec::default()).await? };
        let backend = Arc::new(backend);
        let usual = Shelf::start(&backend, SandboxSpec::default(), size, Some(sandbox));
        Ok(Pool { platform: Arc::new(backend.platform()), backend, size, usual, others: Mutex::default() })
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.backend
    }

    /// A ready sandbox if one fits, else a new one. `slot` is released when it has been destroyed.
    pub async fn take(&self, order: SandboxSpec, slot: TeardownGuard) -> Result<Sandbox> {
        let is_usual = self.backend.fits(&SandboxSpec::default(), &order);
        let ready = if is_usual { self.usual.pop() } else { self.pop_other(&order) };
        METRICS.takes.get_or_create(&labels([("ready", &ready.is_some())])).inc();
        if let Some(mut sandbox) = ready {
            sandbox.hold_until_destroyed(slot);
            return Ok(sandbox);
        }
        // In a task of its own, so that a caller who hangs up does not waste a half-made snapshot.
        let backend = Arc::clone(&self.backend);
        tokio::spawn(async move {
            let mut sandbox = backend.create(&SandboxSpec { is_awaited: true, ..order }).await?;
            sandbox.hold_until_destroyed(slot);
            Ok(sandbox)
        })
        .await?
    }

    fn pop_other(&self, order: &SandboxSpec) -> Option<Sandbox> {
        let mut others = lock(&self.others);
        let known = others.iter().position(|shape| self.backend.fits(&shape.order, order));
        let new = || Shape { order: order.clone(), asked: 0, last_asked: Instant::now(), shelf: None };
        let mut shape = known.map_or_else(new, |index| others.remove(index));
        (shape.asked, shape.last_asked) = (shape.asked.saturating_add(1), Instant::now());
        if shape.asked >= DEMAND && shape.shelf.is_none() {
            shape.shelf = Some(Shelf::start(&self.backend, shape.order.clone(), self.size, None));
        }
        let sandbox = shape.shelf.as_ref().and_then(Shelf::pop);
        if others.len() >= MAX_SHAPES {
            let spare = others.iter().position(|shape| shape.shelf.is_none());
            others.remove(spare.unwrap_or(0));
        }
        others.push(shape);
        sandbox
    }

    pub fn stock(&self) -> usize {
        let others = lock(&self.others);
        let shelves = others.iter().filter_map(|shape| shape.shelf.as_ref()).chain([&self.usual]);
        shelves.map(|shelf| lock(&shelf.ready).len()).sum()
    }

    pub fn retire_idle_shapes(&self) {
        lock(&self.others).retain(|shape| shape.last_asked.elapsed() < IDLE && !memory::is_short());
    }
}

async fn rehearse(sandbox: Sandbox, backend: &Backend, order: &SandboxSpec) -> Result<Sandbox> {
    if let (Backend::Vm(vms), false) = (backend, order.cells) {
        let shape = vms.shape(order);
        // A snapshot can load and yet be damaged. It costs only a boot to make again.
        vms.rehearse(&sandbox.agent, shape).await.inspect_err(|_| drop(vms.forget_snapshot(shape)))?;
    }
    Ok(sandbox)
}

impl Shelf {
    fn start(backend: &Arc<Backend>, order: SandboxSpec, size: usize, first: Option<Sandbox>) -> Shelf {
        let vacancies = Arc::new(Semaphore::new(size));
        let first = first.map(|sandbox| (sandbox, Arc::clone(&vacancies).try_acquire_owned().ok()));
        let ready: Ready = Arc::new(Mutex::new(first.into_iter().collect()));
        let filling = fill(Arc::clone(&ready), Arc::clone(backend), order, vacancies);
        let filler = tokio::spawn(futures_util::future::join(filling, call_the_roll(Arc::clone(&ready))));
        Shelf { ready, size, filler: filler.abort_handle() }
    }

    fn pop(&self) -> Option<Sandbox> {
        let mut ready = lock(&self.ready);
        let before = ready.len();
        ready.retain(|(sandbox, _)| sandbox.agent.is_connected());
        (ready.len()..before).for_each(|_| count_dead());
        let (mut sandbox, vacancy) = ready.pop_front()?;
        // While the shelf is well stocked, the replacement is made after the run and does not compete with it.
        if let Some(vacancy) = vacancy.filter(|_| ready.len() * 2 >= self.size) {
            sandbox.hold_until_destroyed(Arc::new(vacancy));
        }
        Some(sandbox)
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        self.filler.abort();
    }
}

/// Replaces those that have died or frozen, before a caller meets them.
async fn call_the_roll(ready: Ready) {
    loop {
        tokio::time::sleep(scaled_timeout(ROLL_CALL_SECONDS)).await;
        let agents: Vec<_> = lock(&ready).iter().map(|(sandbox, _)| sandbox.agent.opener()).collect();
        let ask = async |agent: Opener| {
            let answer = tokio::time::timeout(scaled_timeout(ROLL_CALL_SECONDS), agent.greet()).await;
            (!matches!(answer, Ok(Ok(())))).then_some(agent)
        };
        for mute in futures_util::future::join_all(agents.into_iter().map(ask)).await.into_iter().flatten() {
            // One that has been taken meanwhile is its caller's to judge.
            let mut ready = lock(&ready);
            if let Some(at) = ready.iter().position(|(sandbox, _)| sandbox.agent.opener().is(&mute)) {
                ready.remove(at);
                count_dead();
            }
        }
    }
}

fn count_dead() {
    METRICS.losses.get_or_create(&labels([("cause", &"dead_in_pool")])).inc();
    tracing::warn!("a ready sandbox did not answer, and is being replaced");
}

async fn fill(ready: Ready, backend: Arc<Backend>, order: SandboxSpec, vacancies: Arc<Semaphore>) {
    let mut backoff = FIRST_BACKOFF;
    while let Ok(vacancy) = Arc::clone(&vacancies).acquire_owned().await {
        while memory::is_short() {
            tokio::time::sleep(FIRST_BACKOFF).await;
        }
        match async { rehearse(backend.create(&order).await?, &backend, &order).await }.await {
            Ok(sandbox) => {
                lock(&ready).push_back((sandbox, Some(vacancy)));
                backoff = FIRST_BACKOFF;
            }
            Err(error) => {
                tracing::warn!("refilling the pool: {}", with_cure(&error));
                tokio::time::sleep(backoff).await;
                backoff = MAX_BACKOFF.min(backoff * 2);
            }
        }
    }
}

//! Many programs of one caller, one after another, each in a fresh cell.
//!
//! On a wall that has no cells, each program gets a whole sandbox instead.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use flashpan_backend::agent::Channel;
use flashpan_backend::{Sandbox, SandboxSpec};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{Exit, Observation, Reply, Request, Stream, WorkspacePath};
use flashpan_types::policy::{Limits, RunSpec, Tier};
use tokio::time::timeout;

use super::pool::Pool;
use super::run::{Executed, Execution};
use super::shares::Shares;
use super::{
    Compilation, Engine, Error, Input, Outcome, Place, Receipt, Scrubber, Services, Slot, Status, Tenant,
    Trace, Wait, trace,
};

/// How long a batch job keeps its turn while others wait. Giving it up costs a new sandbox.
const SLICE_SECONDS: u32 = 1;

/// The two never share a sandbox, since a checker is shown the expected output.
#[derive(Debug, Clone, Copy)]
pub enum Role {
    Program,
    Checker,
}

/// One caller's turn. Dropping it destroys its sandboxes.
#[derive(Debug)]
pub struct Cells {
    engine: Arc<Engine>,
    tier: Tier,
    key: Arc<Tenant>,
    held: [Option<Held>; 2],
    /// The memory that each role's last job needs.
    needs: [u64; 2],
    /// Absent until its first job shows how much memory to ask for.
    slot: Option<Arc<Slot>>,
    queue_time: Option<Duration>,
    admitted: Instant,
    first_start: Option<Instant>,
    /// A batch job has none.
    place: Option<Place>,
}

#[derive(Debug)]
struct Held {
    sandbox: Sandbox,
    pool: Arc<Pool>,
    image: String,
    order: SandboxSpec,
    /// The last cell, as it ends, and the limits that it had.
    leaving: Option<(Channel, Limits)>,
}

/// One program's end, or one compiler's.
#[derive(Debug)]
pub struct Ran {
    pub status: Status,
    pub exit: Exit,
    pub started: Instant,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub compilation: Option<Compilation>,
    /// What a compiler left.
    pub products: Vec<(WorkspacePath, Vec<u8>)>,
    pub observations: Vec<Observation>,
}

impl Engine {
    /// For one request, which queues as any other does.
    pub fn cells(self: &Arc<Self>, tier: Option<Tier>, key: &str) -> Result<Cells, Error> {
        let cells = self.cells_for_batch(self.admit_tier(tier)?, key);
        Ok(Cells { place: Some(self.admission.enqueue(key)?), ..cells })
    }

    /// For a batch job, which waits as long as it takes.
    pub fn cells_for_batch(self: &Arc<Self>, tier: Tier, key: &str) -> Cells {
        let (engine, key, admitted) = (Arc::clone(self), self.tenants.get(key), Instant::now());
        let (held, needs, slot, queue_time, first_start, place) = Default::default();
        Cells { engine, tier, key, held, needs, slot, queue_time, admitted, first_start, place }
    }
}

impl Cells {
    pub fn services(&self) -> &Services {
        &self.key.services
    }

    /// Whether the keys have changed since it had its terms.
    pub fn is_outdated(&self) -> bool {
        self.key.key.is_some() && !Arc::ptr_eq(&self.key, &self.engine.tenants.get(&self.key.id))
    }

    /// It goes to the back of the queue if it needs more memory than it has, or is a batch job that has had its slice.
    async fn turn(&mut self) -> Result<Arc<Slot>, Error> {
        let (admission, needed) = (&self.engine.admission, self.needs.iter().sum());
        let is_over = self.place.is_none()
            && self.admitted.elapsed() > scaled_timeout(SLICE_SECONDS)
            && admission.load().waiting > 0;
        if let Some(slot) = self.slot.as_ref().filter(|slot| !is_over && slot.memory_mib() >= needed) {
            return Ok(Arc::clone(slot));
        }
        (self.held, self.slot) = Default::default();
        let (queued, key) = (Instant::now(), self.engine.tenants.get(&self.key.id));
        let slot = admission
            .admit(&key, needed, if self.place.is_some() { Wait::InPlace } else { Wait::AsBatch })
            .await?;
        (self.key, self.admitted) = (key, Instant::now());
        self.queue_time.get_or_insert(self.admitted - queued);
        Ok(Arc::clone(self.slot.insert(Arc::new(slot))))
    }

    /// The next program gets a new sandbox.
    pub fn discard(&mut self) {
        self.held = Default::default();
    }

    /// Settles the job's limits for its image. Call it before running the job, or any that is made from it.
    pub async fn fit(&mut self, role: Role, job: &mut RunSpec) -> Result<(), Error> {
        let is_its = |held: &&Held| held.image == job.image_name();
        let pool = match self.held[role as usize].as_ref().filter(is_its) {
            Some(held) => Arc::clone(&held.pool),
            None => self.engine.pool_for(self.tier, job, &self.key.id).await?,
        };
        job.fit(pool.backend().default_memory_mib());
        self.needs[role as usize] = self.engine.weigh(&pool, job);
        pool.backend().check(job).map_err(Error::Unenforceable)
    }

    /// Opens the record of a job, which may then be run many times.
    pub async fn receipt(&mut self, job: &Arc<RunSpec>) -> Result<Receipt, Error> {
        let held = self.take(Role::Program, job).await?;
        let (log, held) = (&self.engine.services.log, self.held[Role::Program as usize].insert(held));
        log.check().map_err(Error::Unrecorded)?;
        let platform = Arc::clone(&held.pool.platform);
        let mut receipt = Receipt::new(log, &self.key.id, &held.sandbox, platform, Arc::clone(job));
        held.order.cells.then(|| receipt.subject.enforced.add_cell(self.tier));
        Ok(receipt)
    }

    /// The run that stands for the job, with its standard output and error. All of it is scrubbed.
    pub fn outcome(&self, receipt: &mut Receipt, mut ran: Ran) -> (Outcome, Vec<u8>, Vec<u8>) {
        let policy = &receipt.subject.job.policy;
        let (scrubber, mut denials) = (Scrubber(policy), Vec::new());
        ran.observations.iter_mut().for_each(|seen| scrubber.clean_text(&mut seen.target));
        ran.observations.iter().filter_map(trace::denial).for_each(|denial| denial.add_to(&mut denials));
        ran.compilation.iter_mut().for_each(|compiled| scrubber.clean_text(&mut compiled.output));
        let (stdout, stderr) = (scrubber.clean(ran.stdout), scrubber.clean(ran.stderr));
        receipt.output.add(Stream::Main, &stdout);
        receipt.output.add(Stream::Stderr, &stderr);
        let outcome = Outcome {
            id: receipt.subject.id.clone(),
            status: ran.status,
            compilation: ran.compilation,
            truncated: ran.status == Status::OutputLimit,
            files: Vec::new(),
            denials,
            trace: policy.trace.then(|| Trace::new(ran.observations, ran.exit.unreported)),
            exit: ran.exit,
            tier: self.tier,
            enforced: receipt.subject.enforced.all(),
            queue_time: self.queue_time.unwrap_or_default(),
            start_time: self.first_start.unwrap_or(ran.started).saturating_duration_since(self.admitted),
        };
        (outcome, stdout, stderr)
    }

    async fn take(&mut self, role: Role, job: &RunSpec) -> Result<Held, Error> {
        let slot = self.turn().await?;
        let order = |pool: &Pool| SandboxSpec { cells: pool.backend().has_cells(), ..job.into() };
        let fits = |held: &Held| {
            // What a compiler was given room for can stay for its program.
            let compile = job.compile.clone().or_else(|| held.order.compile.clone());
            held.image == job.image_name()
                && held.sandbox.agent.is_connected()
                && held.pool.backend().fits(&held.order, &SandboxSpec { compile, ..order(&held.pool) })
        };
        if let Some(held) = self.held[role as usize].take().filter(fits) {
            return Ok(held);
        }
        let pool = self
            .engine
            .pools
            .get(&self.engine.find_image(self.tier, job.image_name(), &self.key.id)?)
            .await?;
        let sandbox = self.engine.take(&pool, order(&pool), job, slot, &self.key.id).await?;
        Ok(Held { sandbox, order: order(&pool), pool, image: job.image_name().into(), leaving: None })
    }

    /// Runs the job's compiler if it still has one, and else its program.
    pub async fn run(&mut self, role: Role, job: &RunSpec, stdin: &[u8]) -> Result<Ran, Error> {
        loop {
            let mut held = self.take(role, job).await?;
            let was_used = held.leaving.is_some();
            let (ran, is_lost) = match held.run(job, stdin).await {
                Ok(ran) => ran,
                Err(error) => return Err(Error::sort(error, job, |error| held.sandbox.explain(error))),
            };
            self.first_start.get_or_insert(ran.started);
            // The kernel may be slow to free an earlier cell's memory, so only a new sandbox's word is taken.
            let status = ran.compilation.as_ref().map_or(ran.status, |compiled| compiled.status);
            if status == Status::MemoryLimit && was_used {
                continue;
            }
            if held.order.cells && !is_lost && status != Status::MemoryLimit {
                let limits = job.compile.as_ref().unwrap_or(&job.limits).clone();
                held.leaving = Some((held.sandbox.agent.open(Request::Leave), limits));
                self.held[role as usize] = Some(held);
            }
            return Ok(ran);
        }
    }
}

impl Held {
    /// Also returns whether the agent died with it.
    async fn run(&mut self, job: &RunSpec, stdin: &[u8]) -> anyhow::Result<(Ran, bool)> {
        if let Some((mut leaving, before)) = self.leaving.take() {
            let parting = async {
                leaving.expect(&Reply::Done).await?;
                // A memory limit can be lowered only once the old cell's files are gone.
                let is_same = before.memory_mib == job.compile.as_ref().unwrap_or(&job.limits).memory_mib;
                if is_same { Ok(()) } else { self.sandbox.agent.greet().await }
            };
            timeout(scaled_timeout(30), parting).await.context("leaving a cell")??;
        }
        let restrictions = Shares::default().restrictions(job, self.sandbox.tier());
        let execution = Execution { sandbox: &self.sandbox, job, env: Vec::new(), restrictions };
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let mut keep =
            |stream, bytes| if stream == Stream::Main { stdout.extend(bytes) } else { stderr.extend(bytes) };
        let Executed { ended, started, compilation, files, .. } = match &job.compile {
            Some(limits) => execution.build(limits, &mut keep).await?,
            None => execution.run(Input::Whole(stdin.into()), &mut keep).await?,
        };
        let (status, exit, observations) = (ended.status, ended.exit, ended.observations);
        Ok((
            Ran { status, exit, started, stdout, stderr, compilation, products: files, observations },
            ended.is_lost,
        ))
    }
}

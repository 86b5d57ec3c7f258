//! Runs many programs of one caller, one after another, each in a fresh cell.
//!
//! On a backend that has no cells, each program gets a whole sandbox instead.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use flashpan_audit::AuditLog;
use flashpan_backend::agent::Channel;
use flashpan_backend::{CommandResult, Sandbox, SandboxSpec, Stdin};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{ExitReport, Observation, Reply, Request, Stream, WorkspacePath};
use flashpan_types::policy::{RunSpec, Tier};
use flashpan_types::{RunRules, Status};
use tokio::time::timeout;

use crate::admission::{QueuePlace, Slot, Wait};
use crate::compiler;
use crate::error::RuntimeError;
use crate::outcome::{Compilation, Execution, Outcome};
use crate::pool::Pool;
use crate::principal::Principal;
use crate::receipt::Receipt;
use crate::run::{Runner, compile_and_run};
use crate::scheduler::Scheduler;
use crate::scrub::Scrubber;
use crate::shares::Shares;

/// A job keeps its slot for this long while others wait. Giving the slot up costs a new sandbox.
const TIME_SLICE_SECONDS: u32 = 1;

/// A `CellPurpose` says which of a caller's two sandboxes a program runs in.
///
/// The program under test never shares a sandbox with its checker, because the checker is shown the expected output.
#[derive(Debug, Clone, Copy)]
pub enum CellPurpose {
    Program,
    Checker,
}

/// `Cells` holds one caller's slot, and a sandbox for each [`CellPurpose`]. Dropping it destroys the sandboxes.
#[derive(Debug)]
pub struct Cells {
    scheduler: Arc<Scheduler>,
    log: AuditLog,
    caller: Arc<Principal>,
    tier: Tier,
    /// This array and the next are indexed by [`CellPurpose`].
    sandboxes: [Option<CellSandbox>; 2],
    reservations_mib: [u64; 2],
    /// The slot is not asked for until the first run shows how much memory to reserve.
    slot: Option<Arc<Slot>>,
    queue_time: Option<Duration>,
    admitted: Instant,
    /// After this time, a job gives its slot up to anyone who waits.
    time_slice_ends: tokio::time::Instant,
    first_start: Option<Instant>,
    /// A request holds a place in the bounded queue. A job has none, and waits as long as it takes.
    place: Option<QueuePlace>,
}

/// A `CellSandbox` is a sandbox that serves one cell after another.
#[derive(Debug)]
struct CellSandbox {
    sandbox: Sandbox,
    pool: Arc<Pool>,
    image: String,
    spec: SandboxSpec,
    previous_cell: Option<PreviousCell>,
}

/// A `PreviousCell` has been told to end, and may still be doing so.
#[derive(Debug)]
struct PreviousCell {
    leaving: Channel,
    memory_mib: Option<u32>,
}

/// A `CellRun` says how one program, or one compiler, ended in its cell. Nothing in it has been scrubbed.
#[derive(Debug)]
pub struct CellRun {
    pub status: Status,
    pub exit: ExitReport,
    pub started: Instant,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub compilation: Option<Compilation>,
    /// These are the paths and contents of the files that a compiler left.
    pub compiled_files: Vec<(WorkspacePath, Vec<u8>)>,
    pub observations: Vec<Observation>,
    pub is_agent_lost: bool,
}

impl Cells {
    /// Opens cells for one request, which queues as any other request does.
    pub fn for_request(
        runner: &Runner,
        caller: &Arc<Principal>,
        tier: Option<Tier>,
    ) -> Result<Cells, RuntimeError> {
        let cells = Cells::for_job(runner, caller, runner.scheduler.resolve_tier(tier)?);
        Ok(Cells { place: Some(runner.scheduler.admission.enqueue(caller)?), ..cells })
    }

    /// Opens cells for one worker of a job, which waits for its slot as long as it takes.
    pub fn for_job(runner: &Runner, caller: &Arc<Principal>, tier: Tier) -> Cells {
        Cells {
            scheduler: Arc::clone(&runner.scheduler),
            log: runner.log.clone(),
            caller: Arc::clone(caller),
            tier,
            sandboxes: [None, None],
            reservations_mib: [0, 0],
            slot: None,
            queue_time: None,
            admitted: Instant::now(),
            time_slice_ends: tokio::time::Instant::now(),
            first_start: None,
            place: None,
        }
    }

    /// Returns the caller, with the limits and ceilings that it had when these cells were opened.
    pub fn caller(&self) -> &Arc<Principal> {
        &self.caller
    }

    /// Returns the rules that the caller's programs are validated against.
    pub fn rules(&self) -> Result<&RunRules, RuntimeError> {
        Ok(self.caller.rules()?)
    }

    /// Destroys the sandboxes, so that the next program gets a new one.
    pub fn discard_sandboxes(&mut self) {
        self.sandboxes = [None, None];
    }

    /// Fills in the limits whose defaults come from the image, and refuses what the backend cannot enforce.
    ///
    /// Call this before running `spec`, or any spec that is derived from it.
    pub async fn prepare(&mut self, purpose: CellPurpose, spec: &mut RunSpec) -> Result<(), RuntimeError> {
        let pool = match &self.sandboxes[purpose as usize] {
            Some(current) if current.image == spec.image_name() => Arc::clone(&current.pool),
            _ => self.scheduler.pool_for_run(&self.caller, self.tier, spec).await?,
        };
        spec.apply_image_memory(pool.backend().default_memory_mib());
        self.reservations_mib[purpose as usize] = self.scheduler.memory_reservation(&pool, spec);
        pool.backend().check_run(spec).map_err(RuntimeError::Unenforceable)
    }

    /// Opens the one receipt for a program that may then be run many times, once for each case.
    pub async fn open_receipt(&mut self, spec: &Arc<RunSpec>) -> Result<Receipt, RuntimeError> {
        let taken = self.take_sandbox(CellPurpose::Program, spec).await?;
        let current = self.sandboxes[CellPurpose::Program as usize].insert(taken);
        self.log.check_writable().map_err(RuntimeError::AuditLogFailed)?;
        let platform = Arc::clone(&current.pool.platform);
        let mut receipt =
            Receipt::new(&self.log, self.caller.id(), &current.sandbox, platform, Arc::clone(spec));
        if current.spec.cells {
            receipt.subject.enforced.add_kernel_control("cell", current.sandbox.capabilities());
        }
        Ok(receipt)
    }

    /// Runs the compiler in a fresh cell if `spec` has not been compiled yet, and otherwise the program.
    pub async fn run(
        &mut self,
        purpose: CellPurpose,
        spec: &RunSpec,
        stdin: &[u8],
    ) -> Result<CellRun, RuntimeError> {
        loop {
            let mut current = self.take_sandbox(purpose, spec).await?;
            let was_used = current.previous_cell.is_some();
            let run = match current.run(spec, stdin).await {
                Ok(run) => run,
                Err(error) => return Err(RuntimeError::from_run(error, spec, &current.sandbox)),
            };
            self.first_start.get_or_insert(run.started);
            // The kernel may be slow to free an earlier cell's memory, so a memory limit counts only in a new sandbox.
            let status = run.compilation.as_ref().map_or(run.status, |compilation| compilation.status);
            if status == Status::MemoryLimit && was_used {
                continue;
            }
            if current.spec.cells && !run.is_agent_lost && status != Status::MemoryLimit {
                let leaving = current.sandbox.agent.open(Request::NextCell);
                current.previous_cell = Some(PreviousCell { leaving, memory_mib: memory_limit_mib(spec) });
                self.sandboxes[purpose as usize] = Some(current);
            }
            return Ok(run);
        }
    }

    /// Makes `run` the one that the receipt describes. Returns its outcome, standard output and standard error, all
    /// scrubbed.
    pub fn outcome(&self, receipt: &mut Receipt, run: CellRun) -> (Outcome, Vec<u8>, Vec<u8>) {
        let CellRun {
            status, exit, started, stdout, stderr, compilation, observations, is_agent_lost, ..
        } = run;
        let policy = &receipt.subject.spec.policy;
        let stdout = Scrubber(policy).clean(stdout);
        let stderr = Scrubber(policy).clean(stderr);
        receipt.output.add(Stream::Main, &stdout);
        receipt.output.add(Stream::Stderr, &stderr);
        let execution = Execution {
            result: CommandResult { status, exit, started, observations, is_agent_lost },
            started: self.first_start.unwrap_or(started),
            compilation,
            files: Vec::new(),
            truncated: status == Status::OutputLimit,
        };
        let host = receipt.host_report(self.queue_time.unwrap_or_default(), self.admitted);
        (Outcome::new(execution, host, policy), stdout, stderr)
    }

    /// Returns the slot. The caller goes to the back of the queue if it needs more memory than the slot reserves, or
    /// if it is a job that has had its time slice while others wait.
    async fn hold_slot(&mut self) -> Result<Arc<Slot>, RuntimeError> {
        let needed_mib = self.reservations_mib.iter().sum();
        let is_job = self.place.is_none();
        let must_yield =
            is_job && tokio::time::Instant::now() > self.time_slice_ends && self.scheduler.load().waiting > 0;
        if let Some(slot) = &self.slot
            && !must_yield
            && slot.memory_mib() >= needed_mib
        {
            return Ok(Arc::clone(slot));
        }
        self.discard_sandboxes();
        self.slot = None;
        let queued = Instant::now();
        let wait = if is_job { Wait::Job } else { Wait::Bounded };
        let slot = self.scheduler.admission.admit(&self.caller, needed_mib, wait).await?;
        self.admitted = Instant::now();
        self.time_slice_ends = tokio::time::Instant::now() + scaled_timeout(TIME_SLICE_SECONDS);
        self.queue_time.get_or_insert(self.admitted - queued);
        Ok(Arc::clone(self.slot.insert(Arc::new(slot))))
    }

    /// Takes the purpose's sandbox if it suits `spec`, and otherwise a new one from the pool.
    async fn take_sandbox(
        &mut self,
        purpose: CellPurpose,
        spec: &RunSpec,
    ) -> Result<CellSandbox, RuntimeError> {
        let slot = self.hold_slot().await?;
        if let Some(current) = self.sandboxes[purpose as usize].take().filter(|current| current.suits(spec)) {
            return Ok(current);
        }
        let pool = self.scheduler.pool_for_image(&self.caller, self.tier, spec.image_name()).await?;
        let sandbox_spec = sandbox_spec_for(&pool, spec);
        let sandbox = self.scheduler.take_sandbox(&self.caller, &pool, sandbox_spec.clone(), slot).await?;
        Ok(CellSandbox {
            sandbox,
            pool,
            image: spec.image_name().into(),
            spec: sandbox_spec,
            previous_cell: None,
        })
    }
}

impl CellSandbox {
    fn suits(&self, spec: &RunSpec) -> bool {
        // A sandbox that was made large enough for a compiler can stay for the compiled program.
        let compile = spec.compile.clone().or_else(|| self.spec.compile.clone());
        self.image == spec.image_name()
            && self.sandbox.agent.is_connected()
            && self
                .pool
                .backend()
                .can_serve(&self.spec, &SandboxSpec { compile, ..sandbox_spec_for(&self.pool, spec) })
    }

    async fn run(&mut self, spec: &RunSpec, stdin: &[u8]) -> anyhow::Result<CellRun> {
        if let Some(mut previous) = self.previous_cell.take() {
            let leaving = async {
                previous.leaving.expect(&Reply::Done).await?;
                // A memory limit can be lowered only once the old cell's files are gone, which they are when the
                // next cell answers.
                if previous.memory_mib != memory_limit_mib(spec) {
                    self.sandbox.agent.ping().await?;
                }
                anyhow::Ok(())
            };
            timeout(scaled_timeout(30), leaving).await.context("leaving a cell")??;
        }
        let restrictions = Shares::default().restrictions(&spec.policy, self.sandbox.capabilities());
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        let mut keep =
            |stream, bytes| if stream == Stream::Main { stdout.extend(bytes) } else { stderr.extend(bytes) };
        let Execution { result, started, compilation, files, .. } = match &spec.compile {
            Some(limits) => {
                compiler::compile_and_collect(&self.sandbox, spec, limits, &restrictions, &mut keep).await?
            }
            None => {
                compile_and_run(&self.sandbox, spec, restrictions, Stdin::Bytes(stdin.into()), &mut keep)
                    .await?
            }
        };
        let CommandResult { status, exit, observations, is_agent_lost, .. } = result;
        Ok(CellRun {
            status,
            exit,
            started,
            stdout,
            stderr,
            compilation,
            compiled_files: files,
            observations,
            is_agent_lost,
        })
    }
}

fn sandbox_spec_for(pool: &Pool, spec: &RunSpec) -> SandboxSpec {
    SandboxSpec { cells: pool.backend().capabilities().has_cells, ..spec.into() }
}

/// Returns the memory limit of the command that `spec` runs next, which is its compiler if it still has one.
fn memory_limit_mib(spec: &RunSpec) -> Option<u32> {
    spec.compile.as_ref().unwrap_or(&spec.limits).memory_mib
}

//! Runs many programs of one caller, one after another, each in a fresh cell or in a process that is rewound.
//!
//! On a backend that has no cells, each program gets a whole sandbox instead.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flashpan_audit::AuditLog;
use flashpan_backend::CommandResult;
use flashpan_host::scaled_timeout;
use flashpan_protocol::Stream;
use flashpan_types::policy::{RunSpec, Tier};
use flashpan_types::{RunRules, Status};
use tokio::time::timeout;

use crate::admission::{QueuePlace, Slot, Wait};
use crate::cell_run::CellRun;
use crate::cell_sandbox::CellSandbox;
use crate::error::RuntimeError;
use crate::link::{LinkedRuns, OFFER_WORD, Peer, PeerRemains, PeerRequest};
use crate::outcome::{Execution, Outcome};
use crate::pool::Pool;
use crate::principal::Principal;
use crate::receipt::Receipt;
use crate::rewind_choice::RewindChoice;
use crate::rewinding_cell::{MAX_CASE_BYTES, TestsBeside, UpcomingCases};
use crate::run::Runner;
use crate::scheduler::Scheduler;
use crate::scrub::Scrubber;

/// A job keeps its slot for this long while others wait. Giving the slot up costs a new sandbox.
const TIME_SLICE_SECONDS: u32 = 1;

/// A job that awaits other work checks this often whether it must give its slot up.
const YIELD_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A `CellPurpose` says which of a caller's two sandboxes a program runs in.
///
/// The program under test is kept from the sandbox of its checker or its tests, because they hold the right answers. It
/// runs there only as a rewound process, which can make too few system calls to reach them.
#[derive(Debug, Clone, Copy)]
pub enum CellPurpose {
    Program,
    /// This is for whatever judges the program: its checker, its interactor or its tests.
    Judge,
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
    /// A peer that has stayed for the next program holds the judge's sandbox.
    peer: Option<Box<Peer>>,
    rewinding: RewindChoice,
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
            peer: None,
            rewinding: RewindChoice::default(),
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

    /// Gives every case a fresh cell from now on.
    pub fn disable_rewinding(&mut self) {
        self.rewinding.is_disabled = true;
    }

    /// Destroys the sandboxes, so that the next program gets a new one.
    pub fn discard_sandboxes(&mut self) {
        self.sandboxes = [None, None];
        self.peer = None;
    }

    /// Awaits what another worker is doing. That worker may need this one's slot to finish, so the slot is given up at
    /// the end of its time slice if anyone waits.
    pub async fn yield_until<T>(&mut self, event: impl Future<Output = T>) -> T {
        let mut event = pin!(event);
        loop {
            match timeout(YIELD_CHECK_INTERVAL, &mut event).await {
                Ok(value) => return value,
                Err(_) if self.must_yield() => self.release_slot(),
                Err(_) => {}
            }
        }
    }

    /// Fills in the limits whose defaults come from the image, and refuses what the backend cannot enforce.
    ///
    /// Call this before running `spec`, or any spec that is derived from it.
    pub async fn prepare(&mut self, purpose: CellPurpose, spec: &mut RunSpec) -> Result<(), RuntimeError> {
        let pool = match self.pool_in_use(spec.image_name()) {
            Some(pool) => Arc::clone(pool),
            None => self.scheduler.pool_for_run(&self.caller, self.tier, spec).await?,
        };
        spec.apply_image_memory(pool.backend().default_memory_mib());
        self.reservations_mib[purpose as usize] = self.scheduler.memory_reservation(&pool, spec);
        pool.backend().check_run(spec).map_err(RuntimeError::Unenforceable)
    }

    /// Opens the one receipt for a program that may then be run many times, once for each case. `tests` are any
    /// that could run beside it.
    pub async fn open_receipt(
        &mut self,
        spec: &Arc<RunSpec>,
        tests: Option<&RunSpec>,
    ) -> Result<Receipt, RuntimeError> {
        self.rewinding.start_program();
        self.end_program();
        let slot = self.hold_slot().await?;
        // Both sandboxes have the same controls, so none is taken that the program may never run in.
        let is_beside = self.peer.is_none() && tests.is_some_and(|tests| self.can_run_beside(spec, tests));
        let purpose = if is_beside { CellPurpose::Judge } else { CellPurpose::Program };
        let taken = self.take_sandbox(purpose, spec, slot).await?;
        self.rewinding.is_disabled |= !taken.spec.cells;
        let current = self.sandboxes[purpose as usize].insert(taken);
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
            let slot = self.hold_slot().await?;
            let mut current = self.take_sandbox(purpose, spec, slot).await?;
            let run = current.run(spec, stdin).await?;
            self.first_start.get_or_insert(run.started);
            // The kernel may be slow to free an earlier cell's memory, so a memory limit counts only in a new sandbox.
            if run.is_out_of_memory() && current.is_used {
                continue;
            }
            self.sandboxes[purpose as usize] = current.leave_cell(spec, &run);
            return Ok(run);
        }
    }

    /// Runs a compiled program on the first of its upcoming cases. Later ones may be run ahead, so the caller must ask
    /// for them in order, and call [`Cells::end_cases`] when it wants no more.
    pub async fn run_case(
        &mut self,
        spec: &RunSpec,
        upcoming: UpcomingCases<'_>,
    ) -> Result<CellRun, RuntimeError> {
        if self.rewinding.should_try(spec, upcoming.count, self.is_job()) {
            let slot = self.hold_slot().await?;
            let mut current = self.take_sandbox(CellPurpose::Program, spec, slot).await?;
            let run = current.run_rewound(spec, upcoming).await?;
            self.sandboxes[CellPurpose::Program as usize] = Some(current);
            self.rewinding.record(spec, run.is_some());
            if let Some(run) = run {
                self.first_start.get_or_insert(run.started);
                return Ok(run);
            }
        }
        self.run(CellPurpose::Program, spec, &(upcoming.input)(0)).await
    }

    /// Stops running a program's cases ahead. If any was rewound, the receipt says so.
    pub fn end_cases(&mut self, receipt: &mut Receipt) {
        self.end_program();
        if self.rewinding.rewound > 0 {
            receipt.subject.enforced.add_rewinding();
        }
    }

    /// Returns how many cases of the latest program were rewound.
    pub fn rewound_cases(&self) -> usize {
        self.rewinding.rewound
    }

    fn end_program(&mut self) {
        self.sandboxes.iter_mut().flatten().for_each(CellSandbox::end_program);
    }

    /// Says whether one cell can hold both a program and its tests. Neither may have a file that the other could see.
    fn can_run_beside(&self, spec: &RunSpec, tests: &RunSpec) -> bool {
        self.rewinding.allows(spec)
            && (spec.image_name(), &spec.limits) == (tests.image_name(), &tests.limits)
            && [spec, tests].iter().all(|spec| spec.files().len() == 1)
    }

    /// Runs a program as a rewound process beside its tests, in the judge's sandbox, if both allow that.
    async fn run_beside_tests(
        &mut self,
        spec: &RunSpec,
        stdin: &[u8],
        request: &PeerRequest<'_>,
    ) -> Result<Option<LinkedRuns>, RuntimeError> {
        let (Some(last_argument), Some(marker)) = (request.beside_argument, request.next_marker) else {
            return Ok(None);
        };
        let fits =
            stdin.len() + request.stdin.len() <= MAX_CASE_BYTES && self.can_run_beside(spec, request.spec);
        if !(fits && self.rewinding.should_try(spec, 1, self.is_job())) {
            return Ok(None);
        }
        let slot = self.hold_slot().await?;
        if let Some(peer) = self.peer.take() {
            self.sandboxes[CellPurpose::Judge as usize] = peer.retire().await;
        }
        let mut current = self.take_sandbox(CellPurpose::Judge, spec, slot).await?;
        let offer = &format!("{marker}{OFFER_WORD}");
        let tests = TestsBeside { spec: request.spec, last_argument, request: request.stdin, offer };
        let runs = current.run_rewound_with_tests(spec, stdin, tests).await?;
        self.sandboxes[CellPurpose::Judge as usize] = Some(current);
        self.rewinding.record(spec, runs.is_some());
        Ok(runs.map(|(program, peer)| {
            self.first_start.get_or_insert(program.started);
            LinkedRuns { program, peer, did_program_hang_up: false }
        }))
    }

    /// Runs a compiled program, linked to a peer that has the judge's sandbox.
    pub async fn run_linked(
        &mut self,
        spec: &RunSpec,
        stdin: &[u8],
        request: &PeerRequest<'_>,
    ) -> Result<LinkedRuns, RuntimeError> {
        if let Some(runs) = self.run_beside_tests(spec, stdin, request).await? {
            return Ok(runs);
        }
        loop {
            let slot = self.hold_slot().await?;
            let mut current = self.take_sandbox(CellPurpose::Program, spec, Arc::clone(&slot)).await?;
            let peer = match self.peer.take().filter(|peer| peer.suits(request)) {
                Some(peer) => peer,
                None => {
                    let sandbox = self.take_sandbox(CellPurpose::Judge, request.spec, slot).await?;
                    Box::new(Peer::new(sandbox, request).await?)
                }
            };
            let earlier_use = peer.earlier_use;
            let (runs, remains) = peer.serve(request, &mut current, spec, stdin).await?;
            self.first_start.get_or_insert(runs.program.started);
            let must_repeat =
                (runs.program.is_out_of_memory() && current.is_used) || earlier_use.could_explain(&runs.peer);
            self.sandboxes[CellPurpose::Program as usize] = current.leave_cell(spec, &runs.program);
            match remains {
                PeerRemains::Running(peer) => self.peer = Some(peer),
                PeerRemains::Sandbox(sandbox) => {
                    self.sandboxes[CellPurpose::Judge as usize] = sandbox.map(|sandbox| *sandbox)
                }
            }
            if !must_repeat {
                return Ok(runs);
            }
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

    /// Returns the pool of `image` if a sandbox from it is held, which saves looking the image up.
    fn pool_in_use(&self, image: &str) -> Option<&Arc<Pool>> {
        let held = self.sandboxes.iter().flatten().find(|held| held.image == image);
        held.map(|held| &held.pool).or_else(|| self.peer.as_ref()?.pool_of(image))
    }

    fn is_job(&self) -> bool {
        self.place.is_none()
    }

    /// Says whether this is a job that has had its time slice while others wait.
    fn must_yield(&self) -> bool {
        self.is_job()
            && tokio::time::Instant::now() > self.time_slice_ends
            && self.scheduler.load().waiting > 0
    }

    fn release_slot(&mut self) {
        self.discard_sandboxes();
        self.slot = None;
    }

    /// Returns the slot. The caller goes to the back of the queue if it needs more memory than the slot reserves, or
    /// if it must yield.
    async fn hold_slot(&mut self) -> Result<Arc<Slot>, RuntimeError> {
        let needed_mib = self.reservations_mib.iter().sum();
        if let Some(slot) = &self.slot
            && !self.must_yield()
            && slot.memory_mib() >= needed_mib
        {
            return Ok(Arc::clone(slot));
        }
        self.release_slot();
        let queued = Instant::now();
        let wait = if self.is_job() { Wait::Job } else { Wait::Bounded };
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
        slot: Arc<Slot>,
    ) -> Result<CellSandbox, RuntimeError> {
        if let CellPurpose::Judge = purpose {
            self.peer = None;
        }
        if let Some(current) = self.sandboxes[purpose as usize].take().filter(|current| current.suits(spec)) {
            return Ok(current);
        }
        let pool = self.scheduler.pool_for_image(&self.caller, self.tier, spec.image_name()).await?;
        let sandbox_spec = CellSandbox::spec_for(&pool, spec);
        let sandbox = self.scheduler.take_sandbox(&self.caller, &pool, sandbox_spec, slot).await?;
        Ok(CellSandbox::new(sandbox, pool, spec))
    }
}

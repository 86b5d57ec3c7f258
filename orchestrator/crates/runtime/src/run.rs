//! The steps of one run, from the queue to the receipt.
//!
//! ```text
//!   Runner::admit ──▶ AdmittedRun::execute ──▶ Outcome ──the AdmittedRun is dropped──▶ sandbox destroyed, slot free
//! ```
//!
//! The task that holds the [`AdmittedRun`] is the only one that touches its sandbox, and dropping it is the only
//! teardown. So a caller who hangs up, an error and a shutdown all clean up by the same path. It starts with
//! the write-back of the shares, if that is still owed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use flashpan_audit::AuditLog;
use flashpan_backend::agent::Channel;
use flashpan_backend::{CommandRequest, OutputSink, Sandbox, Stdin};
use flashpan_protocol::{Restrictions, Stream};
use flashpan_types::Status;
use flashpan_types::policy::{RunSpec, Tier};
use tokio::time::timeout;

use crate::admission::{QueuePlace, Wait};
use crate::compiler;
use crate::error::RuntimeError;
use crate::outcome::{Compilation, Execution, HostReport, Outcome};
use crate::principal::Principal;
use crate::proxy::{Proxy, TRUST_VARIABLES};
use crate::receipt::Receipt;
use crate::scheduler::Scheduler;
use crate::scrub::{LineBuffer, Scrubber};
use crate::shares::{self, PendingWriteBack, Shares, copy_timeout};
use crate::workspace::{self, CollectedFiles};

/// A `Runner` runs programs in fresh sandboxes, and writes a receipt for each.
#[derive(Debug, Clone)]
pub struct Runner {
    pub scheduler: Arc<Scheduler>,
    pub log: AuditLog,
    pub proxy: Proxy,
}

/// `Queueing` says how a run waits for its slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Queueing {
    /// The run is refused if the queue is full, or if it has waited too long.
    Bounded,
    /// The run waits as long as it takes. The caller must bound both the wait and the number of such runs.
    Unbounded,
}

/// An `AdmittedRun` has its slot and its sandbox. Dropping it cancels the run and destroys the sandbox.
#[derive(Debug)]
pub struct AdmittedRun(Option<Box<RunState>>);

const ONLY_DROP_TAKES: &str = "only dropping a run takes its state";

/// A `RunState` is all that a run holds. It outlives a cancelled run until the shares have been written back.
#[derive(Debug)]
struct RunState {
    receipt: Receipt,
    sandbox: Sandbox,
    shares: Shares,
    write_back: Option<PendingWriteBack>,
    proxy: Proxy,
    queue_time: Duration,
    admitted: Instant,
    /// The caller keeps its place in the queue's count until it has its answer.
    place: Option<QueuePlace>,
    has_run: bool,
}

impl Runner {
    /// Returns a runner that writes its receipts to the log in which `proxy` records connections.
    pub fn new(scheduler: Arc<Scheduler>, proxy: Proxy) -> Runner {
        Runner { scheduler, log: proxy.log.clone(), proxy }
    }

    /// Checks that the run can be served, waits for a slot and its memory, and takes a sandbox from the pool.
    pub async fn admit(
        &self,
        caller: &Principal,
        tier: Option<Tier>,
        mut spec: RunSpec,
        queueing: Queueing,
    ) -> Result<AdmittedRun, RuntimeError> {
        let scheduler = &self.scheduler;
        let tier = scheduler.resolve_tier(tier)?;
        let pool = scheduler.pool_for_run(caller, tier, &mut spec).await?;
        // The shares are checked first, so that no other refusal reveals a path outside the operator's roots.
        let shares = Shares::open(
            &mut spec.policy,
            pool.backend().capabilities(),
            &caller.rules()?.constraints.unshareable_paths,
        )?;
        pool.backend().check_run(&spec).map_err(RuntimeError::Unenforceable)?;
        self.log.check_writable().map_err(RuntimeError::AuditLogFailed)?;

        let (place, wait) = match queueing {
            Queueing::Bounded => (Some(scheduler.admission.enqueue(caller)?), Wait::Bounded),
            Queueing::Unbounded => (None, Wait::Unbounded),
        };
        let queued = Instant::now();
        let slot =
            scheduler.admission.admit(caller, scheduler.memory_reservation(&pool, &spec), wait).await?;
        let admitted = Instant::now();

        let sandbox = scheduler.take_sandbox(caller, &pool, (&spec).into(), Arc::new(slot)).await?;
        let state = RunState {
            receipt: Receipt::new(
                &self.log,
                caller.id(),
                &sandbox,
                Arc::clone(&pool.platform),
                Arc::new(spec),
            ),
            sandbox,
            shares,
            write_back: None,
            proxy: self.proxy.clone(),
            queue_time: admitted - queued,
            admitted,
            place,
            has_run: false,
        };
        Ok(AdmittedRun(Some(Box::new(state))))
    }
}

impl AdmittedRun {
    /// Returns the id of the run and of its receipt.
    pub fn id(&self) -> &str {
        &self.0.as_ref().expect(ONLY_DROP_TAKES).receipt.subject.id
    }

    /// Runs the program and writes the receipt.
    ///
    /// This borrows the run, and does not consume it, so that the caller can be answered before the teardown begins.
    pub async fn execute(&mut self, stdin: Stdin, output: OutputSink<'_>) -> Result<Outcome, RuntimeError> {
        self.0.as_mut().expect(ONLY_DROP_TAKES).execute(stdin, output).await
    }

    /// Ends every run that has writable shares, and waits until their changes have been written back. Call this before
    /// the process exits.
    pub async fn write_back_all() {
        PendingWriteBack::finish_all().await;
    }
}

impl Drop for AdmittedRun {
    fn drop(&mut self) {
        if let Some(mut state) = self.0.take_if(|state| state.write_back.is_some())
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { state.end_early("cancelled").await });
        }
    }
}

impl RunState {
    async fn execute(&mut self, stdin: Stdin, output: OutputSink<'_>) -> Result<Outcome, RuntimeError> {
        let _place = self.place.take();
        if std::mem::replace(&mut self.has_run, true) {
            return Err(RuntimeError::SandboxFailed(anyhow!("a sandbox serves one run")));
        }
        let has_shares = !self.receipt.subject.spec.policy.shares.is_empty();
        let ran = tokio::select! {
            biased;
            () = PendingWriteBack::exit_is_waiting(), if has_shares => Err(anyhow!("Flashpan is stopping")),
            ran = self.run_under_policy(stdin, output) => ran,
        };
        match ran {
            Ok(Finished { outcome, network_bytes }) => {
                self.receipt.write_outcome(&outcome, network_bytes).map_err(RuntimeError::AuditLogFailed)?;
                Ok(outcome)
            }
            Err(error) => {
                let error = RuntimeError::from_run(error, &self.receipt.subject.spec, &self.sandbox);
                self.end_early(error.code()).await;
                Err(error)
            }
        }
    }

    /// Records a run that has no outcome, after writing back what its program has changed so far.
    async fn end_early(&mut self, status: &str) {
        if let Some(write_back) = &mut self.write_back {
            match write_back.kill_and_write().await {
                Ok(mut denials) => {
                    for denial in &mut denials {
                        Scrubber(&self.receipt.subject.spec.policy).clean_text(&mut denial.target);
                    }
                    self.receipt.share_denials = shares::audit_entries(&denials);
                }
                Err(error) => {
                    tracing::warn!(
                        "the shares of run {} were not written back: {error:#}",
                        self.receipt.subject.id
                    );
                }
            }
        }
        self.receipt.write_failure(status);
        self.write_back = None;
    }

    /// Sets up the network and the shares, runs the program with its output scrubbed, and writes the shares back.
    async fn run_under_policy(&mut self, stdin: Stdin, output: OutputSink<'_>) -> Result<Finished> {
        let spec = Arc::clone(&self.receipt.subject.spec);

        let mut proxy_session = None;
        if spec.policy.has_network() {
            let id = &self.receipt.subject.id;
            proxy_session = Some(self.proxy.connect(&mut self.sandbox, id, &spec.policy.network).await?);
        }
        let mut shares = std::mem::take(&mut self.shares);
        let copying_in = shares.copy_in(self.sandbox.agent.handle(), &spec.policy);
        timeout(copy_timeout(&spec.limits), copying_in).await.context("copying the shares in")??;

        let is_recorded = self.receipt.is_recorded();
        let scrubber = Scrubber(&spec.policy);
        let mut stdout_lines = LineBuffer::default();
        let mut stderr_lines = LineBuffer::default();
        let mut deliver = |stream, bytes: Vec<u8>| {
            if !bytes.is_empty() {
                self.receipt.output.add(stream, &bytes);
                output(stream, bytes);
            }
        };
        let mut scrub_and_deliver = |stream, bytes| {
            let lines = if stream == Stream::Stderr { &mut stderr_lines } else { &mut stdout_lines };
            deliver(stream, lines.push(scrubber, bytes));
        };
        let restrictions = shares.restrictions(&spec.policy, self.sandbox.capabilities());
        let running = async {
            match prepare_program(&self.sandbox, &spec, &restrictions, &mut scrub_and_deliver).await? {
                // Nothing that a failed compiler left is the program's work, so the shares stay as they are.
                Preparation::Failed(execution) => Ok(*execution),
                Preparation::Ready(program) => {
                    self.write_back =
                        PendingWriteBack::new(shares, self.sandbox.agent.handle(), Arc::clone(&spec));
                    run_program(&self.sandbox, &spec, *program, restrictions, stdin, &mut scrub_and_deliver)
                        .await
                }
            }
        };
        // Hashing the inputs for the receipt overlaps with the program. Yielding lets the command be sent first.
        let preparing_receipt = async {
            tokio::task::yield_now().await;
            if is_recorded {
                self.receipt.subject.prepare();
            }
            anyhow::Ok(())
        };
        let ran = tokio::try_join!(running, preparing_receipt);
        // The last lines are passed on even if the sandbox has failed.
        deliver(Stream::Main, stdout_lines.finish(scrubber));
        deliver(Stream::Stderr, stderr_lines.finish(scrubber));
        let (execution, ()) = ran?;

        let (network_denials, network_bytes) = match proxy_session {
            Some(session) => session.finish().await,
            None => (Vec::new(), 0),
        };
        let mut share_denials = Vec::new();
        if let Some(write_back) = &mut self.write_back {
            let written = write_back.write().await;
            self.write_back = None;
            share_denials = written?;
        }

        let host = HostReport {
            network_denials,
            share_denials,
            ..self.receipt.host_report(self.queue_time, self.admitted)
        };
        Ok(Finished { outcome: Outcome::new(execution, host, &spec.policy), network_bytes })
    }
}

/// `Finished` is what a receipt records about a run that reached its end.
struct Finished {
    outcome: Outcome,
    network_bytes: u64,
}

/// Sends the files, compiles them if the language needs that, runs the program and collects the files it asked for.
pub(crate) async fn compile_and_run(
    sandbox: &Sandbox,
    spec: &RunSpec,
    restrictions: Restrictions,
    stdin: Stdin,
    output: OutputSink<'_>,
) -> Result<Execution> {
    match prepare_program(sandbox, spec, &restrictions, output).await? {
        Preparation::Failed(execution) => Ok(*execution),
        Preparation::Ready(program) => {
            run_program(sandbox, spec, *program, restrictions, stdin, output).await
        }
    }
}

/// A `Preparation` says whether there is a program to run.
enum Preparation {
    Ready(Box<PreparedProgram>),
    /// The compiler has rejected the code.
    Failed(Box<Execution>),
}

/// A `PreparedProgram` has been compiled if it needs that, and its files have been sent.
#[derive(Default)]
struct PreparedProgram {
    pending_writes: Vec<Channel>,
    compilation: Option<Compilation>,
    compiler_started: Option<Instant>,
}

async fn prepare_program(
    sandbox: &Sandbox,
    spec: &RunSpec,
    restrictions: &Restrictions,
    output: OutputSink<'_>,
) -> Result<Preparation> {
    let pending_writes = workspace::send_files(sandbox, spec).await?;
    let Some(limits) = &spec.compile else {
        return Ok(Preparation::Ready(Box::new(PreparedProgram { pending_writes, ..Default::default() })));
    };
    let compiled = compiler::compile(sandbox, spec, limits, restrictions, pending_writes).await?;
    if compiled.result.status != Status::Ok {
        return Ok(Preparation::Failed(Box::new(compiler::report_failure(spec, compiled, output))));
    }
    Ok(Preparation::Ready(Box::new(PreparedProgram {
        pending_writes: Vec::new(),
        compilation: compiled.compilation,
        compiler_started: Some(compiled.started),
    })))
}

async fn run_program(
    sandbox: &Sandbox,
    spec: &RunSpec,
    PreparedProgram { pending_writes, compilation, compiler_started }: PreparedProgram,
    restrictions: Restrictions,
    stdin: Stdin,
    output: OutputSink<'_>,
) -> Result<Execution> {
    let mut command =
        spec.run_command(&compiler::sandbox_placeholders(sandbox, &spec.limits, &sandbox.support_dir()));
    if !spec.policy.network.secrets.is_empty() {
        for (name, value) in TRUST_VARIABLES {
            command.env.entry(name.into()).or_insert_with(|| value.into());
        }
    }
    let request = CommandRequest { command, limits: &spec.limits, restrictions, pending_writes };
    let result = sandbox.run_command(request, stdin, output).await?;

    let collected = if result.is_agent_lost {
        CollectedFiles { files: Vec::new(), truncated: true }
    } else {
        workspace::collect_files(sandbox, spec.collect_patterns()).await?
    };
    Ok(Execution {
        started: compiler_started.unwrap_or(result.started),
        truncated: collected.truncated || result.status == Status::OutputLimit,
        files: collected.files,
        compilation,
        result,
    })
}

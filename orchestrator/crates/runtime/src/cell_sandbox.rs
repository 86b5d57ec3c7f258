//! A sandbox that serves one cell after another.

use std::sync::Arc;

use anyhow::{Context, Result};
use flashpan_backend::agent::Channel;
use flashpan_backend::{CommandResult, OutputSink, Sandbox, SandboxSpec, Stdin};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{LinkPlacement, Reply, Request, Stream};
use flashpan_types::policy::RunSpec;
use tokio::time::timeout;

use crate::cell_run::CellRun;
use crate::compiler;
use crate::error::RuntimeError;
use crate::outcome::Execution;
use crate::pool::Pool;
use crate::rewinding_cell::{RewindingCell, TestsBeside, UpcomingCases};
use crate::run::compile_and_run;
use crate::shares::Shares;

/// A `CellSandbox` is a sandbox that serves one cell after another. On a backend without cells, it serves one program.
#[derive(Debug)]
pub(crate) struct CellSandbox {
    pub sandbox: Sandbox,
    pub pool: Arc<Pool>,
    pub image: String,
    pub spec: SandboxSpec,
    previous_cell: Option<PreviousCell>,
    /// This is set while the current cell runs rewound cases. Such a cell stays until a program needs a fresh one.
    rewinding: Option<RewindingCell>,
    /// Whether a program has run here before.
    pub is_used: bool,
}

/// A `PreviousCell` has been told to end, and may still be doing so.
#[derive(Debug)]
struct PreviousCell {
    leaving: Channel,
    memory_mib: Option<u32>,
}

impl CellSandbox {
    /// Takes over a clean sandbox that `pool` made for `run`.
    pub fn new(sandbox: Sandbox, pool: Arc<Pool>, run: &RunSpec) -> CellSandbox {
        let spec = CellSandbox::spec_for(&pool, run);
        CellSandbox {
            sandbox,
            pool,
            image: run.image_name().into(),
            spec,
            previous_cell: None,
            rewinding: None,
            is_used: false,
        }
    }

    /// Returns what to ask of `pool` for a sandbox that is to serve `run`.
    pub fn spec_for(pool: &Pool, run: &RunSpec) -> SandboxSpec {
        SandboxSpec { cells: pool.backend().capabilities().has_cells, ..run.into() }
    }

    /// Says whether this sandbox can serve `spec`.
    pub fn suits(&self, spec: &RunSpec) -> bool {
        // A sandbox that was made large enough for a compiler can stay for the compiled program.
        let compile = spec.compile.clone().or_else(|| self.spec.compile.clone());
        let wanted = SandboxSpec { compile, ..CellSandbox::spec_for(&self.pool, spec) };
        self.image == spec.image_name()
            && self.sandbox.agent.is_connected()
            && self.pool.backend().can_serve(&self.spec, &wanted)
    }

    /// Opens the link that the next program, which is `spec`, will have.
    pub async fn open_link(
        &mut self,
        spec: &RunSpec,
        placement: LinkPlacement,
    ) -> Result<Channel, RuntimeError> {
        let waited = self.wait_for_fresh_cell(spec).await;
        waited.map_err(|error| RuntimeError::from_run(error, spec, &self.sandbox))?;
        Ok(self.sandbox.agent.open(Request::Link(placement)))
    }

    /// Runs the compiler if `spec` has not been compiled yet, and otherwise the program.
    pub async fn run(&mut self, spec: &RunSpec, stdin: &[u8]) -> Result<CellRun, RuntimeError> {
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        let mut keep =
            |stream, bytes| if stream == Stream::Main { stdout.extend(bytes) } else { stderr.extend(bytes) };
        let run = self.run_streaming(spec, Stdin::Bytes(stdin.into()), &mut keep).await?;
        Ok(CellRun { stdout, stderr, ..run })
    }

    /// Does as [`CellSandbox::run`], but passes the output on as it comes, and leaves it out of the result.
    pub async fn run_streaming(
        &mut self,
        spec: &RunSpec,
        stdin: Stdin,
        output: OutputSink<'_>,
    ) -> Result<CellRun, RuntimeError> {
        let executed = self.execute(spec, stdin, output).await;
        let Execution { result, started, compilation, files, .. } =
            executed.map_err(|error| RuntimeError::from_run(error, spec, &self.sandbox))?;
        let CommandResult { status, exit, observations, is_agent_lost, .. } = result;
        let (stdout, stderr) = Default::default();
        Ok(CellRun { status, exit, started, stdout, stderr, compilation, files, observations, is_agent_lost })
    }

    async fn execute(&mut self, spec: &RunSpec, stdin: Stdin, output: OutputSink<'_>) -> Result<Execution> {
        self.wait_for_fresh_cell(spec).await?;
        let restrictions = Shares::default().restrictions(&spec.policy, self.sandbox.capabilities());
        match &spec.compile {
            Some(limits) => {
                compiler::compile_and_collect(&self.sandbox, spec, limits, &restrictions, output).await
            }
            None => compile_and_run(&self.sandbox, spec, restrictions, stdin, output).await,
        }
    }

    /// Runs the first of the upcoming cases in a rewound process. Returns `None` if it needs a fresh cell.
    pub async fn run_rewound(
        &mut self,
        spec: &RunSpec,
        upcoming: UpcomingCases<'_>,
    ) -> Result<Option<CellRun>, RuntimeError> {
        let running = async {
            let (cell, sandbox) = self.rewinding_cell(spec).await?;
            cell.run_case(sandbox, spec, upcoming).await
        };
        running.await.map_err(|error| RuntimeError::from_run(error, spec, &self.sandbox))
    }

    /// Runs a program in a rewound process, beside its tests. Returns both runs, or `None` if they need fresh cells.
    pub async fn run_rewound_with_tests(
        &mut self,
        spec: &RunSpec,
        stdin: &[u8],
        tests: TestsBeside<'_>,
    ) -> Result<Option<(CellRun, CellRun)>, RuntimeError> {
        let running = async {
            let (cell, sandbox) = self.rewinding_cell(spec).await?;
            cell.run_with_tests(sandbox, spec, stdin, tests).await
        };
        running.await.map_err(|error| RuntimeError::from_run(error, spec, &self.sandbox))
    }

    /// Stops any cases that are being run ahead, since the next run is of another program.
    pub fn end_program(&mut self) {
        if let Some(cell) = &mut self.rewinding {
            cell.end_program(&self.sandbox);
        }
    }

    async fn rewinding_cell(&mut self, spec: &RunSpec) -> Result<(&mut RewindingCell, &Sandbox)> {
        if !self.rewinding.as_ref().is_some_and(|cell| cell.suits(spec)) {
            self.wait_for_fresh_cell(spec).await?;
            self.is_used = true;
        }
        Ok((self.rewinding.get_or_insert_with(|| RewindingCell::new(spec)), &self.sandbox))
    }

    async fn wait_for_fresh_cell(&mut self, spec: &RunSpec) -> Result<()> {
        if let Some(memory_mib) = self.rewinding.take().map(|cell| cell.memory_mib) {
            self.previous_cell =
                Some(PreviousCell { leaving: self.sandbox.agent.open(Request::NextCell), memory_mib });
        }
        let Some(mut previous) = self.previous_cell.take() else { return Ok(()) };
        let leaving = async {
            previous.leaving.expect(&Reply::Done).await?;
            // A memory limit can be lowered only once the old cell's files are gone, which they are when the
            // next cell answers.
            if previous.memory_mib != memory_limit_mib(spec) {
                self.sandbox.agent.ping().await?;
            }
            anyhow::Ok(())
        };
        timeout(scaled_timeout(30), leaving).await.context("leaving a cell")?
    }

    /// Ends the cell in which `spec` has had its `run`. Returns the sandbox if it can serve another.
    pub fn leave_cell(mut self, spec: &RunSpec, run: &CellRun) -> Option<CellSandbox> {
        if !self.spec.cells || run.is_agent_lost || run.is_out_of_memory() {
            return None;
        }
        let leaving = self.sandbox.agent.open(Request::NextCell);
        self.previous_cell = Some(PreviousCell { leaving, memory_mib: memory_limit_mib(spec) });
        self.is_used = true;
        Some(self)
    }
}

/// Returns the memory limit of the command that `spec` runs next, which is its compiler if it still has one.
fn memory_limit_mib(spec: &RunSpec) -> Option<u32> {
    spec.compile.as_ref().unwrap_or(&spec.limits).memory_mib
}

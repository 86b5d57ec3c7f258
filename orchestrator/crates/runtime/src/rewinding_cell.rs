//! The host's side of a cell that runs many cases in one process, and rewinds it between them.
//!
//! The agent gives a case up whenever it could end differently than in a fresh cell, and the caller then runs it in one.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::agent::{Channel, ChannelEvent};
use flashpan_backend::{Sandbox, host_deadline};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{CasesRequest, LinkedTests, Reply, Request, Restrictions, RunRequest, WorkspacePath};
use flashpan_types::Status;
use flashpan_types::policy::RunSpec;
use tokio::time::timeout;

use crate::cell_run::CellRun;
use crate::compiler::sandbox_placeholders;

/// The agent holds a request's data and a case's output in memory, so a case with more than this of input, of output or
/// in its program's files gets a fresh cell.
pub(crate) const MAX_CASE_BYTES: usize = 8 << 20;

/// One request has at most this many cases, and takes on no more once their inputs have this many bytes.
const MAX_BATCH_CASES: usize = 256;
const MAX_BATCH_BYTES: usize = 256 << 10;

/// `UpcomingCases` are the cases that a program has yet to run, beginning with the one that is wanted now.
#[derive(Clone, Copy)]
pub struct UpcomingCases<'a> {
    pub count: usize,
    /// This returns a case's standard input, given how many cases lie before it here.
    pub input: &'a (dyn Fn(usize) -> Vec<u8> + Sync),
    /// The cases may take this long in all.
    pub total_timeout: Duration,
}

impl std::fmt::Debug for UpcomingCases<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("UpcomingCases").field("count", &self.count).finish_non_exhaustive()
    }
}

/// `TestsBeside` are Python tests that run in the program's cell.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TestsBeside<'a> {
    pub spec: &'a RunSpec,
    pub last_argument: &'a str,
    pub request: &'a [u8],
    pub offer: &'a str,
}

/// A `RewindingCell` is a sandbox's current cell, once that has been asked to run cases.
#[derive(Debug)]
pub(crate) struct RewindingCell {
    paths: Vec<WorkspacePath>,
    pub memory_mib: Option<u32>,
    /// Whether the cell has the program that is being judged.
    has_program: bool,
    batch: Option<Batch>,
}

/// A `Batch` is a request whose cases the agent is running ahead of the caller.
#[derive(Debug)]
struct Batch {
    channel: Channel,
    cases_left: usize,
}

impl RewindingCell {
    /// Describes a fresh cell that is to serve `spec` first.
    pub fn new(spec: &RunSpec) -> RewindingCell {
        let paths = spec.files().keys().cloned().collect();
        RewindingCell { paths, memory_mib: spec.limits.memory_mib, has_program: false, batch: None }
    }

    /// Says whether this cell can serve `spec` too.
    pub fn suits(&self, spec: &RunSpec) -> bool {
        self.memory_mib == spec.limits.memory_mib && spec.files().keys().eq(&self.paths)
    }

    /// Has the agent drop the program, and any cases that it is still running ahead.
    pub fn end_program(&mut self, sandbox: &Sandbox) {
        self.has_program = false;
        if self.batch.take().is_some() {
            sandbox.agent.open(Request::Kill);
        }
    }

    /// Returns the run of the first of the upcoming cases, or `None` if that needs a fresh cell.
    pub async fn run_case(
        &mut self,
        sandbox: &Sandbox,
        spec: &RunSpec,
        upcoming: UpcomingCases<'_>,
    ) -> Result<Option<CellRun>> {
        let mut batch = match self.batch.take() {
            Some(batch) => batch,
            None => {
                let inputs = batch_inputs(upcoming);
                if inputs.is_empty() {
                    return Ok(None);
                }
                let channel = self.send(sandbox, spec, &inputs, upcoming.total_timeout, None).await?;
                Batch { channel, cases_left: inputs.len() }
            }
        };
        let run = receive(&mut batch.channel, spec).await?;
        batch.cases_left -= 1;
        self.batch = (run.is_some() && batch.cases_left > 0).then_some(batch);
        Ok(run)
    }

    /// Returns the runs of a program and of its tests, or `None` if they need fresh cells.
    pub async fn run_with_tests(
        &mut self,
        sandbox: &Sandbox,
        spec: &RunSpec,
        stdin: &[u8],
        tests: TestsBeside<'_>,
    ) -> Result<Option<(CellRun, CellRun)>> {
        self.end_program(sandbox);
        let mut channel = self.send(sandbox, spec, &[stdin.into()], Duration::MAX, Some(tests)).await?;
        let Some(program) = receive(&mut channel, spec).await? else { return Ok(None) };
        Ok(receive(&mut channel, tests.spec).await?.map(|tests| (program, tests)))
    }

    async fn send(
        &mut self,
        sandbox: &Sandbox,
        spec: &RunSpec,
        inputs: &[Vec<u8>],
        total_timeout: Duration,
        tests: Option<TestsBeside<'_>>,
    ) -> Result<Channel> {
        let files = (!self.has_program).then(|| spec.files());
        self.has_program = true;
        let mut data: Vec<&[u8]> = files.iter().flat_map(|files| files.values()).map(Vec::as_slice).collect();
        data.extend(inputs.iter().map(Vec::as_slice).chain(tests.map(|tests| tests.request)));
        let linked_tests = match tests {
            Some(TestsBeside { spec, last_argument, request, offer }) => {
                let mut run = run_request(sandbox, spec).await?;
                run.argv.push(last_argument.into());
                Some(LinkedTests { run, request_bytes: request.len(), offer: offer.into() })
            }
            None => None,
        };
        let request = CasesRequest {
            run: run_request(sandbox, spec).await?,
            files: files
                .map(|files| files.iter().map(|(path, content)| (path.clone(), content.len())).collect()),
            input_bytes: inputs.iter().map(Vec::len).collect(),
            max_output_bytes: max_output_bytes(spec),
            total_timeout,
            tests: linked_tests,
        };
        let mut channel = sandbox.agent.open(Request::RunCases(request.into()));
        timeout(scaled_timeout(60), channel.send(&data.concat())).await.context("sending the cases")??;
        channel.input().end();
        Ok(channel)
    }
}

/// Returns the inputs of as many cases as one request takes, which is none if the first is too large.
fn batch_inputs(upcoming: UpcomingCases<'_>) -> Vec<Vec<u8>> {
    let mut inputs = Vec::new();
    let mut bytes = 0;
    for index in 0..upcoming.count.min(MAX_BATCH_CASES) {
        let input = (upcoming.input)(index);
        bytes += input.len();
        if bytes > if index == 0 { MAX_CASE_BYTES } else { MAX_BATCH_BYTES } {
            break;
        }
        inputs.push(input);
    }
    inputs
}

async fn run_request(sandbox: &Sandbox, spec: &RunSpec) -> Result<RunRequest> {
    let command = spec.run_command(&sandbox_placeholders(sandbox, &spec.limits, &sandbox.support_dir()));
    sandbox.prepare_run(command, &spec.limits, Restrictions::default()).await
}

fn max_output_bytes(spec: &RunSpec) -> usize {
    spec.limits.output_bytes.min(MAX_CASE_BYTES)
}

/// Returns the next run that the agent reports on `channel`, or `None` if it gives the case up.
async fn receive(channel: &mut Channel, spec: &RunSpec) -> Result<Option<CellRun>> {
    let mut run = CellRun::empty(Instant::now());
    let receiving = async {
        loop {
            match channel.next().await? {
                ChannelEvent::Data(stream, bytes) => {
                    run.add_output(stream, bytes);
                    let is_in_limit = run.stdout.len() + run.stderr.len() <= max_output_bytes(spec);
                    ensure!(is_in_limit, "the agent sent more than it may");
                }
                ChannelEvent::Reply(Reply::Exited(exit)) => return Ok(Some(exit)),
                ChannelEvent::Reply(Reply::NeedsCell { reason }) => {
                    tracing::debug!("a case needs a fresh cell: {reason:?}");
                    return Ok(None);
                }
                ChannelEvent::Reply(_) => bail!("the agent answered out of turn"),
            }
        }
    };
    // Starting the program, preparing it and running the case each have the whole time.
    let exit = timeout(3 * host_deadline(&spec.limits), receiving)
        .await
        .context("the agent missed the deadline")??;
    Ok(exit.map(|exit| CellRun { status: Status::of(&exit, None), exit, ..run }))
}

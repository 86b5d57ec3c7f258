//! Runs one command in a sandbox of any tier: a program, its compiler, or a step of a build.
//!
//! This is the host's half of `Request::Run`. The agent enforces the limits first. The host does not trust it, so
//! it also counts the output, keeps a deadline of its own and watches the memory.

use std::convert::Infallible;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{
    ExitReport, GuestLimits, MAX_OBSERVATION_BYTES, MAX_OBSERVATIONS, Observation, Reply, Request,
    Restrictions, RunRequest, Stream,
};
use flashpan_types::Status;
use flashpan_types::policy::{Limits, ProgramCommand};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::agent::{AgentClient, Channel, ChannelEvent, ChannelInput};
use crate::sandbox::Sandbox;

/// No system call has a longer name.
const MAX_CALL_NAME: usize = 64;

/// A `Stdin` is a program's standard input.
#[derive(Debug)]
pub enum Stdin {
    Bytes(Vec<u8>),
    Streamed(mpsc::Receiver<Vec<u8>>),
    /// Each chunk is a request, for which the program gets its whole time limits. So the run has no deadline, and the
    /// sender must keep [`host_deadline`] for each answer.
    Requests(mpsc::Receiver<Vec<u8>>),
}

impl Stdin {
    /// The program reads end-of-file at once.
    pub const EMPTY: Stdin = Stdin::Bytes(Vec::new());
}

/// Returns how long the host waits for a program. The agent stops it sooner, so this is for an agent that does not.
pub fn host_deadline(limits: &Limits) -> Duration {
    limits.timeout + limits.cpu_wait_allowance + scaled_timeout(5)
}

/// An `OutputSink` receives the program's output as it arrives. It must not block; the output limit bounds how much
/// it receives.
pub type OutputSink<'a> = &'a mut (dyn FnMut(Stream, Vec<u8>) + Send);

/// A `CommandRequest` is a command together with the rules that it runs under.
#[derive(Debug)]
pub struct CommandRequest<'a> {
    pub command: ProgramCommand,
    pub limits: &'a Limits,
    pub restrictions: Restrictions,
    /// These file writes have been sent and not yet acknowledged. The command is sent without waiting for them,
    /// because a round trip costs more than a short program does.
    pub pending_writes: Vec<Channel>,
}

impl CommandRequest<'_> {
    /// Returns a request to run `argv` under `limits`, with no files and no policy.
    pub fn unrestricted(argv: Vec<String>, limits: &Limits) -> CommandRequest<'_> {
        CommandRequest {
            command: ProgramCommand { argv, ..ProgramCommand::default() },
            limits,
            restrictions: Restrictions::default(),
            pending_writes: Vec::new(),
        }
    }
}

/// A `CommandResult` says how a command ended.
#[derive(Debug)]
pub struct CommandResult {
    pub status: Status,
    pub exit: ExitReport,
    pub started: Instant,
    /// These are the system calls that the agent traced or refused.
    pub observations: Vec<Observation>,
    /// The agent was killed along with the program, so the sandbox can do nothing more.
    pub is_agent_lost: bool,
}

/// A `Termination` is the agent's report of an exit, and the limit for which the host asked for it, if any.
struct Termination {
    exit: ExitReport,
    host_limit: Option<Status>,
}

/// An `OutputBudget` passes a program's output on until the two streams together have reached their limit.
///
/// The streams are separate pipes, so what was written to one before the other flooded may arrive after the flood.
/// From the first piece that reaches into the reserve, output is therefore held until the program has ended, and the
/// stream that has less then gets the remaining room first.
struct OutputBudget<'a> {
    sink: OutputSink<'a>,
    bytes_left: usize,
    reserve_bytes: usize,
    /// This is how much has arrived since the holding began.
    arrived_bytes: usize,
    /// These are the held standard output and standard error. Neither is longer than `bytes_left`.
    held: Option<[Vec<u8>; 2]>,
}

impl OutputBudget<'_> {
    /// The reserve holds what Python flushes at a limit. It is a small part of a small limit, so that output streams.
    fn new(sink: OutputSink<'_>, limit: usize) -> OutputBudget<'_> {
        let reserve_bytes = (limit / 16).min(16 << 10);
        OutputBudget { sink, bytes_left: limit, reserve_bytes, arrived_bytes: 0, held: None }
    }

    /// Takes the next bytes of a stream, and returns whether the output is still within its limit.
    fn add(&mut self, stream: Stream, bytes: Vec<u8>) -> bool {
        if self.held.is_none() && bytes.len() + self.reserve_bytes <= self.bytes_left {
            self.pass_on(stream, bytes);
            return true;
        }
        let held = &mut self.held.get_or_insert_default()[usize::from(stream == Stream::Stderr)];
        held.extend_from_slice(&bytes[..bytes.len().min(self.bytes_left - held.len())]);
        self.arrived_bytes += bytes.len();
        self.arrived_bytes <= self.bytes_left
    }

    /// Passes on as much of the held output as fits.
    fn finish(mut self) {
        let [stdout, stderr] = self.held.take().unwrap_or_default();
        let mut held = [(Stream::Main, stdout), (Stream::Stderr, stderr)];
        held.sort_by_key(|(_, bytes)| bytes.len());
        for (stream, mut bytes) in held {
            bytes.truncate(self.bytes_left);
            self.pass_on(stream, bytes);
        }
    }

    fn pass_on(&mut self, stream: Stream, bytes: Vec<u8>) {
        self.bytes_left -= bytes.len();
        if !bytes.is_empty() {
            (self.sink)(stream, bytes);
        }
    }
}

impl Sandbox {
    /// Applies the limits that the host enforces, and returns the request that has the agent run the command.
    pub async fn prepare_run(
        &self,
        ProgramCommand { argv, env, fallback, memory_error }: ProgramCommand,
        limits: &Limits,
        restrictions: Restrictions,
    ) -> Result<RunRequest> {
        self.before_command().await?;
        Ok(RunRequest {
            argv,
            fallback,
            memory_error,
            env,
            restrictions,
            timeout: limits.timeout,
            cpu_time: limits.cpu_time,
            max_cpu_wait: limits.cpu_wait_allowance,
            limits: self.apply_limits(limits)?,
        })
    }

    /// Applies the limits, starts the command, and moves its input and output until it has ended.
    pub async fn run_command(
        &self,
        request: CommandRequest<'_>,
        stdin: Stdin,
        output: OutputSink<'_>,
    ) -> Result<CommandResult> {
        let CommandRequest { command, limits, restrictions, mut pending_writes } = request;
        let mut run = self.prepare_run(command, limits, restrictions).await?;
        let guest_limits = run.limits;
        let host_cpu_before = self.host_cpu_time();
        // Where the agent's count of CPU time is inflated, it would end the program early. The CPU quota and the
        // deadline together enforce any limit this high, so the agent is given none.
        let is_cpu_time_implied =
            limits.cpu_time + Duration::from_micros(1) >= limits.timeout.mul_f64(limits.cpus);
        if host_cpu_before.is_some() && is_cpu_time_implied {
            run.cpu_time = Duration::MAX;
        }
        let cpu_time = run.cpu_time;

        let mut program = self.agent.open(Request::Run(run.into()));
        let unsent_stdin = match stdin {
            Stdin::Bytes(bytes) if bytes.is_empty() => {
                program.input().end();
                None
            }
            stdin => Some(stdin),
        };
        timeout(scaled_timeout(30), wait_for_start(&mut program, &mut pending_writes))
            .await
            .context("starting the program")??;
        let started = Instant::now();

        let deadline = match unsent_stdin {
            Some(Stdin::Requests(_)) => Duration::MAX,
            _ => host_deadline(limits),
        };
        let mut observations = Vec::new();
        let mut output = OutputBudget::new(output, limits.output_bytes);
        let streaming =
            self.stream_until_exit(&mut program, unsent_stdin, &guest_limits, &mut output, &mut observations);
        let termination =
            timeout(deadline, streaming).await.context("the agent missed the deadline").flatten();
        output.finish();
        let is_agent_lost = termination.is_err();
        let kernel_limit = self.was_oom_killed().then_some(Status::MemoryLimit);
        let Termination { mut exit, host_limit } = match termination {
            Err(_) if kernel_limit.is_some() => {
                Termination { exit: ExitReport::killed(started.elapsed()), host_limit: None }
            }
            termination => termination?,
        };

        // The host's count of CPU time replaces an inflated one, unless that count is what ended the program.
        if let (Some(before), Some(after)) = (host_cpu_before, self.host_cpu_time())
            && exit.cpu_time <= cpu_time
        {
            exit.cpu_time = exit.cpu_time.min(after.saturating_sub(before));
        }
        let status = Status::of(&exit, host_limit.or(kernel_limit));
        if status != Status::Ok && self.is_host_disk_full() {
            let disk_full = std::io::Error::from(rustix::io::Errno::NOSPC);
            return Err(disk_full).context("the program failed while the host's disk was full");
        }
        Ok(CommandResult { status, exit, started, observations, is_agent_lost })
    }

    /// Moves input and output until the program has ended, and has it killed if it passes a limit that the host keeps.
    async fn stream_until_exit(
        &self,
        program: &mut Channel,
        stdin: Option<Stdin>,
        guest_limits: &GuestLimits,
        output: &mut OutputBudget<'_>,
        observations: &mut Vec<Observation>,
    ) -> Result<Termination> {
        let mut sending_stdin = pin!(send_stdin(&self.agent, program.input(), stdin));
        let mut out_of_memory = pin!(self.out_of_memory(guest_limits));
        let mut host_limit = None;
        loop {
            let exceeded = tokio::select! {
                never = &mut sending_stdin => match never {},
                result = &mut out_of_memory, if host_limit.is_none() => result.map(|()| Status::MemoryLimit)?,
                event = program.next() => match event? {
                    ChannelEvent::Reply(Reply::Exited(exit)) => return Ok(Termination { exit, host_limit }),
                    ChannelEvent::Reply(Reply::Observed(seen)) => {
                        let fits = seen.target.len() <= MAX_OBSERVATION_BYTES && seen.call.len() <= MAX_CALL_NAME;
                        ensure!(fits && observations.len() < MAX_OBSERVATIONS, "the agent sent more than it may");
                        observations.push(seen);
                        continue;
                    }
                    ChannelEvent::Reply(_) => bail!("the agent answered out of turn"),
                    ChannelEvent::Data(stream, bytes) => {
                        if output.add(stream, bytes) { continue } else { Status::OutputLimit }
                    }
                },
            };
            if host_limit.is_none() {
                host_limit = Some(exceeded);
                self.agent.open(Request::Kill);
            }
        }
    }
}

/// Waits until the agent has written the files and started the program.
async fn wait_for_start(program: &mut Channel, pending_writes: &mut [Channel]) -> Result<()> {
    for write in pending_writes {
        write.expect(&Reply::Done).await?;
    }
    program.expect(&Reply::Started).await
}

/// Sends the program its input, and then never returns. Failures are ignored, because a program need not read its
/// input, and a lost agent shows on the receiving half of the channel.
async fn send_stdin(agent: &AgentClient, channel: ChannelInput, stdin: Option<Stdin>) -> Infallible {
    if let Some(stdin) = stdin {
        match stdin {
            Stdin::Bytes(bytes) => {
                let _ = channel.send(&bytes).await;
            }
            Stdin::Streamed(mut chunks) => {
                while let Some(chunk) = chunks.recv().await
                    && channel.send(&chunk).await.is_ok()
                {}
            }
            Stdin::Requests(mut requests) => {
                while let Some(request) = requests.recv().await {
                    agent.open(Request::RenewTimeLimits);
                    let _ = channel.send(&request).await;
                }
            }
        }
        channel.end();
    }
    std::future::pending().await
}

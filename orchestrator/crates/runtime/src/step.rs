//! One command in a sandbox, whatever its tier: a program, its compiler, or a step of a build.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::Sandbox;
use flashpan_backend::agent::{self, Channel, Event};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{
    Exit, GuestLimits, MAX_OBSERVATIONS, MAX_OBSERVED, Observation, Reply, Request, Restrictions, Run, Stream,
};
use flashpan_types::policy::{Command, Limits};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Status;

/// A program's standard input.
#[derive(Debug)]
pub enum Input {
    Whole(Vec<u8>),
    Streamed(mpsc::Receiver<Vec<u8>>),
}

impl Input {
    pub const NONE: Input = Input::Whole(Vec::new());
}

/// Takes the program's output as it comes. It must not block: the output limit bounds what it is given.
pub type Output<'a> = &'a mut (dyn FnMut(Stream, Vec<u8>) + Send);

pub(super) struct Step<'a> {
    pub sandbox: &'a Sandbox,
    pub limits: &'a Limits,
    /// Files that are on their way. The command follows without waiting, since a round trip costs more than a
    /// short program does.
    pub writes: Vec<Channel>,
}

#[derive(Debug)]
pub(super) struct Ended {
    pub status: Status,
    pub exit: Exit,
    pub started: Instant,
    pub observations: Vec<Observation>,
    /// The agent died with it.
    pub is_lost: bool,
}

impl Step<'_> {
    pub async fn run(
        mut self,
        command: Command,
        restrictions: Restrictions,
        input: Input,
        output: Output<'_>,
    ) -> Result<Ended> {
        let limits = self.sandbox.limit(self.limits)?;
        let Command { argv, env, fallback, memory_error } = command;
        let Limits { timeout: time, mut cpu_time, excused, cpus, .. } = *self.limits;
        let cpu_before = self.sandbox.hosts_cpu();
        if cpu_before.is_some() && cpu_time + Duration::from_micros(1) >= time.mul_f64(cpus) {
            // The quota and the deadline hold this limit, which an inflated count would strike early.
            cpu_time = Duration::MAX;
        }
        let run =
            Run { argv, fallback, memory_error, env, restrictions, timeout: time, cpu_time, excused, limits };
        let (mut program, input) =
            timeout(scaled_timeout(30), self.start(run, input)).await.context("starting the program")??;
        let (started, mut observations) = (Instant::now(), Vec::new());

        // The agent stops the program on time. This is for an agent that does not.
        let following = self.follow(&mut program, input, &limits, output, &mut observations);
        let followed = timeout(time + excused + scaled_timeout(5), following)
            .await
            .context("the agent missed the deadline")
            .flatten();
        let (is_lost, died) =
            (followed.is_err(), self.sandbox.died_of_memory().then_some(Status::MemoryLimit));
        let (mut exit, stopped) = match followed {
            Err(_) if died.is_some() => (Exit::killed(started.elapsed()), None),
            followed => followed?,
        };
        // A count that ended the run stays, to explain it.
        if let Some((before, after)) =
            cpu_before.zip(self.sandbox.hosts_cpu()).filter(|_| exit.cpu <= cpu_time)
        {
            exit.cpu = exit.cpu.min(after.saturating_sub(before));
        }
        let status = Status::of(&exit, stopped.or(died));
        ensure!(
            status == Status::Ok || !self.sandbox.is_starved_of_disk(),
            "the program failed while the host's disk was full: No space left on device"
        );
        Ok(Ended { status, exit, started, observations, is_lost })
    }

    /// Returns the input that is still to be sent.
    async fn start(&mut self, run: Run, input: Input) -> Result<(Channel, Option<Input>)> {
        let mut program = self.sandbox.agent.open(Request::Run(run.into()));
        let input = match input {
            Input::Whole(bytes) if bytes.is_empty() => {
                program.input().end();
                None
            }
            input => Some(input),
        };
        for write in &mut self.writes {
            write.expect(&Reply::Done).await?;
        }
        program.expect(&Reply::Started).await?;
        Ok((program, input))
    }

    /// Moves input and output until the program has ended. Also returns the limit that the host struck.
    async fn follow(
        &self,
        program: &mut Channel,
        input: Option<Input>,
        limits: &GuestLimits,
        output: Output<'_>,
        observations: &mut Vec<Observation>,
    ) -> Result<(Exit, Option<Status>)> {
        let mut room = self.limits.output_bytes;
        let mut feeding = pin!(feed(program.input(), input));
        let mut out_of_memory = pin!(self.sandbox.out_of_memory(limits));
        let mut stopped = None;
        loop {
            let struck = tokio::select! {
                never = &mut feeding => match never {},
                result = &mut out_of_memory, if stopped.is_none() => result.map(|()| Status::MemoryLimit)?,
                event = program.next() => match event? {
                    Event::Reply(Reply::Exited(exit)) => return Ok((exit, stopped)),
                    Event::Reply(Reply::Observed(seen)) => {
                        let fits = seen.target.len() <= MAX_OBSERVED && seen.call.len() <= 64;
                        ensure!(fits && observations.len() < MAX_OBSERVATIONS, "the agent sent more than it may");
                        observations.push(seen);
                        continue;
                    }
                    Event::Reply(_) => bail!("the agent answered out of turn"),
                    Event::Data(stream, mut bytes) => {
                        let fits = bytes.len() <= room;
                        bytes.truncate(room);
                        room -= bytes.len();
                        if !bytes.is_empty() {
                            output(stream, bytes);
                        }
                        if fits { continue } else { Status::OutputLimit }
                    }
                },
            };
            if stopped.is_none() {
                stopped = Some(struck);
                self.sandbox.agent.open(Request::Kill);
            }
        }
    }
}

/// Never ends: a program need not read its input, and a lost agent shows on the other half of the channel.
async fn feed(stdin: agent::Input, input: Option<Input>) -> std::convert::Infallible {
    if let Some(input) = input {
        match input {
            Input::Whole(bytes) => drop(stdin.send(&bytes).await),
            Input::Streamed(mut chunks) => {
                while let Some(chunk) = chunks.recv().await
                    && stdin.send(&chunk).await.is_ok()
                {}
            }
        }
        stdin.end();
    }
    std::future::pending().await
}

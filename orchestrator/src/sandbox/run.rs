//! Running one program in a sandbox, whatever its tier.

use std::pin::pin;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use flashpan_protocol::{
    Collect, Exit, GuestLimits, MAX_OBSERVATIONS, MAX_OBSERVED, Observation, Reply, Request, Restrictions,
    Run, Stream, WorkspacePath,
};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Status;
use crate::backend::Sandbox;
use crate::backend::agent::{self, Channel, Event};
use crate::host::patience;
use crate::language;
use crate::policy::{Job, Limits, MAX_COLLECTED_BYTES, MAX_COLLECTED_FILES, Policy, Tier};

/// A program's standard input.
#[derive(Debug)]
pub enum Input {
    Whole(Vec<u8>),
    Streamed(mpsc::Receiver<Vec<u8>>),
}

/// Takes the program's output as it comes. It must not block: the output limit bounds what it is given.
pub type Output<'a> = &'a mut (dyn FnMut(Stream, Vec<u8>) + Send);

pub(super) struct Execution<'a> {
    pub sandbox: &'a Sandbox,
    pub job: &'a Job,
    /// Laid under the job's own.
    pub env: Vec<(&'static str, &'static str)>,
    pub restrictions: Restrictions,
}

#[derive(Debug)]
pub(super) struct Ended {
    pub status: Status,
    pub exit: Exit,
    pub started: Instant,
    pub observations: Vec<Observation>,
    pub files: Vec<(WorkspacePath, Vec<u8>)>,
    pub truncated: bool,
}

/// It leaves nothing behind, itself included.
const REHEARSAL: &str = "import os\nos.remove(__file__)\nprint(1)";

/// Readies a sandbox that will wait in a pool.
///
/// A restored microVM traps to the host at its first touch of each page, which is most of what a short
/// program costs. A run of our own takes those traps before the caller comes.
pub(super) async fn rehearse(sandbox: Sandbox) -> Result<Sandbox> {
    if sandbox.tier() != Tier::Vm {
        return Ok(sandbox);
    }
    let python = language::find("python").context("there is no Python")?;
    let limits = Limits { timeout: patience(30), cpu_time: patience(30), ..Limits::default() };
    let job = Job::new(python, REHEARSAL.into(), limits, Policy::default());
    let execution =
        Execution { sandbox: &sandbox, job: &job, env: Vec::new(), restrictions: Restrictions::default() };
    let status = execution.run(Input::Whole(Vec::new()), &mut |_, _| ()).await?.status;
    ensure!(status == Status::Ok, "a new sandbox's test run ended in {status:?}");
    timeout(patience(30), sandbox.agent.open(Request::Preload).expect(&Reply::Done)).await??;
    Ok(sandbox)
}

impl Execution<'_> {
    pub async fn run(&self, input: Input, output: Output<'_>) -> Result<Ended> {
        let limits = self.sandbox.limit(&self.job.limits)?;
        let (mut program, input) =
            timeout(patience(60), self.start(limits, input)).await.context("starting the program")??;
        let (started, mut observations) = (Instant::now(), Vec::new());

        // The agent stops the program on time. This is for an agent that does not.
        let following = self.follow(&mut program, input, &limits, output, &mut observations);
        let followed = timeout(self.job.limits.timeout + patience(5), following)
            .await
            .context("the agent missed the deadline");
        let (exit, stopped) = match followed.flatten() {
            Err(_) if self.sandbox.died_of_memory() => {
                let exit = Exit::killed(started.elapsed());
                return Ok(Ended {
                    status: Status::MemoryLimit,
                    exit,
                    started,
                    observations,
                    files: Vec::new(),
                    truncated: true,
                });
            }
            followed => followed?,
        };
        let stopped = stopped.or(self.sandbox.died_of_memory().then_some(Status::MemoryLimit));
        let (files, left_out) = timeout(patience(60), self.collect()).await.context("collecting files")??;
        let truncated = left_out || stopped == Some(Status::OutputLimit);
        Ok(Ended { status: Status::of(&exit, stopped), exit, started, observations, files, truncated })
    }

    /// Sends the files and the command without waiting in between, since a round trip costs more than
    /// a short program does. Returns the input that is still to be sent.
    async fn start(&self, limits: GuestLimits, input: Input) -> Result<(Channel, Option<Input>)> {
        let (job, mut writes) = (self.job, Vec::new());
        for (path, content) in job.files() {
            let executable = content.starts_with(b"#!") || content.starts_with(b"\x7fELF");
            let mut write = self.sandbox.agent.open(Request::Write { path: path.clone(), executable });
            write.send(content).await?;
            write.input().end();
            writes.push(write);
        }
        let (timeout, cpu_time) = (job.limits.timeout, job.limits.cpu_time);
        let run = Run {
            argv: job.argv(self.sandbox.program_memory_mib(&job.limits), &self.sandbox.support_dir()),
            env: self.env.iter().map(|&(name, value)| (name.into(), value.into())).chain(job.env()).collect(),
            restrictions: self.restrictions.clone(),
            timeout,
            cpu_time,
            limits,
        };
        let mut program = self.sandbox.agent.open(Request::Run(run));
        let input = match input {
            Input::Whole(bytes) if bytes.is_empty() => {
                program.input().end();
                None
            }
            input => Some(input),
        };
        for write in &mut writes {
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
        let mut room = self.job.limits.output_bytes;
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

    /// The matching files, and whether any was left out.
    async fn collect(&self) -> Result<(Vec<(WorkspacePath, Vec<u8>)>, bool)> {
        let job = self.job;
        let mut files: Vec<(WorkspacePath, Vec<u8>)> = Vec::new();
        if job.patterns().is_empty() {
            return Ok((files, false));
        }
        let (max_files, max_bytes) = (MAX_COLLECTED_FILES, MAX_COLLECTED_BYTES);
        let request = Request::Collect(Collect { patterns: job.patterns().to_vec(), max_files, max_bytes });
        let (mut channel, mut total) = (self.sandbox.agent.open(request), 0);
        loop {
            match (channel.next().await?, files.last_mut()) {
                (Event::Reply(Reply::File { path }), _) => files.push((path, Vec::new())),
                (Event::Data(_, bytes), Some((_, content))) => {
                    total += bytes.len() as u64;
                    content.extend(bytes);
                }
                (Event::Reply(Reply::Collected { truncated }), _) => return Ok((files, truncated)),
                _ => bail!("the agent answered out of turn"),
            }
            ensure!(
                files.len() <= max_files && total <= max_bytes,
                "the agent sent more than it was asked for"
            );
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

//! A job in a sandbox: its files go in, it is compiled and run, and files come back.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use flashpan_protocol::{Collect, Reply, Request, Restrictions, Stream, WorkspacePath};
use tokio::time::timeout;

use super::step::{Ended, Input, Output, Step};
use super::{Compilation, Status};
use crate::backend::Sandbox;
use crate::backend::agent::{Channel, Event};
use crate::host::patience;
use crate::language::{self, Sizes};
use crate::policy::{Job, Limits, MAX_COLLECTED_BYTES, MAX_COLLECTED_FILES, Policy, Tier};

/// The first errors are the ones that matter, and one template can fill pages.
const MAX_COMPILER_TEXT: usize = 256 << 10;

pub(super) struct Execution<'a> {
    pub sandbox: &'a Sandbox,
    pub job: &'a Job,
    /// Laid under the job's own.
    pub env: Vec<(&'static str, &'static str)>,
    pub restrictions: Restrictions,
}

#[derive(Debug)]
pub(super) struct Executed {
    /// The program's, or the compiler's if that failed.
    pub ended: Ended,
    /// When the first of them started.
    pub started: Instant,
    pub compilation: Option<Compilation>,
    pub files: Vec<(WorkspacePath, Vec<u8>)>,
    pub truncated: bool,
}

/// It leaves nothing behind, itself included.
const REHEARSAL: &str = "import os\nos.remove(__file__)\nprint(1)";

/// Readies a sandbox that will wait in a pool, if its Python is loaded.
///
/// A restored microVM traps to the host at its first touch of each page, which is most of what a short
/// program costs. A run of our own takes those traps before the caller comes.
pub(super) async fn rehearse(sandbox: Sandbox, has_python: bool) -> Result<Sandbox> {
    if sandbox.tier() != Tier::Vm || !has_python {
        return Ok(sandbox);
    }
    let limits = Limits { timeout: patience(30), cpu_time: patience(30), ..Limits::default() };
    let job = Job::new(language::python(), REHEARSAL.into(), limits, Policy::default())?;
    let execution =
        Execution { sandbox: &sandbox, job: &job, env: Vec::new(), restrictions: Restrictions::default() };
    let status = execution.run(Input::NONE, &mut |_, _| ()).await?.ended.status;
    ensure!(status == Status::Ok, "a new sandbox's test run ended in {status:?}");
    timeout(patience(30), sandbox.agent.open(Request::Preload).expect(&Reply::Done)).await??;
    Ok(sandbox)
}

impl Execution<'_> {
    pub async fn run(&self, input: Input, output: Output<'_>) -> Result<Executed> {
        let (job, sandbox, support) = (self.job, self.sandbox, self.sandbox.support_dir());
        let sizes = |limits: &Limits| Sizes {
            memory_mib: sandbox.program_memory_mib(limits),
            stack_mib: limits.stack_mib,
            cpus: limits.cpus,
            support: &support,
        };
        let mut writes = timeout(patience(60), self.send_files()).await.context("sending the files")??;
        let (mut compilation, mut started) = (None, None);
        if let Some(limits) = &job.compile {
            let step = Step { sandbox, limits, writes: std::mem::take(&mut writes) };
            let (mut ended, compiled) = self.compile(step, &sizes(limits)).await?;
            if ended.status != Status::Ok {
                let mut text = compiled.complaint().into_bytes();
                let truncated = compiled.truncated || text.len() > job.limits.output_bytes;
                text.truncate(job.limits.output_bytes);
                output(Stream::Stderr, text);
                ended.status = Status::CompileError;
                let (started, compilation) = (ended.started, Some(compiled));
                return Ok(Executed { ended, started, compilation, files: Vec::new(), truncated });
            }
            (compilation, started) = (Some(compiled), Some(ended.started));
        }

        let mut command = job.run_command(&sizes(&job.limits));
        for &(name, value) in &self.env {
            command.env.entry(name.into()).or_insert_with(|| value.into());
        }
        let step = Step { sandbox, limits: &job.limits, writes };
        let ended = step.run(command, self.restrictions.clone(), input, output).await?;
        let (files, left_out) = match ended.is_lost {
            true => (Vec::new(), true),
            false => timeout(patience(60), self.collect()).await.context("collecting files")??,
        };
        let truncated = left_out || ended.status == Status::OutputLimit;
        Ok(Executed { started: started.unwrap_or(ended.started), ended, compilation, files, truncated })
    }

    async fn send_files(&self) -> Result<Vec<Channel>> {
        let mut writes = Vec::new();
        for (path, content) in self.job.files() {
            let executable = content.starts_with(b"#!") || content.starts_with(b"\x7fELF");
            let mut write = self.sandbox.agent.open(Request::Write { path: path.clone(), executable });
            write.send(content).await?;
            write.input().end();
            writes.push(write);
        }
        Ok(writes)
    }

    /// A compiler starts other programs and writes to caches, so only what hides or guards files binds it.
    async fn compile(&self, step: Step<'_>, sizes: &Sizes<'_>) -> Result<(Ended, Compilation)> {
        let Restrictions { copied, lent, blocked, .. } = self.restrictions.clone();
        let mut restrictions = Restrictions { copied, lent, blocked, ..Restrictions::default() };
        if restrictions != self.restrictions {
            let shares = restrictions.copied.iter().map(|(share, _)| share.clone());
            restrictions.suspects = shares.chain(self.job.files().keys().map(Into::into)).collect();
        }
        let most = MAX_COMPILER_TEXT.min(self.job.limits.output_bytes);
        let (mut text, mut truncated) = (Vec::new(), false);
        let mut keep = |_, bytes: Vec<u8>| {
            text.extend(bytes);
            truncated |= text.len() > most;
            text.truncate(most);
        };
        let ended = step.run(self.job.compile_command(sizes), restrictions, Input::NONE, &mut keep).await?;
        let output = String::from_utf8_lossy(&text).into_owned();
        let compilation = Compilation { status: ended.status, exit: ended.exit.clone(), output, truncated };
        Ok((ended, compilation))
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

//! A job in a sandbox: its files go in, it is compiled and run, and files come back.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::Sandbox;
use flashpan_backend::agent::{Channel, Event};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{Collect, Reply, Request, Restrictions, Stream, WorkspacePath};
use flashpan_types::language::Sizes;
use flashpan_types::policy::{Limits, MAX_COLLECTED_BYTES, MAX_COLLECTED_FILES, RunSpec};
use tokio::time::{timeout, timeout_at};

use super::step::{Ended, Input, Output, Step};
use super::{Compilation, Status};

/// The first errors are the ones that matter, and one template can fill pages.
const MAX_COMPILER_TEXT: usize = 256 << 10;

pub(super) struct Execution<'a> {
    pub sandbox: &'a Sandbox,
    pub job: &'a RunSpec,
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

impl Execution<'_> {
    pub async fn run(&self, input: Input, output: Output<'_>) -> Result<Executed> {
        let (job, sandbox, support) = (self.job, self.sandbox, self.sandbox.support_dir());
        let mut writes = self.send_files().await?;
        let (mut compilation, mut started) = (None, None);
        if let Some(limits) = &job.compile {
            let compiled = self.compile(limits, std::mem::take(&mut writes)).await?;
            if compiled.ended.status != Status::Ok {
                return Ok(self.complain(compiled, output));
            }
            (compilation, started) = (compiled.compilation, Some(compiled.started));
        }

        let mut command = job.run_command(&self.sizes(&job.limits, &support));
        for &(name, value) in &self.env {
            command.env.entry(name.into()).or_insert_with(|| value.into());
        }
        let step = Step { sandbox, limits: &job.limits, writes };
        let ended = step.run(command, self.restrictions.clone(), input, output).await?;
        let (files, left_out) = match ended.is_lost {
            true => (Vec::new(), true),
            false => self.collect(job.patterns()).await?,
        };
        let truncated = left_out || ended.status == Status::OutputLimit;
        Ok(Executed { started: started.unwrap_or(ended.started), ended, compilation, files, truncated })
    }

    /// Only compiles. The files are all that the workspace then holds.
    pub async fn build(&self, limits: &Limits, output: Output<'_>) -> Result<Executed> {
        let mut compiled = self.compile(limits, self.send_files().await?).await?;
        if compiled.ended.status == Status::Ok {
            (compiled.files, compiled.truncated) = self.collect(&["**/*".into()]).await?;
        }
        if let Some(compilation) = compiled.compilation.as_mut().filter(|_| compiled.truncated) {
            compilation.output +=
                "flashpan: to be judged, the compiled program must fit 64 MiB and 1,000 files\n";
            (compilation.status, compiled.ended.status) = (Status::Error, Status::Error);
        }
        Ok(if compiled.ended.status == Status::Ok { compiled } else { self.complain(compiled, output) })
    }

    /// A failed compiler's text stands for the program's.
    fn complain(&self, mut failed: Executed, output: Output<'_>) -> Executed {
        if let Some(compiled) = &failed.compilation {
            let mut text = compiled.complaint().into_bytes();
            failed.truncated = compiled.truncated || text.len() > self.job.limits.output_bytes;
            text.truncate(self.job.limits.output_bytes);
            output(Stream::Stderr, text);
        }
        failed.ended.status = Status::CompileError;
        Executed { files: Vec::new(), ..failed }
    }

    fn sizes<'s>(&self, limits: &Limits, support: &'s str) -> Sizes<'s> {
        let memory_mib = self.sandbox.program_memory_mib(limits);
        Sizes { memory_mib, stack_mib: limits.stack_mib, cpus: limits.cpus, support }
    }

    async fn send_files(&self) -> Result<Vec<Channel>> {
        let mut writes = Vec::new();
        for (path, content) in self.job.files() {
            let executable = content.starts_with(b"#!") || content.starts_with(b"\x7fELF");
            let mut write = self.sandbox.agent.open(Request::Write { path: path.clone(), executable });
            timeout(scaled_timeout(60), write.send(content)).await.context("sending the files")??;
            write.input().end();
            writes.push(write);
        }
        Ok(writes)
    }

    /// A compiler starts other programs and writes to caches, so only what hides or guards files binds it.
    async fn compile(&self, limits: &Limits, writes: Vec<Channel>) -> Result<Executed> {
        let (step, support) = (Step { sandbox: self.sandbox, limits, writes }, self.sandbox.support_dir());
        let command = self.job.compile_command(&self.sizes(limits, &support));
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
        let ended = step.run(command, restrictions, Input::NONE, &mut keep).await?;
        let output = String::from_utf8_lossy(&text).into_owned();
        let compilation = Compilation { status: ended.status, exit: ended.exit.clone(), output, truncated };
        Ok(Executed {
            started: ended.started,
            ended,
            compilation: Some(compilation),
            files: Vec::new(),
            truncated: false,
        })
    }

    /// The matching files, and whether any was left out.
    async fn collect(&self, patterns: &[String]) -> Result<(Vec<(WorkspacePath, Vec<u8>)>, bool)> {
        let mut files: Vec<(WorkspacePath, Vec<u8>)> = Vec::new();
        if patterns.is_empty() {
            return Ok((files, false));
        }
        let (max_files, max_bytes) = (MAX_COLLECTED_FILES, MAX_COLLECTED_BYTES);
        let request = Request::Collect(Collect { patterns: patterns.to_vec(), max_files, max_bytes });
        let (mut channel, mut total) = (self.sandbox.agent.open(request), 0);
        let deadline = (Instant::now() + scaled_timeout(60)).into();
        loop {
            match (timeout_at(deadline, channel.next()).await.context("collecting files")??, files.last_mut())
            {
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

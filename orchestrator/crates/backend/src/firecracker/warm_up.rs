//! A short program of Flashpan's own, which pays a microVM's first-use costs before a caller comes.
//!
//! Run before the base snapshot, it fills the guest's caches for every clone to share. Run in a pooled clone, it takes
//! the trap to the host that the first touch of each page causes, which is most of what a short program costs.

use anyhow::{Context, Result, bail};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{ExitReason, GuestConfig, PreloadConfig, Reply, Request, RunRequest, WorkspacePath};
use flashpan_types::policy::Limits;
use tokio::time::timeout;

use super::machine::MachineConfig;
use crate::agent::{AgentClient, ChannelEvent};

/// The program, which leaves nothing behind, not even its own file.
const PROGRAM: &[u8] = b"import os\nos.remove(__file__)\nprint(1)";

/// Runs the program, and leaves a new Python worker waiting. It does nothing unless the image's Python is preloaded.
pub async fn run(agent: &AgentClient, guest: &GuestConfig, machine: MachineConfig) -> Result<()> {
    let Some(python) = &guest.python else { return Ok(()) };
    timeout(scaled_timeout(60), run_python(agent, python, machine))
        .await
        .context("a new microVM's test run")?
}

async fn run_python(agent: &AgentClient, python: &PreloadConfig, machine: MachineConfig) -> Result<()> {
    // The image may have something of that name, which must stay.
    let path = WorkspacePath::new(&python.script)?;
    if let ChannelEvent::Reply(Reply::File { .. }) =
        agent.open(Request::Find { path: path.clone() }).next().await?
    {
        return Ok(());
    }
    let mut write = agent.open(Request::Write { path, executable: false });
    write.send(PROGRAM).await?;
    write.input().end();
    let run = RunRequest {
        argv: vec![python.program.clone(), python.script.clone()],
        fallback: None,
        memory_error: None,
        env: Default::default(),
        timeout: scaled_timeout(30),
        cpu_time: scaled_timeout(30),
        max_cpu_wait: Default::default(),
        // The caller's files arrive under this limit, ahead of the caller's own.
        limits: Limits { disk_mib: machine.disk_mib, ..Limits::default() }.for_guest(None),
        restrictions: Default::default(),
    };
    let mut program = agent.open(Request::Run(run.into()));
    program.input().end();
    loop {
        match program.next().await? {
            ChannelEvent::Reply(Reply::Exited(exit)) if exit.reason == ExitReason::Code(0) => break,
            ChannelEvent::Reply(Reply::Exited(exit)) => {
                bail!("a new microVM's test run ended with {:?}", exit.reason)
            }
            _ => {}
        }
    }
    agent.open(Request::Preload).expect(&Reply::Done).await
}

//! A run of Flashpan's own, which takes the first-use costs of a microVM before a caller comes.
//!
//! Before the snapshot it fills the guest's caches, for every clone to share. In a pooled clone it takes the
//! trap to the host that the first touch of each page brings, which is most of what a short program costs.

use anyhow::{Context, Result, bail};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{Ending, Interpreter, Reply, Request, Run, WorkspacePath};
use flashpan_types::policy::Limits;
use tokio::time::timeout;

use super::{Firecracker, Shape};
use crate::agent::{Agent, Event};

/// It leaves nothing behind, itself included.
const PROGRAM: &[u8] = b"import os\nos.remove(__file__)\nprint(1)";

impl Firecracker {
    /// Does nothing unless the image's Python is loaded. It leaves a new worker waiting.
    pub async fn rehearse(&self, agent: &Agent, shape: Shape) -> Result<()> {
        let Some(python) = &self.image.guest.python else { return Ok(()) };
        timeout(scaled_timeout(60), rehearse(agent, python, shape))
            .await
            .context("a new microVM's test run")?
    }
}

async fn rehearse(agent: &Agent, python: &Interpreter, shape: Shape) -> Result<()> {
    // The image may have something of that name, which must stay.
    let path = WorkspacePath::new(&python.script)?;
    if let Event::Reply(Reply::File { .. }) = agent.open(Request::Find { path: path.clone() }).next().await? {
        return Ok(());
    }
    let mut write = agent.open(Request::Write { path, executable: false });
    write.send(PROGRAM).await?;
    write.input().end();
    let run = Run {
        argv: vec![python.program.clone(), python.script.clone()],
        fallback: None,
        memory_error: None,
        env: Default::default(),
        timeout: scaled_timeout(30),
        cpu_time: scaled_timeout(30),
        excused: Default::default(),
        // The caller's files arrive under this limit, ahead of the caller's own.
        limits: Limits { disk_mib: shape.disk_mib, ..Limits::default() }.for_guest(None),
        restrictions: Default::default(),
    };
    let mut program = agent.open(Request::Run(run.into()));
    program.input().end();
    loop {
        match program.next().await? {
            Event::Reply(Reply::Exited(exit)) if exit.ending == Ending::Code(0) => break,
            Event::Reply(Reply::Exited(exit)) => {
                bail!("a new microVM's test run ended with {:?}", exit.ending)
            }
            _ => {}
        }
    }
    agent.open(Request::Preload).expect(&Reply::Done).await
}

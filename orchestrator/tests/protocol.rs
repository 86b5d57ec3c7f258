//! The protocol's promises that no route uses, checked against the real agent in a real container.

#[path = "../src/embedded_agent.rs"]
mod embedded_agent;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use flashpan_backend::agent::{Channel, Event};
use flashpan_backend::{Backend, Sandbox};
use flashpan_host::store::run_dir::RunDir;
use flashpan_image::{BASE, Images};
use flashpan_protocol::{Ending, Reply, Request, Run};
use flashpan_types::policy::{Limits, Tier};

async fn start(backend: &Backend, script: &str) -> Result<(Sandbox, Channel)> {
    let sandbox = backend.create(&Default::default()).await?;
    let mut channel = sandbox.agent.open(Request::Run(Box::new(Run {
        excused: Default::default(),
        fallback: None,
        memory_error: None,
        argv: ["bash", "-c", script].map(String::from).into(),
        env: Default::default(),
        restrictions: Default::default(),
        timeout: Duration::from_secs(60),
        cpu_time: Duration::from_secs(60),
        limits: sandbox.limit(&Limits::default())?,
    })));
    channel.expect(&Reply::Started).await?;
    Ok((sandbox, channel))
}

async fn finish(mut channel: Channel) -> Result<(Vec<u8>, Ending)> {
    let mut output = Vec::new();
    loop {
        match channel.next().await? {
            Event::Data(_, bytes) => output.extend(bytes),
            Event::Reply(Reply::Exited(exit)) => return Ok((output, exit.ending)),
            Event::Reply(other) => bail!("unexpected {other:?}"),
        }
    }
}

/// One test, because a process claims one cgroup.
#[tokio::test]
async fn an_unread_channel_stalls_no_other() -> Result<()> {
    embedded_agent::AGENT.register();
    let images = Images::open()?;
    let (image, cache) = (images.get(&images.source(BASE).await?).await?, &images.cache);
    let run_dir = Arc::new(RunDir::create(cache)?);
    let backend =
        Backend::open(Tier::Container, Some(image), cache, run_dir, Arc::default(), &Default::default())
            .await?;

    let (sandbox, unread) = start(&backend, "head -c 5000000 /dev/zero").await?;
    for _ in 0..20 {
        tokio::time::sleep(Duration::from_millis(10)).await;
        sandbox.agent.greet().await?;
    }
    assert_eq!(finish(unread).await?, (vec![0; 5_000_000], Ending::Code(0)));
    Ok(())
}

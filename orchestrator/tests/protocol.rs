//! The protocol's promises that no route uses, checked against the real agent in a real container.

#[path = "../src/embedded_agent.rs"]
mod embedded_agent;

use std::time::Duration;

use anyhow::{Result, bail};
use flashpan_backend::agent::{Channel, Event};
use flashpan_backend::{Backend, BackendFactory, Sandbox};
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
        limits: sandbox.apply_limits(&Limits::default())?,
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
    let image = images.get(&images.source(BASE).await?).await?;
    let backends = BackendFactory::new(images, Default::default())?;
    let backend = backends.open(Tier::Container, Some(image)).await?;

    let (sandbox, unread) = start(&backend, "head -c 5000000 /dev/zero").await?;
    for _ in 0..20 {
        tokio::time::sleep(Duration::from_millis(10)).await;
        sandbox.agent.ping().await?;
    }
    assert_eq!(finish(unread).await?, (vec![0; 5_000_000], Ending::Code(0)));
    Ok(())
}

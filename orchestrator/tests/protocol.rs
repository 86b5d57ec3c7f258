//! The protocol's promises that no route uses, checked against the real agent in a real container.

#[path = "../src/embedded_agent.rs"]
mod embedded_agent;

use std::time::Duration;

use anyhow::{Result, bail};
use flashpan_backend::agent::{Channel, ChannelEvent};
use flashpan_backend::{Backend, BackendFactory, Sandbox, TenantId};
use flashpan_image::{BASE, ImageCatalog};
use flashpan_protocol::{ExitReason, Reply, Request, RunRequest};
use flashpan_types::policy::{Limits, Tier};

async fn start(backend: &Backend, script: &str) -> Result<(Sandbox, Channel)> {
    let sandbox = backend.create(&Default::default()).await?;
    let mut channel = sandbox.agent.open(Request::Run(Box::new(RunRequest {
        max_cpu_wait: Default::default(),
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

async fn finish(mut channel: Channel) -> Result<(Vec<u8>, ExitReason)> {
    let mut output = Vec::new();
    loop {
        match channel.next().await? {
            ChannelEvent::Data(_, bytes) => output.extend(bytes),
            ChannelEvent::Reply(Reply::Exited(exit)) => return Ok((output, exit.reason)),
            ChannelEvent::Reply(other) => bail!("unexpected {other:?}"),
        }
    }
}

/// One test, because a process claims one cgroup.
#[tokio::test]
async fn an_unread_channel_stalls_no_other() -> Result<()> {
    embedded_agent::AGENT.register();
    let images = ImageCatalog::open()?;
    let image = images.get(&images.resolve_or_build(BASE).await?).await?;
    let backends = BackendFactory::new(images, Default::default())?;
    let backend = backends.open(backends.tenant(&TenantId::Operator), Tier::Container, Some(image)).await?;

    let (sandbox, unread) = start(&backend, "head -c 5000000 /dev/zero").await?;
    for _ in 0..20 {
        tokio::time::sleep(Duration::from_millis(10)).await;
        sandbox.agent.ping().await?;
    }
    assert_eq!(finish(unread).await?, (vec![0; 5_000_000], ExitReason::Code(0)));
    Ok(())
}

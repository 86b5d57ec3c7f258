//! One `RUN` of an image's build, in a sandbox of the image so far.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::agent::Event;
use flashpan_backend::{Sandbox, SandboxSpec};
use flashpan_host::scaled_timeout;
use flashpan_image::Image;
use flashpan_protocol::{Reply, Request, Restrictions};
use flashpan_types::policy::{Command, Denial, Limits, Network, Tier};

use super::step::Step;
use super::{Input, Output, Services, Status, Tiers, lease};

#[derive(Debug)]
pub struct BuildStep<'a> {
    /// What the audit log calls the build.
    pub id: &'a str,
    pub tier: Tier,
    pub limits: &'a Limits,
    pub network: &'a Network,
    pub services: &'a Services,
}

#[derive(Debug)]
pub struct Built {
    pub status: Status,
    pub ending: flashpan_protocol::Ending,
    pub denials: Vec<Denial>,
    sandbox: Sandbox,
}

impl Tiers {
    /// A step's changes cannot be read out of an OCI runtime's container.
    pub fn can_build(&self, tier: Tier) -> bool {
        tier == Tier::Vm || (tier == Tier::Container && self.settings.runtime.is_none())
    }
}

impl BuildStep<'_> {
    pub async fn run(
        &self,
        tiers: &Tiers,
        image: Image,
        argv: Vec<String>,
        output: Output<'_>,
    ) -> Result<Built> {
        let order = SandboxSpec {
            limits: self.limits.clone(),
            network: !self.network.allow.is_empty(),
            ..SandboxSpec::default()
        };
        let mut sandbox = tiers.backend(self.tier, Some(image)).await?.create(&order).await?;
        self.services.memory_monitor.watch(&mut sandbox, self.id);
        let session = match order.network {
            true => Some(lease::connect(&mut sandbox, self.id, self.network, self.services).await?),
            false => None,
        };
        let step = Step { sandbox: &sandbox, limits: self.limits, writes: Vec::new() };
        let ended = step
            .run(Command { argv, ..Command::default() }, Restrictions::default(), Input::NONE, output)
            .await?;
        let denials = if let Some(session) = session { session.finish().await.0 } else { Vec::new() };
        Ok(Built { status: ended.status, ending: ended.exit.ending, denials, sandbox })
    }
}

impl Built {
    /// Writes what the step changed, as a layer's tar of at most `room` bytes. It is no more trusted than any other.
    pub async fn export(self, mut to: impl Write, mut room: u64) -> Result<()> {
        let mut channel = self.sandbox.agent.open(Request::Export);
        loop {
            match tokio::time::timeout(scaled_timeout(120), channel.next())
                .await
                .context("the sandbox has stalled")??
            {
                Event::Data(_, bytes) => {
                    ensure!(
                        bytes.len() as u64 <= room,
                        "the step's files are too large; --max-size-mib raises the limit"
                    );
                    room -= bytes.len() as u64;
                    to.write_all(&bytes)?;
                }
                Event::Reply(Reply::Collected { .. }) => return Ok(()),
                Event::Reply(_) => bail!("the agent answered out of turn"),
            }
        }
    }
}

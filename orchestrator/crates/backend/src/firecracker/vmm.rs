//! One running Firecracker, and the ways to reach it and its guest.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use flashpan_confine::cgroup::Group;
use flashpan_host::gateway::Gateway;
use flashpan_host::scaled_timeout;
use flashpan_host::store::room;
use flashpan_protocol::VSOCK_PORT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::time::error::Elapsed;

use super::api::Api;
use super::console::Console;
use super::jail::{API_SOCKET, Jail, Plan, Shared};
use super::scratch::Disk;
use super::{MEMORY, STATE, Shape, VSOCK};
use crate::agent::Agent;

#[derive(Debug)]
pub struct Vmm {
    pub(super) jail: Jail,
    console: Console,
    /// The guest's memory as it was when Firecracker began to track its writes.
    pub(super) base: Option<File>,
    /// Dropped with it, for whoever waits for its end.
    pub(super) alive: Option<oneshot::Sender<()>>,
}

/// How long a boot with its snapshot, or a restore, may take.
pub fn start_patience(shape: Shape) -> Duration {
    scaled_timeout(30 + shape.memory_mib / 32)
}

impl Vmm {
    pub(super) async fn start(plan: Plan) -> Result<Vmm> {
        let (jail, output) = tokio::task::spawn_blocking(|| plan.start()).await??;
        Ok(Vmm { jail, console: Console::follow(output)?, base: None, alive: None })
    }

    pub(super) async fn furnish(self, shared: Shared, scratch: Disk) -> Result<Vmm> {
        tokio::task::spawn_blocking(move || self.jail.furnish(shared, &scratch).map(|()| self)).await?
    }

    /// Waits until Firecracker listens.
    pub(super) async fn api(&mut self) -> Result<Api> {
        let socket = self.jail.path(API_SOCKET);
        loop {
            if UnixStream::connect(&socket).await.is_ok() {
                return Ok(Api::new(socket));
            }
            self.pause(scaled_timeout(1) / 1000).await?;
        }
    }

    /// Restores the snapshot in `dir`, whose files are in the jail.
    pub(super) async fn load(&mut self, dir: &Path) -> Result<Agent> {
        self.api().await?.load_snapshot(STATE, MEMORY).await?;
        self.base = File::open(dir.join(MEMORY)).ok();
        self.connect().await
    }

    /// Waits until the agent answers.
    pub(super) async fn connect(&mut self) -> Result<Agent> {
        let agent = Agent::new(self.reach(VSOCK_PORT).await?);
        agent.greet().await.map(|()| agent)
    }

    pub(super) async fn reach(&mut self, port: u32) -> Result<UnixStream> {
        loop {
            // Until the guest listens, Firecracker just closes the stream.
            if let Ok(stream) = self.dial(port).await {
                return Ok(stream);
            }
            self.pause(Duration::from_millis(10)).await?;
        }
    }

    async fn dial(&self, port: u32) -> Result<UnixStream> {
        let mut stream = UnixStream::connect(self.jail.path(VSOCK)).await?;
        stream.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
        // The agent may speak at once, so nothing past the line is read.
        let (mut line, mut length) = ([0; 32], 0);
        while !line[..length].ends_with(b"\n") {
            let read = stream.read(line.get_mut(length..=length).unwrap_or_default()).await?;
            ensure!(read > 0, "the guest is not listening");
            length += read;
        }
        ensure!(line.starts_with(b"OK "), "the guest is not listening");
        Ok(stream)
    }

    async fn pause(&mut self, time: Duration) -> Result<()> {
        if let Some(status) = self.jail.process.status() {
            bail!("Firecracker ended ({status})");
        }
        tokio::time::sleep(time).await;
        Ok(())
    }

    /// Concludes a boot or a restore. A failure comes with the console's last lines.
    pub(super) async fn started<T>(&self, what: &str, outcome: Result<Result<T>, Elapsed>) -> Result<T> {
        match outcome.unwrap_or_else(|_| Err(anyhow!("it did not answer in time"))) {
            Ok(value) => Ok(value),
            Err(error) => {
                self.console.settle().await;
                Err(self.explain(error.context(format!("the microVM failed to {what}"))))
            }
        }
    }

    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match self.console.last_lines().as_str() {
            "" => anyhow!("{error:#}; its console is empty"),
            lines => anyhow!("{error:#}; its console ends:\n{lines}"),
        }
    }

    pub fn take_gateway(&mut self) -> Option<Gateway> {
        self.jail.gateway.take()
    }

    pub fn cgroup(&self) -> Option<&Group> {
        self.jail.cgroup.as_ref().map(|lease| &lease.0)
    }

    /// On the disk that its scratch disk grows on.
    pub fn free_bytes(&self) -> Option<u64> {
        room::free_bytes(&self.jail.path("."))
    }

    pub fn shape(&self) -> Shape {
        self.jail.shape
    }

    pub fn enforced(&self) -> Vec<&'static str> {
        let mut controls = vec!["kvm", if self.jail.jailer.is_some() { "jailer" } else { "rootless_jail" }];
        controls.extend(self.jail.release.is_official.then_some("vmm_seccomp"));
        controls.extend(self.jail.cgroup.as_ref().map(|_| "cgroup"));

        controls
    }
}

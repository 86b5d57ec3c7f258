//! One running Firecracker, and the ways to reach it and its guest.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use flashpan_confine::cgroup::ControlGroup;
use flashpan_host::gateway::Gateway;
use flashpan_host::scaled_timeout;
use flashpan_host::store::disk_reserve;
use flashpan_protocol::VSOCK_PORT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::error::Elapsed;

use super::api::FirecrackerApi;
use super::console::{Console, ConsoleError};
use super::jail::{API_SOCKET, Jail, JailFile, JailSpec, Lifetime, MEMORY, STATE, VSOCK};
use super::machine::MachineConfig;
use super::process::FirecrackerProcess;
use super::scratch_disk::ScratchDisk;
use super::upkeep::Upkeep;
use super::working_set::{WorkingSet, WorkingSetSampler};
use crate::agent::AgentClient;

/// A `Vmm` is one jailed Firecracker process. Dropping it blocks until the process and its jail have gone.
#[derive(Debug)]
pub struct Vmm {
    /// It is present once the guest runs for a sandbox.
    pub(super) upkeep: Option<Upkeep>,
    /// It reads Firecracker's memory map as it is dropped, and so comes before the jail.
    sampler: Option<WorkingSetSampler>,
    pub(super) jail: Jail,
    /// It is present once Firecracker listens.
    api: Option<FirecrackerApi>,
    console: Console,
    /// The guest's memory as it was when Firecracker began to track its writes, on which a diff snapshot can be laid.
    pub(super) diff_base: Option<File>,
    /// Whether a snapshot has been attempted since the vCPUs were last resumed.
    pub(super) may_be_paused: bool,
    /// It is dropped with the `Vmm`, which tells its receiver that the microVM has ended.
    pub(super) alive: Option<oneshot::Sender<()>>,
}

/// Returns how long a restore, or a boot with the making of its snapshot, may take.
pub fn start_timeout(machine: MachineConfig) -> Duration {
    scaled_timeout(30 + machine.memory_mib / 32)
}

impl Vmm {
    /// Starts a Firecracker in a new jail, with no guest yet.
    pub(super) async fn start(spec: JailSpec) -> Result<Vmm> {
        let (jail, output) = spawn_blocking(|| spec.start()).await??;
        Ok(Vmm {
            upkeep: None,
            sampler: None,
            jail,
            api: None,
            console: Console::follow(output)?,
            diff_base: None,
            may_be_paused: false,
            alive: None,
        })
    }

    /// Puts `files` and the scratch disk in the jail.
    pub(super) async fn provide_files(self, files: Vec<JailFile>, scratch: ScratchDisk) -> Result<Vmm> {
        spawn_blocking(move || self.jail.provide_files(files, &scratch).map(|()| self)).await?
    }

    /// Returns a client of Firecracker's API, once Firecracker listens.
    pub(super) async fn api(&mut self) -> Result<FirecrackerApi> {
        if let Some(api) = &self.api {
            return Ok(api.clone());
        }
        let socket = self.jail.path(API_SOCKET);
        loop {
            if UnixStream::connect(&socket).await.is_ok() {
                return Ok(self.api.insert(FirecrackerApi::new(socket)).clone());
            }
            self.sleep_while_alive(scaled_timeout(1) / 1000).await?;
        }
    }

    /// Restores the snapshot in `dir`, whose files must be in the jail, and connects to the agent.
    ///
    /// The pages of a `working_set` are copied while the guest starts. If they are not known yet, it becomes a sample.
    pub(super) async fn load_snapshot(
        &mut self,
        dir: &Path,
        working_set: Option<Arc<WorkingSet>>,
    ) -> Result<AgentClient> {
        let track_dirty_pages = self.jail.lifetime == Lifetime::MayBeLong;
        self.api().await?.load_snapshot(STATE, MEMORY, track_dirty_pages).await?;
        if track_dirty_pages {
            self.diff_base = File::open(dir.join(MEMORY)).ok();
        }
        self.sampler = working_set.and_then(|set| set.prefault_or_sample(self.process()));
        self.connect().await
    }

    /// Returns Firecracker's process. Call it only once Firecracker listens.
    pub(super) fn process(&self) -> FirecrackerProcess {
        FirecrackerProcess::in_jail(self.jail.process.id())
    }

    /// Connects to the agent, waiting until it listens.
    pub(super) async fn connect(&mut self) -> Result<AgentClient> {
        Ok(AgentClient::new(self.connect_to_port(VSOCK_PORT).await?))
    }

    /// Connects to a vsock port of the guest, waiting until the guest listens there.
    pub(super) async fn connect_to_port(&mut self, port: u32) -> Result<UnixStream> {
        loop {
            // Until the guest listens, Firecracker just closes the stream.
            if let Ok(stream) = self.dial(port).await {
                return Ok(stream);
            }
            self.sleep_while_alive(Duration::from_millis(10)).await?;
        }
    }

    async fn dial(&self, port: u32) -> Result<UnixStream> {
        let mut stream = UnixStream::connect(self.jail.path(VSOCK)).await?;
        stream.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
        // The agent may speak at once, so nothing past the line is read.
        let mut line = [0; 32];
        let mut length = 0;
        while !line[..length].ends_with(b"\n") {
            let read = stream.read(line.get_mut(length..=length).unwrap_or_default()).await?;
            ensure!(read > 0, "the guest is not listening");
            length += read;
        }
        ensure!(line.starts_with(b"OK "), "the guest is not listening");
        Ok(stream)
    }

    async fn sleep_while_alive(&mut self, time: Duration) -> Result<()> {
        if let Some(status) = self.jail.process.status() {
            bail!("Firecracker ended ({status})");
        }
        tokio::time::sleep(time).await;
        Ok(())
    }

    /// Returns the result of a boot or a restore. An error names the `attempt`, and has the console's last lines.
    pub(super) async fn check_start<T>(
        &self,
        attempt: &str,
        outcome: Result<Result<T>, Elapsed>,
    ) -> Result<T> {
        match outcome.unwrap_or_else(|_| Err(anyhow!("it did not answer in time"))) {
            Ok(value) => Ok(value),
            Err(error) => {
                self.console.wait_for_last_output().await;
                Err(self.explain(error.context(format!("the microVM failed to {attempt}"))))
            }
        }
    }

    /// Adds the console's last lines to `error`.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        ConsoleError { cause: format!("{error:#}"), last_lines: self.console.last_lines() }.into()
    }

    /// Does what is due before a command is sent to `agent`.
    pub async fn before_command(&self, agent: &AgentClient) -> Result<()> {
        match &self.upkeep {
            Some(upkeep) => upkeep.before_command(agent).await,
            None => Ok(()),
        }
    }

    /// Takes the sockets that receive the guest's traffic, if it has a network interface.
    pub fn take_gateway(&mut self) -> Option<Gateway> {
        self.jail.gateway.take()
    }

    /// Returns Firecracker's cgroup, if the host has cgroups.
    pub fn cgroup(&self) -> Option<&ControlGroup> {
        self.jail.cgroup.as_ref().map(|cgroup| &cgroup.0)
    }

    /// Returns the free space on the host's disk that the scratch disk grows on.
    pub fn free_disk_bytes(&self) -> Option<u64> {
        disk_reserve::free_bytes(&self.jail.path("."))
    }

    /// Returns the microVM's virtual hardware.
    pub fn machine(&self) -> MachineConfig {
        self.jail.machine
    }

    /// Returns the names of the controls that the host enforces.
    pub fn enforced(&self) -> Vec<&'static str> {
        let mut controls = vec!["kvm", if self.jail.jailer.is_some() { "jailer" } else { "rootless_jail" }];
        controls.extend(self.jail.release.is_official.then_some("vmm_seccomp"));
        controls.extend(self.jail.cgroup.as_ref().map(|_| "cgroup"));
        controls
    }
}

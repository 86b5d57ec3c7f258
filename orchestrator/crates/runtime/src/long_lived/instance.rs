//! The running sandbox behind a long-lived one.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use flashpan_backend::{CheckpointSupport, Keep, Sandbox, SandboxImage, run_blocking};
use flashpan_host::{random, scaled_timeout};
use flashpan_protocol::long_lived::{LongLivedConfig, LongLivedRequest};
use flashpan_protocol::{Reply, Request};
use flashpan_types::policy::{Denial, NetworkPolicy};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::timeout;

use super::checkpoint::{Checkpoint, CheckpointManifest};
use super::connection::SandboxConnection;
use super::plan::InstanceSpec;
use super::proxy_link::ProxyLink;
use super::record::SandboxRecord;
use crate::enforced::Enforced;
use crate::error::RuntimeError;
use crate::shares::{self, Shares};

/// The program with which code in a sandbox runs other code in a cell, and the paths that it is installed at.
const CELL_CLIENT: &str = include_str!("../../../../../sdk/python/flashpan/cell.py");
const CELL_CLIENT_PATHS: [&str; 2] =
    ["/usr/local/bin/flashpan-cell", "/usr/lib/python3/dist-packages/flashpan_cell.py"];

/// An `Instance` is what a long-lived sandbox has while it is running or frozen. Dropping it destroys the sandbox.
#[derive(Debug)]
pub struct Instance {
    pub proxy: ProxyLink,
    pub sandbox: Sandbox,
    pub spec: Arc<InstanceSpec>,
    pub image: SandboxImage,
    pub shares: Shares,
    /// Why the instance was evicted, for the calls that were under way.
    pub eviction_cause: Arc<OnceLock<&'static str>>,
}

impl Instance {
    /// Returns a connection to the agent, with the network rules that hold now.
    pub fn connection(&self) -> SandboxConnection {
        SandboxConnection {
            agent: self.sandbox.agent.handle(),
            egress_filter: self.proxy.egress_filter(),
            spec: Arc::clone(&self.spec),
            eviction_cause: Arc::clone(&self.eviction_cause),
        }
    }

    /// Returns what a checkpoint of this instance can keep.
    pub fn checkpoint_support(&self) -> CheckpointSupport {
        self.sandbox.capabilities().checkpoints
    }

    /// Returns whether a checkpoint of this instance can hold its processes.
    pub fn can_store_memory(&self) -> bool {
        self.checkpoint_support() == CheckpointSupport::FilesAndMemory
    }

    /// Tells the calls that are under way that the sandbox outlives this instance, and why the instance ends.
    pub fn explain_end(&self, cause: &'static str) {
        self.eviction_cause.get_or_init(|| cause);
    }

    /// Returns whether the agent reports that no command or interpreter is running.
    pub async fn is_known_idle(&self) -> bool {
        self.connection().commands().await.is_ok_and(|commands| commands.is_empty())
    }

    /// Returns the caller's error for a failure in this instance.
    pub fn classify(&self, error: anyhow::Error) -> RuntimeError {
        RuntimeError::from_sandbox(error, |error| self.sandbox.explain(error))
    }

    fn enforced(&self, record: &SandboxRecord) -> Enforced {
        Enforced::for_long_lived(&self.sandbox, &self.spec.policy, record.requested.has_root())
    }

    /// Returns the names of the controls that hold for this instance.
    pub fn enforced_names(&self, record: &SandboxRecord) -> Vec<String> {
        self.enforced(record).all().into_iter().map(String::from).collect()
    }

    /// Returns the fields that describe this instance in the audit log.
    pub fn describe(&self, record: &SandboxRecord) -> Value {
        let source = self.image.source();
        let InstanceSpec { limits, policy } = &*self.spec;
        json!({
            "tier": self.sandbox.tier(),
            "image": {"name": flashpan_image::template::unqualified(&source.name), "digest": source.digest},
            "root": record.requested.root,
            "policy": policy,
            "enforced": self.enforced(record),
            "memory_kept": record.granted.memory_kept,
            "limits": {
                "memory_mib": record.granted.memory_mib,
                "disk_mib": limits.disk_mib,
                "processes": limits.processes,
            },
        })
    }

    /// Leads the instance's traffic through the egress proxy, under the rules of its spec.
    pub async fn connect_proxy(&mut self) -> Result<()> {
        self.proxy.connect(&mut self.sandbox, &self.spec.policy.network).await
    }

    /// Makes a freshly started sandbox a long-lived one: it gets its limits, the files of the checkpoint that it is
    /// restored from, its shares and its policy.
    pub async fn set_up(&mut self, record: &SandboxRecord, restored_from: Option<&Checkpoint>) -> Result<()> {
        let InstanceSpec { limits, policy } = &*self.spec;
        let guest_limits = self.sandbox.apply_limits(limits)?;
        if let Some(checkpoint) = restored_from {
            self.sandbox.restore_files(checkpoint.dir.path(), &guest_limits).await?;
        }
        let copying = self.shares.copy_in(self.sandbox.agent.handle(), policy);
        timeout(shares::copy_timeout(limits), copying).await.context("copying the shares in")??;
        let settings = LongLivedConfig {
            limits: guest_limits,
            restrictions: self.shares.restrictions(policy, self.sandbox.capabilities()),
            root: record.requested.has_root(),
            is_restored: restored_from.is_some(),
            boot_id: random_boot_id(),
            support_files: CELL_CLIENT_PATHS.map(|path| (path.into(), CELL_CLIENT.into())).into(),
        };
        let mut channel =
            self.sandbox.agent.open(Request::LongLived(LongLivedRequest::Configure(settings.into())));
        timeout(scaled_timeout(60), channel.expect(&Reply::Done)).await.context("setting the sandbox up")?
    }

    /// Puts a running instance under new network rules.
    pub async fn apply_network(&mut self, network: NetworkPolicy) -> Result<(), RuntimeError> {
        let connected = self.proxy.connect(&mut self.sandbox, &network).await;
        connected.map_err(|error| self.classify(error))?;
        self.set_network_rules(network);
        Ok(())
    }

    /// Changes the network rules in the instance's spec, but not the proxy session that enforces them.
    pub fn set_network_rules(&mut self, network: NetworkPolicy) {
        Arc::make_mut(&mut self.spec).policy.network = network;
    }

    /// Writes a checkpoint to `dir`. Whether or not this fails, the instance is suspended until [`Instance::resume`].
    pub async fn checkpoint(&mut self, dir: TempDir, keep: Keep) -> Result<Checkpoint> {
        let info = self.sandbox.checkpoint(dir.path(), keep, &self.spec.limits).await?;
        let shares = (!self.spec.policy.shares.is_empty()).then(|| self.shares.baselines());
        let names = self.proxy.resolved_names();
        let manifest = run_blocking(|| CheckpointManifest::new(dir.path(), info, names, shares))?;
        Ok(Checkpoint { dir, manifest, image: self.image.clone() })
    }

    /// Lets the instance run on after a checkpoint.
    pub async fn resume(&mut self) -> Result<()> {
        self.sandbox.resume(&self.spec.limits).await
    }

    /// Lets a frozen instance run on, under the network rules that hold now.
    pub async fn thaw(&mut self, network: NetworkPolicy) -> Result<(), RuntimeError> {
        self.apply_network(network).await?;
        let resumed = self.resume().await;
        resumed.map_err(|error| self.classify(error))
    }

    /// Ends the instance's processes, and then brings their changes to writable shares back to the host. Returns the
    /// changes that could not be written.
    pub async fn write_back_shares(self) -> Result<Vec<Denial>> {
        let InstanceSpec { limits, policy } = &*self.spec;
        if policy.shares.is_empty() {
            return Ok(Vec::new());
        }
        let writing_back = async {
            self.sandbox.agent.open(Request::Kill).expect(&Reply::Done).await?;
            self.shares.write_back(self.sandbox.agent.handle(), limits, policy, std::iter::empty()).await
        };
        timeout(shares::copy_timeout(limits), writing_back).await.context("writing the shares back")?
    }
}

/// Returns a random value in the format of `/proc/sys/kernel/random/boot_id`.
fn random_boot_id() -> String {
    let id = hex::encode(random::<16>());
    format!("{}-{}-{}-{}-{}\n", &id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..])
}

//! A typed client for Firecracker's API socket.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use flashpan_host::last_lines;
use flashpan_host::shortage::FlatError;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::{Method, Request, header};
use hyper_util::client::legacy::Client;
use hyperlocal::{UnixClientExt, UnixConnector};
use serde::{Deserialize, Serialize};

use super::machine::MachineConfig;

const MAX_RESPONSE: usize = 64 << 10;

/// The ids of the root drive and the scratch drive.
pub const DRIVES: [&str; 2] = ["root", "scratch"];

/// A `FirecrackerApi` is a client of one Firecracker's API.
#[derive(Debug, Clone)]
pub struct FirecrackerApi {
    socket: PathBuf,
    client: Client<UnixConnector, Full<Bytes>>,
}

/// A `BootSource` is the body of `PUT /boot-source`.
#[derive(Debug, Serialize)]
pub struct BootSource<'a> {
    pub kernel_image_path: &'a str,
    pub initrd_path: &'a str,
    pub boot_args: &'a str,
}

/// A `Drive` is the body of `PUT /drives/{id}`. The guest names its drives in the order that they are added.
#[derive(Debug, Serialize)]
pub struct Drive<'a> {
    pub drive_id: &'a str,
    pub path_on_host: &'a str,
    pub is_read_only: bool,
    pub is_root_device: bool,
    pub rate_limiter: RateLimiter,
}

/// A `RateLimiter` bounds a drive's bytes and requests. A snapshot keeps it.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct RateLimiter {
    bandwidth: TokenBucket,
    ops: TokenBucket,
}

#[derive(Debug, Clone, Copy, Serialize)]
struct TokenBucket {
    size: u64,
    /// This is in milliseconds.
    refill_time: u64,
}

impl RateLimiter {
    /// Returns a limiter for this bandwidth, with one request for each 16 KiB of it.
    pub fn for_disk(bytes_per_second: u64) -> RateLimiter {
        // Each new limiter starts full, so its buckets are small. One of size 0 would be no limit at all.
        let bucket = |per_second: u64| TokenBucket { size: (per_second / 4).max(1), refill_time: 250 };
        RateLimiter { bandwidth: bucket(bytes_per_second), ops: bucket(bytes_per_second / (16 << 10)) }
    }
}

/// A `SnapshotType` says how much of the guest's memory a snapshot writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum SnapshotType {
    Full,
    /// The pages that were written since the load or the last snapshot, each at its place in the file.
    Diff,
}

#[derive(Serialize)]
#[serde(untagged)]
enum RequestBody<'a> {
    Machine {
        vcpu_count: u32,
        mem_size_mib: u32,
        smt: bool,
    },
    DriveLimit {
        drive_id: &'a str,
        rate_limiter: RateLimiter,
    },
    Interface {
        iface_id: &'a str,
        host_dev_name: &'a str,
    },
    Vsock {
        guest_cid: u32,
        uds_path: &'a str,
    },
    Balloon {
        amount_mib: u32,
        deflate_on_oom: bool,
        free_page_reporting: bool,
    },
    Action {
        action_type: &'a str,
    },
    State {
        state: &'a str,
    },
    CreateSnapshot {
        snapshot_type: SnapshotType,
        snapshot_path: &'a str,
        mem_file_path: &'a str,
    },
    LoadSnapshot {
        snapshot_path: &'a str,
        mem_backend: MemoryBackend<'a>,
        track_dirty_pages: bool,
        resume_vm: bool,
    },
}

#[derive(Serialize)]
struct MemoryBackend<'a> {
    backend_type: &'a str,
    backend_path: &'a str,
}

#[derive(Deserialize)]
struct ErrorResponse {
    fault_message: String,
}

impl FirecrackerApi {
    /// Returns a client of the API at `socket`.
    pub fn new(socket: PathBuf) -> FirecrackerApi {
        FirecrackerApi { socket, client: Client::unix() }
    }

    /// Sets the number of vCPUs and the size of memory.
    pub async fn set_machine(&self, machine: MachineConfig) -> Result<()> {
        let body =
            RequestBody::Machine { vcpu_count: machine.vcpus, mem_size_mib: machine.memory_mib, smt: false };
        self.call(Method::PUT, "/machine-config", &body).await
    }

    /// Sets the kernel, the initramfs and the command line.
    pub async fn set_boot_source(&self, source: &BootSource<'_>) -> Result<()> {
        self.call(Method::PUT, "/boot-source", source).await
    }

    /// Adds a block device.
    pub async fn add_drive(&self, drive: &Drive<'_>) -> Result<()> {
        self.call(Method::PUT, &format!("/drives/{}", drive.drive_id), drive).await
    }

    /// Limits each drive of a guest that has started to this bandwidth.
    pub async fn limit_drives(&self, bytes_per_second: u64) -> Result<()> {
        let rate_limiter = RateLimiter::for_disk(bytes_per_second);
        for drive_id in DRIVES {
            let body = RequestBody::DriveLimit { drive_id, rate_limiter };
            self.call(Method::PATCH, &format!("/drives/{drive_id}"), &body).await?;
        }
        Ok(())
    }

    /// Adds the guest's `eth0`, on the tap device `host_dev_name`.
    pub async fn add_interface(&self, host_dev_name: &str) -> Result<()> {
        self.call(
            Method::PUT,
            "/network-interfaces/eth0",
            &RequestBody::Interface { iface_id: "eth0", host_dev_name },
        )
        .await
    }

    /// Adds the vsock device, whose host end is the socket at `uds_path`.
    pub async fn set_vsock(&self, uds_path: &str) -> Result<()> {
        self.call(Method::PUT, "/vsock", &RequestBody::Vsock { guest_cid: 3, uds_path }).await
    }

    /// Adds a balloon that stays empty, through which the guest reports its free pages.
    ///
    /// Firecracker replaces a reported page with zeroes and does not mark it dirty, so a diff snapshot may keep what it
    /// held before. That is harmless: the device promises nothing about such a page, so the guest writes before it reads.
    pub async fn add_free_page_reporting(&self) -> Result<()> {
        let body = RequestBody::Balloon { amount_mib: 0, deflate_on_oom: false, free_page_reporting: true };
        self.call(Method::PUT, "/balloon", &body).await
    }

    /// Boots the guest.
    pub async fn start(&self) -> Result<()> {
        self.call(Method::PUT, "/actions", &RequestBody::Action { action_type: "InstanceStart" }).await
    }

    /// Pauses the VM and writes a snapshot. The VM stays paused.
    pub async fn create_snapshot(
        &self,
        snapshot_type: SnapshotType,
        snapshot_path: &str,
        mem_file_path: &str,
    ) -> Result<()> {
        self.call(Method::PATCH, "/vm", &RequestBody::State { state: "Paused" }).await?;
        let create = RequestBody::CreateSnapshot { snapshot_type, snapshot_path, mem_file_path };
        self.call(Method::PUT, "/snapshot/create", &create).await
    }

    /// Resumes a paused VM.
    pub async fn resume(&self) -> Result<()> {
        self.call(Method::PATCH, "/vm", &RequestBody::State { state: "Resumed" }).await
    }

    /// Loads a snapshot and resumes it. The memory is mapped privately, so clones share the pages that they do not
    /// write. A diff snapshot needs `track_dirty_pages`, with which KVM maps no huge pages.
    pub async fn load_snapshot(
        &self,
        snapshot_path: &str,
        backend_path: &str,
        track_dirty_pages: bool,
    ) -> Result<()> {
        let mem_backend = MemoryBackend { backend_type: "File", backend_path };
        self.call(
            Method::PUT,
            "/snapshot/load",
            &RequestBody::LoadSnapshot { snapshot_path, mem_backend, track_dirty_pages, resume_vm: true },
        )
        .await
    }

    async fn call(&self, method: Method, path: &str, body: &impl Serialize) -> Result<()> {
        tracing::debug!("calling Firecracker: {method} {path}");
        let request = Request::builder()
            .method(&method)
            .uri(hyperlocal::Uri::new(&self.socket, path))
            .header(header::CONTENT_TYPE, "application/json")
            .body(Full::from(serde_json::to_vec(body)?))?;
        let response = self.client.request(request).await.with_context(|| format!("{method} {path}"))?;
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_RESPONSE)
            .collect()
            .await
            .map_err(|error| anyhow!(error))?;
        if status.is_success() {
            return Ok(());
        }
        let fault = serde_json::from_slice(&body.to_bytes())
            .map_or(status.to_string(), |fault: ErrorResponse| fault.fault_message);
        let message = format!("Firecracker refused {method} {path}: {}", last_lines(fault.as_bytes(), 5));
        bail!(FlatError::from_other_process(message))
    }
}

//! Describing sandboxes and snapshots in E2B's JSON.

use std::net::SocketAddr;
use std::time::{Duration, UNIX_EPOCH};

use axum::http::HeaderMap;
use flashpan_runtime::long_lived::{LongLivedSandbox, ReportedState, Snapshot};
use serde_json::{Value, json};

use crate::headers::header_text;

/// Clients choose which features to use by this version of envd, E2B's daemon in a sandbox.
pub const ENVD_VERSION: &str = "0.6.13";

/// Formats a time that is given in milliseconds from the epoch.
pub fn rfc3339(millis: u64) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(millis)).to_string()
}

/// Returns a share of CPUs rounded up, because clients expect a whole number.
pub fn cpu_count(cpus: f64) -> u32 {
    (1..32).find(|&count| f64::from(count) >= cpus).unwrap_or(32)
}

/// Describes a sandbox for a list, with no credential.
pub fn sandbox_summary(sandbox: &LongLivedSandbox) -> Value {
    let state = sandbox.state();
    let record = sandbox.record();
    json!({
        "sandboxID": record.id, "templateID": record.template, "alias": record.template, "clientID": "flashpan",
        "envdVersion": ENVD_VERSION, "state": if state == ReportedState::Paused { "paused" } else { "running" },
        "startedAt": rfc3339(record.started_at), "endAt": rfc3339(record.end_at), "expiresAt": record.expires_at().map(rfc3339),
        "pausedRetentionSeconds": record.lifecycle.retention, "metadata": record.metadata,
        "cpuCount": cpu_count(record.granted.cpus), "memoryMB": record.granted.memory_mib, "diskSizeMB": record.granted.disk_mib,
        "tier": record.requested.tier, "root": record.requested.root, "enforced": record.granted.enforced,
        "memoryKept": record.granted.memory_kept, "rolledBackTo": record.rolled_back_to.map(rfc3339),
        "rolledBackAt": record.rolled_back_at.map(rfc3339), "rebootedAt": record.rebooted_at.map(rfc3339),
    })
}

/// Describes a sandbox with everything that a client needs to reach it, its tokens included.
pub fn sandbox_detail(
    sandbox: &LongLivedSandbox,
    configured_domain: Option<&str>,
    headers: &HeaderMap,
) -> Value {
    let mut detail = sandbox_summary(sandbox);
    let record = sandbox.record();
    let egress = &record.requested.egress;

    let mut network = json!({"allowOut": egress.allow, "denyOut": egress.deny});
    if let Some(is_public) = record.is_public {
        network["allowPublicTraffic"] = json!(is_public);
    }
    if let Some(host) = &record.masked_host {
        network["maskRequestHost"] = json!(host);
    }
    let mut domain = configured_domain.map_or_else(|| domain_from_host(headers), String::from);
    if record.is_public.is_none() {
        domain = format!("{}.{domain}", record.host_token);
    }
    let on_timeout = if record.pause_at_timeout().is_some() { "pause" } else { "kill" };

    detail["envdAccessToken"] = json!(record.access_token);
    detail["trafficAccessToken"] = json!(record.traffic_token);
    detail["domain"] = json!(domain);
    detail["allowInternetAccess"] = json!(egress.internet);
    detail["network"] = network;
    detail["lifecycle"] = json!({"autoResume": record.lifecycle.auto_resume, "onTimeout": on_timeout});
    if record.paused_at.is_some() {
        detail["pauseMode"] = json!(if record.granted.memory_kept { "full" } else { "filesystem" });
    }
    detail
}

/// Returns the name by which the client knows this server.
fn domain_from_host(headers: &HeaderMap) -> String {
    let host = header_text(headers, "host").unwrap_or("localhost");
    match host.parse::<SocketAddr>() {
        // An address can have no labels before it, but every name below `localhost` is loopback.
        Ok(address) if address.ip().is_loopback() => format!("localhost:{}", address.port()),
        _ => host.into(),
    }
}

/// Describes a snapshot.
pub fn snapshot_summary(snapshot: &Snapshot) -> Value {
    json!({"snapshotID": snapshot.id, "names": snapshot.name.as_slice()})
}

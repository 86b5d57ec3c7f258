//! `GET /metrics`: what has been counted, and the state of the server now.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use flashpan_host::metrics::{METRICS, Reading, labels};
use flashpan_host::store::room::free_bytes;
use flashpan_runtime::long_lived;

use super::{App, ErrorBody};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

fn one(name: &'static str, help: &'static str, value: impl TryInto<u64>) -> Reading {
    Reading { name, help, values: vec![(Vec::new(), value.try_into().unwrap_or(u64::MAX))] }
}

fn by<L: std::fmt::Display>(
    name: &'static str,
    help: &'static str,
    label: &'static str,
    values: impl IntoIterator<Item = (L, u64)>,
) -> Reading {
    Reading {
        name,
        help,
        values: values.into_iter().map(|(own, value)| (labels([(label, &own)]), value)).collect(),
    }
}

fn resident_bytes() -> Option<u64> {
    let pages: u64 = fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

fn read(app: &App) -> Vec<Reading> {
    let (load, capacity, resources) = (app.scheduler.load(), app.scheduler.capacity(), &app.resources);
    let (residents, jobs) = (app.residents.known(), app.jobs.all());
    let sandboxes = [("running", long_lived::State::Running), ("paused", long_lived::State::Paused)].map(
        |(name, state)| (name, residents.iter().filter(|resident| resident.state() == state).count() as u64),
    );
    let running: Vec<_> = jobs
        .iter()
        .map(|job| job.record())
        .filter(|job| job.state == flashpan_eval::State::Running)
        .collect();
    let samples: u64 = running.iter().map(|job| job.progress.samples - job.progress.done).sum();
    let connections =
        [("known", app.links.known.in_use() as u64), ("stranger", app.links.strangers() as u64)];
    let disks = [("home", &resources.disk.home), ("cache", &resources.disk.cache)];
    let stock = app.scheduler.ready_sandboxes().into_iter().map(|(tier, ready)| (tier, ready as u64));
    let available = resources.memory.available_mib.load(Ordering::Relaxed);
    let mut readings = vec![
        one("running", "Runs that have a slot", load.running),
        one("running_limit", "The server's --max-running", capacity.running),
        one("queued", "Runs and jobs' workers that wait for a slot", load.waiting),
        one("queued_limit", "The server's --max-queued", capacity.queued),
        by("pool_ready", "Clean sandboxes that wait for a caller", "tier", stock),
        by("sandboxes", "Long-lived sandboxes", "state", sandboxes),
        one("jobs_running", "Jobs in this server's home that have not ended", running.len()),
        one("samples_pending", "Their samples that have no result yet", samples),
        by("connections", "Open connections, by whether they have shown a credential", "kind", connections),
        one("memory_reserved_bytes", "Set aside for the runs that have a slot", load.reserved_mib << 20),
        one(
            "memory_available_bytes",
            "What the host and the server's cgroups can still give",
            available << 20,
        ),
        by(
            "disk_free_bytes",
            "Free space",
            "place",
            disks.into_iter().filter_map(|(name, dir)| Some((name, free_bytes(dir)?))),
        ),
        by("build_info", "The version", "version", [(env!("CARGO_PKG_VERSION"), 1)]),
    ];
    if let Some(relay) = &app.relay {
        let ([messages, bytes], ways) = (relay.node.cluster.traffic(), ["out", "in"]);
        readings.extend([
            one("nats_connected", "Whether this node has NATS", relay.node.cluster.is_connected()),
            by("nats_messages", "Since the start", "direction", ways.into_iter().zip(messages)),
            by("nats_bytes", "Since the start", "direction", ways.into_iter().zip(bytes)),
            one("cluster_jobs_running", "The cluster's jobs that have not ended", relay.jobs.owners().len()),
            one("cluster_samples", "Their samples that this node holds", relay.jobs.samples()),
        ]);
    }
    readings.extend(
        resident_bytes().map(|bytes| one("resident_memory_bytes", "Of the server's own process", bytes)),
    );
    readings.extend(
        fs::read_dir("/proc/self/fd").map(|all| one("open_fds", "Of the server's own process", all.count())),
    );
    readings
}

/// Returns the server's metrics, for Prometheus
#[utoipa::path(get, path = "/metrics", tag = "server", operation_id = "server_metrics", responses(
    (status = 200, description = "In the OpenMetrics text format", body = String, content_type = "application/openmetrics-text"),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 403, description = "The key is neither the server's own nor one for metrics", body = ErrorBody),
))]
pub(super) async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, OPEN_METRICS)], tokio::task::block_in_place(|| METRICS.render(read(&app))))
}

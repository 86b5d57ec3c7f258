//! `GET /metrics`: the counters, and gauges of the server's present state.

use std::fmt::Display;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;
use flashpan_eval::LocalJobs;
use flashpan_host::metrics::{GaugeReading, METRICS, labels};
use flashpan_host::store::disk_reserve::free_bytes;
use flashpan_runtime::long_lived::{self, LongLivedSandboxes};
use flashpan_runtime::{HostResources, Scheduler};

use crate::connections::ConnectionTable;
use crate::error::ErrorBody;
use crate::relay::Relay;
use crate::route::{Route, RouteAccess};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// `MetricSources` holds the components whose state the gauges report.
#[derive(Debug)]
pub struct MetricSources {
    pub scheduler: Arc<Scheduler>,
    pub resources: HostResources,
    pub jobs: Arc<LocalJobs>,
    pub sandboxes: Arc<LongLivedSandboxes>,
    pub connections: Arc<ConnectionTable>,
    pub relay: Option<Arc<Relay>>,
}

/// Returns the metrics route.
pub fn routes(sources: MetricSources) -> Vec<Route> {
    vec![Route::new("/metrics", get(metrics).with_state(Arc::new(sources))).access(RouteAccess::MetricsKey)]
}

/// Returns the server's metrics, for Prometheus
#[utoipa::path(get, path = "/metrics", tag = "server", operation_id = "server_metrics", responses(
    (status = 200, description = "In the OpenMetrics text format", body = String, content_type = "application/openmetrics-text"),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 403, description = "The key is neither the server's own nor one for metrics", body = ErrorBody),
))]
pub async fn metrics(State(sources): State<Arc<MetricSources>>) -> impl IntoResponse {
    let text = tokio::task::block_in_place(|| METRICS.render(read_gauges(&sources)));
    ([(header::CONTENT_TYPE, OPEN_METRICS)], text)
}

fn read_gauges(sources: &MetricSources) -> Vec<GaugeReading> {
    let MetricSources { scheduler, resources, jobs, sandboxes, connections, relay } = sources;
    let load = scheduler.load();
    let capacity = scheduler.capacity();
    let ready = scheduler.ready_sandboxes().into_iter().map(|(tier, ready)| (tier, ready as u64));

    let sandboxes = sandboxes.known();
    let count = |state| sandboxes.iter().filter(|sandbox| sandbox.state() == state).count() as u64;
    let sandboxes = [
        ("running", count(long_lived::ReportedState::Running)),
        ("paused", count(long_lived::ReportedState::Paused)),
    ];

    let mut running_jobs: Vec<_> = jobs.all().iter().map(|job| job.record()).collect();
    running_jobs.retain(|job| job.state == flashpan_eval::JobState::Running);
    let pending_samples: u64 = running_jobs.iter().map(|job| job.progress.samples - job.progress.done).sum();

    let connections = [
        ("known", connections.authenticated_count() as u64),
        ("stranger", connections.anonymous_count() as u64),
    ];
    let disks = [("home", &resources.disk.home), ("cache", &resources.disk.cache)];
    let free_space = disks.into_iter().filter_map(|(name, dir)| Some((name, free_bytes(dir)?)));
    let available_mib = resources.memory.available_mib.load(Ordering::Relaxed);

    let mut readings = vec![
        gauge("running", "Runs that have a slot", load.running),
        gauge("running_limit", "The server's --max-running", capacity.running),
        gauge("queued", "Runs and jobs' workers that wait for a slot", load.waiting),
        gauge("queued_limit", "The server's --max-queued", capacity.queued),
        gauge_by("pool_ready", "Clean sandboxes that wait for a caller", "tier", ready),
        gauge_by("sandboxes", "Long-lived sandboxes", "state", sandboxes),
        gauge("jobs_running", "Jobs in this server's home that have not ended", running_jobs.len()),
        gauge("samples_pending", "Their samples that have no result yet", pending_samples),
        gauge_by(
            "connections",
            "Open connections, by whether they have shown a credential",
            "kind",
            connections,
        ),
        gauge("memory_reserved_bytes", "Set aside for the runs that have a slot", load.reserved_mib << 20),
        gauge(
            "memory_available_bytes",
            "What the host and the server's cgroups can still give",
            available_mib << 20,
        ),
        gauge_by("disk_free_bytes", "Free space", "place", free_space),
        gauge_by("build_info", "The version", "version", [(env!("CARGO_PKG_VERSION"), 1)]),
    ];
    if let Some(relay) = relay {
        readings.extend(cluster_gauges(relay));
    }
    if let Some(bytes) = resident_memory_bytes() {
        readings.push(gauge("resident_memory_bytes", "Of the server's own process", bytes));
    }
    if let Ok(descriptors) = fs::read_dir("/proc/self/fd") {
        readings.push(gauge("open_fds", "Of the server's own process", descriptors.count()));
    }
    readings
}

fn cluster_gauges(relay: &Relay) -> [GaugeReading; 5] {
    let [messages, bytes] = relay.node.cluster.traffic();
    let directions = ["out", "in"];
    [
        gauge("nats_connected", "Whether this node has NATS", relay.node.cluster.is_connected()),
        gauge_by("nats_messages", "Since the start", "direction", directions.into_iter().zip(messages)),
        gauge_by("nats_bytes", "Since the start", "direction", directions.into_iter().zip(bytes)),
        gauge(
            "cluster_jobs_running",
            "The cluster's jobs that have not ended",
            relay.jobs.running_job_owners().len(),
        ),
        gauge("cluster_samples", "Their samples that this node holds", relay.jobs.leased_samples()),
    ]
}

fn gauge(name: &'static str, help: &'static str, value: impl TryInto<u64>) -> GaugeReading {
    GaugeReading { name, help, values: vec![(Vec::new(), value.try_into().unwrap_or(u64::MAX))] }
}

/// Returns a gauge with one series for each value of `label`.
fn gauge_by<L: Display>(
    name: &'static str,
    help: &'static str,
    label: &'static str,
    values: impl IntoIterator<Item = (L, u64)>,
) -> GaugeReading {
    GaugeReading {
        name,
        help,
        values: values.into_iter().map(|(series, value)| (labels([(label, &series)]), value)).collect(),
    }
}

fn resident_memory_bytes() -> Option<u64> {
    let pages: u64 = fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

//! This process's Prometheus metrics. Every label is Flashpan's own word, and never a caller's text.

use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// These are the counters and histograms of this process.
pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

/// A `Metrics` holds every counter and histogram. `Metrics::new` gives the exported name and meaning of each.
#[derive(Debug)]
pub struct Metrics {
    pub requests: Family<Labels, Counter>,
    pub refusals: Family<Labels, Counter>,
    pub runs: Family<Labels, Counter>,
    pub denials: Family<Labels, Counter>,
    pub pool_takes: Family<Labels, Counter>,
    pub sandboxes_lost: Family<Labels, Counter>,
    pub queue_time: Histograms,
    pub start_time: Histograms,
    pub run_time: Histograms,
    registry: Registry,
}

/// A `GaugeReading` is a gauge's present value for each set of labels. Gauges are read only when they are scraped.
#[derive(Debug)]
pub struct GaugeReading {
    pub name: &'static str,
    pub help: &'static str,
    pub values: Vec<(Labels, u64)>,
}

/// Builds a set of labels from names and values.
pub fn labels<const N: usize>(pairs: [(&'static str, &dyn std::fmt::Display); N]) -> Labels {
    pairs.iter().map(|(name, value)| (*name, value.to_string())).collect()
}

fn counters(registry: &mut Registry, name: &str, help: &str) -> Family<Labels, Counter> {
    let family = Family::<Labels, Counter>::default();
    registry.register(name, help, family.clone());
    family
}

fn histograms(registry: &mut Registry, name: &str, help: &str) -> Histograms {
    // The buckets reach from half a millisecond to over an hour.
    let family = Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(0.0005, 2.0, 24)));
    registry.register(name, help, family.clone());
    family
}

impl Metrics {
    fn new() -> Metrics {
        let mut registry = Registry::with_prefix("flashpan");
        Metrics {
            requests: counters(&mut registry, "requests", "HTTP requests, by route and status"),
            refusals: counters(&mut registry, "refusals", "Flashpan's own refusals, by error code"),
            runs: counters(&mut registry, "runs", "Programs and samples, by tier, status and key"),
            denials: counters(&mut registry, "denials", "What policies have denied, by kind"),
            pool_takes: counters(
                &mut registry,
                "pool_takes",
                "Sandboxes that callers found ready, or had to wait for",
            ),
            sandboxes_lost: counters(
                &mut registry,
                "sandboxes_lost",
                "Sandboxes that Flashpan gave up, by cause",
            ),
            queue_time: histograms(&mut registry, "queue_seconds", "How long runs waited for their turn"),
            start_time: histograms(
                &mut registry,
                "start_seconds",
                "From a run's turn to its program's start",
            ),
            run_time: histograms(&mut registry, "run_seconds", "How long programs ran"),
            registry,
        }
    }

    /// Returns the counters, the histograms and these gauges in the OpenMetrics text format.
    pub fn render(&self, readings: Vec<GaugeReading>) -> String {
        let mut gauges = Registry::with_prefix("flashpan");
        for GaugeReading { name, help, values } in readings {
            let family = Family::<Labels, Gauge>::default();
            for (labels, value) in values {
                family.get_or_create(&labels).inc_by(value.try_into().unwrap_or(i64::MAX));
            }
            gauges.register(name, help, family);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode_registry(&mut text, &self.registry)
            .and_then(|()| prometheus_client::encoding::text::encode(&mut text, &gauges))
            .expect("a string takes any text");
        text
    }
}

//! What this process has counted, for Prometheus. Every label is Flashpan's own word, and never a caller's text.

use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

type Labels = Vec<(&'static str, String)>;
type Times = Family<Labels, Histogram, fn() -> Histogram>;

#[derive(Debug)]
pub struct Metrics {
    pub requests: Family<Labels, Counter>,
    pub refusals: Family<Labels, Counter>,
    pub runs: Family<Labels, Counter>,
    pub denials: Family<Labels, Counter>,
    pub takes: Family<Labels, Counter>,
    pub losses: Family<Labels, Counter>,
    pub queue_time: Times,
    pub start_time: Times,
    pub run_time: Times,
    registry: Registry,
}

/// One figure of the present moment, for each set of labels.
#[derive(Debug)]
pub struct Reading {
    pub name: &'static str,
    pub help: &'static str,
    pub values: Vec<(Labels, u64)>,
}

pub fn labels<const N: usize>(pairs: [(&'static str, &dyn std::fmt::Display); N]) -> Labels {
    pairs.iter().map(|(name, value)| (*name, value.to_string())).collect()
}

impl Metrics {
    fn new() -> Metrics {
        let mut registry = Registry::with_prefix("flashpan");
        let [requests, refusals, runs, denials, takes, losses] = [
            ("requests", "HTTP requests, by route and status"),
            ("refusals", "Flashpan's own refusals, by error code"),
            ("runs", "Programs and samples, by tier, status and key"),
            ("denials", "What policies have denied, by kind"),
            ("pool_takes", "Sandboxes that callers found ready, or had to wait for"),
            ("sandboxes_lost", "Sandboxes that Flashpan gave up, by cause"),
        ]
        .map(|(name, help)| {
            let family = Family::<Labels, Counter>::default();
            registry.register(name, help, family.clone());
            family
        });
        let [queue_time, start_time, run_time] = [
            ("queue_seconds", "How long runs waited for their turn"),
            ("start_seconds", "From a run's turn to its program's start"),
            ("run_seconds", "How long programs ran"),
        ]
        .map(|(name, help)| {
            // From half a millisecond to over an hour.
            let family = Times::new_with_constructor(|| Histogram::new(exponential_buckets(0.0005, 2.0, 24)));
            registry.register(name, help, family.clone());
            family
        });
        Metrics {
            requests,
            refusals,
            runs,
            denials,
            takes,
            losses,
            queue_time,
            start_time,
            run_time,
            registry,
        }
    }

    /// In the OpenMetrics text format.
    pub fn render(&self, readings: Vec<Reading>) -> String {
        let (mut present, mut text) = (Registry::with_prefix("flashpan"), String::new());
        for Reading { name, help, values } in readings {
            let family = Family::<Labels, Gauge>::default();
            for (labels, value) in values {
                family.get_or_create(&labels).inc_by(value.try_into().unwrap_or(i64::MAX));
            }
            present.register(name, help, family);
        }
        prometheus_client::encoding::text::encode_registry(&mut text, &self.registry)
            .and_then(|()| prometheus_client::encoding::text::encode(&mut text, &present))
            .expect("a string takes any text");
        text
    }
}

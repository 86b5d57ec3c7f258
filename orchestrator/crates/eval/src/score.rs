//! Computes a job's pass@k scores, and their confidence intervals.

use std::collections::BTreeMap;

use flashpan_types::policy::InvalidRequest;
use serde::Serialize;

use crate::error::invalid_field;
use crate::job_record::JobProgress;

const MAX_KS: usize = 32;
/// This is the normal distribution's quantile for a 95 % interval.
const Z: f64 = 1.959_964;

/// A summary gives a job's scores. Samples that could not be graded count in no score.
#[derive(Debug, Serialize, utoipa::ToSchema)]
#[schema(as = Summary)]
pub struct JobSummary {
    #[serde(flatten)]
    pub progress: JobProgress,
    /// The problems that have a graded sample
    pub problems: u64,
    pub problems_without_samples: u64,
    /// `pass@1` and so on. A k is left out unless every such problem has that many graded samples
    #[serde(flatten)]
    pub scores: BTreeMap<String, f64>,
    /// The 95 % interval of each score, over problems
    pub intervals: BTreeMap<String, [f64; 2]>,
}

/// Parses the values of k for pass@k from a list such as `1,10`, and returns them in order without repeats.
pub fn parse_ks(text: &str) -> Result<Vec<u64>, InvalidRequest> {
    let ks: Option<Vec<u64>> = text.split(',').map(|k| k.trim().parse().ok().filter(|k| *k > 0)).collect();
    let mut ks = ks.filter(|ks| ks.len() <= MAX_KS).ok_or_else(|| {
        invalid_field(format!("`k` must be up to {MAX_KS} whole numbers above 0, as in 1,10"))
    })?;
    ks.sort_unstable();
    ks.dedup();
    Ok(ks)
}

/// Estimates pass@k for one problem, without bias, as Chen et al. (2021) do: as a product that cannot overflow.
fn pass_at(k: u64, samples: u64, passed: u64) -> f64 {
    if samples - passed < k {
        return 1.0;
    }
    if k == 1 {
        return passed as f64 / samples as f64;
    }
    1.0 - (samples - passed + 1..=samples).map(|i| 1.0 - k as f64 / i as f64).product::<f64>()
}

/// Returns Wilson's interval for a mean over `count` problems.
///
/// The interval assumes that each problem scores 0 or 1. No score between the two varies more, so it errs on the wide
/// side.
fn wilson_interval(mean: f64, count: f64) -> [f64; 2] {
    let spread = Z * (mean * (1.0 - mean) / count + Z * Z / (4.0 * count * count)).sqrt();
    [-spread, spread]
        .map(|side| ((mean + Z * Z / (2.0 * count) + side) / (1.0 + Z * Z / count)).clamp(0.0, 1.0))
}

impl JobSummary {
    /// Computes pass@k for each of `ks` that every problem has enough samples for.
    ///
    /// `pass_counts` has, for each problem, the number of its graded samples and the number of those that passed.
    pub fn new(
        progress: JobProgress,
        pass_counts: &[(u64, u64)],
        problems_without_samples: u64,
        ks: &[u64],
    ) -> JobSummary {
        let fewest_samples = pass_counts.iter().map(|(samples, _)| *samples).min().unwrap_or(0);
        let count = pass_counts.len() as f64;
        let mean =
            |k| pass_counts.iter().map(|&(samples, passed)| pass_at(k, samples, passed)).sum::<f64>() / count;
        let scores: BTreeMap<_, _> =
            ks.iter().filter(|k| **k <= fewest_samples).map(|&k| (format!("pass@{k}"), mean(k))).collect();
        let intervals =
            scores.iter().map(|(name, mean)| (name.clone(), wilson_interval(*mean, count))).collect();
        JobSummary {
            progress,
            problems: pass_counts.len() as u64,
            problems_without_samples,
            scores,
            intervals,
        }
    }

    /// Returns each score's name, value and interval, from the smallest k to the largest.
    pub fn scores_in_order(&self) -> Vec<(&str, f64, [f64; 2])> {
        let mut rows: Vec<_> =
            self.scores.iter().map(|(name, score)| (&**name, *score, self.intervals[name])).collect();
        // The names are in alphabetical order, which is numerical among names of one length.
        rows.sort_by_key(|(name, ..)| name.len());
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimator_gives_the_known_values() {
        for (samples, passed, k, score) in
            [(10, 3, 1, 0.3), (10, 3, 5, 0.916_667), (200, 10, 10, 0.408_548), (5, 0, 5, 0.0), (5, 1, 5, 1.0)]
        {
            assert!((pass_at(k, samples, passed) - score).abs() < 1e-6, "{samples} {passed} {k}");
        }
    }

    #[test]
    fn the_interval_is_wilsons() {
        let [low, high] = wilson_interval(0.8, 10.0);
        assert!((low - 0.4902).abs() < 1e-4 && (high - 0.9433).abs() < 1e-4, "{low} {high}");
    }
}

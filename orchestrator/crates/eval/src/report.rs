//! Renders a job's results as one self-contained HTML page.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use crate::formats::{sample_code, task_id};
use crate::row::Row;
use crate::score::JobSummary;
use crate::store::JobStore;
use crate::verdict::Verdict;

/// The limit is for each verdict, so that a rare verdict is not crowded out.
const MAX_FAILURES_PER_VERDICT: usize = 500;
const MAX_CODE_CHARS: usize = 8000;

/// These are the upper ends of the bars of the time chart. One more bar counts the slower samples.
const BAR_EDGES_MS: [f64; 13] = [1., 2., 5., 10., 20., 50., 100., 200., 500., 1000., 2000., 5000., 10_000.];

/// A `Bar` counts the samples whose wall time falls in one range.
#[derive(Clone, Copy, Default)]
struct Bar {
    passed: u64,
    failed: u64,
}

/// Returns the page for a job: its scores, a chart of its samples' times, and its failures.
pub fn render_html(title: &str, summary: &JobSummary, store: &JobStore) -> Result<String> {
    let mut bars = [Bar::default(); BAR_EDGES_MS.len() + 1];
    let mut failures = Vec::new();
    let mut listed_by_verdict = BTreeMap::<Verdict, usize>::new();
    store.for_each_result(|row| {
        let verdict: Verdict = row.require("verdict")?;
        let usage: Value = row.get("usage")?.unwrap_or_default();
        if let Some(wall_ms) = usage["wall_ms"].as_f64()
            && verdict != Verdict::CompileError
        {
            let bar = &mut bars[BAR_EDGES_MS.partition_point(|edge| *edge <= wall_ms)];
            if verdict == Verdict::Accepted {
                bar.passed += 1;
            } else {
                bar.failed += 1;
            }
        }
        let listed = listed_by_verdict.entry(verdict).or_default();
        if verdict != Verdict::Accepted && *listed < MAX_FAILURES_PER_VERDICT {
            *listed += 1;
            failures.push(describe_failure(row, verdict)?);
        }
        Ok(())
    })?;
    let data = json!({
        "title": title,
        "summary": summary,
        "scores": summary.scores_in_order(),
        "edges": BAR_EDGES_MS,
        "times": bars.map(|bar| [bar.passed, bar.failed]),
        "failures": failures,
    });
    // With every `<` escaped, no sample can close the script element that holds the data.
    Ok(include_str!("report.html").replacen("\"DATA\"", &data.to_string().replace('<', "\\u003c"), 1))
}

fn describe_failure(row: &Row, verdict: Verdict) -> Result<Value> {
    let code = sample_code(row)?.text;
    let output: Value = row.get("failure")?.unwrap_or_default();
    let mut shown_code: String = code.chars().take(MAX_CODE_CHARS).collect();
    if shown_code.len() < code.len() {
        shown_code += "\n…";
    }
    Ok(json!({
        "index": row.get::<u64>("sample_index")?,
        "task": task_id(row)?,
        "verdict": verdict,
        "result": row.text("result")?,
        "code": shown_code,
        "stdout": output["stdout"],
        "stderr": output["stderr"],
    }))
}

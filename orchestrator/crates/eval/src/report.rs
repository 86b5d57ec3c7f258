//! One page that shows a job's results, and needs nothing else.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use super::formats::{code, task};
use super::{Row, Store, Summary, Verdict};

/// For each verdict, so that a rare one is not crowded out.
const MAX_FAILURES: usize = 500;
const MAX_CODE: usize = 8000;

/// The upper ends of the bars of the time chart, in milliseconds. The last bar has the rest.
const TIMES: [f64; 13] = [1., 2., 5., 10., 20., 50., 100., 200., 500., 1000., 2000., 5000., 10_000.];

fn failure(row: &Row, verdict: Verdict) -> Result<Value> {
    let (code, output) = (code(row)?.0, row.get::<Value>("failure")?.unwrap_or_default());
    let shown: String = code.chars().take(MAX_CODE).collect();
    Ok(json!({
        "index": row.get::<u64>("sample_index")?, "task": task(row)?, "verdict": verdict, "result": row.text("result")?,
        "code": if shown.len() < code.len() { shown + "\n…" } else { shown },
        "stdout": output["stdout"], "stderr": output["stderr"],
    }))
}

pub fn page(title: &str, summary: &Summary, store: &Store) -> Result<String> {
    let (mut times, mut failures, mut listed) =
        ([[0u64; 2]; TIMES.len() + 1], Vec::new(), BTreeMap::<_, usize>::new());
    store.each_result(|row| {
        let (verdict, usage): (Verdict, Value) =
            (row.need("verdict")?, row.get("usage")?.unwrap_or_default());
        if let Some(time) = usage["wall_ms"].as_f64().filter(|_| verdict != Verdict::CompileError) {
            times[TIMES.partition_point(|end| *end <= time)][usize::from(verdict != Verdict::Accepted)] += 1;
        }
        let listed = listed.entry(verdict).or_default();
        if verdict != Verdict::Accepted && *listed < MAX_FAILURES {
            *listed += 1;
            failures.push(failure(row, verdict)?);
        }
        Ok(())
    })?;
    let data = json!({
        "title": title, "summary": summary, "scores": summary.in_order(), "edges": TIMES, "times": times, "failures": failures,
    });
    // With no `<` in it, no sample can end the element that holds it.
    Ok(include_str!("report.html").replacen("\"DATA\"", &data.to_string().replace('<', "\\u003c"), 1))
}

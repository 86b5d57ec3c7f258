//! `flashpan sandbox list`.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use flashpan_server::text::json_line;
use serde_json::{Value, json};

use crate::client::Client;
use crate::run::parse_variable;
use crate::terminal::one_line;

const HEADING: [&str; 8] = ["ID", "STATE", "IMAGE", "CPUS", "MEMORY", "AGE", "ENDS IN", "METADATA"];
const MAX_CELL: usize = 100;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Only those in this state
    #[arg(long, value_parser = ["running", "paused"])]
    state: Option<String>,
    /// Only those of this image
    #[arg(long)]
    image: Option<String>,
    /// Only those with this label; repeat it for more
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    metadata: Vec<(String, String)>,
    /// Print all that the server says of each
    #[arg(long)]
    json: bool,
    /// Print only their ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

pub async fn list(client: &Client, options: Options) -> Result<String> {
    let listed = client.list(options.state.as_deref(), options.image.as_deref(), &options.metadata).await?;
    Ok(if options.json {
        json_line(&json!({"sandboxes": listed}))
    } else if options.quiet {
        listed.iter().map(|sandbox| one_line(&text(&sandbox["sandboxID"])) + "\n").collect()
    } else {
        table(&listed)
    })
}

fn table(listed: &[Value]) -> String {
    let rows: Vec<_> = [HEADING.map(String::from)].into_iter().chain(listed.iter().map(row)).collect();
    let widths: [usize; HEADING.len()] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; 8]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}")).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

fn row(sandbox: &Value) -> [String; 8] {
    let time = |name| humantime::parse_rfc3339(sandbox[name].as_str()?).ok();
    let end = time(if sandbox["state"] == "paused" { "expiresAt" } else { "endAt" });
    let metadata = sandbox["metadata"].as_object().into_iter().flatten();
    [
        text(&sandbox["sandboxID"]),
        text(&sandbox["state"]),
        text(&sandbox["templateID"]),
        text(&sandbox["cpuCount"]),
        text(&sandbox["memoryMB"]) + " MiB",
        span(time("startedAt").map(|start| start.elapsed().unwrap_or_default())),
        span(end.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default())),
        metadata.map(|(name, value)| format!("{name}={}", text(value))).collect::<Vec<_>>().join(" "),
    ]
    .map(|cell| match cell.char_indices().nth(MAX_CELL) {
        Some((end, _)) => one_line(&cell[..end]) + "…",
        None => one_line(&cell),
    })
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn span(time: Option<Duration>) -> String {
    match time.map(|time| time.as_secs()) {
        None => "-".into(),
        Some(seconds @ ..120) => format!("{seconds} s"),
        Some(seconds @ ..7200) => format!("{} min", seconds / 60),
        Some(seconds @ ..172_800) => format!("{} h", seconds / 3600),
        Some(seconds) => format!("{} days", seconds / 86400),
    }
}

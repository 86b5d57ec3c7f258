//! `flashpan sandbox list` shows the running and paused sandboxes.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use flashpan_client::{ApiClient, ListFilter};
use flashpan_server::text::json_line;
use serde_json::{Value, json};

use crate::console::neutraliser::one_line;
use crate::console::table::format_table;
use crate::flags::name_value::parse_name_value;

const HEADING: [&str; 8] = ["ID", "STATE", "IMAGE", "CPUS", "MEMORY", "AGE", "ENDS IN", "METADATA"];
const MAX_COLUMN_CHARACTERS: usize = 100;

/// These are the arguments of `flashpan sandbox list`.
#[derive(Debug, clap::Args)]
pub struct ListArgs {
    /// Only those in this state
    #[arg(long, value_parser = ["running", "paused"])]
    state: Option<String>,
    /// Only those of this image
    #[arg(long)]
    image: Option<String>,
    /// Only those with this label; repeat it for more
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    metadata: Vec<(String, String)>,
    /// Print all that the server says of each
    #[arg(long)]
    json: bool,
    /// Print only their ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

/// Returns the text to print.
pub async fn list(client: &ApiClient, args: ListArgs) -> Result<String> {
    let filter = ListFilter { state: args.state, image: args.image, metadata: args.metadata };
    let sandboxes = client.list_sandboxes(&filter).await?;
    Ok(if args.json {
        json_line(&json!({"sandboxes": sandboxes}))
    } else if args.quiet {
        sandboxes.iter().map(|sandbox| one_line(&plain_text(&sandbox["sandboxID"])) + "\n").collect()
    } else {
        format_table(&HEADING, sandboxes.iter().map(table_row))
    })
}

fn table_row(sandbox: &Value) -> Vec<String> {
    let time = |field| humantime::parse_rfc3339(sandbox[field].as_str()?).ok();
    let end = time(if sandbox["state"] == "paused" { "expiresAt" } else { "endAt" });
    let metadata = sandbox["metadata"].as_object().into_iter().flatten();
    let labels: Vec<_> = metadata.map(|(name, value)| format!("{name}={}", plain_text(value))).collect();
    let columns = [
        plain_text(&sandbox["sandboxID"]),
        plain_text(&sandbox["state"]),
        plain_text(&sandbox["templateID"]),
        plain_text(&sandbox["cpuCount"]),
        plain_text(&sandbox["memoryMB"]) + " MiB",
        rough_duration(time("startedAt").map(|start| start.elapsed().unwrap_or_default())),
        rough_duration(end.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default())),
        labels.join(" "),
    ];
    columns.iter().map(|text| shortened(text)).collect()
}

fn shortened(text: &str) -> String {
    match text.char_indices().nth(MAX_COLUMN_CHARACTERS) {
        Some((end, _)) => one_line(&text[..end]) + "…",
        None => one_line(text),
    }
}

/// Returns a string without its quotes, and any other value as JSON.
fn plain_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn rough_duration(time: Option<Duration>) -> String {
    match time.map(|time| time.as_secs()) {
        None => "-".into(),
        Some(seconds @ ..120) => format!("{seconds} s"),
        Some(seconds @ ..7200) => format!("{} min", seconds / 60),
        Some(seconds @ ..172_800) => format!("{} h", seconds / 3600),
        Some(seconds) => format!("{} days", seconds / 86400),
    }
}

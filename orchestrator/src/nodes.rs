//! `flashpan nodes`. It speaks to NATS, as a node does, and so works when none is up.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use flashpan_cluster::nodes::Listed;
use flashpan_cluster::{Cluster, Settings};
use flashpan_host::progress::notice;
use flashpan_host::store::home::Home;
use flashpan_host::{last_lines, setting};
use flashpan_types::policy::quote;

use super::config::Config;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,
    /// A node's configuration, for its [cluster]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    #[command(flatten)]
    cluster: Settings,
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// List the nodes with their load (the default)
    List,
    /// Let a node finish what it has, and give it no more
    Drain {
        /// Its name or its id
        node: String,
        /// Return only when it has nothing left, and fail if it is lost or resumed first
        #[arg(long)]
        wait: bool,
    },
    /// Give a drained node work again
    Resume { node: String },
    /// Take a node that is gone off the list
    Forget { node: String },
}

async fn find(cluster: &Cluster, text: &str) -> Result<Listed> {
    let mut found = cluster.list().await?;
    found.retain(|node| node.id == text || node.name == text);
    match (found.pop(), found.is_empty()) {
        (Some(node), true) => Ok(node),
        (Some(_), false) => {
            bail!("several nodes are named {}; give its id, from `flashpan nodes`", quote(text))
        }
        (None, _) => bail!("there is no node {}; `flashpan nodes` lists them", quote(text)),
    }
}

async fn await_drained(cluster: &Cluster, id: &str) -> Result<()> {
    loop {
        let Listed { name, state, .. } = find(cluster, id).await?;
        match state {
            "drained" => return Ok(()),
            "draining" => tokio::time::sleep(Duration::from_millis(250)).await,
            "up" => bail!("{name} was resumed before it had drained; drain it again"),
            _ => bail!("{name} is gone or cut off, and may still have work; look at its host"),
        }
    }
}

fn print(nodes: &[Listed]) {
    let row = |node: &Listed| {
        let mut row = vec![last_lines(node.name.as_bytes(), 1), node.id.clone(), node.state.into()];
        if let Some(load) = &node.load {
            row.extend([load.tier.to_string(), format!("{}/{}", load.running, load.max_running)]);
            row.extend(
                [load.queued, load.samples, load.sandboxes, load.paused].map(|count| count.to_string()),
            );
            row.extend([format!("{} MiB", load.memory_available_mib), load.version.clone()]);
        }
        row
    };
    let head = "NAME ID STATE TIER RUNNING QUEUED SAMPLES SANDBOXES PAUSED FREE VERSION"
        .split(' ')
        .map(String::from)
        .collect();
    let rows: Vec<Vec<String>> = [head].into_iter().chain(nodes.iter().map(row)).collect();
    let width = |column| rows.iter().filter_map(|row| row.get(column)).map(String::len).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    for row in &rows {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        println!("{}", cells.join("  ").trim_end());
    }
}

pub async fn nodes(Options { command, config, cluster, json }: Options) -> Result<u8> {
    let settings = cluster.over(Config::load(config.as_deref())?.cluster);
    let key = setting("FLASHPAN_API_KEY").map_or_else(|| Home::open()?.key(), |key| Ok(Some(key)))?;
    let cluster = Cluster::connect(&settings, key).await?;
    cluster.check_charter().await?;
    match command.unwrap_or(Command::List) {
        Command::List if json => println!("{}", serde_json::to_string(&cluster.list().await?)?),
        Command::List => print(&cluster.list().await?),
        Command::Drain { node, wait } => {
            let Listed { id, name, .. } = find(&cluster, &node).await?;
            cluster.drain(&id, true).await?;
            notice(&format!("{name} takes no new work until `flashpan nodes resume`"));
            if wait {
                await_drained(&cluster, &id).await?;
            }
        }
        Command::Resume { node } => cluster.drain(&find(&cluster, &node).await?.id, false).await?,
        Command::Forget { node } => {
            let Listed { id, name, load, .. } = find(&cluster, &node).await?;
            ensure!(load.is_none(), "{name} is up; drain it and stop it first");
            cluster.forget(&id).await?;
        }
    }
    Ok(0)
}

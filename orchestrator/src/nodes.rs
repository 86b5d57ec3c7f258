//! `flashpan nodes` lists and drains a cluster's nodes. It speaks to NATS, as a node does, and so works when none is up.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flashpan_cluster::nodes::NodeStatus;
use flashpan_cluster::{Cluster, ClusterSettings};
use flashpan_host::progress::notice;
use flashpan_host::store::home::Home;
use flashpan_host::{env_var, last_lines};
use flashpan_types::policy::quote;

use crate::config::Config;
use crate::console::table::format_table;

const HEADING: [&str; 11] =
    ["NAME", "ID", "STATE", "TIER", "RUNNING", "QUEUED", "SAMPLES", "SANDBOXES", "PAUSED", "FREE", "VERSION"];
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// These are the arguments of `flashpan nodes`.
#[derive(Debug, clap::Args)]
pub struct NodesArgs {
    #[command(subcommand)]
    command: Option<NodesCommand>,
    /// A node's configuration, for its [cluster]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    #[command(flatten)]
    cluster: ClusterSettings,
    /// Print the list as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum NodesCommand {
    /// List the nodes with their load (the default)
    List,
    /// Let a node finish what it has, and give it no more
    Drain {
        /// The node's name or id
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

/// Runs `flashpan nodes`, and returns its exit code.
pub async fn main(args: NodesArgs) -> Result<u8> {
    let settings = args.cluster.with_fallback(Config::load(args.config.as_deref())?.cluster);
    let key = match env_var("FLASHPAN_API_KEY") {
        Some(key) => Some(key),
        None => Home::open()?.key()?,
    };
    let cluster = Cluster::connect(&settings, key).await?;
    cluster.check_compatible().await?;
    match args.command.unwrap_or(NodesCommand::List) {
        NodesCommand::List if args.json => {
            println!("{}", serde_json::to_string(&cluster.list_nodes().await?)?)
        }
        NodesCommand::List => {
            print!("{}", format_table(&HEADING, cluster.list_nodes().await?.iter().map(table_row)))
        }
        NodesCommand::Drain { node, wait } => {
            let NodeStatus { id, name, .. } = find_node(&cluster, &node).await?;
            cluster.set_draining(&id, true).await?;
            notice(&format!("{name} takes no new work until `flashpan nodes resume`"));
            if wait {
                wait_until_drained(&cluster, &id).await?;
            }
        }
        NodesCommand::Resume { node } => {
            cluster.set_draining(&find_node(&cluster, &node).await?.id, false).await?
        }
        NodesCommand::Forget { node } => {
            let NodeStatus { id, name, load, .. } = find_node(&cluster, &node).await?;
            ensure!(load.is_none(), "{name} is up; drain it and stop it first");
            cluster.unregister_node(&id).await?;
        }
    }
    Ok(0)
}

async fn find_node(cluster: &Cluster, name_or_id: &str) -> Result<NodeStatus> {
    let mut nodes = cluster.list_nodes().await?;
    nodes.retain(|node| node.id == name_or_id || node.name == name_or_id);
    ensure!(
        nodes.len() < 2,
        "several nodes are named {}; give its id, from `flashpan nodes`",
        quote(name_or_id)
    );
    nodes
        .pop()
        .with_context(|| format!("there is no node {}; `flashpan nodes` lists them", quote(name_or_id)))
}

async fn wait_until_drained(cluster: &Cluster, id: &str) -> Result<()> {
    loop {
        let NodeStatus { name, state, .. } = find_node(cluster, id).await?;
        match state {
            "drained" => return Ok(()),
            "draining" => tokio::time::sleep(DRAIN_POLL_INTERVAL).await,
            "up" => bail!("{name} was resumed before it had drained; drain it again"),
            _ => bail!("{name} is gone or cut off, and may still have work; look at its host"),
        }
    }
}

fn table_row(node: &NodeStatus) -> Vec<String> {
    let mut row = vec![last_lines(node.name.as_bytes(), 1), node.id.clone(), node.state.into()];
    if let Some(load) = &node.load {
        row.extend([load.tier.to_string(), format!("{}/{}", load.running, load.max_running)]);
        row.extend([load.queued, load.samples, load.sandboxes, load.paused].map(|count| count.to_string()));
        row.extend([format!("{} MiB", load.memory_available_mib), load.version.clone()]);
    }
    row
}

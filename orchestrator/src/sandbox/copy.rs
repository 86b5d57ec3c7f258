//! `flashpan sandbox cp`.

use std::path::Path;

use anyhow::{Result, bail};

use super::download::download;
use super::upload::upload;
use crate::client::{Client, Sandbox, is_id};
use crate::terminal::one_line;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A path here, or ID:PATH; end it with /. for a directory's contents
    source: String,
    /// ID:PATH, or a path here; the copy goes inside it if it is a directory
    destination: String,
    /// The user whose home relative paths start from, and who owns what is copied in
    #[arg(short, long)]
    user: Option<String>,
    /// The most to copy out, since a guest can offer an endless file
    #[arg(long, value_name = "N", default_value_t = 16384)]
    max_mib: u32,
}

pub async fn copy(client: &Client, options: Options) -> Result<()> {
    let sandbox = |id| {
        let mut sandbox: Sandbox = client.sandbox(id)?;
        sandbox.user.clone_from(&options.user);
        anyhow::Ok(sandbox)
    };
    match (in_sandbox(&options.source), in_sandbox(&options.destination)) {
        (Some((id, source)), None) => {
            download(&sandbox(id)?, source, &options.destination, u64::from(options.max_mib) << 20).await
        }
        (None, Some((id, destination))) => upload(&sandbox(id)?, &options.source, destination).await,
        _ => {
            bail!("exactly one of the two paths must be ID:PATH; start a local one with ./ if it has a colon")
        }
    }
}

fn in_sandbox(text: &str) -> Option<(&str, &str)> {
    let (id, path) = text.split_once(':').filter(|(id, _)| is_id(id))?;
    Some((id, if path.is_empty() { "." } else { path }))
}

/// What a copy of it is called inside a directory. With no name, its contents go there.
pub fn name_of(source: &str) -> Option<&str> {
    source.trim_end_matches('/').rsplit('/').next().filter(|name| !matches!(*name, "" | "." | ".." | "~"))
}

pub fn left_out(path: impl AsRef<Path>, why: &str) {
    eprintln!("flashpan: left out {}: {why}", one_line(&path.as_ref().to_string_lossy()));
}

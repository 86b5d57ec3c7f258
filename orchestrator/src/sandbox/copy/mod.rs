//! `flashpan sandbox cp` copies a file or a directory into or out of a sandbox.

mod download;
mod names;
mod upload;

use anyhow::{Result, bail};
use flashpan_client::{ApiClient, is_sandbox_id};

use self::download::download;
use self::upload::upload;

/// These are the arguments of `flashpan sandbox cp`.
#[derive(Debug, clap::Args)]
pub struct CopyArgs {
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

/// Copies in the direction that the arguments give.
pub async fn copy(client: &ApiClient, args: CopyArgs) -> Result<()> {
    match (SandboxPath::parse(&args.source), SandboxPath::parse(&args.destination)) {
        (Some(source), None) => {
            let sandbox = client.sandbox(source.id)?.with_user(args.user);
            download(&sandbox, source.path, &args.destination, u64::from(args.max_mib) << 20).await
        }
        (None, Some(destination)) => {
            let sandbox = client.sandbox(destination.id)?.with_user(args.user);
            upload(&sandbox, &args.source, destination.path).await
        }
        _ => {
            bail!("exactly one of the two paths must be ID:PATH; start a local one with ./ if it has a colon")
        }
    }
}

/// A `SandboxPath` is an argument that is written `ID:PATH`.
struct SandboxPath<'a> {
    id: &'a str,
    path: &'a str,
}

impl SandboxPath<'_> {
    fn parse(text: &str) -> Option<SandboxPath<'_>> {
        let (id, path) = text.split_once(':').filter(|(id, _)| is_sandbox_id(id))?;
        Some(SandboxPath { id, path: if path.is_empty() { "." } else { path } })
    }
}

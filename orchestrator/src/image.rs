//! `flashpan image`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flashpan_host::setting;
use flashpan_image::name::Reference;
use flashpan_image::oci::Descriptor;
use flashpan_image::tree::Allowance;
use flashpan_image::{Images, Listed, Source, import, pull, stale};
use flashpan_server::text::json_line;
use indicatif::HumanBytes;

use super::image_build;
use super::terminal::one_line;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Download an image from an OCI registry
    Pull {
        /// [REGISTRY/]NAME[:TAG][@DIGEST], as Docker writes it
        reference: Reference,
        /// Talk to the registry without TLS
        #[arg(long)]
        plain_http: bool,
        #[command(flatten)]
        adding: Adding,
    },
    /// Read an OCI layout, a `docker save` archive or a root tarball
    Import {
        /// A file, a layout's directory, or - for standard input
        path: PathBuf,
        #[command(flatten)]
        adding: Adding,
    },
    /// Build a Dockerfile, or a shipped image anew
    Build(Box<image_build::Options>),
    /// List the images
    #[command(alias = "ls")]
    List {
        #[arg(long)]
        json: bool,
    },
    /// Remove images; sandboxes that are running go on
    #[command(alias = "rm")]
    Remove {
        /// Names or digests
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Delete the build cache, and whatever no image's name leads to
    Prune,
}

#[derive(Debug, clap::Args)]
pub struct Adding {
    /// What requests will call it
    #[arg(long, short = 't', visible_alias = "tag")]
    pub name: Option<Reference>,
    /// Let its Python be preloaded, which runs the image's code with power over its sandboxes
    #[arg(long)]
    pub trust: bool,
    /// The most that it may unpack to (default: 32768, and 200 times its compressed size)
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_size_mib: Option<u32>,
}

impl Adding {
    pub fn allowance(&self) -> Allowance {
        Allowance::new(self.max_size_mib)
    }

    async fn add(&self, images: &Images, named: Vec<(Reference, Descriptor)>) -> Result<()> {
        named.iter().try_for_each(|(name, _)| Images::check_name(name))?;
        for (name, manifest) in named {
            let added = images.add(&name, manifest, self.trust, self.allowance()).await;
            announce(&added.with_context(|| format!("{name} was not added"))?);
        }
        Ok(())
    }
}

pub fn announce(source: &Source) {
    println!("{} {}", source.name, source.digest);
}

pub async fn image(command: Command) -> Result<u8> {
    if setting("FLASHPAN_URL").is_some() {
        eprintln!("flashpan: this acts on the images in FLASHPAN_HOME here, whatever FLASHPAN_URL says");
    }
    let images = Images::open()?;
    match command {
        Command::Pull { reference, plain_http, adding } => {
            let name = adding.name.clone().unwrap_or_else(|| reference.clone());
            Images::check_name(&name)?;
            let hold = images.store.hold()?;
            // What arrived before a failure stays, so that the next attempt need not fetch it.
            let manifest = pull::pull(&images.store, &reference, plain_http, adding.allowance()).await?;
            let added = adding.add(&images, vec![(name, manifest)]).await;
            drop(hold);
            added.and(tidy(&images))?;
        }
        Command::Import { path, adding } => {
            let work = async {
                let _hold = images.store.hold()?;
                adding
                    .add(
                        &images,
                        import::import(&images.store, &path, adding.name.clone(), adding.allowance()).await?,
                    )
                    .await
            };
            work.await.and(tidy(&images))?;
        }
        Command::Build(options) => image_build::build(*options, &images).await.and(tidy(&images))?,
        Command::List { json: true } => {
            print!("{}", json_line(&serde_json::json!({"images": images.list()?})))
        }
        Command::List { json: false } => print_table(&images.list()?),
        Command::Remove { images: names } => {
            // A mistyped name leaves the others as they are.
            names.iter().try_for_each(|name| images.find(name).map(drop))?;
            names
                .iter()
                .try_for_each(|name| images.remove(name).map(|source| announce(&source)))
                .and(tidy(&images))?;
        }
        Command::Prune => {
            let freed = images.store.collect(true)?;
            let (removed, busy) = images.prune_cache()?;
            println!(
                "removed {} of layers, and {removed} trees, disks and snapshots",
                HumanBytes(freed.unwrap_or(0))
            );
            if busy > 0 {
                eprintln!("flashpan: {busy} more are in use, and stay");
            }
            ensure!(
                freed.is_some(),
                "the layers were left, since another command is using them; prune again when it has ended"
            );
        }
    }
    Ok(0)
}

/// If another command is using the store, that one will do it.
fn tidy(images: &Images) -> Result<()> {
    images.store.collect(false).and_then(|_| stale::sweep(&images.cache))
}

fn print_table(images: &[Listed]) {
    let row = |image: &Listed| {
        let origin = match (image.shipped, &image.digest) {
            (true, None) => "shipped, not built".into(),
            (true, _) => "shipped".into(),
            _ => format!(
                "{}{}",
                image.added.as_deref().unwrap_or_default(),
                if image.trusted { ", trusted" } else { "" }
            ),
        };
        let or_dash = |text: Option<String>| text.unwrap_or("-".into());
        [
            one_line(&image.name),
            or_dash(image.digest.as_ref().map(|digest| digest.short().into())),
            or_dash(image.unpacked_bytes.map(|bytes| HumanBytes(bytes).to_string())),
            or_dash(image.memory_mib.map(|mib| format!("{mib} MiB"))),
            one_line(&origin),
        ]
    };
    let heading = ["NAME", "DIGEST", "UNPACKED", "MEMORY", "ADDED"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(images.iter().map(row)).collect();
    let width = rows.iter().map(|row| row[0].len()).max().unwrap_or(0);
    for [name, digest, size, memory, origin] in rows {
        println!("{name:<width$}  {digest:<12}  {size:>10}  {memory:>9}  {origin}");
    }
}

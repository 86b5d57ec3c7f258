//! `flashpan image` manages the images in this machine's `FLASHPAN_HOME`.

mod build;
mod flags;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashpan_host::env_var;
use flashpan_image::name::Reference;
use flashpan_image::oci::Descriptor;
use flashpan_image::{ImageCatalog, ImageListing, ResolvedImage, import, pull, stale, template};
use flashpan_server::text::json_line;
use indicatif::HumanBytes;

use self::flags::NewImageFlags;
use crate::console::neutraliser::one_line;

/// These are the subcommands of `flashpan image`.
#[derive(Debug, clap::Subcommand)]
pub enum ImageCommand {
    /// Download an image from an OCI registry
    Pull {
        /// [REGISTRY/]NAME[:TAG][@DIGEST], as Docker writes it
        reference: Reference,
        /// Talk to the registry without TLS
        #[arg(long)]
        plain_http: bool,
        #[command(flatten)]
        new_image: NewImageFlags,
    },
    /// Read an OCI layout, a `docker save` archive or a root tarball
    Import {
        /// A file, a layout's directory, or - for standard input
        path: PathBuf,
        #[command(flatten)]
        new_image: NewImageFlags,
    },
    /// Build a Dockerfile, or a shipped image anew
    Build(Box<build::BuildArgs>),
    /// List the images
    #[command(alias = "ls")]
    List {
        /// Print the list as JSON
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

/// Runs `flashpan image`, and returns its exit code.
pub async fn main(command: ImageCommand) -> Result<u8> {
    if env_var("FLASHPAN_URL").is_some() {
        eprintln!("flashpan: this acts on the images in FLASHPAN_HOME here, whatever FLASHPAN_URL says");
    }
    let images = ImageCatalog::open()?;
    match command {
        ImageCommand::Pull { reference, plain_http, new_image } => {
            let name = new_image.name.clone().unwrap_or_else(|| reference.clone());
            ImageCatalog::check_name(&name)?;
            let store_hold = images.store.hold()?;
            // What arrived before a failure stays, so that the next attempt need not fetch it.
            let manifest = pull::pull(&images.store, &reference, plain_http, new_image.size_limit()).await?;
            let added = add(&images, &name, manifest, &new_image).await;
            drop(store_hold);
            collect_garbage_after(added, &images)?;
        }
        ImageCommand::Import { path, new_image } => {
            collect_garbage_after(import_all(&images, &path, &new_image).await, &images)?;
        }
        ImageCommand::Build(args) => {
            let built = build::build(*args, &images).await;
            collect_garbage_after(built.map(|source| print_name_and_digest(&source)), &images)?;
        }
        ImageCommand::List { json: true } => {
            print!("{}", json_line(&serde_json::json!({"images": images.list()?})))
        }
        ImageCommand::List { json: false } => print_table(&images.list()?),
        ImageCommand::Remove { images: names } => {
            // A mistyped name leaves the others as they are.
            for name in &names {
                images.find_among_all_keys(name)?;
            }
            collect_garbage_after(remove_all(&images, &names), &images)?;
        }
        ImageCommand::Prune => prune(&images)?,
    }
    Ok(0)
}

async fn import_all(images: &ImageCatalog, path: &Path, flags: &NewImageFlags) -> Result<()> {
    let _store_hold = images.store.hold()?;
    let imported = import::import(&images.store, path, flags.name.clone(), flags.size_limit()).await?;
    for (name, _) in &imported {
        ImageCatalog::check_name(name)?;
    }
    for (name, manifest) in imported {
        add(images, &name, manifest, flags).await?;
    }
    Ok(())
}

/// Gives `name` to a manifest that is in the store.
async fn add(
    images: &ImageCatalog,
    name: &Reference,
    manifest: Descriptor,
    flags: &NewImageFlags,
) -> Result<()> {
    let added = images.add(name, manifest, flags.trust, flags.size_limit()).await;
    print_name_and_digest(&added.with_context(|| format!("{name} was not added"))?);
    Ok(())
}

fn remove_all(images: &ImageCatalog, names: &[String]) -> Result<()> {
    for name in names {
        print_name_and_digest(&images.remove(name)?);
    }
    Ok(())
}

fn prune(images: &ImageCatalog) -> Result<()> {
    let freed_bytes = images.store.collect_garbage(true)?;
    let (removed, in_use) = images.prune_cache()?;
    println!(
        "removed {} of layers, and {removed} trees, disks and snapshots",
        HumanBytes(freed_bytes.unwrap_or(0))
    );
    if in_use > 0 {
        eprintln!("flashpan: {in_use} more are in use, and stay");
    }
    ensure!(
        freed_bytes.is_some(),
        "the layers were left, since another command is using them; prune again when it has ended"
    );
    Ok(())
}

/// Removes what no name leads to, whether or not `change` succeeded, and returns the first error. If another
/// command is using the store, that command does the removing.
fn collect_garbage_after(change: Result<()>, images: &ImageCatalog) -> Result<()> {
    let collected = images.store.collect_garbage(false).and_then(|_| stale::sweep(&images.cache));
    change.and(collected)
}

fn print_name_and_digest(source: &ResolvedImage) {
    println!("{} {}", source.name, source.digest);
}

fn print_table(images: &[ImageListing]) {
    let heading = ["NAME", "DIGEST", "UNPACKED", "MEMORY", "ADDED"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(images.iter().map(table_row)).collect();
    let name_width = rows.iter().map(|row| row[0].len()).max().unwrap_or(0);
    for [name, digest, size, memory, origin] in rows {
        println!("{name:<name_width$}  {digest:<12}  {size:>10}  {memory:>9}  {origin}");
    }
}

fn table_row(image: &ImageListing) -> [String; 5] {
    let origin = if !image.shipped {
        let trust = if image.trusted { ", trusted" } else { "" };
        format!("{}{trust}", image.added.as_deref().unwrap_or_default())
    } else if image.digest.is_none() {
        "shipped, not built".into()
    } else {
        "shipped".into()
    };
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    [
        one_line(&image.key.as_ref().map_or(image.name.clone(), |key| template::qualify(&image.name, key))),
        or_dash(image.digest.as_ref().map(|digest| digest.short().into())),
        or_dash(image.unpacked_bytes.map(|bytes| HumanBytes(bytes).to_string())),
        or_dash(image.memory_mib.map(|mib| format!("{mib} MiB"))),
        one_line(&origin),
    ]
}

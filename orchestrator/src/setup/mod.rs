//! `flashpan setup` does ahead of time what the first run would do.

mod host;

use std::sync::Arc;

use anyhow::{Result, ensure};
use flashpan_backend::firecracker::probe;
use flashpan_backend::firecracker::release::{FirecrackerRelease, RELEASES};
use flashpan_host::store::cache::Cache;
use flashpan_host::store::process_dir::ProcessDir;
use flashpan_image::kernel::{self, KERNELS};
use flashpan_image::shipped::SHIPPED;
use flashpan_image::{BASE, DISKS, ImageCatalog, SNAPSHOTS, TREES};
use flashpan_runtime::Tiers;
use flashpan_types::policy::Tier;

use crate::tier_notice::announce_tier;

/// These are the arguments of `flashpan setup`.
#[derive(Debug, clap::Args)]
pub struct SetupArgs {
    /// Set up this tier, and fail if it does not work (default: the strongest that works here)
    #[arg(long)]
    tier: Option<Tier>,
    /// The image to set it up for
    #[arg(long, default_value = BASE, conflicts_with_all = ["firecracker_only", "clean", "host"])]
    image: String,
    /// Build and fetch, but start no sandbox; with `--tier vm`, this works on a host without KVM
    #[arg(long)]
    build_only: bool,
    /// Find or fetch Firecracker, and do nothing else
    #[arg(long, conflicts_with_all = ["tier", "build_only", "clean", "host"])]
    firecracker_only: bool,
    /// Empty the cache instead, so that the next set-up picks up Debian's updates
    #[arg(long, conflicts_with_all = ["tier", "build_only"])]
    clean: bool,
    /// As root: make the changes to this host that an ordinary user needs, instead
    #[arg(long, conflicts_with_all = ["tier", "build_only", "clean"])]
    host: bool,
    #[command(flatten, next_help_heading = "With --host")]
    host_args: host::HostSetupArgs,
}

/// Runs `flashpan setup`, and returns its exit code.
pub async fn main(args: SetupArgs) -> Result<u8> {
    if args.host {
        host::set_up_host(args.host_args).await?;
        return Ok(0);
    }
    let images = ImageCatalog::open()?;
    images.find(&args.image)?;
    if args.clean {
        clean(&images.cache)?;
    } else if args.firecracker_only {
        println!("{}", FirecrackerRelease::get(&images.cache).await?.firecracker.display());
    } else if args.build_only {
        build_only(&images, args.tier, &args.image).await?;
    } else {
        set_up_tier(&images, args.tier, &args.image).await?;
    }
    Ok(0)
}

/// Builds what the tier needs, and starts a sandbox on it.
async fn set_up_tier(images: &Arc<ImageCatalog>, requested_tier: Option<Tier>, image: &str) -> Result<()> {
    // Any remembered failure of the vm tier is forgotten, so that the tier is tried again.
    if let Ok(Some(verdict)) = probe::BootFailureRecord::open(&images.cache) {
        verdict.record(None)?;
    }
    let tiers = Tiers::new(Arc::clone(images), Default::default())?;
    announce_tier(&tiers, &tiers.choose(requested_tier, None, image).await?);
    Ok(())
}

/// Builds what the tier needs, and starts no sandbox.
async fn build_only(images: &Arc<ImageCatalog>, requested_tier: Option<Tier>, image: &str) -> Result<()> {
    let cache = &images.cache;
    let get_image = async || images.get(&images.resolve_or_build(image).await?).await;
    let tier = requested_tier
        .unwrap_or_else(|| if probe::check_host().is_ok() { Tier::Vm } else { Tier::Container });
    if tier == Tier::Vm {
        FirecrackerRelease::get(cache).await?;
        get_image().await?.disk(cache).await?;
        kernel::get(cache).await?;
    } else if tier == Tier::Container {
        get_image().await?;
    }
    Ok(())
}

/// Empties the cache, and fails if any of it is in use.
fn clean(cache: &Cache) -> Result<()> {
    // Making a run directory clears up after any Flashpan that was killed.
    drop(ProcessDir::create(cache)?);
    let mut in_use = 0;
    for kind in [SNAPSHOTS, DISKS, TREES, KERNELS, RELEASES] {
        in_use += cache.remove_where(kind, |_| true)?;
    }
    // An image that stays must keep its name.
    in_use += cache.remove_where(SHIPPED, |_| in_use == 0)?;
    ensure!(
        in_use == 0,
        "{in_use} of the cache's entries are in use; stop the Flashpan that has them, and try again"
    );
    Ok(())
}

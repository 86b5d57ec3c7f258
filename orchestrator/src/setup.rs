//! `flashpan setup`: doing ahead of time what the first run would do.

use std::sync::Arc;

use anyhow::{Result, ensure};
use flashpan_backend::firecracker::probe;
use flashpan_backend::firecracker::release::{RELEASES, Release};
use flashpan_host::store::cache::Cache;
use flashpan_host::store::run_dir::RunDir;
use flashpan_image::kernel::{self, KERNELS};
use flashpan_image::shipped::SHIPPED;
use flashpan_image::{BASE, DISKS, Images, SNAPSHOTS, TREES};
use flashpan_runtime::Tiers;
use flashpan_types::policy::Tier;

use super::{announce, setup_host};

#[derive(Debug, clap::Args)]
pub struct Options {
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
    host_options: setup_host::Options,
}

pub async fn setup(options: Options) -> Result<u8> {
    if options.host {
        return setup_host::setup_host(options.host_options).await.map(|()| 0);
    }
    let images = Images::open()?;
    let cache = images.cache.clone();
    images.find(&options.image)?;
    let image = async || images.get(&images.source(&options.image).await?).await;
    if options.clean {
        return clean(&cache).map(|()| 0);
    }
    if options.firecracker_only {
        println!("{}", Release::get(&cache).await?.firecracker.display());
    } else if !options.build_only {
        if let Ok(Some(verdict)) = probe::Verdict::open(&cache) {
            verdict.record(None)?;
        }
        let tiers = Tiers::new(Arc::clone(&images), Default::default())?;
        announce(&tiers, &tiers.choose(options.tier, None, &options.image).await?);
    } else if options.tier.map_or_else(|| probe::check_host().is_ok(), |tier| tier == Tier::Vm) {
        Release::get(&cache).await?;
        image().await?.disk(&cache).await?;
        kernel::get(&cache).await?;
    } else if options.tier.is_none_or(|tier| tier == Tier::Container) {
        image().await?;
    }
    Ok(0)
}

fn clean(cache: &Cache) -> Result<()> {
    // Making one clears up after any Flashpan that was killed.
    drop(RunDir::create(cache)?);
    let mut busy = 0;
    for kind in [SNAPSHOTS, DISKS, TREES, KERNELS, RELEASES] {
        busy += cache.remove_where(kind, |_| true)?;
    }
    // An image that stays must keep its name.
    busy += cache.remove_where(SHIPPED, |_| busy == 0)?;
    ensure!(
        busy == 0,
        "{busy} of the cache's entries are in use; stop the Flashpan that has them, and try again"
    );
    Ok(())
}

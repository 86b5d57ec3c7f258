//! `flashpan image build` builds a Dockerfile, or a shipped image anew.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flashpan_builder::{Dockerfile, DockerfileBuild, package_indexes};
use flashpan_host::read_text;
use flashpan_image::name::Reference;
use flashpan_image::{ImageCatalog, ResolvedImage, shipped};
use flashpan_protocol::Stream;
use flashpan_runtime::{BuildSandboxes, Proxy, TenantId, Tiers};
use flashpan_types::policy::{
    Constraints, Limits, NetworkPolicy, RequestedLimits, RequestedNetwork, RequestedPolicy, RunOptions, Tier,
};

use super::flags::NewImageFlags;
use crate::console::printer::{Neutralise, Printer};
use crate::flags::name_value::parse_name_value;

/// A Dockerfile or a `.dockerignore` may have this many MiB.
const MAX_FILE_MIB: u64 = 1;

/// These are the arguments of `flashpan image build`.
#[derive(Debug, clap::Args)]
pub struct BuildArgs {
    /// The directory that COPY reads from; or base, polyglot or datascience
    #[arg(default_value = ".")]
    context: PathBuf,
    /// The Dockerfile (default: the one in the directory)
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[command(flatten)]
    new_image: NewImageFlags,
    /// Give an ARG its value; repeat it for more
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    build_arg: Vec<(String, String)>,
    /// Stop after this stage
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Let RUN reach this host besides the package indexes, or `*` for all public ones; repeat it for more
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    /// Leave the package indexes out, so that RUN reaches only what --allow-host names
    #[arg(long)]
    no_indexes: bool,
    /// Pull over plain HTTP from a registry that has no TLS
    #[arg(long)]
    plain_http: bool,
    /// The isolation of each RUN: vm, or container (default: vm if this host has KVM)
    #[arg(long)]
    tier: Option<Tier>,
    /// Seconds for each RUN
    #[arg(long, value_name = "SECONDS", default_value_t = 3600.0)]
    timeout: f64,
    /// Memory for each RUN
    #[arg(long, value_name = "N", default_value_t = 4096)]
    memory_mib: u32,
}

impl BuildArgs {
    /// Returns the limits and the network of each RUN.
    fn step_limits_and_network(&self) -> Result<(Limits, NetworkPolicy)> {
        let cpus = u8::try_from(flashpan_host::cpus()).unwrap_or(u8::MAX);
        let limits = RequestedLimits {
            cpus: Some(cpus.min(32).into()),
            memory_mib: Some(self.memory_mib),
            disk_mib: Some(16384),
            processes: Some(4096),
            stack_mib: Some(8),
            output_bytes: Some(64 << 20),
            ..RequestedLimits::default()
        };
        let indexes = package_indexes().filter(|_| !self.no_indexes).map(String::from);
        let network = RequestedNetwork {
            allow: Some(indexes.chain(self.allow_host.iter().cloned()).collect()),
            max_connections: Some(512),
            max_bytes: Some(64 << 30),
            requests_per_minute: Some(60_000),
            secrets: None,
        };
        let policy = RequestedPolicy { network, ..RequestedPolicy::default() };
        let requested = RunOptions { timeout: Some(self.timeout), limits, policy, ..RunOptions::default() };
        let (limits, policy) =
            Constraints::new(RunOptions::default(), RunOptions::default(), true)?.apply(requested)?;
        Ok((limits, policy.network))
    }
}

/// Builds the image, and returns its name and digest.
pub async fn build(args: BuildArgs, images: &Arc<ImageCatalog>) -> Result<ResolvedImage> {
    if args.file.is_none()
        && let Some(recipe) = args.context.to_str().and_then(shipped::find)
    {
        ensure!(
            args.new_image.name.is_none(),
            "{0} is a shipped image; for a directory of that name, write ./{0}",
            recipe.name
        );
        recipe.rebuild(&images.cache).await?;
        return images.resolve_or_build(recipe.name).await;
    }
    build_dockerfile(args, images).await
}

async fn build_dockerfile(args: BuildArgs, images: &Arc<ImageCatalog>) -> Result<ResolvedImage> {
    let context = resolve_context(&args.context)?;
    let dockerfile_path = args.file.clone().unwrap_or_else(|| args.context.join("Dockerfile"));
    let dockerfile = read_text(&dockerfile_path, MAX_FILE_MIB)
        .and_then(|text| Dockerfile::parse(&text))
        .with_context(|| format!("in {}", dockerfile_path.display()))?;
    let name = match args.new_image.name.clone() {
        Some(name) => name,
        None => name_after_directory(&context)?,
    };
    ImageCatalog::check_name(&name)?;

    let tiers = Tiers::new(Arc::clone(images), Default::default())?;
    let (limits, network) = args.step_limits_and_network()?;
    let (tier, vm_error) = args.tier.map_or_else(|| tiers.likeliest(), |tier| (tier, None));
    ensure!(tier.has_image(), "tier {tier} has no images; use vm or container");
    if let Some(reason) = vm_error {
        eprintln!("flashpan: tier {tier}, because vm does not work here: {reason:#}");
    }
    let build = DockerfileBuild {
        dockerfile,
        dockerignore: read_dockerignore(&dockerfile_path, &context)?,
        context,
        build_args: args.build_arg.into_iter().collect(),
        target: args.target,
        use_cache: !args.no_cache,
        plain_http: args.plain_http,
        unpack_limit: args.new_image.size_limit(),
        tiers: &tiers,
        sandboxes: BuildSandboxes {
            id: &flashpan_audit::new_id(),
            tenant: TenantId::Operator,
            tier,
            limits: &limits,
            network: &network,
            proxy: &Proxy::default(),
            memory_monitor: &Default::default(),
        },
    };
    let _store_hold = images.store.hold()?;
    let (printer, printer_done) = Printer::start(Neutralise::Always);
    let built =
        build.run(&name, args.new_image.trust, &mut |_, bytes| printer.print(Stream::Stderr, bytes)).await;
    drop(printer);
    // A failure to print is no reason to fail the build.
    let _ = printer_done.await;
    built
}

fn resolve_context(given: &Path) -> Result<PathBuf> {
    given.canonicalize().ok().filter(|dir| dir.is_dir()).with_context(|| {
        format!("{given:?} is no directory; name the one that COPY reads from, and any other Dockerfile with --file")
    })
}

fn name_after_directory(dir: &Path) -> Result<Reference> {
    dir.file_name().unwrap_or_default().to_string_lossy().to_lowercase().parse().context("pass --name")
}

/// Reads the patterns that COPY ignores. A file that is named after the Dockerfile outranks the context's.
fn read_dockerignore(dockerfile: &Path, context: &Path) -> Result<String> {
    let mut beside_dockerfile = dockerfile.as_os_str().to_owned();
    beside_dockerfile.push(".dockerignore");
    let candidates = [beside_dockerfile.into(), context.join(".dockerignore")];
    match candidates.iter().find(|path| path.exists()) {
        Some(path) => read_text(path, MAX_FILE_MIB).with_context(|| format!("in {}", path.display())),
        None => Ok(String::new()),
    }
}

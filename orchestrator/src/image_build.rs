//! `flashpan image build`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flashpan_builder::{Build, Dockerfile, package_indexes};
use flashpan_host::read_text;
use flashpan_image::{Images, shipped};
use flashpan_protocol::Stream;
use flashpan_runtime::{BuildSandboxes, Proxy, Tiers};
use flashpan_types::policy::{
    Constraints, Limits, Network, RequestedLimits, RequestedNetwork, RequestedPolicy, RunOptions, Tier,
};

use super::image::{Adding, announce};
use super::printer::{self, Neutralise};
use super::run::parse_variable;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The directory that COPY reads from; or base, polyglot or datascience
    #[arg(default_value = ".")]
    context: PathBuf,
    /// The Dockerfile (default: the one in the directory)
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[command(flatten)]
    adding: Adding,
    /// Give an ARG its value; repeat it for more
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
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
    /// The wall around each RUN: vm, or container (default: vm if this host has KVM)
    #[arg(long)]
    tier: Option<Tier>,
    /// Seconds for each RUN
    #[arg(long, value_name = "SECONDS", default_value_t = 3600.0)]
    timeout: f64,
    /// Memory for each RUN
    #[arg(long, value_name = "N", default_value_t = 4096)]
    memory_mib: u32,
}

impl Options {
    fn terms(&self) -> Result<(Limits, Network)> {
        let cpus = std::thread::available_parallelism()
            .map_or(1, |count| u8::try_from(count.get()).unwrap_or(u8::MAX));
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
        let wishes = RunOptions { timeout: Some(self.timeout), limits, policy, ..RunOptions::default() };
        let (limits, policy) =
            Constraints::new(RunOptions::default(), RunOptions::default(), true)?.apply(wishes)?;
        Ok((limits, policy.network))
    }
}

pub async fn build(options: Options, images: &Arc<Images>) -> Result<()> {
    if let Some(recipe) = options.context.to_str().and_then(shipped::find).filter(|_| options.file.is_none())
    {
        ensure!(
            options.adding.name.is_none(),
            "{0} is a shipped image; for a directory of that name, write ./{0}",
            recipe.name
        );
        recipe.rebuild(&images.cache).await?;
        return images.source(recipe.name).await.map(|source| announce(&source));
    }
    let context = options.context.canonicalize().ok().filter(|dir| dir.is_dir());
    let context = context.with_context(|| {
        format!(
            "{:?} is no directory; name the one that COPY reads from, and any other Dockerfile with --file",
            options.context
        )
    })?;
    let path = options.file.clone().unwrap_or_else(|| options.context.join("Dockerfile"));
    let dockerfile = read_text(&path, 1)
        .and_then(|text| Dockerfile::parse(&text))
        .with_context(|| format!("in {}", path.display()))?;
    let name = match options.adding.name.clone() {
        Some(name) => name,
        None => context
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase()
            .parse()
            .context("pass --name")?,
    };
    Images::check_name(&name)?;

    let (tiers, (limits, network)) = (Tiers::new(Arc::clone(images), Default::default())?, options.terms()?);
    let (tier, passed_over) = options.tier.map_or_else(|| tiers.likeliest(), |tier| (tier, None));
    ensure!(tier.has_image(), "tier {tier} has no images; use vm or container");
    if let Some(why) = passed_over {
        eprintln!("flashpan: tier {tier}, because vm does not work here: {why:#}");
    }
    let build = Build {
        dockerfile,
        ignore: read_ignore(&path, &context)?,
        context,
        args: options.build_arg.into_iter().collect(),
        target: options.target,
        use_cache: !options.no_cache,
        plain_http: options.plain_http,
        allowance: options.adding.allowance(),
        tiers: &tiers,
        sandboxes: BuildSandboxes {
            id: &flashpan_audit::new_id(),
            tier,
            limits: &limits,
            network: &network,
            proxy: &Proxy::default(),
            memory_monitor: &Default::default(),
        },
    };
    let (_hold, (printer, printed)) = (images.store.hold()?, printer::start(Neutralise::Always));
    // A printer that has stopped is no reason to stop the build.
    let mut output = move |_, bytes| drop(printer.send((Stream::Stderr, bytes)));
    let built = build.run(&name, options.adding.trust, &mut output).await;
    drop(output);
    drop(printed.await);
    built.map(|source| announce(&source))
}

/// One that is named after the Dockerfile comes first.
fn read_ignore(dockerfile: &Path, context: &Path) -> Result<String> {
    let mut own = dockerfile.as_os_str().to_owned();
    own.push(".dockerignore");
    let found = [own.into(), context.join(".dockerignore")].into_iter().find(|path| path.exists());
    found.map_or(Ok(String::new()), |path| {
        read_text(&path, 1).with_context(|| format!("in {}", path.display()))
    })
}

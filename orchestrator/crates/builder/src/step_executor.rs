//! Executes the steps that make a layer, for Dockerfiles and templates alike.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use flashpan_backend::OutputSink;
use flashpan_host::last_lines;
use flashpan_host::progress::notice;
use flashpan_host::store::cache::CacheEntry;
use flashpan_image::Image;
use flashpan_image::name::Digest;
use flashpan_image::oci::Descriptor;
use flashpan_image::tree::UnpackLimit;
use flashpan_layer::normalize;
use flashpan_protocol::{ExitReason, User};
use flashpan_runtime::{BuildSandboxes, Tiers};
use flashpan_types::OwnerId;
use flashpan_types::Status;
use flashpan_types::policy::Denial;

use crate::copy_sources::{CopySources, Placement};
use crate::stage::Stage;

const ROOT: User = User::with_uid_and_gid(0);
const OFFLINE_ADVICE: &str =
    "if it needs the network, the operator can start the server with `--allow-internet`";

/// A `StepExecutor` adds the layers of `RUN`, `COPY` and `WORKDIR` to a stage, from the build cache if it can.
pub struct StepExecutor<'a> {
    pub tiers: &'a Tiers,
    pub sandboxes: &'a BuildSandboxes<'a>,
    /// This is the owner of a template's build. It is `None` for a build from the command line.
    pub owner: Option<&'a OwnerId>,
    pub use_cache: bool,
    /// This bounds what the new layers may still unpack to.
    pub unpack_limit: UnpackLimit,
    /// This takes what the steps print.
    pub output: OutputSink<'a>,
}

/// `CopyOptions` says where and how a `COPY` puts its files.
#[derive(Debug)]
pub struct CopyOptions {
    /// This is the destination as written, with its variables expanded. A trailing slash makes it a directory.
    pub destination: String,
    pub chown: Option<String>,
    pub mode: Option<u32>,
    /// If this is set and there is no `chown`, the files keep their owners instead of becoming root's.
    pub keeps_owners: bool,
    /// This is set if a source has a wildcard, and so may match nothing.
    pub has_wildcard: bool,
}

/// A `BuiltImage` is an image that is stored and has no name yet.
pub struct BuiltImage {
    pub manifest: Descriptor,
    /// This keeps the image's tree in the cache. It is `None` if the cache had the tree before the build.
    _cached_tree: Option<CacheEntry>,
}

/// Parses an octal file mode.
pub fn parse_mode(text: &str) -> Option<u32> {
    u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777)
}

/// Returns the prefix of an owner's cache keys, which keeps one owner from being given another's layer.
pub fn cache_key_prefix(owner: &OwnerId) -> String {
    format!("key-{}-", Digest::of(owner.as_str().as_bytes()).short())
}

impl StepExecutor<'_> {
    fn cache_key(&self, stage: &Stage, inputs: &impl std::fmt::Debug) -> String {
        self.owner.map(cache_key_prefix).unwrap_or_default() + &stage.cache_key(inputs)
    }

    /// Adds the cached layer to the stage if there is one, and returns whether there was.
    fn apply_cached(&self, stage: &mut Stage, cache_key: &str) -> Result<bool> {
        match self.tiers.images.store.cached_step(cache_key) {
            Some(layer) if self.use_cache => {
                stage.push_layer(layer)?;
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    /// Executes a `RUN` as `user` in a new sandbox, and adds the changes to the stage as a layer.
    pub async fn run(&mut self, stage: &mut Stage, argv: Vec<String>, user: &str) -> Result<()> {
        let working_dir = &stage.contents.config.config.working_dir;
        let cache_key = self.cache_key(stage, &("RUN", &argv, stage.variables(), user, working_dir));
        if self.apply_cached(stage, &cache_key)? {
            notice("  cached");
            return Ok(());
        }
        let needs_root = !user.is_empty()
            && !self.tiers.has_root(self.sandboxes.tier)
            && argv.iter().any(|word| word.split_whitespace().any(|word| word == "sudo"));
        let image = Image::unfinished(&stage.tree().await?, stage.guest_config(user).await?);
        let step = self.sandboxes.run(self.tiers, image, argv, self.output).await?;
        for denial in &step.denials {
            notice(&format!("  {}", self.explain_denial(denial)));
        }
        if step.status != Status::Ok {
            let failure = self.describe_failure(step.status, step.ending, needs_root);
            // An API key's caller may read only the error, so the error includes the denial. A step with no network
            // has no proxy, and so no denials.
            return Err(match step.denials.first() {
                _ if self.owner.is_none() || step.status != Status::Error => failure,
                Some(denial) => anyhow!("{failure} ({})", self.explain_denial(denial)),
                None if self.sandboxes.network.allow.is_empty() => anyhow!("{failure} ({OFFLINE_ADVICE})"),
                None => failure,
            });
        }
        let max_bytes = self.unpack_limit.total();
        let layer =
            self.tiers.images.store.put_written(async move |tar| step.export(tar, max_bytes).await).await?;
        stage.commit_layer(&cache_key, layer, &mut self.unpack_limit).await
    }

    /// Chooses the advice that the caller can follow: the operator has flags to change, and an API key has only its
    /// request.
    fn advice(&self, for_operator: &'static str, for_api_key: &'static str) -> &'static str {
        if self.owner.is_some() { for_api_key } else { for_operator }
    }

    fn explain_denial(&self, denial: &Denial) -> String {
        let why = match denial.reason.as_str() {
            "not_allowed" => self.advice(
                "pass it to --allow-host",
                "the operator can list it in `ceilings.policy.network.allow`, or start the server with `--allow-internet`",
            ),
            "private_address" => self.advice(
                "its address is not public; pass that address to --allow-host too",
                "its address is not public; the operator can list that in `ceilings.policy.network.allow`",
            ),
            _ => &denial.message,
        };
        let line = format!("denied {} {}: {why}", denial.kind, denial.target);
        last_lines(line.as_bytes(), 1)
    }

    fn describe_failure(&self, status: Status, exit_reason: ExitReason, needs_root: bool) -> anyhow::Error {
        let limits = self.sandboxes.limits;
        match (status, exit_reason) {
            (Status::Timeout, _) => {
                anyhow!("it ran out of time; {}", self.advice("--timeout raises the limit", "split it"))
            }
            (Status::MemoryLimit, _) => {
                anyhow!(
                    "it ran out of memory; {} raises the limit",
                    self.advice("--memory-mib", "`memoryMB`")
                )
            }
            (Status::DiskLimit, _) => {
                anyhow!(
                    "it wrote more than one step may, {} MiB or too many files; split it",
                    limits.disk_mib
                )
            }
            (Status::ProcessLimit, _) => anyhow!("it started too many processes"),
            (Status::OutputLimit, _) => {
                anyhow!("it printed more than {} KiB; make it quieter", limits.output_bytes >> 10)
            }
            (_, ExitReason::Code(code)) if needs_root => anyhow!(
                "it failed with exit code {code}; sudo does not work on a host that lends a single uid, so {}",
                self.advice("put `USER root` before it", "give the step the user `root`")
            ),
            (_, ExitReason::Code(code)) => anyhow!("it failed with exit code {code}"),
            (_, ExitReason::Signal(signal)) => anyhow!("it was ended by signal {signal}"),
        }
    }

    /// Executes a `WORKDIR`: sets the working directory, and creates it if it is missing.
    pub async fn set_workdir(&mut self, stage: &mut Stage, path: &str) -> Result<()> {
        stage.contents.config.config.working_dir =
            Path::new("/").join(stage.resolve_path(path)).display().to_string();
        self.make_dir(stage, ".").await
    }

    /// Adds a layer that creates `path` for the stage's user, if the directory is missing.
    pub async fn make_dir(&mut self, stage: &mut Stage, path: &str) -> Result<()> {
        let dir = stage.resolve_path(path);
        let user = stage.contents.config.config.user.clone();
        let cache_key = self.cache_key(stage, &("WORKDIR", &dir, &user));
        if dir.as_os_str().is_empty() || self.apply_cached(stage, &cache_key)? {
            return Ok(());
        }
        let owner = stage.account(&user).await?.user;
        let layer = stage.write_layer(&dir, owner, None).await?;
        stage.commit_layer(&cache_key, layer, &mut self.unpack_limit).await
    }

    /// Executes a `COPY` of `sources`.
    pub async fn copy(
        &mut self,
        stage: &mut Stage,
        sources: CopySources,
        options: CopyOptions,
    ) -> Result<()> {
        let CopyOptions { destination: written, chown, mode, keeps_owners, has_wildcard } = options;
        let mut destination = stage.resolve_path(&written);
        let names_dir = matches!(written.rsplit('/').next(), Some("" | "." | ".."));
        let settings = &stage.contents.config.config;
        let below_home_of =
            (stage.starts_at_home && settings.working_dir.is_empty() && !written.starts_with('/'))
                .then(|| (settings.user.clone(), &written));
        let placement_inputs = (&destination, &below_home_of, names_dir, &chown, mode);
        let cache_key =
            self.cache_key(stage, &("COPY", &sources.fingerprint, sources.is_one_file, placement_inputs));
        if self.apply_cached(stage, &cache_key)? {
            notice("  cached");
            return Ok(());
        }
        if let Some((user, written)) = below_home_of {
            let account = stage.account(&user).await?;
            destination = normalize(&stage.start_dir(&account).await?.join(written));
        }
        let mut owner = (!keeps_owners).then_some(ROOT);
        if let Some(text) = &chown {
            // In `--chown`, a number alone stands for the group too.
            let text = if text.parse::<u32>().is_ok() { &format!("{text}:{text}") } else { text };
            owner = Some(stage.account(text).await?.user);
        }
        let paths =
            sources.dirs.iter().map(|dir| destination.join(dir)).chain([destination.clone()]).collect();
        let existing_dirs = stage.dirs_among(paths).await?;
        let is_dir = names_dir || existing_dirs.contains(&destination);
        ensure!(is_dir || sources.entry_count > 0 || !has_wildcard, "nothing matches its sources");
        let is_rename = sources.is_one_file && !is_dir;
        let dir = destination.parent().filter(|_| is_rename).unwrap_or(&destination).to_owned();
        let placement = Placement { destination, is_rename, existing_dirs, owner, mode };
        let layer = stage.write_layer(&dir, owner.unwrap_or(ROOT), Some((sources, placement))).await?;
        stage.commit_layer(&cache_key, layer, &mut self.unpack_limit).await
    }

    /// Stores the stage as an image, and moves its tree to the cache.
    pub async fn finish(&mut self, stage: &mut Stage) -> Result<BuiltImage> {
        let images = &self.tiers.images;
        stage.contents.config.check()?;
        let manifest = images.store.put_image(&stage.contents)?;
        if images.is_unpacked(&manifest.digest) {
            return Ok(BuiltImage { manifest, _cached_tree: None });
        }
        stage.tree().await?.finish(&stage.contents.config).await?;
        let entry = images.adopt(&manifest.digest, &stage.dir).await?;
        Ok(BuiltImage { manifest, _cached_tree: Some(entry) })
    }
}

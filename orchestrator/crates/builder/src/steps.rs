//! The steps that make a layer, for Dockerfiles and templates alike.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use flashpan_backend::OutputSink;
use flashpan_confine::idmap::IdMap;
use flashpan_host::helper::IDS;
use flashpan_host::last_lines;
use flashpan_host::progress::notice;
use flashpan_host::store::cache::Entry;
use flashpan_image::Image;
use flashpan_image::name::Digest;
use flashpan_image::oci::Descriptor;
use flashpan_image::tree::Allowance;
use flashpan_layer::plain;
use flashpan_protocol::{Ending, User};
use flashpan_runtime::{BuildSandboxes, Tiers};
use flashpan_types::OwnerId;
use flashpan_types::Status;
use flashpan_types::policy::{Denial, Tier};

use super::parcel::{Parcel, Placement};
use super::stage::Stage;

const ROOT: User = User::both(0);
const OFFLINE: &str = "if it needs the network, the operator can start the server with `--allow-internet`";

pub struct Maker<'a> {
    pub tiers: &'a Tiers,
    pub sandboxes: &'a BuildSandboxes<'a>,
    /// The id of the key that asked for the build. The operator has none.
    pub owner: Option<&'a OwnerId>,
    pub use_cache: bool,
    pub allowance: Allowance,
    pub output: OutputSink<'a>,
}

/// Where and how a `COPY` puts its files.
#[derive(Debug)]
pub struct Target {
    pub written: String,
    pub chown: Option<String>,
    pub mode: Option<u32>,
    /// Without `chown` they stay whose they were, and do not become root's.
    pub keeps_owners: bool,
    pub has_wildcard: bool,
}

pub fn parse_mode(text: &str) -> Option<u32> {
    u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777)
}

/// What the keys of an owner's cached steps start with, so that nobody is given another's layer.
pub fn scope(owner: &OwnerId) -> String {
    format!("key-{}-", Digest::of(owner.as_str().as_bytes()).short())
}

impl Maker<'_> {
    fn key(&self, stage: &Stage, inputs: &impl std::fmt::Debug) -> String {
        self.owner.map(scope).unwrap_or_default() + &stage.key(inputs)
    }

    /// Returns whether the cache had the layer.
    fn recall(&self, stage: &mut Stage, key: &str) -> Result<bool> {
        let known = self.tiers.images.store.step(key).filter(|_| self.use_cache);
        known.map(|layer| stage.push(layer)).transpose().map(|pushed| pushed.is_some())
    }

    pub async fn run(&mut self, stage: &mut Stage, argv: Vec<String>, user: &str) -> Result<()> {
        let working_dir = &stage.contents.config.config.working_dir;
        let key = self.key(stage, &("RUN", &argv, stage.variables(), user, working_dir));
        if self.recall(stage, &key)? {
            notice("  cached");
            return Ok(());
        }
        let needs_root = !user.is_empty()
            && self.sandboxes.tier != Tier::Vm
            && *IDS == IdMap::Single
            && argv.iter().any(|word| word.split_whitespace().any(|word| word == "sudo"));
        let image = Image::unfinished(&stage.tree().await?, stage.guest(user).await?);
        let built = self.sandboxes.run(self.tiers, image, argv, self.output).await?;
        built.denials.iter().for_each(|denial| notice(&format!("  {}", self.explain(denial))));
        if built.status != Status::Ok {
            let failure = self.failure(built.status, built.ending, needs_root);
            // A key's caller may read nothing but the failure. With no proxy there is no denial to tell of.
            return Err(match built.denials.first() {
                _ if self.owner.is_none() || built.status != Status::Error => failure,
                Some(denial) => anyhow!("{failure} ({})", self.explain(denial)),
                None if self.sandboxes.network.allow.is_empty() => anyhow!("{failure} ({OFFLINE})"),
                None => failure,
            });
        }
        let room = self.allowance.total();
        let layer =
            self.tiers.images.store.put_written(async move |tar| built.export(tar, room).await).await?;
        stage.admit(&key, layer, &mut self.allowance).await
    }

    /// The operator has flags to change, and a key has only its request.
    fn cure(&self, operators: &'static str, keys: &'static str) -> &'static str {
        if self.owner.is_some() { keys } else { operators }
    }

    fn explain(&self, denial: &Denial) -> String {
        let why = match denial.reason.as_str() {
            "not_allowed" => self.cure(
                "pass it to --allow-host",
                "the operator can list it in `ceilings.policy.network.allow`, or start the server with `--allow-internet`",
            ),
            "private_address" => self.cure(
                "its address is not public; pass that address to --allow-host too",
                "its address is not public; the operator can list that in `ceilings.policy.network.allow`",
            ),
            _ => &denial.message,
        };
        let line = format!("denied {} {}: {why}", denial.kind, denial.target);
        last_lines(line.as_bytes(), 1)
    }

    fn failure(&self, status: Status, ending: Ending, needs_root: bool) -> anyhow::Error {
        let limits = self.sandboxes.limits;
        match (status, ending) {
            (Status::Timeout, _) => {
                anyhow!("it ran out of time; {}", self.cure("--timeout raises the limit", "split it"))
            }
            (Status::MemoryLimit, _) => {
                anyhow!("it ran out of memory; {} raises the limit", self.cure("--memory-mib", "`memoryMB`"))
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
            (_, Ending::Code(code)) if needs_root => anyhow!(
                "it failed with exit code {code}; sudo does not work on a host that lends a single uid, so {}",
                self.cure("put `USER root` before it", "give the step the user `root`")
            ),
            (_, Ending::Code(code)) => anyhow!("it failed with exit code {code}"),
            (_, Ending::Signal(signal)) => anyhow!("it was ended by signal {signal}"),
        }
    }

    pub async fn enter(&mut self, stage: &mut Stage, path: &str) -> Result<()> {
        stage.contents.config.config.working_dir =
            Path::new("/").join(stage.locate(path)).display().to_string();
        self.make_dir(stage, ".").await
    }

    pub async fn make_dir(&mut self, stage: &mut Stage, path: &str) -> Result<()> {
        let (dir, user) = (stage.locate(path), stage.contents.config.config.user.clone());
        let key = self.key(stage, &("WORKDIR", &dir, &user));
        if dir.as_os_str().is_empty() || self.recall(stage, &key)? {
            return Ok(());
        }
        let owner = stage.account(&user).await?.user;
        let layer = stage.layer_with(&dir, owner, None).await?;
        stage.admit(&key, layer, &mut self.allowance).await
    }

    pub async fn copy(&mut self, stage: &mut Stage, parcel: Parcel, target: Target) -> Result<()> {
        let Target { written, chown, mode, keeps_owners, has_wildcard } = target;
        let (mut destination, names_dir) =
            (stage.locate(&written), matches!(written.rsplit('/').next(), Some("" | "." | "..")));
        let settings = &stage.contents.config.config;
        let below_home_of =
            (stage.starts_at_home && settings.working_dir.is_empty() && !written.starts_with('/'))
                .then(|| (settings.user.clone(), &written));
        let placing = (&destination, &below_home_of, names_dir, &chown, mode);
        let key = self.key(stage, &("COPY", &parcel.fingerprint, parcel.is_one_file, placing));
        if self.recall(stage, &key)? {
            notice("  cached");
            return Ok(());
        }
        if let Some((user, written)) = below_home_of {
            let account = stage.account(&user).await?;
            destination = plain(&stage.start_dir(&account).await?.join(written));
        }
        let mut owner = (!keeps_owners).then_some(ROOT);
        if let Some(text) = &chown {
            // Here a number alone stands for the group too.
            let text = if text.parse::<u32>().is_ok() { &format!("{text}:{text}") } else { text };
            owner = Some(stage.account(text).await?.user);
        }
        let paths =
            parcel.dirs.iter().map(|dir| destination.join(dir)).chain([destination.clone()]).collect();
        let present = stage.dirs_among(paths).await?;
        let is_dir = names_dir || present.contains(&destination);
        ensure!(is_dir || parcel.names > 0 || !has_wildcard, "nothing matches its sources");
        let renames = parcel.is_one_file && !is_dir;
        let dir = destination.parent().filter(|_| renames).unwrap_or(&destination).to_owned();
        let placement = Placement { destination, renames, present, owner, mode };
        let layer = stage.layer_with(&dir, owner.unwrap_or(ROOT), Some((parcel, placement))).await?;
        stage.admit(&key, layer, &mut self.allowance).await
    }

    /// Stores the image, as yet without a name. Its tree goes to the cache, and is held there by the entry.
    pub async fn finish(&mut self, stage: &mut Stage) -> Result<(Descriptor, Option<Entry>)> {
        let images = &self.tiers.images;
        stage.contents.config.check()?;
        let manifest = images.store.put_image(&stage.contents)?;
        if images.is_unpacked(&manifest.digest) {
            return Ok((manifest, None));
        }
        stage.tree().await?.finish(&stage.contents.config).await?;
        let entry = images.adopt(&manifest.digest, &stage.dir).await?;
        Ok((manifest, Some(entry)))
    }
}

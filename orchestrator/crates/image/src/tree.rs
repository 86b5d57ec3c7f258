//! An image's files as a directory. They belong to the image's ids, so the agent does all work on them.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashpan_host::helper::{Helper, IDS};
use flashpan_host::progress::{Step, notice};
use flashpan_host::store::cache;
use flashpan_host::{detached, last_lines};
use flashpan_layer::furnish::{self, Plan};
use flashpan_layer::{Applied, Bounds, Task};
use serde::de::DeserializeOwned;

use super::compression::{copy_within, decompress};
use super::name::{Digest, Hashed};
use super::store::{Layer, Store};
use super::{About, SUPPORT, SUPPORT_FILES, oci};

const MAX_BYTES: u64 = 32 << 30;
/// Real layers unpack to a few times their size. Any may take the floor, since small ones vary more.
const MAX_RATIO: u64 = 200;
const FLOOR: u64 = 256 << 20;

/// How much an image may still unpack to.
#[derive(Debug, Clone, Copy)]
pub struct Allowance {
    left: u64,
    /// What its layers may take beyond the ratio, all together.
    slack: u64,
}

impl Allowance {
    /// For an image that was let in before.
    pub const ANY: Allowance = Allowance { left: u64::MAX, slack: u64::MAX };

    /// A size that the user names takes the place of both limits.
    pub fn new(named_mib: Option<u32>) -> Allowance {
        let named = named_mib.map(|mib| u64::from(mib) << 20);
        Allowance { left: named.unwrap_or(MAX_BYTES), slack: named.unwrap_or(FLOOR) }
    }

    pub fn total(self) -> u64 {
        self.left
    }

    pub fn for_compressed(self, bytes: u64) -> u64 {
        self.left.min(bytes.saturating_mul(MAX_RATIO).saturating_add(self.slack))
    }

    fn spend(&mut self, compressed: u64, unpacked: u64) {
        self.left = self.left.saturating_sub(unpacked);
        self.slack = self.slack.saturating_sub(unpacked.saturating_sub(compressed.saturating_mul(MAX_RATIO)));
    }

    pub fn exceeded(most: u64) -> anyhow::Error {
        anyhow!(
            "it unpacks to more than the {} MiB allowed for it, as a decompression bomb would; if it is none, pass \
             --max-size-mib",
            most >> 20
        )
    }
}

/// A tree's files belong to the ids that it was made with.
pub fn key(digest: &Digest) -> String {
    let support = SUPPORT_FILES.map(|(name, text)| format!("{name} {text}")).concat();
    format!(
        "{}-{}",
        digest.short(),
        cache::key(&[digest.hex(), furnish::VERSION, &support, &format!("{:?}", *IDS)])
    )
}

#[derive(Debug, Clone)]
pub struct Tree {
    pub(super) path: PathBuf,
}

impl Tree {
    /// `dir` is this user's own, and holds the tree and what is known of it.
    pub fn within(dir: &Path) -> Tree {
        Tree { path: dir.join("tree") }
    }

    /// Dropping the future stops the work.
    pub async fn ask<T: DeserializeOwned>(&self, task: Task, stream: Option<OwnedFd>) -> Result<T> {
        let (mut question, mut answer) = (tempfile::tempfile()?, tempfile::tempfile()?);
        question.write_all(&serde_json::to_vec(&task)?)?;
        question.rewind()?;
        let mut helper = Helper::with_images_ids("tree")?;
        helper.command.arg(&self.path);
        let process = helper.start()?;
        let files: Vec<_> =
            [question.as_fd(), answer.as_fd()].into_iter().chain(stream.as_ref().map(AsFd::as_fd)).collect();
        process.tube()?.send(&(), &files)?;
        drop(files);
        drop(stream);

        let watched = std::os::unix::net::UnixStream::from(process.tube()?.as_fd().try_clone_to_owned()?);
        watched.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(watched)?.readable().await?;
        process.tube()?.receive::<()>().context("the work on the image's files broke off")?;
        answer.rewind()?;
        let outcome: Result<T, String> = serde_json::from_reader(BufReader::new(answer))?;
        outcome.map_err(|message| anyhow!(last_lines(message.as_bytes(), 5)))
    }

    /// Says what was not taken as it came.
    pub async fn unpack(&self, store: &Store, layers: &[Layer], allowance: &mut Allowance) -> Result<()> {
        let mut step = (layers.iter().map(|layer| layer.blob.size).sum::<u64>() > 16 << 20)
            .then(|| Step::start("unpacking"));
        for (number, layer) in (1..).zip(layers) {
            step.iter_mut().for_each(|step| step.report(format!("layer {number} of {}", layers.len())));
            let most = allowance.for_compressed(layer.blob.size);
            let applied = self.apply(store.open(&layer.blob.digest)?, layer, most).await;
            let applied =
                applied.with_context(|| format!("the layer {} is refused", layer.blob.digest.short()))?;
            allowance.spend(layer.blob.size, applied.bytes);
            for (note, count) in applied.notes {
                notice(&format!("layer {}: {note} ({count})", layer.blob.digest.short()));
            }
        }
        Ok(())
    }

    async fn apply(&self, blob: File, layer: &Layer, most: u64) -> Result<Applied> {
        let (reader, writer) = io::pipe()?;
        let expected = layer.diff_id.clone();
        let feeding = detached(move || {
            let mut tar = Hashed::new(decompress(blob)?);
            let fits = match copy_within(&mut tar, writer, most) {
                // The agent stops reading at the archive's end marker, or at a fault that it reports itself.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                    let left = most.saturating_sub(tar.bytes);
                    copy_within(&mut tar, io::sink(), left)
                }
                copied => copied,
            };
            ensure!(fits.context("it cannot be decompressed")?, Allowance::exceeded(most));
            ensure!(
                tar.digest() == expected,
                "its content does not match the digest in the image's configuration"
            );
            Ok(())
        });
        let (applied, fed) = tokio::join!(
            self.ask::<Applied>(Task::Apply(Bounds { bytes: most }), Some(reader.into())),
            feeding
        );
        match fed.and(applied)? {
            applied if applied.is_too_large => bail!(Allowance::exceeded(most)),
            applied => Ok(applied),
        }
    }

    /// Readies it for sandboxes, once it has all its layers.
    pub async fn finish(&self, config: &oci::Config) -> Result<()> {
        let settings = &config.config;
        let plan = Plan {
            user: settings.user.clone(),
            working_dir: settings.working_dir.clone(),
            env: settings.env(),
            support: SUPPORT_FILES.map(|(name, text)| (Path::new(SUPPORT).join(name), text.into())).into(),
        };
        let about = About {
            furnished: self.ask(Task::Furnish(plan), None).await?,
            bytes: self.ask(Task::Measure, None).await?,
        };
        Ok(std::fs::write(self.path.with_file_name(About::FILE), serde_json::to_vec(&about)?)?)
    }

    /// All of it, as one layer.
    pub async fn pack(&self, store: &Store) -> Result<Layer> {
        store.put_written(async |tar| self.ask(Task::Pack, Some(tar.into())).await).await
    }
}

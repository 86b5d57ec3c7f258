//! Root images and the guest kernel, built on first use and kept in the cache.

pub mod kernel;
mod script;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use flashpan_protocol::{GuestConfig, Interpreter};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use self::script::Script;
use crate::host::helper::IDS;
use crate::host::tools;
use crate::language;
use crate::policy::DEFAULT_STACK_MIB;
use crate::store::cache::{self, Cache, Claim, Entry};

pub const BASE: &str = "base";
pub const TREES: &str = "images";
pub const DISKS: &str = "disks";

/// Where an image has Flashpan's own files, and those files.
pub const SUPPORT: &str = "/usr/local/lib/flashpan";
pub const SUPPORT_FILES: [(&str, &str); 1] =
    [("blocking-output.js", include_str!("../../../images/blocking-output.js"))];

const BOOTSTRAP: &str = include_str!("../../../images/bootstrap.sh");
const FINISH: &str = include_str!("../../../images/base.sh");
const PACK: &str = include_str!("../../../images/disk.sh");

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Recipe {
    suite: String,
    packages: Vec<String>,
    memory_mib: u32,
    preload: Vec<String>,
    env: BTreeMap<String, String>,
}

/// An image that is built, and is kept from removal while this lives.
#[derive(Debug)]
pub struct Image {
    entry: Entry,
    /// Of its files. It tells two builds of one recipe apart, since Debian's packages change under it.
    pub digest: String,
    pub memory_mib: u32,
    pub guest: GuestConfig,
}

impl Recipe {
    fn base() -> Recipe {
        toml::from_str(include_str!("../../../images/base.toml")).expect("every test run reads the recipe")
    }

    /// A tree's files belong to the ids that it was built with.
    fn key(&self) -> String {
        cache::key(&[BOOTSTRAP, &finish(), &self.suite, &self.packages.join(","), &format!("{:?}", *IDS)])
    }

    fn into_image(self, entry: Entry) -> Result<Image> {
        let digest = format!("sha256:{}", std::fs::read_to_string(entry.dir.join("digest"))?.trim());
        let python = language::find("python").map(|python| Interpreter {
            program: python.run[0].clone(),
            script: python.file.as_str().into(),
            modules: self.preload,
            stack_bytes: u64::from(DEFAULT_STACK_MIB) << 20,
        });
        Ok(Image {
            entry,
            digest,
            memory_mib: self.memory_mib,
            guest: GuestConfig { env: self.env, python, label: None },
        })
    }
}

/// The script that is run inside the new image.
fn finish() -> String {
    let write = |(name, text)| format!("mkdir -p {SUPPORT}\ncat >{SUPPORT}/{name} <<'END'\n{text}END\n");
    format!("{FINISH}{}", SUPPORT_FILES.map(write).concat())
}

impl Image {
    pub fn is_built(cache: &Cache) -> bool {
        cache.get(TREES, &Recipe::base().key()).is_some()
    }

    pub async fn base(cache: &Cache) -> Result<Image> {
        let recipe = Recipe::base();
        let staging = match cache.claim(TREES, &recipe.key()).await? {
            Claim::Ready(entry) => return recipe.into_image(entry),
            Claim::Vacant(staging) => staging,
        };
        std::fs::write(staging.dir.join("finish.sh"), finish())?;
        let arguments = [recipe.suite.as_str().into(), recipe.packages.join(",").into()];
        Script { what: "the base image", takes: "about a minute", needs: tools::FOR_IMAGES, text: BOOTSTRAP }
            .run(&staging, &arguments)
            .await?;
        recipe.into_image(staging.commit().await?)
    }

    /// The image as a directory, for containers.
    pub fn tree(&self) -> PathBuf {
        self.entry.dir.join("tree")
    }

    /// The image as a disk, for microVMs.
    pub async fn disk(&self, cache: &Cache) -> Result<CachedFile> {
        const NAME: &str = "root.ext4";

        let staging =
            match cache.claim(DISKS, &cache::key(&[PACK, &self.digest, &format!("{:?}", *IDS)])).await? {
                Claim::Ready(entry) => return Ok(CachedFile::new(entry, NAME)),
                Claim::Vacant(staging) => staging,
            };
        script::create_output(&staging, NAME)?;
        Script { what: "the base image's disk", takes: "a few seconds", needs: tools::FOR_DISKS, text: PACK }
            .run(&staging, &[self.tree().into()])
            .await?;
        Ok(CachedFile::new(staging.commit().await?, NAME))
    }
}

/// A file that any uid may read once it is linked into a jail, kept from removal while this lives.
#[derive(Debug)]
pub struct CachedFile {
    pub path: PathBuf,
    _entry: Entry,
}

impl CachedFile {
    fn new(entry: Entry, name: &str) -> CachedFile {
        CachedFile { path: entry.dir.join(name), _entry: entry }
    }

    /// Worked out once, and kept beside the file.
    pub fn digest(&self) -> Result<String> {
        let memo = self.path.with_extension("sha256");
        if let Some(known) = std::fs::read_to_string(&memo).ok().filter(|known| known.len() == 64) {
            return Ok(format!("sha256:{known}"));
        }
        let digest = hex::encode(Sha256::digest(std::fs::read(&self.path)?));
        // The cache may be another user's.
        let _ = std::fs::write(memo, &digest);
        Ok(format!("sha256:{digest}"))
    }
}

//! Root images and the guest kernel, built on first use and kept in the cache.

pub mod kernel;
mod script;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use flashpan_protocol::{GuestConfig, Interpreter};
use serde::Deserialize;

use self::script::Script;
use crate::host::helper::IDS;
use crate::host::{random, tools};
use crate::language;
use crate::policy::DEFAULT_STACK_MIB;
use crate::store::cache::{self, Cache, Claim, Entry};

pub const BASE: &str = "base";
pub const TREES: &str = "images";
pub const DISKS: &str = "disks";

/// Tells two builds of one recipe apart, since Debian's packages change under it.
const BUILD_ID: &str = "build-id";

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
    pub memory_mib: u32,
    pub guest: GuestConfig,
}

impl Recipe {
    fn base() -> Recipe {
        toml::from_str(include_str!("../../../images/base.toml")).expect("every test run reads the recipe")
    }

    /// A tree's files belong to the ids that it was built with.
    fn key(&self) -> String {
        cache::key(&[BOOTSTRAP, FINISH, &self.suite, &self.packages.join(","), &format!("{:?}", *IDS)])
    }

    fn into_image(self, entry: Entry) -> Image {
        let python = language::find("python").map(|python| Interpreter {
            program: python.run[0].clone(),
            script: python.file.as_str().into(),
            modules: self.preload,
            stack_bytes: u64::from(DEFAULT_STACK_MIB) << 20,
        });
        Image { entry, memory_mib: self.memory_mib, guest: GuestConfig { env: self.env, python } }
    }
}

impl Image {
    pub fn is_built(cache: &Cache) -> bool {
        cache.get(TREES, &Recipe::base().key()).is_some()
    }

    pub async fn base(cache: &Cache) -> Result<Image> {
        let recipe = Recipe::base();
        let staging = match cache.claim(TREES, &recipe.key()).await? {
            Claim::Ready(entry) => return Ok(recipe.into_image(entry)),
            Claim::Vacant(staging) => staging,
        };
        std::fs::write(staging.dir.join("finish.sh"), FINISH)?;
        std::fs::write(staging.dir.join(BUILD_ID), hex::encode(random::<16>()))?;
        let arguments = [recipe.suite.as_str().into(), recipe.packages.join(",").into()];
        Script { what: "the base image", takes: "about a minute", needs: tools::FOR_IMAGES, text: BOOTSTRAP }
            .run(&staging, &arguments)
            .await?;
        Ok(recipe.into_image(staging.commit().await?))
    }

    /// The image as a directory, for containers.
    pub fn tree(&self) -> PathBuf {
        self.entry.dir.join("tree")
    }

    /// The image as a disk, for microVMs.
    pub async fn disk(&self, cache: &Cache) -> Result<CachedFile> {
        const NAME: &str = "root.ext4";
        let build = std::fs::read_to_string(self.entry.dir.join(BUILD_ID))?;
        let staging = match cache.claim(DISKS, &cache::key(&[PACK, &build])).await? {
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
}

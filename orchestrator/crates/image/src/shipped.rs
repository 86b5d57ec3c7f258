//! The images that Flashpan builds for itself, from the recipes in `images/`.
//!
//! Debian's packages change under a recipe, so two builds differ. A small entry says which build is current,
//! and can be replaced while sandboxes still use the last one.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use flashpan_host::store::cache::{self, Cache, CacheClaim, StagedEntry};
use flashpan_host::tools;
use serde::Deserialize;

use crate::cache_kinds::TREES;
use crate::name::Digest;
use crate::script::BuildScript;
use crate::support::SUPPORT_FILES;
use crate::tree::{self, Tree};
use crate::{oci, stale};

/// This is the name of the default image.
pub const BASE: &str = "base";

/// Cache entries of this kind say which build of a recipe is current.
pub const SHIPPED: &str = "shipped";
const DIGEST_FILE: &str = "digest";

const BOOTSTRAP: &str = include_str!("../../../../images/bootstrap.sh");

/// A `RecipeFiles` holds the text of one image's `NAME.toml` and `NAME.sh`.
#[derive(Clone, Copy)]
struct RecipeFiles {
    toml: &'static str,
    script: &'static str,
}

macro_rules! recipe_files {
    ($name:literal) => {
        RecipeFiles {
            toml: include_str!(concat!("../../../../images/", $name, ".toml")),
            script: include_str!(concat!("../../../../images/", $name, ".sh")),
        }
    };
}

/// These are the shipped images. Each of the others extends the base image.
pub static RECIPES: LazyLock<[Recipe; 3]> = LazyLock::new(|| {
    let base = recipe_files!("base");
    [
        Recipe::new(BASE, &[base]),
        Recipe::new("polyglot", &[base, recipe_files!("polyglot")]),
        Recipe::new("datascience", &[base, recipe_files!("datascience")]),
    ]
});

/// A `RecipeToml` is the content of an image's `NAME.toml`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct RecipeToml {
    takes: String,
    packages: Vec<String>,
    memory_mib: u32,
    #[serde(default)]
    preload: Vec<String>,
    env: BTreeMap<String, String>,
}

/// A `Recipe` says how one shipped image is built.
#[derive(Debug, Default)]
pub struct Recipe {
    pub name: &'static str,
    /// This tells the user how long a build takes.
    pub build_time: String,
    pub config: oci::ImageConfig,
    packages: Vec<String>,
    /// This runs inside the new image.
    finish_script: String,
    key: String,
}

/// Returns the recipe of the shipped image that has this name.
pub fn find(name: &str) -> Option<&'static Recipe> {
    RECIPES.iter().find(|recipe| recipe.name == name)
}

impl Recipe {
    fn new(name: &'static str, parts: &[RecipeFiles]) -> Recipe {
        let mut recipe = Recipe { name, ..Recipe::default() };
        let mut preload = Vec::new();
        let settings = &mut recipe.config.config;
        for files in parts {
            let part: RecipeToml = toml::from_str(files.toml).expect("every test run reads the recipes");
            for (name, value) in &part.env {
                settings.set_variable(name, value);
            }
            settings.labels.insert(oci::MEMORY_LABEL.into(), part.memory_mib.to_string());
            preload.extend(part.preload);
            recipe.packages.extend(part.packages);
            recipe.finish_script.push_str(files.script);
            recipe.build_time = part.takes;
        }
        settings.labels.insert(oci::PRELOAD_LABEL.into(), preload.join(","));
        let inputs = [
            BOOTSTRAP,
            &recipe.finish_script,
            &recipe.packages.join(","),
            &format!("{:?}", settings.env()),
            &tree::key(&Digest::of(b"")),
        ];
        recipe.key = format!("{name}-{}", cache::key(&inputs));
        recipe
    }

    /// Returns the cache key, which changes whenever the recipe does.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Returns the digest of the current build, if there is one. A failure to look, as for want of descriptors, is an
    /// error.
    pub fn current(&self, cache: &Cache) -> Result<Option<Digest>> {
        let text = match fs::read(cache.dir().join(SHIPPED).join(&self.key).join(DIGEST_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("looking for the image {}", self.name))?,
        };
        let digest = Digest::try_from(String::from_utf8_lossy(&text).into_owned()).ok();
        Ok(digest.filter(|digest| cache.dir().join(TREES).join(tree::key(digest)).exists()))
    }

    /// Returns the digest of the current build, building the image if there is none.
    pub async fn build_if_missing(&self, cache: &Cache) -> Result<Digest> {
        self.build(cache, None).await
    }

    /// Builds the image again. The last build serves until the new one is complete.
    pub async fn rebuild(&self, cache: &Cache) -> Result<Digest> {
        self.build(cache, self.current(cache)?).await
    }

    /// Builds the image, unless a build other than `unwanted` is current or another process makes one meanwhile.
    async fn build(&self, cache: &Cache, unwanted: Option<Digest>) -> Result<Digest> {
        let built = || anyhow::Ok(self.current(cache)?.filter(|digest| Some(digest) != unwanted.as_ref()));
        if let Some(digest) = built()? {
            return Ok(digest);
        }
        // This entry is never committed. Claiming it only makes other builders wait.
        let CacheClaim::Vacant(work) = cache.claim(SHIPPED, &format!("{}-work", self.key)).await? else {
            anyhow::bail!("the cache is damaged; run `flashpan setup --clean`");
        };
        if let Some(digest) = built()? {
            return Ok(digest);
        }
        let digest = self.bootstrap(cache, &work).await?;
        let pointer = cache.kind_dir(SHIPPED)?.join(&self.key);
        fs::create_dir_all(&pointer)?;
        fs::write(work.dir.join(DIGEST_FILE), digest.to_string())?;
        fs::rename(work.dir.join(DIGEST_FILE), pointer.join(DIGEST_FILE))?;
        if let Some(old) = unwanted
            && old != digest
        {
            stale::retire(cache, &old)?;
        }
        Ok(digest)
    }

    /// Installs the packages into a new tree, and puts that in the cache.
    async fn bootstrap(&self, cache: &Cache, work: &StagedEntry) -> Result<Digest> {
        let dir = work.dir.join("entry");
        fs::create_dir(&dir)?;
        fs::write(dir.join("finish.sh"), &self.finish_script)?;
        // The tree gets its support files last, but the script compiles the harness's modules.
        let support = dir.join("support");
        for (name, text) in SUPPORT_FILES {
            let path = support.join(name);
            fs::create_dir_all(path.parent().unwrap_or(&support))?;
            fs::write(path, text)?;
        }
        let what = format!("the {} image", self.name);
        BuildScript { what: &what, takes: &self.build_time, needs: tools::FOR_IMAGES, text: BOOTSTRAP }
            .run(&dir, &[self.packages.join(",").into()])
            .await?;
        fs::remove_dir_all(support)?;
        let digest =
            Digest::try_from(format!("sha256:{}", fs::read_to_string(dir.join(DIGEST_FILE))?.trim()))?;
        Tree::within(&dir).finish(&self.config).await?;
        if let CacheClaim::Vacant(staging) = cache.claim(TREES, &tree::key(&digest)).await? {
            staging.adopt(&dir)?.commit().await?;
        }
        Ok(digest)
    }

    /// Forgets which build is current, so that the image counts as not built.
    pub fn forget(&self, cache: &Cache) -> Result<()> {
        ensure!(cache.remove(SHIPPED, &self.key)?, "{} is being removed already", self.name);
        Ok(())
    }
}

//! The images that Flashpan builds for itself, from the recipes in `images/`.
//!
//! Debian's packages change under a recipe, so two builds differ. A small entry says which build is current,
//! and can be replaced while sandboxes still use the last one.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use flashpan_host::store::cache::{self, Cache, Claim, Staging};
use flashpan_host::tools;
use serde::Deserialize;

use super::name::Digest;
use super::script::Script;
use super::tree::{self, Tree};
use super::{BASE, TREES, oci, stale};

pub const SHIPPED: &str = "shipped";
const DIGEST: &str = "digest";

const BOOTSTRAP: &str = include_str!("../../../../images/bootstrap.sh");

macro_rules! files {
    ($name:literal) => {
        (
            $name,
            include_str!(concat!("../../../../images/", $name, ".toml")),
            include_str!(concat!("../../../../images/", $name, ".sh")),
        )
    };
}

pub static RECIPES: LazyLock<[Recipe; 3]> = LazyLock::new(|| {
    let all = [files!("base"), files!("polyglot"), files!("datascience")];
    all.map(|own| Recipe::new(own.0, if own.0 == BASE { vec![own] } else { vec![all[0], own] }))
});

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Part {
    takes: String,
    packages: Vec<String>,
    memory_mib: u32,
    #[serde(default)]
    preload: Vec<String>,
    env: BTreeMap<String, String>,
}

#[derive(Debug, Default)]
pub struct Recipe {
    pub name: &'static str,
    pub takes: String,
    pub config: oci::Config,
    packages: Vec<String>,
    /// Run inside the new image.
    finish: String,
    key: String,
}

pub fn find(name: &str) -> Option<&'static Recipe> {
    RECIPES.iter().find(|recipe| recipe.name == name)
}

impl Recipe {
    fn new(name: &'static str, parts: Vec<(&str, &str, &str)>) -> Recipe {
        let (mut recipe, mut preload) = (Recipe { name, ..Recipe::default() }, Vec::new());
        let settings = &mut recipe.config.config;
        for (_, table, script) in parts {
            let part: Part = toml::from_str(table).expect("every test run reads the recipes");
            part.env.iter().for_each(|(name, value)| settings.set_variable(name, value));
            settings.labels.insert(oci::MEMORY_LABEL.into(), part.memory_mib.to_string());
            preload.extend(part.preload);
            recipe.packages.extend(part.packages);
            recipe.finish.push_str(script);
            recipe.takes = part.takes;
        }
        settings.labels.insert(oci::PRELOAD_LABEL.into(), preload.join(","));
        let inputs = [
            BOOTSTRAP,
            &recipe.finish,
            &recipe.packages.join(","),
            &format!("{:?}", settings.env()),
            &tree::key(&Digest::of(b"")),
        ];
        recipe.key = format!("{name}-{}", cache::key(&inputs));
        recipe
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    /// The digest of the current build, if there is one. A want of descriptors must not pass for there being none.
    pub fn current(&self, cache: &Cache) -> Result<Option<Digest>> {
        let text = match fs::read(cache.dir().join(SHIPPED).join(&self.key).join(DIGEST)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("looking for the image {}", self.name))?,
        };
        let digest = Digest::try_from(String::from_utf8_lossy(&text).into_owned()).ok();
        Ok(digest.filter(|digest| cache.dir().join(TREES).join(tree::key(digest)).exists()))
    }

    pub async fn build_if_missing(&self, cache: &Cache) -> Result<Digest> {
        self.build(cache, None).await
    }

    /// The last build serves until the new one is whole.
    pub async fn rebuild(&self, cache: &Cache) -> Result<Digest> {
        self.build(cache, self.current(cache)?).await
    }

    async fn build(&self, cache: &Cache, unwanted: Option<Digest>) -> Result<Digest> {
        let built = || anyhow::Ok(self.current(cache)?.filter(|digest| Some(digest) != unwanted.as_ref()));
        if let Some(digest) = built()? {
            return Ok(digest);
        }
        // It is never committed, and so serves as the turn to build.
        let Claim::Vacant(work) = cache.claim(SHIPPED, &format!("{}-work", self.key)).await? else {
            anyhow::bail!("the cache is damaged; run `flashpan setup --clean`");
        };
        if let Some(digest) = built()? {
            return Ok(digest);
        }
        let digest = self.bootstrap(cache, &work).await?;
        let pointer = cache.shelf(SHIPPED)?.join(&self.key);
        fs::create_dir_all(&pointer)?;
        fs::write(work.dir.join(DIGEST), digest.to_string())?;
        fs::rename(work.dir.join(DIGEST), pointer.join(DIGEST))?;
        unwanted.filter(|old| *old != digest).map(|old| stale::retire(cache, &old)).transpose()?;
        Ok(digest)
    }

    async fn bootstrap(&self, cache: &Cache, work: &Staging) -> Result<Digest> {
        let dir = work.dir.join("entry");
        fs::create_dir(&dir)?;
        fs::write(dir.join("finish.sh"), &self.finish)?;
        let what = format!("the {} image", self.name);
        Script { what: &what, takes: &self.takes, needs: tools::FOR_IMAGES, text: BOOTSTRAP }
            .run(&dir, &[self.packages.join(",").into()])
            .await?;
        let digest = Digest::try_from(format!("sha256:{}", fs::read_to_string(dir.join(DIGEST))?.trim()))?;
        Tree::within(&dir).finish(&self.config).await?;
        if let Claim::Vacant(staging) = cache.claim(TREES, &tree::key(&digest)).await? {
            staging.adopt(&dir)?.commit().await?;
        }
        Ok(digest)
    }

    pub fn forget(&self, cache: &Cache) -> Result<()> {
        ensure!(cache.remove(SHIPPED, &self.key)?, "{} is being removed already", self.name);
        Ok(())
    }
}

//! A build stage: one `FROM` and the instructions that follow it.

use std::collections::BTreeSet;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use flashpan_host::spawn_detached;
use flashpan_image::name::Digest;
use flashpan_image::oci::MAX_LAYERS;
use flashpan_image::store::{ImageContents, ImageStore, Layer};
use flashpan_image::tree::{Tree, UnpackLimit};
use flashpan_layer::account::Account;
use flashpan_layer::prepare::{DEFAULT_PATH, default_env};
use flashpan_layer::{TreeOperation, normalize};
use flashpan_protocol::{GuestConfig, User};

use crate::copy_sources::{CopySources, Placement, add_dir};
use crate::lexer::Variables;

/// This is part of every cache key. Raise it when a step would make a different layer from the same inputs.
const CACHE_VERSION: &str = "1";

/// A `Stage` is an image under construction. Its layers are unpacked into a tree only when a step needs the tree.
#[derive(Debug)]
pub struct Stage {
    /// This is the name after `AS`, in lower case.
    pub alias: Option<String>,
    pub contents: ImageContents,
    /// These are the `ARG`s that the stage has declared.
    pub args: Variables,
    /// This directory holds the unpacked tree.
    pub dir: PathBuf,
    /// If this is set and there is no working directory, a `RUN` starts in its user's home instead of the root.
    pub starts_at_home: bool,
    /// This bounds what all layers may unpack to, including the base image's and the cached ones.
    pub total_unpack_limit: Option<UnpackLimit>,
    store: ImageStore,
    /// This counts the layers that the tree already has.
    unpacked_layers: usize,
}

impl Stage {
    /// Creates `dir`, and returns a stage that starts from `contents`.
    pub fn new(store: &ImageStore, dir: PathBuf, mut contents: ImageContents) -> Result<Stage> {
        // As in Docker, so that `ENV PATH=/more:$PATH` keeps the usual places.
        if !contents.config.config.env().contains_key("PATH") {
            contents.config.config.set_variable("PATH", DEFAULT_PATH);
        }
        std::fs::create_dir(&dir)?;
        Ok(Stage {
            alias: None,
            contents,
            args: Variables::new(),
            dir,
            starts_at_home: false,
            total_unpack_limit: None,
            store: store.clone(),
            unpacked_layers: 0,
        })
    }

    /// Returns the variables that instructions see. An `ENV` overrides an `ARG` of the same name.
    pub fn variables(&self) -> Variables {
        self.args.clone().into_iter().chain(self.contents.config.config.env()).collect()
    }

    /// Resolves `path` against the working directory. The result is relative to the root, and has no `.` or `..`.
    pub fn resolve_path(&self, path: &str) -> PathBuf {
        normalize(&Path::new(&self.contents.config.config.working_dir).join(path))
    }

    /// Returns the tree, with every layer so far unpacked.
    pub async fn tree(&mut self) -> Result<Tree> {
        self.unpack_pending(&mut UnpackLimit::UNLIMITED.clone()).await
    }

    /// Unpacks the layers that the tree lacks, within the stage's own limit or else within `unpack_limit`.
    async fn unpack_pending(&mut self, unpack_limit: &mut UnpackLimit) -> Result<Tree> {
        let tree = Tree::within(&self.dir);
        let unpack_limit = self.total_unpack_limit.as_mut().unwrap_or(unpack_limit);
        tree.unpack(&self.store, &self.contents.layers[self.unpacked_layers..], unpack_limit).await?;
        self.unpacked_layers = self.contents.layers.len();
        Ok(tree)
    }

    /// Returns the cache key of the layer that a step with these inputs makes on top of the layers so far. The
    /// `Debug` text of `inputs` is hashed, so a change to that text invalidates the cache.
    pub fn cache_key(&self, inputs: &impl std::fmt::Debug) -> String {
        let parent_layers: Vec<_> = self.contents.layers.iter().map(|layer| layer.diff_id.hex()).collect();
        Digest::of(format!("{CACHE_VERSION} {parent_layers:?} {inputs:?}").as_bytes()).hex().into()
    }

    /// Adds a layer, unless the layer is empty.
    pub fn push_layer(&mut self, layer: Layer) -> Result<()> {
        // Two blocks of zeroes are an archive with nothing in it.
        if layer.diff_id != Digest::of(&[0; 1024]) {
            ensure!(
                self.contents.layers.len() < MAX_LAYERS,
                "an image may have {MAX_LAYERS} layers; join some steps"
            );
            self.contents.layers.push(layer);
        }
        Ok(())
    }

    /// Adds a new layer, and caches it under `cache_key` once it has proved to unpack.
    pub async fn commit_layer(
        &mut self,
        cache_key: &str,
        layer: Layer,
        unpack_limit: &mut UnpackLimit,
    ) -> Result<()> {
        self.push_layer(layer.clone())?;
        self.unpack_pending(unpack_limit).await?;
        self.store.remember_step(cache_key, &layer)
    }

    /// Looks up `USER` or `USER:GROUP` in the tree.
    pub async fn account(&mut self, text: &str) -> Result<Account> {
        self.tree().await?.run_task(TreeOperation::Account(text.into()), None).await
    }

    /// Returns the directory in which this account's steps start, relative to the root.
    pub async fn start_dir(&mut self, account: &Account) -> Result<PathBuf> {
        let is_unset = self.starts_at_home && self.contents.config.config.working_dir.is_empty();
        match account.home.as_ref().filter(|_| is_unset) {
            Some(home) => {
                Ok(self.dirs_among(vec![normalize(home.as_ref())]).await?.pop_first().unwrap_or_default())
            }
            None => Ok(self.resolve_path(".")),
        }
    }

    /// Returns the configuration with which the guest agent starts a `RUN` as `user`.
    pub async fn guest_config(&mut self, user: &str) -> Result<GuestConfig> {
        let account = self.account(user).await?;
        let workspace = Path::new("/").join(self.start_dir(&account).await?);
        self.tree().await?.run_task::<()>(TreeOperation::MakeMountPoints, None).await?;
        Ok(GuestConfig {
            env: default_env(&account).into_iter().chain(self.variables()).collect(),
            python: None,
            label: None,
            user: account.user,
            workspace,
            home: "/".into(),
            is_build: true,
        })
    }

    /// Returns those of `paths` that are directories in the tree.
    pub async fn dirs_among(&mut self, paths: Vec<PathBuf>) -> Result<BTreeSet<PathBuf>> {
        let are_dirs: Vec<bool> =
            self.tree().await?.run_task(TreeOperation::AreDirs(paths.clone()), None).await?;
        Ok(paths.into_iter().zip(are_dirs).filter_map(|(path, is_dir)| is_dir.then_some(path)).collect())
    }

    /// Stores a layer that has whatever the tree lacks of `dir` and its ancestors, followed by any `files`.
    pub async fn write_layer(
        &mut self,
        dir: &Path,
        owner: User,
        files: Option<(CopySources, Placement)>,
    ) -> Result<Layer> {
        let mut missing: Vec<_> = dir.ancestors().map(Path::to_owned).collect();
        let present = self.dirs_among(missing.clone()).await?;
        missing.retain(|dir| !present.contains(dir));
        let write = move |tar| {
            let mut layer = tar::Builder::new(BufWriter::with_capacity(256 << 10, tar));
            for dir in missing.iter().rev() {
                add_dir(&mut layer, dir, owner)?;
            }
            if let Some((sources, placement)) = files {
                sources.append_to(&placement, &mut layer)?;
            }
            Ok(layer.into_inner()?.flush()?)
        };
        self.store.put_written(async |tar| spawn_detached(move || write(tar)).await).await
    }
}

//! One `FROM` and what follows it: layers, and a tree that is brought up to date only when a step needs it.

use std::collections::BTreeSet;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use flashpan_host::detached;
use flashpan_image::name::Digest;
use flashpan_image::oci::MAX_LAYERS;
use flashpan_image::store::{Contents, Layer, Store};
use flashpan_image::tree::{Allowance, Tree};
use flashpan_layer::account::Account;
use flashpan_layer::furnish::{PATH, usual_env};
use flashpan_layer::{Task, plain};
use flashpan_protocol::{GuestConfig, User};

use super::parcel::{Parcel, Placement, add_dir};
use super::words::Variables;

/// Raised when a step would make another layer than it did.
const CACHE_VERSION: &str = "1";

#[derive(Debug)]
pub struct Stage {
    pub alias: Option<String>,
    pub contents: Contents,
    pub args: Variables,
    pub dir: PathBuf,
    /// With no working directory a `RUN` starts in its user's home, and not in the root.
    pub starts_at_home: bool,
    /// What all its layers may unpack to, the base's and the cached ones included.
    pub room: Option<Allowance>,
    store: Store,
    /// How many of the layers the tree has.
    applied: usize,
}

impl Stage {
    pub fn new(store: &Store, dir: PathBuf, mut contents: Contents) -> Result<Stage> {
        // As in Docker, so that `ENV PATH=/more:$PATH` keeps the usual places.
        if !contents.config.config.env().contains_key("PATH") {
            contents.config.config.set_variable("PATH", PATH);
        }
        std::fs::create_dir(&dir)?;
        Ok(Stage {
            alias: None,
            contents,
            args: Variables::new(),
            dir,
            starts_at_home: false,
            room: None,
            store: store.clone(),
            applied: 0,
        })
    }

    /// `ENV` lies over `ARG`.
    pub fn variables(&self) -> Variables {
        self.args.clone().into_iter().chain(self.contents.config.config.env()).collect()
    }

    /// From the root, and without `.` or `..`.
    pub fn locate(&self, path: &str) -> PathBuf {
        plain(&Path::new(&self.contents.config.config.working_dir).join(path))
    }

    pub async fn tree(&mut self) -> Result<Tree> {
        self.catch_up(&mut Allowance::ANY.clone()).await
    }

    async fn catch_up(&mut self, allowance: &mut Allowance) -> Result<Tree> {
        let tree = Tree::within(&self.dir);
        let allowance = self.room.as_mut().unwrap_or(allowance);
        tree.unpack(&self.store, &self.contents.layers[self.applied..], allowance).await?;
        self.applied = self.contents.layers.len();
        Ok(tree)
    }

    /// Names the layer that a step with these inputs makes of the layers so far.
    pub fn key(&self, inputs: &impl std::fmt::Debug) -> String {
        let below: Vec<_> = self.contents.layers.iter().map(|layer| layer.diff_id.hex()).collect();
        Digest::of(format!("{CACHE_VERSION} {below:?} {inputs:?}").as_bytes()).hex().into()
    }

    pub fn push(&mut self, layer: Layer) -> Result<()> {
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

    /// A new layer is remembered only once it has proved to unpack.
    pub async fn admit(&mut self, key: &str, layer: Layer, allowance: &mut Allowance) -> Result<()> {
        self.push(layer.clone())?;
        self.catch_up(allowance).await?;
        self.store.remember_step(key, &layer)
    }

    pub async fn account(&mut self, text: &str) -> Result<Account> {
        self.tree().await?.ask(Task::Account(text.into()), None).await
    }

    /// Where a step of this account's starts, from the root.
    pub async fn start_dir(&mut self, account: &Account) -> Result<PathBuf> {
        let is_unset = self.starts_at_home && self.contents.config.config.working_dir.is_empty();
        match account.home.as_ref().filter(|_| is_unset) {
            Some(home) => {
                Ok(self.dirs_among(vec![plain(home.as_ref())]).await?.pop_first().unwrap_or_default())
            }
            None => Ok(self.locate(".")),
        }
    }

    /// How a `RUN` is to be started now.
    pub async fn guest(&mut self, user: &str) -> Result<GuestConfig> {
        let account = self.account(user).await?;
        let workspace = Path::new("/").join(self.start_dir(&account).await?);
        self.tree().await?.ask::<()>(Task::MountPoints, None).await?;
        Ok(GuestConfig {
            env: usual_env(&account).into_iter().chain(self.variables()).collect(),
            python: None,
            label: None,
            user: account.user,
            workspace,
            home: "/".into(),
            is_build: true,
        })
    }

    /// Those of the paths that are directories.
    pub async fn dirs_among(&mut self, paths: Vec<PathBuf>) -> Result<BTreeSet<PathBuf>> {
        let are_dirs: Vec<bool> = self.tree().await?.ask(Task::AreDirs(paths.clone()), None).await?;
        Ok(paths.into_iter().zip(are_dirs).filter_map(|(path, is_dir)| is_dir.then_some(path)).collect())
    }

    /// A layer that has what is missing of `dir` and the directories above it, and then any files.
    pub async fn layer_with(
        &mut self,
        dir: &Path,
        owner: User,
        files: Option<(Parcel, Placement)>,
    ) -> Result<Layer> {
        let mut missing: Vec<_> = dir.ancestors().map(Path::to_owned).collect();
        let present = self.dirs_among(missing.clone()).await?;
        missing.retain(|dir| !present.contains(dir));
        let write = move |tar| {
            let mut layer = tar::Builder::new(BufWriter::with_capacity(256 << 10, tar));
            missing.iter().rev().try_for_each(|dir| add_dir(&mut layer, dir, owner))?;
            files.map(|(parcel, placement)| parcel.place(&placement, &mut layer)).transpose()?;
            Ok(layer.into_inner()?.flush()?)
        };
        self.store.put_written(async |tar| detached(move || write(tar)).await).await
    }
}

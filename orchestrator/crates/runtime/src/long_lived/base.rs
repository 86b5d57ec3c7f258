//! The image under a long-lived sandbox. What is stored pins it, so that neither clearing the cache nor removing the
//! image loses anything.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use flashpan_backend::Backend;
use flashpan_host::store::copy::link_or_copy;
use flashpan_host::store::{cache, make_private_dir};
use flashpan_image::store::Contents;
use flashpan_image::{Found, Source};
use flashpan_protocol::GuestConfig;
use flashpan_types::policy::Tier;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::LongLivedSandboxes;
use crate::Tiers;

#[derive(Debug, Clone)]
pub enum Base {
    InUse(Arc<Backend>, Source),
    /// Its files are in [`pins`].
    Pinned(Arc<Pinned>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pinned {
    pub source: Source,
    pub memory_mib: u32,
    pub form: Form,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    /// Saved memory has read this very file, and a disk that was made again would differ.
    Disk { file: String, guest: GuestConfig },
    /// Each blob is named by its digest.
    Layers(Contents),
}

/// A jail can link only to a file on the cache's file system.
fn pins(tiers: &Tiers) -> PathBuf {
    tiers.scratch_dir().join("pins")
}

impl Pinned {
    fn files(&self) -> Vec<&str> {
        match &self.form {
            Form::Disk { file, .. } => vec![file],
            Form::Layers(contents) => contents.layers.iter().map(|layer| layer.blob.digest.hex()).collect(),
        }
    }
}

impl Base {
    /// From what is stored in `dir`.
    pub async fn open(residents: &LongLivedSandboxes, pinned: &Pinned, dir: &Path) -> Result<Base> {
        let (pools, source) = (&residents.scheduler.pools, &pinned.source);
        let is_current = matches!(pools.tiers.images.look_up(&source.name), Ok(Some(Found::Built(found))) if found == *source);
        if is_current
            && matches!(pinned.form, Form::Layers(_))
            && let Ok(pool) = pools.get(&pools.key(Tier::Container, &source.name, false)?).await
            && pool.backend().image().is_some_and(|image| image.digest == source.digest)
        {
            return Ok(Base::InUse(Arc::clone(pool.backend()), source.clone()));
        }
        let pins = pins(&pools.tiers);
        make_private_dir(&pins)?;
        block_in_place(|| {
            pinned.files().iter().try_for_each(|name| link_or_copy(&dir.join(name), &pins.join(name)))
        })?;
        Ok(Base::Pinned(Arc::new(pinned.clone())))
    }

    pub fn source(&self) -> &Source {
        match self {
            Base::InUse(_, source) => source,
            Base::Pinned(pinned) => &pinned.source,
        }
    }

    pub fn memory_mib(&self) -> u32 {
        match self {
            Base::InUse(backend, _) => backend.default_memory_mib(),
            Base::Pinned(pinned) => pinned.memory_mib,
        }
    }

    /// `None` for a container's.
    pub fn disk(&self, tiers: &Tiers) -> Option<(PathBuf, &GuestConfig)> {
        match self {
            Base::InUse(backend, _) => {
                let Backend::Vm(vms) = &**backend else { return None };
                Some((vms.disk.path.clone(), &vms.image.guest))
            }
            Base::Pinned(pinned) => {
                let Form::Disk { file, guest } = &pinned.form else { return None };
                Some((pins(tiers).join(file), guest))
            }
        }
    }

    pub async fn containers(&self, tiers: &Tiers) -> Result<Arc<Backend>> {
        match self {
            Base::InUse(backend, _) => Ok(Arc::clone(backend)),
            Base::Pinned(pinned) => {
                let Form::Layers(contents) = &pinned.form else { anyhow::bail!("it is a microVM's") };
                let image = tiers.images.revive(&pinned.source, contents, &pins(tiers)).await?;
                tiers.backend(Tier::Container, Some(image)).await.map(Arc::new)
            }
        }
    }

    /// Puts the image in `dir`, which is in the home.
    pub async fn pin(&self, residents: &LongLivedSandboxes, dir: &Path) -> Result<Pinned> {
        let tiers = &residents.scheduler.pools.tiers;
        let (source, memory_mib, _hold) =
            (self.source().clone(), self.memory_mib(), tiers.images.store.hold()?);
        let (form, files): (_, Vec<_>) = match (self, self.disk(tiers)) {
            (Base::Pinned(pinned), _) => {
                (pinned.form.clone(), pinned.files().iter().map(|name| pins(tiers).join(name)).collect())
            }
            (_, Some((disk, guest))) => {
                let file = format!("root-{}.ext4", cache::key(&[&cache::identity(&disk)?]));
                (Form::Disk { file, guest: guest.clone() }, vec![disk])
            }
            (_, None) => {
                // A shipped image is packed only once, and the others wait for that.
                let _turn = residents.packing.lock().await;
                let contents = tiers.images.contents(&source).await.context("keeping the sandbox's image")?;
                let blobs =
                    contents.layers.iter().map(|layer| tiers.images.store.path(&layer.blob.digest)).collect();
                (Form::Layers(contents), blobs)
            }
        };
        let pinned = Pinned { source, memory_mib, form };
        let shelves = [&residents.paused, &residents.snapshots];
        let others: Vec<_> =
            shelves.iter().flat_map(|shelf| shelf.ids().into_iter().map(|id| shelf.dir.join(id))).collect();
        for (name, file) in pinned.files().into_iter().zip(files) {
            // Where the home and the cache are on two file systems, one copy serves all.
            let is_linked =
                others.iter().any(|other| std::fs::hard_link(other.join(name), dir.join(name)).is_ok());
            (!is_linked).then(|| block_in_place(|| link_or_copy(&file, &dir.join(name)))).transpose()?;
        }
        Ok(pinned)
    }
}

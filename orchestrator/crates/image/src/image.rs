//! An image that is ready for sandboxes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use flashpan_host::store::cache::CacheEntry;
use flashpan_layer::prepare::PreparedTree;
use flashpan_protocol::{GuestConfig, PreloadConfig};
use flashpan_types::language;
use flashpan_types::policy::{DEFAULT_MEMORY_MIB, DEFAULT_STACK_MIB};

use crate::name::Digest;
use crate::oci;
use crate::open_layers::OpenLayers;
use crate::source::ResolvedImage;
use crate::support::{HARNESS, SUPPORT_DIR};
use crate::template;
use crate::tree::{Tree, TreeInfo};

/// An `Image` is an unpacked image, which is kept from removal while this value lives.
#[derive(Debug)]
pub struct Image {
    pub name: String,
    pub digest: Digest,
    /// This is a sandbox's default memory.
    pub memory_mib: u32,
    /// The agent gets this configuration in a sandbox of this image.
    pub guest: GuestConfig,
    pub labels: BTreeMap<String, String>,
    tree: PathBuf,
    /// This is `None` while the image is being built.
    _entry: Option<CacheEntry>,
    _layers: Option<Arc<OpenLayers>>,
}

impl Image {
    /// Opens the image whose tree is in the cache `entry`.
    pub(crate) fn open(
        source: &ResolvedImage,
        config: &oci::ImageConfig,
        entry: CacheEntry,
    ) -> Result<Image> {
        let PreparedTree { user, workspace, home, env } = TreeInfo::read(&entry)?.defaults;
        // The loaded interpreter runs the image's code with power over the sandboxes that it serves.
        let python = source.is_trusted.then(|| PreloadConfig {
            program: language::python().run[0].clone(),
            script: language::python().file.clone(),
            harness: format!("{SUPPORT_DIR}/{HARNESS}"),
            modules: config.preload(),
            stack_bytes: u64::from(DEFAULT_STACK_MIB) << 20,
        });
        Ok(Image {
            name: template::unqualified(&source.name).into(),
            digest: source.digest.clone(),
            memory_mib: config.memory_mib()?,
            guest: GuestConfig { env, python, label: None, user, workspace, home, is_build: false },
            labels: config.config.labels.clone(),
            tree: Tree::within(&entry.dir).path,
            _entry: Some(entry),
            _layers: None,
        })
    }

    /// Keeps `layers` open for as long as the image lives.
    pub(crate) fn with_layers(self, layers: Arc<OpenLayers>) -> Image {
        Image { _layers: Some(layers), ..self }
    }

    /// Returns the image that `tree` is between two steps of a build.
    pub fn unfinished(tree: &Tree, guest: GuestConfig) -> Image {
        Image {
            name: "the image so far".into(),
            digest: Digest::of(b""),
            memory_mib: DEFAULT_MEMORY_MIB,
            guest,
            labels: BTreeMap::new(),
            tree: tree.path.clone(),
            _entry: None,
            _layers: None,
        }
    }

    /// Returns the image as a directory, for containers.
    pub fn tree(&self) -> PathBuf {
        self.tree.clone()
    }
}

//! Root images and the guest kernel.
//!
//! What a user brought is kept as OCI blobs in the home. The tree that containers use and the disk that microVMs
//! use are made from those, or for a shipped image from its recipe, and kept in the cache.

#![forbid(unsafe_code)]

mod archive;
mod catalog;
pub mod compression;

mod credentials;
mod disk;
pub mod import;

pub mod kernel;
pub mod name;
pub mod oci;

pub mod pull;
mod registry;
mod script;
pub mod shipped;
pub mod stale;
pub mod store;
pub mod tree;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use flashpan_host::store::cache::Entry;
use flashpan_layer::furnish::Furnished;
use flashpan_protocol::{GuestConfig, Interpreter};
use flashpan_types::language;
use flashpan_types::policy::{DEFAULT_MEMORY_MIB, DEFAULT_STACK_MIB};
use serde::{Deserialize, Serialize};

pub use self::catalog::{Found, Images, Listed, Source};
pub use self::disk::CachedFile;
use self::name::Digest;

pub const BASE: &str = "base";

/// The cache's shelves whose keys hold an image's digest.
pub const TREES: &str = "images";
pub const DISKS: &str = "disks";
pub const SNAPSHOTS: &str = "snapshots";

/// Where an image has Flashpan's own files, and those files.
pub const SUPPORT: &str = "/usr/local/lib/flashpan";
pub const SUPPORT_FILES: [(&str, &str); 3] = [
    (HARNESS, include_str!("../../../../images/harness.py")),
    ("blocking-output.js", include_str!("../../../../images/blocking-output.js")),
    ("es2023.d.ts", include_str!("../../../../images/es2023.d.ts")),
];

pub const HARNESS: &str = "harness.py";

/// Kept beside a finished tree.
#[derive(Debug, Serialize, Deserialize)]
struct About {
    furnished: Furnished,
    bytes: u64,
}

impl About {
    const FILE: &str = "about.json";

    fn read(entry: &Entry) -> Result<About> {
        Ok(serde_json::from_slice(&std::fs::read(entry.dir.join(About::FILE))?)?)
    }
}

/// An image that is unpacked, and is kept from removal while this lives.
#[derive(Debug)]
pub struct Image {
    pub name: String,
    pub digest: Digest,
    pub memory_mib: u32,
    pub guest: GuestConfig,
    pub labels: BTreeMap<String, String>,
    tree: PathBuf,
    /// Absent while it is being built.
    _entry: Option<Entry>,
}

impl Image {
    fn open(source: &Source, config: &oci::Config, entry: Entry) -> Result<Image> {
        let Furnished { user, workspace, home, env } = About::read(&entry)?.furnished;
        // The loaded interpreter runs the image's code with power over the sandboxes that it serves.
        let python = source.is_trusted.then(|| Interpreter {
            program: language::python().run[0].clone(),
            script: language::python().file.clone(),
            harness: format!("{SUPPORT}/{HARNESS}"),
            modules: config.preload(),
            stack_bytes: u64::from(DEFAULT_STACK_MIB) << 20,
        });
        Ok(Image {
            name: source.name.clone(),
            digest: source.digest.clone(),
            memory_mib: config.memory_mib()?,
            guest: GuestConfig { env, python, label: None, user, workspace, home, is_build: false },
            labels: config.config.labels.clone(),
            tree: tree::Tree::within(&entry.dir).path,
            _entry: Some(entry),
        })
    }

    /// A tree between two steps of a build.
    pub fn unfinished(tree: &tree::Tree, guest: GuestConfig) -> Image {
        let (name, digest) = ("the image so far".into(), Digest::of(b""));
        Image {
            name,
            digest,
            memory_mib: DEFAULT_MEMORY_MIB,
            guest,
            labels: BTreeMap::new(),
            tree: tree.path.clone(),
            _entry: None,
        }
    }

    /// The image as a directory, for containers.
    pub fn tree(&self) -> PathBuf {
        self.tree.clone()
    }
}

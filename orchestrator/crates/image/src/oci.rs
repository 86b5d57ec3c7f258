//! The parts of the OCI image format that Flashpan uses. Docker's own format has the same shapes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use flashpan_types::policy::{DEFAULT_MEMORY_MIB, MEMORY_RANGE_MIB, null_as_default, quote};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::name::Digest;

/// This is the media type of an index.
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
/// This is the media type of a manifest.
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
/// This is the media type of an image's configuration.
pub const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
/// This is the media type of an uncompressed layer.
pub const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
/// This annotation of an index entry holds the image's name.
pub const NAME_ANNOTATION: &str = "org.opencontainers.image.ref.name";

/// This label holds a sandbox's default memory, in MiB.
pub const MEMORY_LABEL: &str = "flashpan.memory_mib";
/// This label lists the Python modules that are loaded ahead of time.
pub const PRELOAD_LABEL: &str = "flashpan.preload";
/// This label holds a sandbox's default number of CPUs.
pub const CPUS_LABEL: &str = "flashpan.cpus";
/// This label holds a template's start command.
pub const START_LABEL: &str = "flashpan.start";
/// This label holds the command that succeeds once a template's sandbox is ready.
pub const READY_LABEL: &str = "flashpan.ready";
/// This label holds the id of the one key that may see the image.
pub const OWNER_LABEL: &str = "flashpan.owner";

/// An index, a manifest or a configuration may have this many bytes.
pub const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
/// An image may have this many layers.
pub const MAX_LAYERS: usize = 256;
const MAX_SETTINGS_BYTES: usize = 48 << 10;

/// A `Descriptor` refers to a blob by its media type, digest and size.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl Descriptor {
    /// Returns a descriptor with no platform and no annotations.
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Descriptor {
        Descriptor {
            media_type: media_type.into(),
            digest,
            size,
            platform: None,
            annotations: BTreeMap::new(),
        }
    }
}

/// A `Platform` is the kind of machine that an image is for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    pub architecture: String,
    pub os: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    variant: Option<String>,
}

impl Platform {
    /// Returns this host's platform.
    pub fn host() -> Platform {
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        Platform { architecture: architecture.into(), os: "linux".into(), variant: None }
    }

    /// Returns `os/architecture`, escaped so that it is safe to show.
    pub fn name(&self) -> String {
        format!("{}/{}", self.os.escape_debug(), self.architecture.escape_debug())
    }

    fn runs_here(&self) -> bool {
        self.name() == Platform::host().name()
    }
}

/// An `Index` lists manifests: one image's for several platforms, or those of a layout's named images.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Index {
    pub schema_version: u32,
    #[serde(deserialize_with = "null_as_default")]
    pub manifests: Vec<Descriptor>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub annotations: BTreeMap<String, String>,
}

impl Index {
    /// Returns the entry for this host. It prefers the plainest variant, since every processor runs that.
    pub fn choose(&self) -> Result<&Descriptor> {
        let runnable =
            self.manifests.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::runs_here));
        // An entry that names no platform comes last.
        let best = runnable.min_by_key(|entry| {
            (entry.platform.is_none(), entry.platform.as_ref().map(|platform| &platform.variant))
        });
        best.with_context(|| {
            let platforms = self.manifests.iter().flat_map(|entry| &entry.platform);
            let offered: Vec<_> = platforms.take(20).map(Platform::name).collect();
            format!("it has no image for {}, only for {}", Platform::host().name(), offered.join(", "))
        })
    }
}

/// A `Manifest` lists one image's configuration and layers.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub schema_version: u32,
    #[serde(default)]
    pub media_type: String,
    pub config: Descriptor,
    #[serde(deserialize_with = "null_as_default")]
    pub layers: Vec<Descriptor>,
}

/// A `Document` is what a tag or a digest leads to in a registry: an index or a manifest.
#[derive(Debug)]
pub enum Document {
    Index(Index),
    Manifest(Box<Manifest>),
}

impl Document {
    /// Parses a document, and refuses a manifest of anything but a container image.
    pub fn parse(bytes: &[u8]) -> Result<Document> {
        let shape: serde_json::Value = parse("manifest", bytes)?;
        if shape.get("fsLayers").is_some() {
            bail!("its manifest has Docker's retired schema 1; push it again with a current tool");
        } else if shape.get("manifests").is_some() {
            return parse("index", bytes).map(Document::Index);
        }
        let manifest: Manifest = parse("manifest", bytes)?;
        ensure!(manifest.layers.len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers; squash some");
        let is_layer = |kind: &str| (kind.is_empty() || kind.contains(".tar")) && !kind.contains("encrypted");
        let foreign = manifest.layers.iter().map(|layer| &layer.media_type).find(|kind| !is_layer(kind));
        match foreign {
            Some(kind) => bail!("it is no container image, but holds {}", quote(kind)),
            None => Ok(Document::Manifest(manifest.into())),
        }
    }
}

/// Parses JSON that may start with a byte-order mark. `what` names the document in an error.
pub fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(bytes).with_context(|| format!("its {what} is not valid"))
}

/// An `ImageConfig` is an image's configuration.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(expecting = "struct Config")]
pub struct ImageConfig {
    #[serde(flatten)]
    platform: Platform,
    #[serde(default, deserialize_with = "null_as_default")]
    pub config: ContainerConfig,
    pub rootfs: RootFs,
}

/// A `ContainerConfig` is the part of the configuration that says how programs run in the image.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase", expecting = "struct Settings")]
pub struct ContainerConfig {
    #[serde(deserialize_with = "null_as_default")]
    pub user: String,
    #[serde(deserialize_with = "null_as_default")]
    env: Vec<String>,
    #[serde(deserialize_with = "null_as_default")]
    pub working_dir: String,
    #[serde(deserialize_with = "null_as_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shell: Option<Vec<String>>,
}

/// A `RootFs` is the configuration's list of layers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RootFs {
    #[serde(default, rename = "type")]
    kind: String,
    /// These are the digests of the decompressed layers.
    #[serde(default, deserialize_with = "null_as_default")]
    pub diff_ids: Vec<Digest>,
}

impl ContainerConfig {
    /// Returns the environment variables by name.
    pub fn env(&self) -> BTreeMap<String, String> {
        let pairs =
            self.env.iter().filter_map(|pair| pair.split_once('=')).filter(|(name, _)| !name.is_empty());
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// Sets an environment variable, replacing any earlier value.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.env.retain(|pair| pair.split('=').next() != Some(name));
        self.env.push(format!("{name}={value}"));
    }
}

impl Default for ImageConfig {
    fn default() -> ImageConfig {
        let rootfs = RootFs { kind: "layers".into(), diff_ids: Vec::new() };
        ImageConfig { platform: Platform::host(), config: ContainerConfig::default(), rootfs }
    }
}

impl ImageConfig {
    /// Fails if the image is for another platform, or has settings that a sandbox could not be given.
    pub fn check(&self) -> Result<()> {
        let own = self.platform.name();
        let host = Platform::host().name();
        ensure!(own == host, "it is for {own}, and this host is {host}; get the image for that");
        let ContainerConfig { user, env, working_dir, .. } = &self.config;
        let texts = || env.iter().chain([user, working_dir]).chain(self.config.labels.get(PRELOAD_LABEL));
        ensure!(texts().all(|text| !text.contains('\0')), "its configuration has a NUL byte");
        let size: usize = texts().map(|text| serde_json::json!(text).to_string().len() + 4).sum();
        ensure!(
            size <= MAX_SETTINGS_BYTES,
            "its environment exceeds {} KiB; keep large values in files",
            MAX_SETTINGS_BYTES >> 10
        );
        self.memory_mib()?;
        Ok(())
    }

    /// Returns a sandbox's default memory.
    pub fn memory_mib(&self) -> Result<u32> {
        let Some(text) = self.config.labels.get(MEMORY_LABEL) else { return Ok(DEFAULT_MEMORY_MIB) };
        // A microVM has this much in all, and its kernel needs some.
        text.parse().ok().filter(|mib| (128..=*MEMORY_RANGE_MIB.end()).contains(mib)).with_context(|| {
            format!(
                "the label {MEMORY_LABEL} is {}; give a number from 128 to {}",
                quote(text),
                MEMORY_RANGE_MIB.end()
            )
        })
    }

    /// Returns the Python modules that are loaded ahead of time.
    pub fn preload(&self) -> Vec<String> {
        let names = self.config.labels.get(PRELOAD_LABEL).into_iter().flat_map(|text| text.split([',', ' ']));
        names.filter(|name| !name.is_empty()).map(String::from).collect()
    }
}

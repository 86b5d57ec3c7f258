//! The image under a long-lived sandbox.
//!
//! A stored checkpoint pins its image: the image's files are linked into the checkpoint's directory, so that neither
//! clearing the cache nor removing the image loses the sandbox.

use std::sync::Arc;

use flashpan_image::ResolvedImage;
use flashpan_image::store::ImageContents;
use flashpan_protocol::GuestConfig;
use serde::{Deserialize, Serialize};

use crate::backend::Backend;
use crate::pinned_files::PinnedFileGuard;

/// A `SandboxImage` is the image that a long-lived sandbox runs on, and that its checkpoints are restored on.
#[derive(Debug, Clone)]
pub struct SandboxImage(pub(crate) ImageLocation);

/// `ImageLocation` says where the files of a [`SandboxImage`] are.
#[derive(Debug, Clone)]
pub(crate) enum ImageLocation {
    /// An open backend has them.
    Open { backend: Arc<Backend>, source: ResolvedImage },
    /// They came from a stored checkpoint, and are linked in the factory's directory of pinned files.
    Pinned { pinned: Arc<PinnedImage>, _files: Arc<[PinnedFileGuard]> },
}

/// A `PinnedImage` describes the copy of an image that lies beside a stored checkpoint. The caller stores it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PinnedImage {
    pub source: ResolvedImage,
    pub(crate) memory_mib: u32,
    pub(crate) form: PinnedForm,
}

/// `PinnedForm` says which files make up a pinned image.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PinnedForm {
    /// A microVM's root disk. Saved memory has read this very file, and a disk that was made again would differ.
    Disk { file: String, guest: GuestConfig },
    /// A container's layers. Each file is named by its digest.
    Layers(ImageContents),
    #[cfg(feature = "fake")]
    Fake,
}

impl SandboxImage {
    /// Returns the image that `backend` was opened on, which `source` names. It is `None` if there is no such image.
    pub fn of(backend: &Arc<Backend>, source: Option<ResolvedImage>) -> Option<SandboxImage> {
        #[cfg(feature = "fake")]
        let source = match backend.kind {
            crate::backend::BackendKind::Fake(_) => Some(crate::fake::image_source()),
            _ => source,
        };
        Some(SandboxImage(ImageLocation::Open { backend: Arc::clone(backend), source: source? }))
    }

    /// Returns the image's name and digest.
    pub fn source(&self) -> &ResolvedImage {
        match &self.0 {
            ImageLocation::Open { source, .. } => source,
            ImageLocation::Pinned { pinned, .. } => &pinned.source,
        }
    }

    /// Returns the memory that a sandbox of this image gets if its limits name none.
    pub fn default_memory_mib(&self) -> u32 {
        match &self.0 {
            ImageLocation::Open { backend, .. } => backend.default_memory_mib(),
            ImageLocation::Pinned { pinned, .. } => pinned.memory_mib,
        }
    }

    /// Returns one of the image's labels. An image that came from a stored checkpoint has none.
    pub fn label(&self, name: &str) -> Option<&str> {
        match &self.0 {
            ImageLocation::Open { backend, .. } => backend.image()?.labels.get(name).map(String::as_str),
            ImageLocation::Pinned { .. } => None,
        }
    }
}

impl PinnedImage {
    /// Returns whether the checkpoint can be restored on any open backend of the same image, which spares unpacking
    /// the pinned copy.
    pub fn is_interchangeable(&self) -> bool {
        matches!(self.form, PinnedForm::Layers(_))
    }

    /// Returns the names of the image's files.
    pub(crate) fn file_names(&self) -> Vec<&str> {
        match &self.form {
            PinnedForm::Disk { file, .. } => vec![file],
            PinnedForm::Layers(contents) => {
                contents.layers.iter().map(|layer| layer.blob.digest.hex()).collect()
            }
            #[cfg(feature = "fake")]
            PinnedForm::Fake => Vec::new(),
        }
    }
}

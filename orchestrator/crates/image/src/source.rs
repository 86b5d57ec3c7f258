//! The identity of an image, as a lookup of its name finds it.

use serde::{Deserialize, Serialize};

use crate::name::Digest;

/// A `ResolvedImage` is what an image's name stands for at one moment.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ResolvedImage {
    pub name: String,
    pub digest: Digest,
    /// The operator vouches for the image's code, so its Python may be loaded ahead of time. Shipped images are trusted.
    pub is_trusted: bool,
}

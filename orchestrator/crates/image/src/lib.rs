//! Root images and the guest kernel.
//!
//! What a user brought is kept as OCI blobs in the home. The tree that containers use and the disk that microVMs
//! use are made from those, or for a shipped image from its recipe, and kept in the cache.

#![forbid(unsafe_code)]

mod archive;
mod cache_kinds;
mod cached_file;
mod catalog;
pub mod compression;
mod credentials;
mod disk;
#[cfg(test)]
mod golden_tests;
mod image;
pub mod import;
pub mod kernel;
pub mod name;
pub mod oci;
mod open_layers;
mod origin;
pub mod pull;
mod registry;
mod script;
pub mod shipped;
mod source;
pub mod stale;
pub mod store;
mod support;
pub mod template;
pub mod tree;
mod unpack_limit;

pub use self::cache_kinds::{DISKS, SNAPSHOTS, TREES};
pub use self::cached_file::CachedFile;
pub use self::catalog::{ImageCatalog, ImageListing, ImageLookup};
pub use self::image::Image;
pub use self::shipped::BASE;
pub use self::source::ResolvedImage;
pub use self::support::{HARNESS, SUPPORT_DIR, SUPPORT_FILES};

//! The kinds of cache entry that are made from an image. Each key holds the image's short digest.

/// Entries of this kind are unpacked images.
pub const TREES: &str = "images";
/// Entries of this kind are microVMs' root disks.
pub const DISKS: &str = "disks";
/// Entries of this kind are snapshots of booted microVMs.
pub const SNAPSHOTS: &str = "snapshots";

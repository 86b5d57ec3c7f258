//! This crate unpacks image layers into directory trees, and packs trees into layers.
//!
//! Layers and trees are both untrusted. Every function takes the tree's root, and resolves a symbolic link in the
//! tree as a sandbox would. Nothing else may change the tree meanwhile.

#![forbid(unsafe_code)]

pub mod account;
mod flush;
mod format;
mod ignore;
mod operation;
mod pack;
pub mod pax;
pub mod prepare;
mod resolve;
pub mod select;
mod unpack;

pub use self::flush::flush;
pub use self::format::XATTR_KEY_PREFIX;
pub use self::ignore::DockerIgnore;
pub use self::operation::TreeOperation;
pub use self::pack::{PackEntry, TarPacker};
pub use self::resolve::{is_dir, normalize, resolve};
pub use self::unpack::{MAX_DEPTH, UnpackLimits, UnpackReport, apply};

//! Image layers, and the trees that they make.
//!
//! A layer and a tree are both untrusted. Every function takes the tree's root, and reads a link in it as a
//! sandbox would. Nothing else may change the tree meanwhile.

#![forbid(unsafe_code)]

pub mod account;
pub mod furnish;
mod ignore;
mod pack;
pub mod pax;
mod resolve;
pub mod select;
mod unpack;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::ignore::Ignore;
pub use self::pack::{Item, Packer};
pub use self::resolve::{is_dir, plain, resolve};
pub use self::unpack::{Applied, Bounds, MAX_DEPTH, apply};

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";

/// What a tar's extended header puts before the name of an attribute.
pub const XATTR_KEY: &str = "SCHILY.xattr.";

/// What the agent can do to a tree, as the root of its ids and with the tree as its `/`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    /// Reads a layer from the stream. Answered by [`Applied`].
    Apply(Bounds),
    /// Writes the whole tree to the stream.
    Pack,
    /// Writes [`select::sources`] to the stream. Answered by [`select::Selection::is_one_file`].
    Copy(Vec<String>),
    /// Answered by [`is_dir`] of each.
    AreDirs(Vec<PathBuf>),
    /// Answered by an [`account::Account`].
    Account(String),
    MountPoints,
    /// Answered by [`furnish::Furnished`].
    Furnish(furnish::Plan),
    /// Answered by the bytes that its files take.
    Measure,
}

/// The others belong to the host's security modules, or would steer the overlay that sandboxes see.
fn is_carried(attribute: &[u8]) -> bool {
    attribute == b"security.capability"
        || attribute.starts_with(b"system.posix_acl_")
        || (attribute.starts_with(b"user.") && !attribute.starts_with(b"user.overlay."))
}

//! These are the conventions by which a layer's tar records removals and extended attributes.

/// An entry whose name has this prefix is a whiteout: it removes the file that the rest of its name names.
pub(crate) const WHITEOUT_PREFIX: &str = ".wh.";

/// An entry with this name removes everything that earlier layers put in its directory.
pub(crate) const OPAQUE_WHITEOUT: &str = ".wh..wh..opq";

/// A PAX record for an extended attribute has this prefix before the attribute's name.
pub const XATTR_KEY_PREFIX: &str = "SCHILY.xattr.";

/// Returns whether layers keep the extended attribute `name`. The others belong to the host's security modules, or
/// would change the behaviour of the overlay that sandboxes see.
pub(crate) fn is_preserved_xattr(name: &[u8]) -> bool {
    name == b"security.capability"
        || name.starts_with(b"system.posix_acl_")
        || (name.starts_with(b"user.") && !name.starts_with(b"user.overlay."))
}

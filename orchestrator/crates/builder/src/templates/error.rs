//! The error of a request about templates.

use flashpan_types::policy::InvalidRequest;

/// An uploaded archive may have this many bytes.
pub const MAX_UPLOAD_BYTES: u64 = 1 << 30;

/// A `TemplateError` says why a request about templates was refused or failed.
#[derive(Debug, thiserror::Error)]
pub enum TemplateError {
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error("{0}")]
    NotFound(String),
    /// The template is the operator's, or the owner has no room for more.
    #[error("{0}")]
    Forbidden(String),
    /// The name is reserved, or is that of one of the operator's images.
    #[error("{0}")]
    NameTaken(String),
    /// The owner's builds under way use up a limit, so a retry may succeed.
    #[error("{0}")]
    Busy(String),
    /// An uploaded archive exceeds its limit.
    #[error("the archive exceeds {} MiB; copy less in one step", MAX_UPLOAD_BYTES >> 20)]
    UploadTooLarge,
    /// The server failed.
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
}

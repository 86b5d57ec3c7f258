//! Why a run has no outcome. Nothing that a program does leads here.

use std::time::Duration;

use flashpan_backend::agent::Refused;
use flashpan_host::store::room::DiskFull;
use flashpan_host::{HostError, with_cure};
use flashpan_protocol::Blame;
use flashpan_types::policy::{InvalidRequest, RunSpec, Tier, quote};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error("the server is at capacity and its queue is full; retry shortly")]
    QueueFull,
    #[error("the server is at capacity, and this request waited {} s; retry shortly", .0.as_secs())]
    QueueTimeout(Duration),
    #[error(
        "this server runs tier {own} and refuses the weaker {asked}; start it with `--allow-tier {asked}`"
    )]
    TierForbidden { own: Tier, asked: Tier },
    #[error("tier {0} is being set up on this server; retry shortly")]
    TierPreparing(Tier),
    #[error("tier {0} does not work on this server: {1}")]
    TierUnavailable(Tier, String),
    #[error("the image {name} is being {work}; retry shortly")]
    ImagePreparing { name: String, work: String },
    #[error("{0}")]
    ImageUnavailable(String),
    #[error("there is no {0} {1}; it may have been killed, or have run out of time")]
    NotFound(&'static str, String),
    /// It is not in a state for that. The first is the code.
    #[error("{1}")]
    Conflict(&'static str, String),
    #[error("{0}")]
    Full(String),
    /// The owner of some work is not known, or is a key whose ceilings cannot be applied.
    #[error("{0}")]
    KeyUnavailable(String),
    #[error(transparent)]
    Unenforceable(HostError),
    #[error("the code, files and shares do not fit the disk; raise `limits.disk_mib`")]
    DiskTooSmall,
    #[error(transparent)]
    DiskFull(#[from] DiskFull),
    #[error("nothing is run or answered without a receipt, and {}", with_cure(.0))]
    Unrecorded(anyhow::Error),
    #[error("the sandbox failed, through no fault of the program: {}", with_cure(.0))]
    Broken(anyhow::Error),
}

impl Error {
    /// Tells what the caller can mend from what broke, which `explain` adds to.
    pub(super) fn sort(
        error: anyhow::Error,
        job: &RunSpec,
        explain: impl FnOnce(anyhow::Error) -> anyhow::Error,
    ) -> Error {
        match error.downcast_ref() {
            Some(Refused { blame: Blame::DiskFull, .. }) => Error::DiskTooSmall,
            Some(Refused { blame: Blame::Policy, message }) => InvalidRequest::policy(message).into(),
            Some(Refused { blame: Blame::Image, message }) => {
                let (image, language) = (quote(job.image_name()), &job.language.name);
                let cure = "name an image that has it, or another language";
                let message = format!("the image {image} cannot run {language}, since {message}; {cure}");
                InvalidRequest::new("language_unavailable", message).into()
            }
            _ => error
                .downcast()
                .map(Error::Invalid)
                .or_else(|error| error.downcast().map(Error::Unenforceable))
                .unwrap_or_else(|error| Error::Broken(explain(error))),
        }
    }

    /// Whether waiting is the whole cure.
    pub fn is_transient(&self) -> bool {
        matches!(self, Error::TierPreparing(_) | Error::ImagePreparing { .. })
    }

    /// Its name in answers and in the audit log.
    pub fn code(&self) -> &'static str {
        match self {
            Error::Invalid(invalid) => invalid.code,
            Error::QueueFull | Error::QueueTimeout(_) | Error::Full(_) => "overloaded",
            Error::NotFound("sandbox", _) => "sandbox_not_found",
            Error::NotFound(..) => "not_found",
            Error::Conflict(code, _) => code,
            Error::KeyUnavailable(_) => "keys_unavailable",
            Error::TierForbidden { .. } => "tier_forbidden",
            Error::TierPreparing(_) => "tier_preparing",
            Error::TierUnavailable(..) => "tier_unavailable",
            Error::ImagePreparing { .. } => "image_preparing",
            Error::ImageUnavailable(_) => "image_unavailable",
            Error::Unenforceable(_) => "unenforceable",
            Error::DiskTooSmall => "files_too_large",
            Error::DiskFull(_) => "disk_full",
            Error::Unrecorded(_) => "audit_failed",
            Error::Broken(_) => "sandbox_failed",
        }
    }
}

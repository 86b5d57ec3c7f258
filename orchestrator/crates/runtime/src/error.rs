//! Why a request to the runtime has failed. Nothing that a program does in its sandbox leads here.

use std::time::Duration;

use flashpan_backend::agent::AgentError;
use flashpan_backend::{Sandbox, flatten_error};
use flashpan_host::store::disk_reserve::DiskFull;
use flashpan_host::{HostError, with_cure};
use flashpan_protocol::FailureKind;
use flashpan_types::policy::{InvalidRequest, RunSpec, Tier, quote};

/// A `RuntimeError` says why a run has no outcome, or why a request about a long-lived sandbox failed.
#[derive(Debug, thiserror::Error)]
pub enum RuntimeError {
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
    /// The fields are the kind of thing, such as `sandbox`, and its id.
    #[error("there is no {0} {1}; it may have been killed, or have run out of time")]
    NotFound(&'static str, String),
    /// The thing is not in a state for the request. The fields are the error's code and its message.
    #[error("{1}")]
    Conflict(&'static str, String),
    /// A limit on how many things may exist has been reached.
    #[error("{0}")]
    Full(String),
    /// The owner of some work is not known, or is a key whose ceilings cannot be applied.
    #[error("{0}")]
    KeyUnavailable(String),
    /// A limit or a control that was asked for cannot be enforced here.
    #[error(transparent)]
    Unenforceable(HostError),
    #[error("the code, files and shares do not fit the disk; raise `limits.disk_mib`")]
    DiskTooSmall,
    /// A disk of the host's is nearly full.
    #[error(transparent)]
    DiskFull(#[from] DiskFull),
    /// The audit log could not be written.
    #[error("nothing is run or answered without a receipt, and {}", with_cure(.0))]
    AuditLogFailed(anyhow::Error),
    /// The sandbox or the host failed.
    #[error("the sandbox failed, through no fault of the program: {}", with_cure(&flatten_error(.0).into()))]
    SandboxFailed(anyhow::Error),
}

impl RuntimeError {
    /// Tells a sandbox's failure that the caller can mend from one in which something broke, which `explain` adds to.
    pub(crate) fn from_sandbox(
        error: anyhow::Error,
        explain: impl FnOnce(anyhow::Error) -> anyhow::Error,
    ) -> RuntimeError {
        match error.downcast_ref() {
            Some(AgentError { blame: FailureKind::DiskFull, .. }) => RuntimeError::DiskTooSmall,
            Some(AgentError { blame: FailureKind::Policy, message }) => {
                InvalidRequest::policy(message).into()
            }
            _ => error
                .downcast()
                .map(RuntimeError::Invalid)
                .or_else(|error| error.downcast().map(RuntimeError::Unenforceable))
                .unwrap_or_else(|error| RuntimeError::SandboxFailed(explain(error))),
        }
    }

    /// Does as [`RuntimeError::from_sandbox`] for a failed run, whose image may also lack its language.
    pub(crate) fn from_run(error: anyhow::Error, spec: &RunSpec, sandbox: &Sandbox) -> RuntimeError {
        let Some(AgentError { blame: FailureKind::Image, message }) = error.downcast_ref() else {
            return RuntimeError::from_sandbox(error, |error| sandbox.explain(error));
        };
        let image = quote(spec.image_name());
        let language = &spec.language.name;
        let cure = "name an image that has it, or another language";
        let message = format!("the image {image} cannot run {language}, since {message}; {cure}");
        InvalidRequest::new("language_unavailable", message).into()
    }

    /// Returns whether the same request will succeed once the server has finished preparing for it.
    pub fn is_transient(&self) -> bool {
        matches!(self, RuntimeError::TierPreparing(_) | RuntimeError::ImagePreparing { .. })
    }

    /// Returns the error's code, as answers and the audit log give it.
    pub fn code(&self) -> &'static str {
        match self {
            RuntimeError::Invalid(invalid) => invalid.code,
            RuntimeError::QueueFull | RuntimeError::QueueTimeout(_) | RuntimeError::Full(_) => "overloaded",
            RuntimeError::NotFound("sandbox", _) => "sandbox_not_found",
            RuntimeError::NotFound(..) => "not_found",
            RuntimeError::Conflict(code, _) => code,
            RuntimeError::KeyUnavailable(_) => "keys_unavailable",
            RuntimeError::TierForbidden { .. } => "tier_forbidden",
            RuntimeError::TierPreparing(_) => "tier_preparing",
            RuntimeError::TierUnavailable(..) => "tier_unavailable",
            RuntimeError::ImagePreparing { .. } => "image_preparing",
            RuntimeError::ImageUnavailable(_) => "image_unavailable",
            RuntimeError::Unenforceable(_) => "unenforceable",
            RuntimeError::DiskTooSmall => "files_too_large",
            RuntimeError::DiskFull(_) => "disk_full",
            RuntimeError::AuditLogFailed(_) => "audit_failed",
            RuntimeError::SandboxFailed(_) => "sandbox_failed",
        }
    }
}

//! Pins the code and the HTTP status of the errors that no single request can cause. `tests/test_golden.py` pins the
//! others.

use std::time::Duration;

use anyhow::anyhow;
use flashpan_host::HostError;
use flashpan_runtime::RuntimeError;
use flashpan_types::policy::Tier;

use crate::error::ApiError;

#[track_caller]
fn assert_answer(error: RuntimeError, status: u16, code: &str) {
    let body = ApiError::from(error).body;
    assert_eq!((body.code, body.error_code.as_str()), (status, code));
}

#[test]
fn errors_keep_their_codes_and_statuses() {
    let host_error = HostError { cause: String::new(), cure: String::new() };
    assert_answer(RuntimeError::QueueFull, 429, "overloaded");
    assert_answer(RuntimeError::QueueTimeout(Duration::ZERO), 429, "overloaded");
    assert_answer(RuntimeError::Full(String::new()), 429, "overloaded");
    assert_answer(RuntimeError::TierPreparing(Tier::Vm), 503, "tier_preparing");
    assert_answer(RuntimeError::TierUnavailable(Tier::Vm, String::new()), 400, "tier_unavailable");
    assert_answer(
        RuntimeError::ImagePreparing { name: String::new(), work: String::new() },
        503,
        "image_preparing",
    );
    assert_answer(RuntimeError::ImageUnavailable(String::new()), 503, "image_unavailable");
    assert_answer(RuntimeError::Unenforceable(host_error), 400, "unenforceable");
    assert_answer(RuntimeError::DiskTooSmall, 413, "files_too_large");
    assert_answer(RuntimeError::AuditLogFailed(anyhow!("a cause")), 500, "audit_failed");
    assert_answer(RuntimeError::SandboxFailed(anyhow!("a cause")), 500, "sandbox_failed");
}

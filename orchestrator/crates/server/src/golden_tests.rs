//! Pins the code and the HTTP status of the errors that no single request can cause. `tests/test_golden.py` pins the
//! others.

use std::time::Duration;

use anyhow::anyhow;
use flashpan_host::HostError;
use flashpan_runtime::Error;
use flashpan_types::policy::Tier;

use crate::error::ApiError;

#[track_caller]
fn assert_answer(error: Error, status: u16, code: &str) {
    let body = ApiError::from(error).body;
    assert_eq!((body.code, body.error_code.as_str()), (status, code));
}

#[test]
fn errors_keep_their_codes_and_statuses() {
    let host_error = HostError { cause: String::new(), cure: String::new() };
    assert_answer(Error::QueueFull, 429, "overloaded");
    assert_answer(Error::QueueTimeout(Duration::ZERO), 429, "overloaded");
    assert_answer(Error::Full(String::new()), 429, "overloaded");
    assert_answer(Error::TierPreparing(Tier::Vm), 503, "tier_preparing");
    assert_answer(Error::TierUnavailable(Tier::Vm, String::new()), 400, "tier_unavailable");
    assert_answer(Error::ImagePreparing { name: String::new(), work: String::new() }, 503, "image_preparing");
    assert_answer(Error::ImageUnavailable(String::new()), 503, "image_unavailable");
    assert_answer(Error::Unenforceable(host_error), 400, "unenforceable");
    assert_answer(Error::DiskTooSmall, 413, "files_too_large");
    assert_answer(Error::Unrecorded(anyhow!("a cause")), 500, "audit_failed");
    assert_answer(Error::Broken(anyhow!("a cause")), 500, "sandbox_failed");
}

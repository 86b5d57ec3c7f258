//! Formats times and ids as E2B's clients expect them.

use std::time::SystemTime;

/// Formats `time` by RFC 3339, with milliseconds.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// Formats the first 32 digits of `hex` as a UUID, which is how E2B's clients parse a build's id.
pub(super) fn uuid(hex: &str) -> String {
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..32]].join("-")
}

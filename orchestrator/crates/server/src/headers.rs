//! The HTTP headers and media types that several routes use.

use axum::http::{HeaderMap, HeaderName, header};

/// This header carries the id of a run's receipt, or of a refusal's record.
pub const RECEIPT: HeaderName = HeaderName::from_static("flashpan-receipt");
/// This header carries the id by which a request is found in the log.
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// This header carries an API key.
pub const API_KEY: &str = "x-api-key";
/// This header lets a client repeat a request without making a second job or sandbox.
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
/// This header of an E2B list says where the next page starts.
pub const NEXT_TOKEN: &str = "x-next-token";
/// This header says whether the client reached the server by TLS.
pub const FORWARDED_PROTO: &str = "x-forwarded-proto";

/// This is the media type of a stream of JSON lines.
pub const NDJSON: &str = "application/x-ndjson";

/// Returns a header's value, if it is there and is ASCII.
pub fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Says whether the `Accept` header asks for a stream of JSON lines.
pub fn accepts_ndjson(headers: &HeaderMap) -> bool {
    let accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    accepted.flat_map(|types| types.split(',')).any(is_ndjson_range)
}

fn is_ndjson_range(media_range: &str) -> bool {
    let mut parts = media_range.split(';').map(str::trim);
    parts.next().is_some_and(|name| name.eq_ignore_ascii_case(NDJSON))
        && !parts.any(|part| part.strip_prefix("q=").is_some_and(|weight| weight.parse() == Ok(0.0)))
}

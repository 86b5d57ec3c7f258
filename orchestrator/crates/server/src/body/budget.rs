//! The limit on the memory that buffered request bodies and unread answers may take together.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use flashpan_host::scaled_timeout;
use flashpan_runtime::{Permit, Principal, Quota};
use flashpan_types::policy::InvalidRequest;
use http_body_util::BodyExt;
use serde::Serialize;

use super::stream::{discard, drain};
use crate::error::ApiError;

const MAX_BODY_BYTES: usize = 64 << 20;
const BUDGET_BYTES: usize = 16 * MAX_BODY_BYTES;

/// The `BodyBudget` counts the bytes that the server holds for its callers. Its clones share the count.
#[derive(Debug, Clone)]
pub struct BodyBudget(Arc<Quota>);

/// A `BufferedBody` is a request's whole body.
#[derive(Debug)]
pub struct BufferedBody {
    pub bytes: Vec<u8>,
    /// The permit counts the bytes against the budget. Hold it for as long as anything made from them.
    pub permit: Permit,
}

impl Default for BodyBudget {
    fn default() -> BodyBudget {
        BodyBudget(Arc::new(Quota::new(BUDGET_BYTES)))
    }
}

impl BodyBudget {
    /// Opens an empty permit that can grow to the caller's share of the budget.
    pub fn open_permit(&self, caller: &Principal) -> Permit {
        self.0.open(caller, caller.share_of(BUDGET_BYTES).max(MAX_BODY_BYTES))
    }

    /// Reads the request's body into memory, at the caller's expense.
    pub async fn read(&self, caller: &Principal, request: Request) -> Result<BufferedBody, ApiError> {
        if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
            discard(request);
            return Err(too_large());
        }
        let mut body = request.into_body();
        let reading = read_to_end(&mut body, self.open_permit(caller));
        let Ok(buffered) = tokio::time::timeout(scaled_timeout(60), reading).await else {
            let message = "the request body did not arrive in time; send it faster";
            return Err(InvalidRequest::new("body_timeout", message).into());
        };
        if buffered.is_err() {
            drain(body);
        }
        buffered
    }
}

async fn read_to_end(body: &mut Body, mut permit: Permit) -> Result<BufferedBody, ApiError> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| {
            InvalidRequest::new("invalid_body", "the request body was cut short; send it again")
        })?;
        let Some(data) = frame.data_ref() else { continue };
        if bytes.len() + data.len() > MAX_BODY_BYTES {
            return Err(too_large());
        }
        if !permit.try_grow(data.len()) {
            let message = "the server is holding too many large requests and unread answers; retry shortly";
            return Err(ApiError::overloaded(message));
        }
        bytes.extend_from_slice(data);
    }
    Ok(BufferedBody { bytes, permit })
}

fn too_large() -> ApiError {
    let limit = MAX_BODY_BYTES >> 20;
    ApiError::body_too_large(format!("the request body exceeds the limit of {limit} MiB; send less"))
}

/// Returns the bytes of an answer, which count against `permit` until the caller has read them.
pub fn charged_bytes(bytes: Vec<u8>, mut permit: Permit) -> Bytes {
    struct Charged {
        bytes: Vec<u8>,
        _permit: Permit,
    }
    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    permit.force_grow(bytes.len());
    Bytes::from_owner(Charged { bytes, _permit: permit })
}

/// Returns a JSON response that counts against `permit` until the caller has read it.
pub fn json_response(value: &impl Serialize, permit: Permit) -> Response {
    let bytes = serde_json::to_vec(value).expect("an answer's keys are all strings");
    ([(header::CONTENT_TYPE, "application/json")], charged_bytes(bytes, permit)).into_response()
}

//! The limit on the memory that requests, streams and unread answers may take together.
//!
//! Whatever can be refused is refused at a key's share. A run's output cannot be, so it may overdraw the share, and the
//! scheduler then starts no more of that key's runs until its caller has read enough.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use flashpan_host::scaled_timeout;
use flashpan_runtime::{Permit, Principal, Quota, Scheduler};
use flashpan_types::policy::InvalidRequest;
use http_body_util::BodyExt;

use super::parse_cost::ParseCost;
use super::stream::{discard, drain};
use crate::error::ApiError;

const MAX_BODY_BYTES: usize = 64 << 20;
/// A body's values may take this much once they are parsed, beside their text.
const MAX_PARSE_COST: usize = 16 << 20;
const MIN_BUDGET_MIB: u64 = 128;
const MAX_BUDGET_MIB: u64 = 4096;
/// This covers a stream's fixed buffers: a window to the agent or to another node, and the pieces on their way.
const STREAM_BYTES: usize = 1 << 20;
/// A body that controls a sandbox is not counted up to this size. A connection holds only one, and those are counted.
const SMALL_BODY_BYTES: usize = 8 << 10;

/// The `BodyBudget` counts the bytes that the server holds for its callers. Its clones share the count.
#[derive(Debug, Clone)]
pub struct BodyBudget(Quota);

/// A `BufferedBody` is a request's whole body.
#[derive(Debug)]
pub struct BufferedBody {
    pub bytes: Vec<u8>,
    /// The permit counts the bytes against the budget. Hold it for as long as anything made from them.
    pub permit: Permit,
}

/// A `StreamPermit` counts one stream's fixed buffers, until its last clone is dropped.
#[derive(Debug, Clone)]
pub struct StreamPermit {
    _permit: Arc<Permit>,
}

impl BodyBudget {
    /// Returns the budget for a host with `memory_mib` in all, and has `scheduler` hold back the keys that overdraw it.
    ///
    /// It is an eighth of the memory, because a request is copied a few times while it is parsed and run.
    pub fn start(memory_mib: u64, scheduler: &Scheduler) -> BodyBudget {
        let bytes = (memory_mib / 8).clamp(MIN_BUDGET_MIB, MAX_BUDGET_MIB) << 20;
        let quota = Quota::new(usize::try_from(bytes).unwrap_or(usize::MAX));
        scheduler.hold_back_overdrawn(&quota);
        BodyBudget(quota)
    }

    /// Opens an empty permit that can grow to the caller's share of the budget. Any share fits the largest body.
    pub fn open_permit(&self, caller: &Principal) -> Permit {
        self.0.open_share(caller, MAX_BODY_BYTES + MAX_PARSE_COST + STREAM_BYTES)
    }

    /// Counts one more stream against the caller, or refuses it.
    pub fn open_stream(&self, caller: &Principal) -> Result<StreamPermit, ApiError> {
        let mut permit = self.open_permit(caller);
        reserve(&mut permit, STREAM_BYTES)?;
        Ok(StreamPermit { _permit: Arc::new(permit) })
    }

    /// Does as [`BodyBudget::open_stream`], but lets a caller whose share is full make such calls one at a time.
    pub async fn open_stream_in_turn(&self, caller: &Principal) -> Result<StreamPermit, ApiError> {
        let mut permit = self.open_permit(caller);
        // If no turn came, the permit is still empty, and what follows refuses the call.
        let _ = tokio::time::timeout(scaled_timeout(2), permit.grow_in_turn(STREAM_BYTES)).await;
        reserve(&mut permit, STREAM_BYTES)?;
        Ok(StreamPermit { _permit: Arc::new(permit) })
    }

    /// Reads the request's body into memory, at the caller's expense.
    pub async fn read(&self, caller: &Principal, request: Request) -> Result<BufferedBody, ApiError> {
        self.read_counting_over(0, caller, request).await
    }

    /// Does as [`BodyBudget::read`], but never refuses a small body, so that a key whose share is full can still keep
    /// its sandboxes alive, and end what fills the share.
    pub async fn read_control(&self, caller: &Principal, request: Request) -> Result<BufferedBody, ApiError> {
        self.read_counting_over(SMALL_BODY_BYTES, caller, request).await
    }

    async fn read_counting_over(
        &self,
        free_bytes: usize,
        caller: &Principal,
        request: Request,
    ) -> Result<BufferedBody, ApiError> {
        if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
            discard(request);
            return Err(too_large());
        }
        let mut body = request.into_body();
        let reading = read_to_end(&mut body, self.open_permit(caller), free_bytes);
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

impl StreamPermit {
    /// Returns `body`, which holds the permit until it has been sent or dropped.
    pub fn hold_for(self, body: Body) -> Body {
        // Unlike the other adapters, this one keeps the body's length.
        Body::new(body.map_err(move |error| {
            let _held = &self;
            error
        }))
    }
}

/// Grows `permit` to at least `bytes`, or returns the refusal.
pub fn reserve(permit: &mut Permit, bytes: usize) -> Result<(), ApiError> {
    if permit.try_grow_to(bytes) {
        return Ok(());
    }
    Err(ApiError::overloaded(
        "this key's requests, streams and unread answers fill its share of the server's memory; finish some, and retry",
    ))
}

/// Grows `permit` to cover `bytes` of JSON and the values that are parsed from them, or returns the refusal.
pub fn reserve_json(permit: &mut Permit, bytes: usize, cost: &ParseCost) -> Result<(), ApiError> {
    if cost.bytes() > MAX_PARSE_COST {
        return Err(ApiError::body_too_large("the request has too many JSON values; send fewer"));
    }
    reserve(permit, bytes + cost.bytes())
}

async fn read_to_end(
    body: &mut Body,
    mut permit: Permit,
    free_bytes: usize,
) -> Result<BufferedBody, ApiError> {
    let mut bytes = Vec::new();
    let mut cost = ParseCost::default();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| {
            InvalidRequest::new("invalid_body", "the request body was cut short; send it again")
        })?;
        let Some(data) = frame.data_ref() else { continue };
        if bytes.len() + data.len() > MAX_BODY_BYTES {
            return Err(too_large());
        }
        cost.add(data);
        if bytes.len() + data.len() + cost.bytes() > free_bytes {
            reserve_json(&mut permit, bytes.len() + data.len(), &cost)?;
        }
        bytes.extend_from_slice(data);
    }
    Ok(BufferedBody { bytes, permit })
}

fn too_large() -> ApiError {
    let limit = MAX_BODY_BYTES >> 20;
    ApiError::body_too_large(format!("the request body exceeds the limit of {limit} MiB; send less"))
}

/// Returns the bytes of an answer, which are all that `permit` counts from now until the caller has read them.
pub fn charged_bytes(bytes: impl Into<Bytes>, mut permit: Permit) -> Bytes {
    struct Charged {
        bytes: Bytes,
        _permit: Permit,
    }
    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    let bytes = bytes.into();
    permit.resize(bytes.len());
    Bytes::from_owner(Charged { bytes, _permit: permit })
}

//! Counting the answers that routes render whole, until their callers have read them.

use axum::body::{Body, HttpBody};
use axum::response::{IntoResponse, Response};
use flashpan_runtime::Principal;

use super::budget::{BodyBudget, charged_bytes, reserve};

/// An answer up to this size is not counted. A connection holds only one, and connections are counted.
const SMALL_ANSWER_BYTES: usize = 64 << 10;

/// `Counted` marks a response that holds a permit of its own.
#[derive(Debug, Clone, Copy)]
pub struct Counted;

impl BodyBudget {
    /// Counts a large answer that is all in memory against the caller. A stream is left as it is.
    ///
    /// An answer that does not fit is replaced by a refusal if `is_repeatable`, since asking again then loses nothing.
    pub async fn count_answer(
        &self,
        caller: &Principal,
        is_repeatable: bool,
        response: Response,
    ) -> Response {
        let length = response.body().size_hint().exact().and_then(|length| usize::try_from(length).ok());
        let is_counted = response.extensions().get::<Counted>().is_some();
        let Some(length) = length.filter(|length| *length > SMALL_ANSWER_BYTES && !is_counted) else {
            return response;
        };
        let mut permit = self.open_permit(caller);
        if is_repeatable && let Err(refusal) = reserve(&mut permit, length) {
            return refusal.into_response();
        }
        let (head, body) = response.into_parts();
        let bytes = axum::body::to_bytes(body, length).await.expect("reading from memory cannot fail");
        Response::from_parts(head, Body::from(charged_bytes(bytes, permit)))
    }
}

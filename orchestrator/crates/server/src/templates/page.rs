//! E2B's paging: a bare array, and a header that leads to the rest.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::Value;

use crate::headers::NEXT_TOKEN;

const MAX_PAGE: usize = 100;

/// A `PageQuery` says which page of a list is wanted.
#[derive(Debug, Deserialize, utoipa::IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct PageQuery {
    /// At most 100
    limit: Option<usize>,
    /// The last page's `X-Next-Token`
    next_token: Option<usize>,
}

impl PageQuery {
    /// Returns the response that holds this page of `items`.
    pub fn respond_with(&self, items: Vec<Value>) -> Response {
        let first = self.next_token.unwrap_or(0);
        let limit = self.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
        let next = first.saturating_add(limit);
        let next_token = (next < items.len()).then(|| [(NEXT_TOKEN, next.to_string())]);
        let page: Vec<_> = items.into_iter().skip(first).take(limit).collect();
        (next_token, Json(page)).into_response()
    }
}

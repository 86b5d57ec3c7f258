//! E2B's paging: a bare array, and a header that leads to the rest.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::Value;

const MAX_PAGE: usize = 100;

#[derive(Debug, Deserialize, utoipa::IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct Page {
    /// At most 100
    limit: Option<usize>,
    /// The last page's `X-Next-Token`
    next_token: Option<usize>,
}

impl Page {
    pub fn of(&self, items: Vec<Value>) -> Response {
        let (first, limit) =
            (self.next_token.unwrap_or(0), self.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE));
        let next = Some(first.saturating_add(limit)).filter(|next| *next < items.len());
        let page: Vec<_> = items.into_iter().skip(first).take(limit).collect();
        (next.map(|next| [("x-next-token", next.to_string())]), Json(page)).into_response()
    }
}

//! A page of sandboxes or snapshots, made of every node's.

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, Request};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use flashpan_host::scaled_timeout;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::Value;

use super::Relay;
use crate::e2b::PAGE;
use crate::error::ApiError;

const NEXT: &str = "x-next-token";
const MAX_BYTES: usize = 32 << 20;
const AT_ONCE: usize = 32;

#[derive(Debug, Default, Deserialize)]
struct Paging {
    order: Option<String>,
    limit: Option<usize>,
}

/// With whether there is another page.
async fn read(response: Response) -> Option<(Vec<Value>, bool)> {
    let has_more = Some(response.headers().contains_key(NEXT)).filter(|_| response.status().is_success())?;
    Some((
        serde_json::from_slice(&axum::body::to_bytes(response.into_body(), MAX_BYTES).await.ok()?).ok()?,
        has_more,
    ))
}

impl Relay {
    /// Every node orders by the `field` and takes the last one as its token, so their pages merge.
    pub(super) async fn gather(
        &self,
        field: &str,
        request: Request,
        next: Next,
    ) -> Result<Response, ApiError> {
        let (head, _) = request.into_parts();
        let copy = || Request::from_parts(head.clone(), Body::empty());
        let own = next.run(copy()).await;
        if !own.status().is_success() {
            return Ok(own);
        }
        let Paging { order, limit } =
            Query::try_from_uri(&head.uri).map(|Query(paging)| paging).unwrap_or_default();
        let (limit, (mut items, mut has_more), mut missed) =
            (limit.unwrap_or(PAGE), read(own).await.unwrap_or_default(), Vec::new());
        let ask = |node: String| {
            let request = copy();
            async move {
                let page = tokio::time::timeout(scaled_timeout(10), async {
                    read(self.forward(&node, request).await.ok()?).await
                })
                .await;
                (node, page.ok().flatten())
            }
        };
        let mut pages =
            futures_util::stream::iter(self.node.peers().await).map(ask).buffer_unordered(AT_ONCE);
        while let Some((node, page)) = pages.next().await {
            let Some((more, has_further)) = page else {
                missed.push(node);
                continue;
            };
            items.extend(more);
            items.sort_by(|one, other| one[field].as_str().cmp(&other[field].as_str()));
            (order.as_deref() != Some("asc")).then(|| items.reverse());
            has_more |= has_further || items.len() > limit;
            items.truncate(limit);
        }
        let last = items.last().and_then(|item| item[field].as_str()).filter(|_| has_more);
        let missed = (!missed.is_empty()).then(|| [("flashpan-missed-nodes", missed.join(","))]);
        Ok((last.map(|id| [(NEXT, id.to_owned())]), missed, Json(items)).into_response())
    }
}

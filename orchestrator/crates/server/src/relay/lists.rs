//! Merging every node's page of sandboxes or snapshots into one.

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, Request};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use flashpan_host::scaled_timeout;
use flashpan_runtime::Principal;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::Value;

use super::node::Relay;
use crate::headers::NEXT_TOKEN;
use crate::sandboxes::MAX_PAGE;

const MAX_PAGE_BYTES: usize = 32 << 20;
const MAX_CONCURRENT_NODES: usize = 32;

#[derive(Debug, Default, Deserialize)]
struct MergeQuery {
    order: Option<String>,
    limit: Option<usize>,
}

#[derive(Debug, Default)]
struct ListPage {
    items: Vec<Value>,
    has_more: bool,
}

/// Answers a list request from every node, and names in a header the nodes that did not answer.
///
/// The pages can be merged because every node orders its items by `id_field`, and takes the last id as its token.
pub(super) async fn merge_pages(
    relay: &Relay,
    caller: &Principal,
    id_field: &str,
    request: Request,
    next: Next,
) -> Response {
    let _turn = relay.merged_lists.acquire(caller).await;
    let (head, _) = request.into_parts();
    let copy_request = || Request::from_parts(head.clone(), Body::empty());
    let local_response = next.run(copy_request()).await;
    if !local_response.status().is_success() {
        return local_response;
    }
    let MergeQuery { order, limit } =
        Query::try_from_uri(&head.uri).map(|Query(query)| query).unwrap_or_default();
    let limit = limit.unwrap_or(MAX_PAGE);
    let ListPage { mut items, mut has_more } = read_page(local_response).await.unwrap_or_default();

    let fetch = |node: String| {
        let request = copy_request();
        async move {
            let page = fetch_page(relay, &node, request).await;
            (node, page)
        }
    };
    let mut pages = futures_util::stream::iter(relay.node.peers().await)
        .map(fetch)
        .buffer_unordered(MAX_CONCURRENT_NODES);
    let mut missed_nodes = Vec::new();
    while let Some((node, page)) = pages.next().await {
        let Some(page) = page else {
            missed_nodes.push(node);
            continue;
        };
        items.extend(page.items);
        items.sort_by(|a, b| a[id_field].as_str().cmp(&b[id_field].as_str()));
        if order.as_deref() != Some("asc") {
            items.reverse();
        }
        has_more |= page.has_more || items.len() > limit;
        items.truncate(limit);
    }

    let last_id = items.last().and_then(|item| item[id_field].as_str());
    let next_token = last_id.filter(|_| has_more).map(|id| [(NEXT_TOKEN, id.to_owned())]);
    let missed_nodes =
        (!missed_nodes.is_empty()).then(|| [("flashpan-missed-nodes", missed_nodes.join(","))]);
    (next_token, missed_nodes, Json(items)).into_response()
}

async fn fetch_page(relay: &Relay, node: &str, request: Request) -> Option<ListPage> {
    let fetching = async { read_page(relay.forward(node, request).await.ok()?).await };
    tokio::time::timeout(scaled_timeout(10), fetching).await.ok()?
}

async fn read_page(response: Response) -> Option<ListPage> {
    if !response.status().is_success() {
        return None;
    }
    let has_more = response.headers().contains_key(NEXT_TOKEN);
    let bytes = axum::body::to_bytes(response.into_body(), MAX_PAGE_BYTES).await.ok()?;
    Some(ListPage { items: serde_json::from_slice(&bytes).ok()?, has_more })
}

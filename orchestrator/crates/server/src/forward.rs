//! Forwarding one request over a stream, to a server in a sandbox or to another node. WebSockets pass too.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, Uri, Version, header};
use axum::response::Response;
use hyper_util::rt::TokioIo;
use tokio::io::DuplexStream;

use crate::body::{Counted, StreamPermit};
use crate::connections::ClientConnection;

/// A response's line and headers must fit in this many bytes, and no more of a body is read ahead.
const MAX_BUFFER: usize = 132 << 10;
const HOP_BY_HOP_HEADERS: [&str; 5] =
    ["keep-alive", "proxy-authorization", "proxy-connection", "te", "expect"];

/// Sends `request` as HTTP/1.1 on `stream`, and returns the response. After an upgrade, it copies bytes both ways.
///
/// `permit` is held for as long as the response or the upgraded connection lasts.
pub async fn forward_request(
    stream: DuplexStream,
    mut request: Request,
    permit: Option<StreamPermit>,
) -> hyper::Result<Response> {
    // Simple servers look for `Host` as it is usually spelt.
    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, upstream) =
        client.title_case_headers(true).max_buf_size(MAX_BUFFER).handshake(TokioIo::new(stream)).await?;
    tokio::spawn(upstream.with_upgrades());

    let connection = request.extensions_mut().remove::<Arc<ClientConnection>>();
    let mut client_upgrade = None;
    if request.headers().contains_key(header::UPGRADE) {
        client_upgrade = Some(hyper::upgrade::on(&mut request));
    } else {
        remove_upgrade_headers(request.headers_mut());
    }
    remove_hop_by_hop_headers(request.headers_mut());
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();

    let mut response = sender.send_request(request).await?;
    remove_hop_by_hop_headers(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    if let Some(client_upgrade) = client_upgrade
        && response.status() == StatusCode::SWITCHING_PROTOCOLS
    {
        let server_upgrade = hyper::upgrade::on(&mut response);
        let counted = (connection, permit.clone());
        tokio::spawn(async move {
            let _still_counted = counted;
            if let Ok((client, server)) = tokio::try_join!(client_upgrade, server_upgrade) {
                let _ =
                    tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
            }
        });
    } else {
        remove_upgrade_headers(response.headers_mut());
    }
    response.extensions_mut().insert(Counted);
    Ok(response.map(|body| match permit {
        Some(permit) => permit.hold_for(Body::new(body)),
        None => Body::new(body),
    }))
}

fn remove_hop_by_hop_headers(headers: &mut HeaderMap) {
    for name in HOP_BY_HOP_HEADERS {
        headers.remove(name);
    }
}

fn remove_upgrade_headers(headers: &mut HeaderMap) {
    headers.remove(header::CONNECTION);
    headers.remove(header::UPGRADE);
}

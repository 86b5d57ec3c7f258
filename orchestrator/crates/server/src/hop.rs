//! Passing one request on over a stream, to a server in a sandbox or to another node. WebSockets pass too.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, Uri, Version, header};
use axum::response::Response;
use hyper_util::rt::TokioIo;
use tokio::io::DuplexStream;

use super::link::Link;

/// They are about one hop.
const LOCAL: [&str; 5] = ["keep-alive", "proxy-authorization", "proxy-connection", "te", "expect"];

pub async fn exchange(stream: DuplexStream, mut request: Request) -> hyper::Result<Response> {
    // Simple servers look for `Host` as it is usually spelt.
    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) = client.title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());

    let link = request.extensions_mut().remove::<Arc<Link>>();
    let callers = request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    tidy(request.headers_mut(), callers.is_some());

    let mut response = sender.send_request(request).await?;
    let callers = callers.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    tidy(response.headers_mut(), callers.is_some());
    *response.version_mut() = Version::HTTP_11;
    if let Some(callers) = callers {
        let servers = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _counted = link;
            let (callers, servers) = tokio::try_join!(callers, servers).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(callers), &mut TokioIo::new(servers)).await.ok()
        });
    }
    Ok(response.map(Body::new))
}

fn tidy(headers: &mut HeaderMap, is_upgrade: bool) {
    let upgrade = ["connection", "upgrade"].into_iter().filter(|_| !is_upgrade);
    LOCAL.into_iter().chain(upgrade).for_each(|name| drop(headers.remove(name)));
}

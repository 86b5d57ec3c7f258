//! Reaching a server inside a sandbox. The connection runs through the agent, so the sandbox needs no network.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, Uri, Version, header};
use axum::response::Response;
use flashpan_protocol::resident::Ask;
use flashpan_protocol::{Blame, CHUNK};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::{ACCESS_TOKEN, Failure, ID, PORT, TRAFFIC_TOKEN, Visit};
use crate::api::link::Link;
use crate::backend::agent::{Channel, Event, Refused};

/// They are about one hop.
const LOCAL: [&str; 5] = ["keep-alive", "proxy-authorization", "proxy-connection", "te", "expect"];

pub async fn forward(visit: &Visit, port: u16, mut request: Request) -> Result<Response, Failure> {
    let unanswered =
        |why: String| Failure::new(StatusCode::BAD_GATEWAY, format!("The sandbox is running, but {why}"));
    let channel = visit.line.ask(Ask::Dial { port }).await.map_err(|error| match error.downcast_ref() {
        Some(Refused { blame: Blame::NotFound, .. }) => {
            unanswered(format!("the port is not open: nothing listens on {port}"))
        }
        _ => error.into(),
    })?;
    let (ours, theirs) = tokio::io::duplex(CHUNK);
    tokio::spawn(carry(channel, theirs));
    let broke =
        |error: hyper::Error| unanswered(format!("the server on port {port} gave no HTTP answer: {error}"));
    // Simple servers look for `Host` as it is usually spelt.
    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        client.title_case_headers(true).handshake(TokioIo::new(ours)).await.map_err(broke)?;
    tokio::spawn(connection.with_upgrades());

    let link = request.extensions_mut().remove::<Arc<Link>>();
    let callers = request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let headers = request.headers_mut();
    tidy(headers, callers.is_some());
    visit.caller.remove_keys(headers);
    [ID, PORT, ACCESS_TOKEN, TRAFFIC_TOKEN].iter().for_each(|name| drop(headers.remove(*name)));
    let masked =
        visit.resident.record().masked_host.as_ref().map(|host| host.replace("${PORT}", &port.to_string()));
    masked.and_then(|host| host.try_into().ok()).map(|host| headers.insert(header::HOST, host));

    let mut response = sender.send_request(request).await.map_err(broke)?;
    let callers = callers.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    tidy(response.headers_mut(), callers.is_some());
    *response.version_mut() = Version::HTTP_11;
    if let Some(callers) = callers {
        let guests = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _counted = link;
            let (callers, guests) = tokio::try_join!(callers, guests).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(callers), &mut TokioIo::new(guests)).await.ok()
        });
    }
    Ok(response.map(Body::new))
}

fn tidy(headers: &mut HeaderMap, is_upgrade: bool) {
    let upgrade = ["connection", "upgrade"].into_iter().filter(|_| !is_upgrade);
    LOCAL.into_iter().chain(upgrade).for_each(|name| drop(headers.remove(name)));
}

/// Until the host's end has closed.
async fn carry(mut channel: Channel, stream: DuplexStream) {
    let (input, (mut reader, mut writer)) = (channel.input(), tokio::io::split(stream));
    let inward = async {
        let mut bytes = vec![0; CHUNK];
        while let Ok(length @ 1..) = reader.read(&mut bytes).await
            && input.send(&bytes[..length]).await.is_ok()
        {}
    };
    let outward = async {
        while let Ok(Event::Data(_, bytes)) = channel.next().await
            && writer.write_all(&bytes).await.is_ok()
        {}
        drop(writer.shutdown().await);
        std::future::pending().await
    };
    tokio::select! { () = inward => {}, () = outward => {} }
}

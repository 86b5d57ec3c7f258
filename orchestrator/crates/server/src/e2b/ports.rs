//! Reaching a server inside a sandbox. The connection runs through the agent, so the sandbox needs no network.

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::Response;
use flashpan_backend::agent::{Channel, Event, Refused};
use flashpan_protocol::resident::Ask;
use flashpan_protocol::{Blame, CHUNK};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::{ACCESS_TOKEN, Failure, ID, PORT, TRAFFIC_TOKEN, Visit};
use crate::hop;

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
    let headers = request.headers_mut();
    visit.caller.remove_keys(headers);
    [ID, PORT, ACCESS_TOKEN, TRAFFIC_TOKEN].iter().for_each(|name| drop(headers.remove(*name)));
    let masked =
        visit.resident.record().masked_host.as_ref().map(|host| host.replace("${PORT}", &port.to_string()));
    masked.and_then(|host| host.try_into().ok()).map(|host| headers.insert(header::HOST, host));
    let answer = hop::exchange(ours, request).await;
    answer.map_err(|error| unanswered(format!("the server on port {port} gave no HTTP answer: {error}")))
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

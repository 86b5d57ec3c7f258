//! Reaching a server inside a sandbox. The connection runs through the agent, so the sandbox needs no network.

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::Response;
use flashpan_backend::agent::{AgentError, Channel, ChannelEvent};
use flashpan_protocol::long_lived::LongLivedRequest;
use flashpan_protocol::{CHUNK_BYTES, FailureKind};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::address::SANDBOX_HEADERS;
use super::error::GatewayError;
use super::session::SandboxSession;
use crate::auth::Authenticator;
use crate::forward::forward_request;

/// Forwards the request to `port` in the sandbox, without the credentials that let it in.
pub async fn forward(
    session: &SandboxSession,
    authenticator: &Authenticator,
    port: u16,
    mut request: Request,
) -> Result<Response, GatewayError> {
    let bad_gateway = |cause: String| {
        GatewayError::new(StatusCode::BAD_GATEWAY, format!("The sandbox is running, but {cause}"))
    };
    let channel =
        session.agent.request(LongLivedRequest::Connect { port }).await.map_err(|error| {
            match error.downcast_ref() {
                Some(AgentError { blame: FailureKind::NotFound, .. }) => {
                    bad_gateway(format!("the port is not open: nothing listens on {port}"))
                }
                _ => error.into(),
            }
        })?;
    let (http_end, agent_end) = tokio::io::duplex(CHUNK_BYTES);
    tokio::spawn(copy_both_ways(channel, agent_end));

    let headers = request.headers_mut();
    authenticator.remove_keys(headers);
    for name in SANDBOX_HEADERS {
        headers.remove(name);
    }
    if let Some(pattern) = &session.sandbox.record().masked_host
        && let Ok(host) = pattern.replace("${PORT}", &port.to_string()).try_into()
    {
        headers.insert(header::HOST, host);
    }
    let response = forward_request(http_end, request, Some(session.stream_permit.clone())).await;
    response.map_err(|error| bad_gateway(format!("the server on port {port} gave no HTTP answer: {error}")))
}

/// Copies bytes between the agent's channel and the stream, until the host's end of the stream has closed.
async fn copy_both_ways(mut channel: Channel, stream: DuplexStream) {
    let input = channel.input();
    let (mut reader, mut writer) = tokio::io::split(stream);
    let to_guest = async {
        let mut bytes = vec![0; CHUNK_BYTES];
        while let Ok(length @ 1..) = reader.read(&mut bytes).await
            && input.send(&bytes[..length]).await.is_ok()
        {}
    };
    let from_guest = async {
        while let Ok(ChannelEvent::Data(_, bytes)) = channel.next().await
            && writer.write_all(&bytes).await.is_ok()
        {}
        let _ = writer.shutdown().await;
        std::future::pending().await
    };
    tokio::select! { () = to_guest => {}, () = from_guest => {} }
}

//! HTTP/1 through the proxy: plain, or inside TLS that the proxy ends so that it can add a secret.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use flashpan_types::policy::{Secret, normalize_host_name};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use crate::filter::{Denied, Destination, EgressFilter};
use crate::tls::TlsInterceptor;
use crate::{mask, upstream};

/// A message's line and headers must fit in this many bytes, and no more of a body is read ahead in either direction.
const MAX_BUFFER: usize = 128 << 10;

type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// An `HttpRelay` checks and forwards the requests of one connection.
#[derive(Debug)]
pub struct HttpRelay {
    target: Destination,
    filter: Arc<EgressFilter>,
    /// This is set if the proxy has ended the sandbox's TLS, and so must speak TLS to the server.
    tls: Option<Arc<TlsInterceptor>>,
    /// These are the secrets that each request gets.
    secrets: Arc<[Secret]>,
    state: Mutex<RelayState>,
}

#[derive(Debug, Default)]
struct RelayState {
    /// This is the connection that was dialled first, until a request uses it.
    unused_stream: Option<TcpStream>,
    sender: Option<SendRequest<Incoming>>,
    /// These tasks drive the connections to the server.
    drivers: JoinSet<()>,
    upgrade: Option<PendingUpgrade>,
    has_served: bool,
}

/// A `PendingUpgrade` holds both ends of a connection that is switching protocols, as for a WebSocket.
#[derive(Debug)]
struct PendingUpgrade {
    client: OnUpgrade,
    server: OnUpgrade,
}

impl HttpRelay {
    /// Prepares to forward requests to `target`, starting on the connection `server`.
    pub fn new(
        target: Destination,
        filter: Arc<EgressFilter>,
        tls: Option<Arc<TlsInterceptor>>,
        server: TcpStream,
    ) -> HttpRelay {
        let applies = |secret: &&Secret| {
            secret.is_for(&target.host, target.port) && (tls.is_some() || secret.plain_http)
        };
        let secrets = filter.network.secrets.iter().filter(applies).cloned().collect();
        HttpRelay {
            target,
            filter,
            tls,
            secrets,
            state: Mutex::new(RelayState { unused_stream: Some(server), ..RelayState::default() }),
        }
    }

    /// Serves the sandbox's end of the connection until it closes.
    pub async fn serve(self, client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let service =
            hyper::service::service_fn(|request| async { Ok::<_, Infallible>(self.answer(request).await) });
        let mut server = hyper::server::conn::http1::Builder::new();
        server.preserve_header_case(true).auto_date_header(false).max_buf_size(MAX_BUFFER);
        // However the connection ends, the program sees that on its socket.
        let _ = server.serve_connection(TokioIo::new(client), service).with_upgrades().await;
        let upgrade = self.state.lock().await.upgrade.take();
        if let Some(PendingUpgrade { client, server }) = upgrade
            && let Ok((client, server)) = tokio::try_join!(client, server)
        {
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
        }
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        let mut state = self.state.lock().await;
        let is_first = !state.has_served;
        state.has_served = true;
        if self.check(&request, is_first).is_err() {
            return proxy_response(
                StatusCode::FORBIDDEN,
                "the policy denied this request; the run's `denials` say why",
            );
        }
        self.forward(request, &mut state).await.unwrap_or_else(|error| {
            let message = format!("it is allowed, but the request failed: {error:#}");
            self.filter.deny("request", &self.target.label(), "unreachable", &message);
            proxy_response(
                StatusCode::BAD_GATEWAY,
                "the server could not be reached; the run's `denials` say why",
            )
        })
    }

    /// Applies the policy to one request, and logs the decision.
    fn check(&self, request: &Request<Incoming>, is_first: bool) -> Result<(), Denied> {
        let filter = &self.filter;
        let label = self.target.label();
        let refuse = |message| Err(filter.deny("request", &label, "not_allowed", message));
        // CONNECT would open a tunnel to anywhere, and TRACE would echo the secret.
        if request.method() == Method::CONNECT
            || (request.method() == Method::TRACE && !self.secrets.is_empty())
        {
            return refuse("the proxy does not pass this method on");
        }
        let headers =
            request.headers().get_all(header::HOST).iter().map(|value| Authority::try_from(value.as_bytes()));
        for claim in headers.chain(request.uri().authority().cloned().map(Ok)) {
            let Ok(claim) = claim else { return refuse("its Host header is not valid") };
            let host = claim.host().trim_matches(['[', ']']);
            if !self.secrets.is_empty()
                && normalize_host_name(host).as_deref().unwrap_or(host) != self.target.host
            {
                return refuse("a secret goes only to its own host, and the request names another");
            }
            filter.check_claimed_host(&self.target, "request", host)?;
        }
        // The first request was counted as the connection.
        if !is_first {
            filter.count_request("request", &label)?;
        }
        if !self.secrets.is_empty() && !request.headers().contains_key(header::HOST) {
            return refuse("a secret goes only to its own host, and the request names none");
        }
        filter.allow(if self.secrets.is_empty() { "request" } else { "request_with_secret" }, &label, &[])
    }

    /// Adds the secrets to a request, sends it, and masks them in the response.
    async fn forward(
        &self,
        mut request: Request<Incoming>,
        state: &mut RelayState,
    ) -> Result<Response<Body>> {
        for secret in &*self.secrets {
            request.headers_mut().insert(&secret.header, secret.value.clone());
            // An echo of the secret could not be masked if it were compressed, or cut in two.
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            request.headers_mut().remove(header::RANGE);
        }
        let client = hyper::upgrade::on(&mut request);
        let mut response = self.sender(state).await?.send_request(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            state.upgrade = Some(PendingUpgrade { client, server: hyper::upgrade::on(&mut response) });
        }
        if self.secrets.is_empty() {
            Ok(response.map(BodyExt::boxed_unsync))
        } else {
            mask::mask_response(response, &self.secrets)
        }
    }

    /// Returns the connection to the server, which is made again if the server has closed it.
    async fn sender<'a>(&self, state: &'a mut RelayState) -> Result<&'a mut SendRequest<Incoming>> {
        if let Some(mut sender) = state.sender.take()
            && sender.ready().await.is_ok()
        {
            return Ok(state.sender.insert(sender));
        }
        while state.drivers.try_join_next().is_some() {}
        let stream = match state.unused_stream.take() {
            Some(stream) => stream,
            None => match upstream::dial(&self.target, &self.filter).await {
                Ok(stream) => stream,
                Err(Denied) => bail!("the server has gone"),
            },
        };
        let sender = match &self.tls {
            Some(tls) => {
                handshake(tls.connect(&self.target.host, stream).await.context("TLS with the server")?, state)
                    .await?
            }
            None => handshake(stream, state).await?,
        };
        Ok(state.sender.insert(sender))
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    state: &mut RelayState,
) -> Result<SendRequest<Incoming>> {
    let (sender, connection) = hyper::client::conn::http1::Builder::new()
        .preserve_header_case(true)
        .max_buf_size(MAX_BUFFER)
        .handshake(TokioIo::new(stream))
        .await?;
    state.drivers.spawn(async {
        // A failure reaches the request that it affects.
        let _ = connection.with_upgrades().await;
    });
    Ok(sender)
}

/// Builds the proxy's own response, which closes the connection.
fn proxy_response(status: StatusCode, message: &str) -> Response<Body> {
    let mut response = Response::new(
        Full::from(format!("flashpan: {message}\n")).map_err(|never| match never {}).boxed_unsync(),
    );
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

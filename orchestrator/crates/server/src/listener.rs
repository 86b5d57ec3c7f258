//! Accepting connections, and closing those that are slow, idle or dead.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderValue, Request};
use flashpan_host::{scaled_timeout, with_cure};
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_rustls::TlsAcceptor;

use crate::connections::{ClientConnection, ConnectionTable, FromPeer};
use crate::headers::FORWARDED_PROTO;

/// A request's line and headers must fit in this many bytes.
const MAX_BUFFER: usize = 128 << 10;
/// A connection that has shown no credential after this long is closed.
const ANONYMOUS_SECONDS: u32 = 30;

/// `Tunnels` yields the connections that other nodes open to this one.
pub type Tunnels = tokio::sync::mpsc::Receiver<tokio::io::DuplexStream>;

/// The `HttpListener` serves a router on a TCP socket, and on the tunnels from other nodes.
#[derive(Clone)]
pub struct HttpListener {
    pub router: Router,
    pub connections: Arc<ConnectionTable>,
    pub tls: Option<TlsAcceptor>,
    /// A connection may wait this long between requests, or leave an answer unread.
    pub idle_timeout: Duration,
}

impl std::fmt::Debug for HttpListener {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Listener").finish_non_exhaustive()
    }
}

impl HttpListener {
    /// Serves until `stop`. It then takes no new request, and returns once those in progress have been answered.
    pub fn serve(
        self,
        socket: TcpListener,
        tunnels: Option<Tunnels>,
        stop: BoxFuture<'static, ()>,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let (stopping, _) = watch::channel(());
            let accepting =
                async { tokio::join!(self.accept(socket, &stopping), self.accept_peers(tunnels, &stopping)) };
            tokio::select! { _ = accepting => {}, () = stop => {} }
            stopping.send_replace(());
            stopping.closed().await;
        })
    }

    async fn accept(&self, socket: TcpListener, stopping: &watch::Sender<()>) {
        let mut last_logged = None::<Instant>;
        loop {
            match socket.accept().await {
                Ok((stream, peer)) => {
                    let connection = self.connections.register(peer).await;
                    tokio::spawn(self.clone().serve_tcp(stream, connection, stopping.subscribe()));
                }
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if last_logged.is_none_or(|at| at.elapsed() > Duration::from_secs(10)) {
                        last_logged = Some(Instant::now());
                        tracing::error!("accepting a connection: {}", with_cure(&error.into()));
                    }
                    sleep(Duration::from_millis(if self.connections.evict_oldest() { 1 } else { 50 })).await;
                }
            }
        }
    }

    /// Serves the tunnels. Each counts as a connection, so that a key gets no more of this node by coming through others.
    ///
    /// There is no timeout: the other node applies that to its caller, and a tunnel has its own.
    async fn accept_peers(&self, tunnels: Option<Tunnels>, stopping: &watch::Sender<()>) {
        let Some(mut tunnels) = tunnels else { return };
        while let Some(tunnel) = tunnels.recv().await {
            let router = TowerToHyperService::new(self.router.clone());
            let stopping = stopping.subscribe();
            let client = self.connections.register(SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0))).await;
            let evicted = Arc::clone(&client.evicted);
            let service = service_fn(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(FromPeer);
                request.extensions_mut().insert(Arc::clone(&client));
                router.call(request)
            });
            // The other node adds a few headers to what it was sent.
            let connection = http1::Builder::new()
                .max_buf_size(MAX_BUFFER + (4 << 10))
                .serve_connection(TokioIo::new(tunnel), service)
                .with_upgrades();
            // A tunnel carries one request. Holding `stopping` makes a stop wait for it.
            tokio::spawn(async move {
                tokio::select! { _ = connection => {}, () = evicted.notified() => {} }
                drop(stopping);
            });
        }
    }

    /// Tells the kernel to drop a peer that has vanished or has stopped reading, in a stream or a WebSocket too.
    fn set_socket_options(&self, stream: &TcpStream) -> std::io::Result<()> {
        stream.set_nodelay(true)?;
        sockopt::set_tcp_user_timeout(stream, self.idle_timeout.as_millis().try_into().unwrap_or(u32::MAX))?;
        sockopt::set_tcp_keepidle(stream, Duration::from_secs(60))?;
        Ok(sockopt::set_socket_keepalive(stream, true)?)
    }

    async fn serve_tcp(
        self,
        stream: TcpStream,
        client: Arc<ClientConnection>,
        stopping: watch::Receiver<()>,
    ) {
        // This fails only for a connection that has gone.
        let _ = self.set_socket_options(&stream);
        let deadline = Instant::now() + scaled_timeout(ANONYMOUS_SECONDS).min(self.idle_timeout);
        let serving = async {
            match &self.tls {
                None => self.serve_http(stream, &client, deadline, stopping).await,
                Some(tls) => match timeout_at(deadline, tls.accept(stream)).await {
                    Ok(Ok(stream)) => self.serve_http(stream, &client, deadline, stopping).await,
                    Ok(Err(error)) => tracing::debug!("the TLS handshake of {}: {error}", client.peer),
                    Err(_) => {}
                },
            }
        };
        tokio::select! { () = serving => {}, () = client.evicted.notified() => {} }
    }

    /// Serves requests until the client closes, the server stops, or `deadline` finds the client still anonymous.
    async fn serve_http(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        client: &Arc<ClientConnection>,
        deadline: Instant,
        mut stopping: watch::Receiver<()>,
    ) {
        let router = TowerToHyperService::new(self.router.clone());
        let extension = Arc::clone(client);
        let is_tls = self.tls.is_some();
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(Arc::clone(&extension));
            if is_tls {
                request.headers_mut().insert(FORWARDED_PROTO, HeaderValue::from_static("https"));
            }
            router.call(request)
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(self.idle_timeout).max_buf_size(MAX_BUFFER);
        let mut connection =
            std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
        let is_authenticated_in_time = async {
            sleep_until(deadline).await;
            client.is_authenticated()
        };
        tokio::select! {
            _ = &mut connection => return,
            _ = stopping.changed() => {}
            false = is_authenticated_in_time => {}
        }
        connection.as_mut().graceful_shutdown();
        tokio::select! {
            _ = &mut connection => return,
            () = sleep(scaled_timeout(1)) => {}
        }
        if client.is_authenticated() {
            let _ = connection.await;
        }
    }
}

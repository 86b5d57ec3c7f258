//! Accepting connections, and closing those that are slow, idle or dead.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderValue, Request};
use flashpan_host::{scaled_timeout, with_cure};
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

use super::link::{Link, Links};
use super::relay::FromPeer;

/// A request's line and headers must fit.
const MAX_BUFFER: usize = 128 << 10;
/// A connection that has shown no credential by then is closed.
const STRANGER_SECONDS: u32 = 30;

/// Those that other nodes open.
pub type Tunnels = tokio::sync::mpsc::Receiver<tokio::io::DuplexStream>;

#[derive(Clone)]
pub struct Listener {
    pub router: Router,
    pub links: Arc<Links>,
    pub tls: Option<TlsAcceptor>,
    /// How long a connection may wait between requests, or leave an answer unread.
    pub idle: Duration,
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Listener").finish_non_exhaustive()
    }
}

impl Listener {
    /// After `stop` it takes no new request, and returns once those in progress have been answered.
    pub async fn serve(self, socket: TcpListener, tunnels: Option<Tunnels>, stop: impl Future<Output = ()>) {
        let (stopping, _) = watch::channel(());
        let accepting =
            async { tokio::join!(self.accept(socket, &stopping), self.accept_peers(tunnels, &stopping)) };
        tokio::select! { _ = accepting => {}, () = stop => {} }
        stopping.send_replace(());
        stopping.closed().await;
    }

    async fn accept(&self, socket: TcpListener, stopping: &watch::Sender<()>) {
        let mut reported = None::<Instant>;
        loop {
            match socket.accept().await {
                Ok((stream, peer)) => {
                    let link = self.links.open(peer).await;
                    tokio::spawn(self.clone().attend(stream, link, stopping.subscribe()));
                }
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if reported.is_none_or(|at| at.elapsed() > Duration::from_secs(10)) {
                        reported = Some(Instant::now());
                        tracing::error!("accepting a connection: {}", with_cure(&error.into()));
                    }
                    sleep(Duration::from_millis(if self.links.evict_oldest() { 1 } else { 50 })).await;
                }
            }
        }
    }

    /// The node at the other end has counted and timed its caller's connection, and a tunnel times itself.
    async fn accept_peers(&self, tunnels: Option<Tunnels>, stopping: &watch::Sender<()>) {
        let Some(mut tunnels) = tunnels else { return };
        while let Some(tunnel) = tunnels.recv().await {
            let (router, stopping) = (TowerToHyperService::new(self.router.clone()), stopping.subscribe());
            let service = service_fn(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(FromPeer);
                router.call(request)
            });
            let connection =
                http1::Builder::new().serve_connection(TokioIo::new(tunnel), service).with_upgrades();
            // It carries one request, which a stop waits for.
            tokio::spawn(async move { drop((connection.await, stopping)) });
        }
    }

    /// The kernel then drops a peer that has vanished or has stopped reading, in a stream or a WebSocket too.
    fn tune(&self, stream: &TcpStream) -> std::io::Result<()> {
        stream.set_nodelay(true)?;
        sockopt::set_tcp_user_timeout(stream, self.idle.as_millis().try_into().unwrap_or(u32::MAX))?;
        sockopt::set_tcp_keepidle(stream, Duration::from_secs(60))?;
        Ok(sockopt::set_socket_keepalive(stream, true)?)
    }

    async fn attend(self, stream: TcpStream, link: Arc<Link>, stopping: watch::Receiver<()>) {
        // It fails only for a connection that has gone.
        let _ = self.tune(&stream);
        let deadline = Instant::now() + scaled_timeout(STRANGER_SECONDS).min(self.idle);
        let talk = async {
            match &self.tls {
                None => self.converse(stream, &link, deadline, stopping).await,
                Some(tls) => match timeout_at(deadline, tls.accept(stream)).await {
                    Ok(Ok(stream)) => self.converse(stream, &link, deadline, stopping).await,
                    Ok(Err(error)) => tracing::debug!("the TLS handshake of {}: {error}", link.peer),
                    Err(_) => {}
                },
            }
        };
        tokio::select! { () = talk => {}, () = link.evicted.notified() => {} }
    }

    async fn converse(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        link: &Arc<Link>,
        deadline: Instant,
        mut stopping: watch::Receiver<()>,
    ) {
        let (router, own, is_secure) =
            (TowerToHyperService::new(self.router.clone()), Arc::clone(link), self.tls.is_some());
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(Arc::clone(&own));
            is_secure.then(|| {
                request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"))
            });
            router.call(request)
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(self.idle).max_buf_size(MAX_BUFFER);
        let mut connection =
            std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
        let is_known_in_time = async {
            sleep_until(deadline).await;
            link.is_known()
        };
        tokio::select! {
            _ = &mut connection => return,
            _ = stopping.changed() => {}
            false = is_known_in_time => {}
        }
        connection.as_mut().graceful_shutdown();
        tokio::select! {
            _ = &mut connection => return,
            () = sleep(scaled_timeout(1)) => {}
        }
        if link.is_known() {
            drop(connection.await);
        }
    }
}

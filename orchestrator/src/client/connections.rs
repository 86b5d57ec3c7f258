//! HTTP/1.1 connections to one server, reused when they are free.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::body::Body;
use flashpan_host::scaled_timeout;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::http::request::Builder;
use hyper::{Method, Request, Response, Uri};
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

/// Below the time after which proxies close an idle connection, which could cross with a request.
const MAX_IDLE: Duration = Duration::from_secs(4);

pub struct Connections {
    url: Uri,
    tls: Option<TlsConnector>,
    used: Mutex<Vec<(Instant, SendRequest<Body>)>>,
}

impl Connections {
    /// Fails if nothing answers.
    pub async fn open(url: &str) -> Result<Connections> {
        let url: Uri =
            url.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https"))).context(
                "FLASHPAN_URL or --url must start with http:// or https://, as in http://127.0.0.1:8787",
            )?;
        let tls = (url.scheme_str() == Some("https")).then(tls).transpose()?;
        let connections = Connections { url, tls, used: Mutex::default() };
        let first = connections.dial().await?;
        connections.used().push((Instant::now(), first));
        Ok(connections)
    }

    pub fn request(&self, method: Method, path: &str) -> Builder {
        Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url.path().trim_end_matches('/')))
            .header("host", self.url.authority().map_or("", |authority| authority.as_str()))
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        let mut sender = match self.take_free() {
            Some(sender) => sender,
            None => self.dial().await?,
        };
        let response = sender.send_request(request).await.context("the request got no answer")?;
        // It is ready again once the answer has been read, and closes if that is dropped instead.
        self.used().push((Instant::now(), sender));
        Ok(response)
    }

    fn used(&self) -> MutexGuard<'_, Vec<(Instant, SendRequest<Body>)>> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_free(&self) -> Option<SendRequest<Body>> {
        let mut used = self.used();
        used.retain(|(since, sender)| since.elapsed() < MAX_IDLE && !sender.is_closed());
        let free = used.iter().position(|(_, sender)| sender.is_ready())?;
        Some(used.swap_remove(free).1)
    }

    async fn dial(&self) -> Result<SendRequest<Body>> {
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = self.url.port_u16().unwrap_or(if self.tls.is_some() { 443 } else { 80 });
        let dial = async {
            let stream = TcpStream::connect((host, port)).await?;
            stream.set_nodelay(true)?;
            match &self.tls {
                Some(tls) => speak(tls.connect(host.to_owned().try_into()?, stream).await?).await,
                None => speak(stream).await,
            }
        };
        tokio::time::timeout(scaled_timeout(15), dial)
            .await
            .unwrap_or_else(|late| Err(late.into()))
            .with_context(|| {
                format!(
                    "no server answers at {}; start `flashpan serve`, or correct --url or FLASHPAN_URL",
                    self.url
                )
            })
    }
}

async fn speak(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<SendRequest<Body>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    sender.ready().await?;
    Ok(sender)
}

fn tls() -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let config = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

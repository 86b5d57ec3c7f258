//! The connections to one server, its key, and the sending of a request.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use flashpan_host::http::{client_builder, is_loopback_host};
use flashpan_host::store::home::Home;
use flashpan_host::{env_var, scaled_timeout};
use futures_util::{Stream, TryStreamExt};
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Body, Method, RequestBuilder, Url, redirect, retry};
use serde_json::{Value, json};

use crate::error::{ApiFamily, ClientError, RemoteError, Result, TransportError};
use crate::response::{MAX_MESSAGE_BYTES, ResponseBody};

/// A server listens here unless it is told otherwise.
pub const DEFAULT_URL: &str = "http://127.0.0.1:8787";

/// An idle connection is reused for this long. Proxies close theirs later, and a close could cross with a
/// request.
const MAX_IDLE: Duration = Duration::from_secs(4);

const CONNECT_SECONDS: u32 = 15;

/// An error from Flashpan's own routes may have this many bytes.
const MAX_NATIVE_ERROR_BYTES: usize = 1 << 20;

/// An `ApiClient` sends requests to one server with one API key. Its clones share a pool of connections.
///
/// It follows no redirect, so the key reaches no other host, and it never sends a request twice.
#[derive(Clone)]
pub struct ApiClient {
    http: reqwest::Client,
    /// The server's URL, with no slash at its end.
    url: Arc<str>,
    key: Arc<str>,
}

/// Leaves out the key.
impl fmt::Debug for ApiClient {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("ApiClient").field("url", &self.url).finish_non_exhaustive()
    }
}

/// `ProxyUse` says whether `http_proxy` and its kin apply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum ProxyUse {
    UnlessLoopback,
    Never,
}

impl ApiClient {
    /// Makes a client that honours the proxy variables, unless the server is on loopback. The key is
    /// `FLASHPAN_API_KEY`, or else the local server's.
    pub fn new(url: &str) -> Result<ApiClient> {
        let url = parse_url(url)?;
        ApiClient::build(&url, &find_key(&url)?, ProxyUse::UnlessLoopback)
    }

    /// Makes a client that ignores the proxy variables, and finds its key as [`ApiClient::new`] does.
    pub async fn direct(url: &str) -> Result<ApiClient> {
        let url = parse_url(url)?;
        match find_key(&url) {
            Ok(key) => ApiClient::build(&url, &key, ProxyUse::Never),
            Err(no_key) => {
                // A server that has never run has no key, and starting it is the cure for both.
                ApiClient::build(&url, "", ProxyUse::Never)?.check_reachable().await?;
                Err(no_key)
            }
        }
    }

    /// Makes a client that ignores the proxy variables, and uses `key`.
    pub fn direct_with_key(url: &str, key: &str) -> Result<ApiClient> {
        ApiClient::build(&parse_url(url)?, key, ProxyUse::Never)
    }

    fn build(url: &Url, key: &str, proxy_use: ProxyUse) -> Result<ApiClient> {
        let mut builder = client_builder()
            .connect_timeout(scaled_timeout(CONNECT_SECONDS))
            .pool_idle_timeout(MAX_IDLE)
            .redirect(redirect::Policy::none())
            .retry(retry::never())
            // A program may leave its input unread for as long as it likes, which stalls the connection.
            .tcp_user_timeout(None)
            // A quiet command's stream should outlast a short outage of the network.
            .tcp_keepalive(None)
            .tcp_keepalive_interval(None)
            .tcp_keepalive_retries(None);
        if proxy_use == ProxyUse::Never || is_loopback(url) {
            builder = builder.no_proxy();
        }
        let http = builder.build().map_err(|error| ClientError::Setup(TransportError(error)))?;
        Ok(ApiClient { http, url: url.as_str().trim_end_matches('/').into(), key: key.into() })
    }

    /// Returns the server's URL, with no slash at its end.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Fails if no connection to the server can be made.
    async fn check_reachable(&self) -> Result<()> {
        let probe =
            self.http.get(format!("{}/health", self.url)).timeout(scaled_timeout(CONNECT_SECONDS + 1));
        match probe.send().await {
            Err(error) if error.is_connect() => Err(self.describe(error)),
            _ => Ok(()),
        }
    }

    /// Starts a request that carries the key. `path` may end with a query.
    pub(crate) fn request(&self, family: ApiFamily, method: Method, path: &str) -> PendingRequest<'_> {
        let builder = self.http.request(method, format!("{}{path}", self.url));
        let builder = match family {
            ApiFamily::Native => builder.bearer_auth(&self.key),
            ApiFamily::E2b => builder.header("x-api-key", &*self.key),
        };
        PendingRequest { client: self, family, builder }
    }

    fn describe(&self, error: reqwest::Error) -> ClientError {
        if error.is_builder() {
            ClientError::ForbiddenCharacter(TransportError(error))
        } else if error.is_connect() {
            ClientError::Unreachable { url: self.url().into(), source: TransportError(error) }
        } else {
            ClientError::NoResponse(TransportError(error))
        }
    }
}

/// A `PendingRequest` is a request that is being put together.
#[derive(Debug)]
pub(crate) struct PendingRequest<'a> {
    client: &'a ApiClient,
    family: ApiFamily,
    builder: RequestBuilder,
}

impl PendingRequest<'_> {
    /// Adds a header.
    pub(crate) fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.builder = self.builder.header(name, value.to_string());
        self
    }

    /// Sets the body and its type.
    pub(crate) fn body(mut self, content_type: &'static str, body: impl Into<Body>) -> Self {
        self.builder = self.builder.header(CONTENT_TYPE, content_type).body(body);
        self
    }

    /// Sets a JSON body.
    pub(crate) fn json(self, body: &impl serde::Serialize) -> Self {
        self.body("application/json", serde_json::to_vec(body).expect("requests hold only plain data"))
    }

    /// Sends the request. Any status but a success is a [`ClientError::Refused`].
    pub(crate) async fn send(self) -> Result<ResponseBody> {
        let response = self.builder.send().await.map_err(|error| self.client.describe(error))?;
        if response.status().is_success() {
            return Ok(ResponseBody(response));
        }
        Err(read_error(self.family, response).await.into())
    }
}

async fn read_error(family: ApiFamily, response: reqwest::Response) -> RemoteError {
    let status = response.status();
    let body = ResponseBody(response);
    let retry_after = body.header("retry-after").and_then(|seconds| seconds.parse().ok());
    let body: Value = match family {
        ApiFamily::Native => {
            let bytes = body.read_to_end(MAX_NATIVE_ERROR_BYTES).await.unwrap_or_default();
            serde_json::from_slice(&bytes).unwrap_or_default()
        }
        // Some of E2B's errors are plain text.
        ApiFamily::E2b => {
            let bytes = body.read_to_end(MAX_MESSAGE_BYTES).await.unwrap_or_default();
            serde_json::from_slice(&bytes)
                .unwrap_or_else(|_| json!({"message": String::from_utf8_lossy(&bytes)}))
        }
    };
    let mut error = RemoteError::new(family, status, &body);
    error.retry_after = retry_after.map(Duration::from_secs);
    error
}

fn parse_url(text: &str) -> Result<Url> {
    if !text.starts_with("http://") && !text.starts_with("https://") {
        return Err(ClientError::UnsupportedScheme);
    }
    let mut url = Url::parse(text).map_err(|_| ClientError::InvalidUrl)?;
    // A name and a password would be sent as a second `Authorization` header.
    url.set_username("").and(url.set_password(None)).map_err(|()| ClientError::InvalidUrl)?;
    Ok(url)
}

fn is_loopback(url: &Url) -> bool {
    url.host_str().is_some_and(is_loopback_host)
}

/// Returns the key for the server at `url`. The local server's key is offered to no other host.
fn find_key(url: &Url) -> Result<String> {
    if let Some(key) = env_var("FLASHPAN_API_KEY") {
        return Ok(key);
    }
    if !is_loopback(url) {
        return Err(ClientError::NoKey);
    }
    let key = Home::open().and_then(|home| home.key()).map_err(ClientError::UnreadableKey)?;
    key.ok_or(ClientError::NoKey)
}

/// Makes a request body that is sent as `chunks` yields it.
pub(crate) fn streamed_body(chunks: impl Stream<Item = io::Result<Vec<u8>>> + Send + Sync + 'static) -> Body {
    Body::wrap(StreamBody::new(chunks.map_ok(|chunk| Frame::data(Bytes::from(chunk)))))
}

/// Escapes text for use as one value in a query.
pub(crate) fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    async fn listen() -> (TcpListener, ApiClient) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        (listener, ApiClient::direct_with_key(&url, "secret").unwrap())
    }

    /// Reads one request that has no body, and sends `response`.
    async fn answer(connection: &mut TcpStream, response: &str) {
        let mut lines = BufReader::new(&mut *connection).lines();
        while !lines.next_line().await.unwrap().unwrap().is_empty() {}
        connection.write_all(response.as_bytes()).await.unwrap();
    }

    async fn post(client: &ApiClient) -> Result<Vec<u8>> {
        client.request(ApiFamily::E2b, Method::POST, "/").send().await?.read_to_end(16).await
    }

    #[tokio::test]
    async fn a_redirect_is_not_followed() {
        let (listener, client) = listen().await;
        let redirect = "HTTP/1.1 307 Temporary Redirect\r\nlocation: /other\r\ncontent-length: 0\r\n\r\n";
        let server = async { answer(&mut listener.accept().await.unwrap().0, redirect).await };
        let (result, ()) = tokio::join!(post(&client), server);
        assert!(matches!(result, Err(ClientError::Refused(response)) if response.status == 307));
    }

    #[tokio::test]
    async fn a_connection_is_reused_and_a_request_that_it_loses_is_not_sent_again() {
        let (listener, client) = listen().await;
        let server = async {
            let (mut connection, _) = listener.accept().await.unwrap();
            answer(&mut connection, "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok").await;
            answer(&mut connection, "").await;
        };
        let requests = async {
            assert_eq!(post(&client).await.unwrap(), b"ok");
            // The connection goes back to the pool on a task of its own.
            tokio::time::sleep(Duration::from_millis(50)).await;
            post(&client).await
        };
        let (second, ()) = tokio::join!(requests, server);
        assert!(matches!(second, Err(ClientError::NoResponse(_))));
    }
}

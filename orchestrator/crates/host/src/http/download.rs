//! A blocking client that sends one request at a time, and can be restricted to the addresses that a check admits.
//!
//! A check inside reqwest's resolver would have holes: reqwest does not call its resolver for an IP literal or behind
//! a proxy, and does not tell it the port. So the check runs before each request, on the parsed URL that reqwest is
//! then given, and the request goes out on a client that has no proxy and can resolve only to the admitted addresses.

use std::error::Error;
use std::fmt::Debug;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use reqwest::blocking::{Client, Request, Response};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{ClientBuilder, Url, redirect};

use super::builder::{CONNECT_TIMEOUT, client_builder, is_loopback_host};
use crate::error_chain::causes;

/// A `DestinationCheck` decides where a restricted [`DownloadClient`] may connect.
pub trait DestinationCheck: Debug + Send + Sync {
    /// Resolves `host`, a name or an IP literal as a URL spells it, and returns those of its addresses that may be
    /// dialled on `port`. It may block.
    fn admit(&self, host: &str, port: u16) -> Result<Vec<IpAddr>, RequestError>;
}

/// A `RequestError` says why a request got no response. It never quotes the URL, which may be signed.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    /// The client's [`DestinationCheck`] refused the request, and would do so again.
    #[error("the request was denied")]
    Denied,
    /// The server's certificate did not verify.
    #[error(transparent)]
    Untrusted(rustls::Error),
    /// The lookup, the connection or the exchange failed, or took too long.
    #[error(transparent)]
    Unanswered(io::Error),
}

impl From<reqwest::Error> for RequestError {
    fn from(error: reqwest::Error) -> RequestError {
        let error = error.without_url();
        // The outer errors say only that a request failed.
        let root: &(dyn Error + 'static) = causes(&error).last().unwrap_or(&error);
        if let Some(invalid @ rustls::Error::InvalidCertificate(_)) = root.downcast_ref() {
            return RequestError::Untrusted(invalid.clone());
        }
        RequestError::Unanswered(match root.downcast_ref().and_then(io::Error::raw_os_error) {
            Some(number) => io::Error::from_raw_os_error(number),
            None => io::Error::other(root.to_string()),
        })
    }
}

/// A `DownloadClient` sends blocking requests, and leaves redirects to its caller, which decides what each may carry.
#[derive(Debug, Clone)]
pub struct DownloadClient(Reach);

#[derive(Debug, Clone)]
enum Reach {
    Unrestricted { loopback: Client, remote: Client },
    Restricted(Arc<dyn DestinationCheck>),
}

impl DownloadClient {
    /// Creates a client that may dial any address. It honours the proxy variables, except for loopback.
    ///
    /// This blocks, so it must not be called on the async runtime.
    pub fn unrestricted() -> Result<DownloadClient, RequestError> {
        let loopback = build(client_builder().no_proxy())?;
        let remote = build(client_builder())?;
        Ok(DownloadClient(Reach::Unrestricted { loopback, remote }))
    }

    /// Creates a client that dials only what `check` admits. It ignores the proxy variables, since a proxy would
    /// resolve names where they cannot be checked.
    pub fn restricted(check: impl DestinationCheck + 'static) -> DownloadClient {
        DownloadClient(Reach::Restricted(Arc::new(check)))
    }

    /// Sends `request`. Its response, with the whole body, must arrive within `timeout`; a remote host also gets the
    /// time that connecting may take.
    pub fn send(&self, mut request: Request, timeout: Duration) -> Result<Response, RequestError> {
        let is_local = request.url().host_str().is_some_and(is_loopback_host);
        *request.timeout_mut() = Some(if is_local { timeout } else { timeout + CONNECT_TIMEOUT });
        let client = match &self.0 {
            Reach::Unrestricted { loopback, .. } if is_local => loopback.clone(),
            Reach::Unrestricted { remote, .. } => remote.clone(),
            Reach::Restricted(check) => {
                let admitted = admitted_addresses(check.as_ref(), request.url())?;
                build(client_builder().no_proxy().dns_resolver(FixedResolver(admitted)))?
            }
        };
        Ok(client.execute(request)?)
    }
}

fn build(builder: ClientBuilder) -> reqwest::Result<Client> {
    reqwest::blocking::ClientBuilder::from(builder.redirect(redirect::Policy::none())).build()
}

/// Returns the addresses that a request for `url` may be sent to.
fn admitted_addresses(check: &dyn DestinationCheck, url: &Url) -> Result<Vec<IpAddr>, RequestError> {
    let (Some(host), Some(port)) = (url.host_str(), url.port_or_known_default()) else {
        return Err(RequestError::Denied);
    };
    let admitted = check.admit(host, port)?;
    // A literal is dialled as it stands, whatever the resolver would say.
    if let Ok(literal) = host.trim_matches(['[', ']']).parse::<IpAddr>()
        && !admitted.contains(&literal.to_canonical())
    {
        return Err(RequestError::Denied);
    }
    Ok(admitted)
}

/// A `FixedResolver` answers every lookup with the same addresses.
struct FixedResolver(Vec<IpAddr>);

impl Resolve for FixedResolver {
    fn resolve(&self, _name: Name) -> Resolving {
        // Port 0 stands for the URL's port.
        let addresses: Addrs =
            Box::new(self.0.clone().into_iter().map(|address| SocketAddr::new(address, 0)));
        Box::pin(std::future::ready(Ok(addresses)))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::net::{Ipv4Addr, TcpListener};

    use reqwest::Method;

    use super::*;

    const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
    const TIMEOUT: Duration = Duration::from_secs(10);

    /// Admits one host and port, at `LOOPBACK`.
    #[derive(Debug)]
    struct Only(&'static str, u16);

    impl DestinationCheck for Only {
        fn admit(&self, host: &str, port: u16) -> Result<Vec<IpAddr>, RequestError> {
            if host == self.0 && port == self.1 { Ok(vec![LOOPBACK]) } else { Err(RequestError::Denied) }
        }
    }

    /// Answers one request with `response`, holds the connection until the client closes it, and returns the port.
    fn serve_once(response: &'static str) -> u16 {
        let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            stream.write_all(response.as_bytes()).unwrap();
            let _ = stream.read(&mut [0]);
        });
        port
    }

    fn get(url: &str) -> Request {
        Request::new(Method::GET, url.parse().unwrap())
    }

    #[test]
    fn a_name_is_dialled_at_the_admitted_address() {
        let port = serve_once("HTTP/1.1 204 No Content\r\n\r\n");
        let client = DownloadClient::restricted(Only("localhost", port));
        assert_eq!(client.send(get(&format!("http://localhost:{port}/")), TIMEOUT).unwrap().status(), 204);
    }

    #[test]
    fn a_denied_literal_is_not_dialled() {
        let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let client = DownloadClient::restricted(Only("localhost", port));
        let error = client.send(get(&format!("http://127.0.0.1:{port}/")), TIMEOUT).unwrap_err();
        assert!(matches!(error, RequestError::Denied));
        assert_eq!(listener.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }

    #[test]
    fn the_check_sees_the_address_and_port_that_would_be_dialled() {
        let admits = |check, url: &str| admitted_addresses(&check, &url.parse().unwrap()).is_ok();
        for url in
            ["https://127.0.0.1/", "https://2130706433/", "https://0x7f.1:443/", "https://a.test@127.1/"]
        {
            assert!(admits(Only("127.0.0.1", 443), url), "{url}");
            assert!(!admits(Only("127.0.0.1", 80), url), "{url}");
            assert!(!admits(Only("a.test", 443), url), "{url}");
        }
        assert!(admits(Only("[::ffff:7f00:1]", 80), "http://[::ffff:127.0.0.1]/"));
        assert!(!admits(Only("192.0.2.1", 80), "http://192.0.2.1/"), "another address was admitted");
    }

    #[test]
    fn a_redirect_is_returned_and_not_followed() {
        let port = serve_once("HTTP/1.1 307 Moved\r\nlocation: /elsewhere\r\ncontent-length: 0\r\n\r\n");
        let client = DownloadClient::restricted(Only("127.0.0.1", port));
        assert_eq!(client.send(get(&format!("http://127.0.0.1:{port}/")), TIMEOUT).unwrap().status(), 307);
    }

    #[test]
    fn a_body_arrives_as_it_was_sent() {
        let port = serve_once("HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: 3\r\n\r\nraw");
        let client = DownloadClient::unrestricted().unwrap();
        let response = client.send(get(&format!("http://127.0.0.1:{port}/")), TIMEOUT).unwrap();
        assert_eq!(response.bytes().unwrap(), "raw");
    }

    #[test]
    fn a_stalled_body_times_out_without_showing_the_url() {
        let port = serve_once("HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf");
        let request = get(&format!("http://127.0.0.1:{port}/?signature=secret"));
        let mut response =
            DownloadClient::unrestricted().unwrap().send(request, Duration::from_secs(1)).unwrap();
        let error = anyhow::Error::from(response.read_to_end(&mut Vec::new()).unwrap_err());
        assert!(!format!("{error:#}").contains("secret"), "{error:#}");
    }
}

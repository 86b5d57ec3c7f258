//! A blocking client for one repository in an OCI registry.
//!
//! It follows redirects itself, so that it decides where credentials go: each origin gets only the authorization that
//! its own challenge earned, and only the registry's challenge is answered with the user's credentials.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashpan_host::http::{DownloadClient, RequestError, is_loopback_host};
use flashpan_host::shortage::FlatError;
use flashpan_host::{last_lines, lock};
use regex::Regex;
use reqwest::blocking::{Request, Response};
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Method, Url};

use crate::credentials::Credentials;
use crate::name::{DOCKER_HUB, Digest, Reference};
use crate::oci::{self, Descriptor};

const MAX_ATTEMPTS: u32 = 5;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A response must end within this time, however steadily it trickles. A blob is then resumed by another request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const TLS_PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REDIRECTS: usize = 10;
/// A slow line needs many attempts, so an attempt that gains this many bytes does not count as a failure.
const MIN_PROGRESS_BYTES: u64 = 1 << 20;

const MANIFEST_TYPES: [&str; 4] = [
    oci::INDEX,
    oci::MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

/// A `RestrictedAccess` is how a caller other than the operator pulls: with neither the operator's reach on the
/// network nor the operator's credentials.
pub struct RestrictedAccess {
    /// This client dials only what the caller may reach.
    pub client: DownloadClient,
    /// These are the caller's user name and password for the registry.
    pub login: Option<(String, String)>,
    /// These are the blobs that this caller has fetched before. Any other is fetched even if the store has it, since a
    /// manifest could name a blob that the caller does not have.
    pub fetched_before: HashSet<Digest>,
}

impl std::fmt::Debug for RestrictedAccess {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("RestrictedAccess").finish_non_exhaustive()
    }
}

/// A `TransientError` is a failure that another attempt may not meet.
#[derive(Debug, thiserror::Error)]
#[error("{error:#}")]
struct TransientError {
    error: anyhow::Error,
    /// This is how long the registry asked its client to wait.
    retry_after: Option<Duration>,
}

fn transient(error: impl Into<anyhow::Error>) -> anyhow::Error {
    TransientError { error: error.into(), retry_after: None }.into()
}

/// Converts a request's failure. Any but a denial is transient, and gets the message that `describe` makes of it.
fn unanswered(error: RequestError, describe: impl FnOnce(&str) -> String) -> anyhow::Error {
    match error {
        RequestError::Denied => error.into(),
        RequestError::Untrusted(_) => transient(anyhow!(describe(&error.to_string()))),
        RequestError::Unanswered(cause) => transient(FlatError::new(&cause.into()).map_message(describe)),
    }
}

/// A `RegistryClient` fetches the manifests and blobs of one repository.
pub struct RegistryClient {
    /// This is `None` when the operator pulls.
    pub restriction: Option<RestrictedAccess>,
    client: DownloadClient,
    /// This is the registry's scheme, host and port.
    base: Url,
    reference: Reference,
    /// These are `Authorization` values by origin, since a registry may redirect to another registry.
    authorizations: Mutex<HashMap<String, HeaderValue>>,
}

impl RegistryClient {
    /// Chooses the registry's scheme. As in Docker, TLS is tried first, and only a registry on loopback, or any but
    /// Docker Hub if `allow_plain_http` is set, may lack it.
    pub fn connect(
        reference: &Reference,
        allow_plain_http: bool,
        restriction: Option<RestrictedAccess>,
    ) -> Result<RegistryClient> {
        let is_hub = reference.registry == DOCKER_HUB;
        let host = if is_hub { "registry-1.docker.io" } else { &reference.registry };
        let client = match &restriction {
            Some(restriction) => restriction.client.clone(),
            None => DownloadClient::unrestricted()?,
        };
        let mut registry = RegistryClient {
            client,
            restriction,
            base: parse_url(&format!("https://{host}"))?,
            reference: reference.clone(),
            authorizations: Mutex::default(),
        };
        let is_local = registry.base.host_str().is_some_and(is_loopback_host);
        if !is_hub && (allow_plain_http || is_local) && registry.lacks_tls()? {
            registry.base = parse_url(&format!("http://{host}"))?;
        }
        Ok(registry)
    }

    /// Returns whether nothing answers over TLS. A server with an untrusted certificate does have TLS.
    fn lacks_tls(&self) -> Result<bool> {
        let response = self.send(&self.base.join("/v2/")?, HeaderMap::new(), TLS_PROBE_TIMEOUT);
        Ok(response.is_err_and(|error| error.is::<TransientError>()))
    }

    /// Fetches the manifest or index that has this tag or digest.
    pub fn fetch_manifest(&self, tag_or_digest: &str) -> Result<Vec<u8>> {
        let headers = HeaderMap::from_iter([(header::ACCEPT, MANIFEST_TYPES.join(", ").try_into()?)]);
        with_retries(|_| {
            let response = self.get(&format!("manifests/{tag_or_digest}"), &headers, REQUEST_TIMEOUT)?;
            let mut bytes = Vec::new();
            response.take(oci::MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes).map_err(transient)?;
            ensure!(bytes.len() as u64 <= oci::MAX_DOCUMENT_BYTES, "its manifest exceeds 4 MiB");
            Ok(bytes)
        })
    }

    /// Downloads a blob into `file`, resuming after an interruption, and adds the bytes that arrive to `downloaded`.
    pub fn fetch_blob(&self, blob: &Descriptor, mut file: &File, downloaded: &AtomicU64) -> Result<()> {
        let mut last_progress = 0;
        let mut timeout = REQUEST_TIMEOUT;
        let mut buffer = vec![0; 256 << 10];
        with_retries(|failures| {
            let mut offset = file.stream_position()?;
            let mut headers = HeaderMap::new();
            // A blob that is gzip already must arrive as it is.
            headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            if offset > 0 {
                headers.insert(header::RANGE, format!("bytes={offset}-").try_into()?);
            }
            let mut response = self.get(&format!("blobs/{}", blob.digest), &headers, timeout)?;
            if offset > 0 && response.status() != 206 {
                // This registry cannot resume, so one request must have time for the whole blob.
                downloaded.fetch_sub(offset, Ordering::Relaxed);
                offset = 0;
                file.set_len(0)?;
                file.rewind()?;
                timeout *= 4;
            }
            while offset < blob.size {
                let length = response.read(&mut buffer).map_err(transient)?;
                ensure!(length > 0, transient(anyhow!("the download ended early")));
                offset += length as u64;
                ensure!(offset <= blob.size, "{} is larger than its manifest says", blob.digest);
                file.write_all(&buffer[..length])?;
                downloaded.fetch_add(length as u64, Ordering::Relaxed);
                if offset > last_progress + MIN_PROGRESS_BYTES {
                    last_progress = offset;
                    *failures = 0;
                }
            }
            Ok(())
        })
    }

    /// Gets a path below the repository. It follows redirects, and logs in once at each origin that challenges it.
    fn get(&self, path: &str, headers: &HeaderMap, timeout: Duration) -> Result<Response> {
        let mut url = self.base.join(&format!("/v2/{}/{path}", self.reference.repository))?;
        let mut challenged_by = HashSet::new();
        for _ in 0..=MAX_REDIRECTS {
            let origin = origin_of(&url);
            let mut headers = headers.clone();
            if let Some(authorization) = lock(&self.authorizations).get(&origin) {
                headers.insert(header::AUTHORIZATION, authorization.clone());
            }
            let response = self.send(&url, headers, timeout)?;
            match response.status().as_u16() {
                200 | 206 => return Ok(response),
                401 if challenged_by.insert(origin.clone()) => {
                    let challenge = header_text(&response, header::WWW_AUTHENTICATE);
                    if let Some(authorization) = self.answer_challenge(challenge, &url)? {
                        lock(&self.authorizations).insert(origin, authorization);
                    }
                }
                301 | 302 | 303 | 307 | 308 => {
                    url = redirect_target(&url, header_text(&response, header::LOCATION))?;
                }
                _ => return Err(self.status_error(response)),
            }
        }
        bail!("the registry redirected more than {MAX_REDIRECTS} times")
    }

    /// Sends one GET request.
    fn send(&self, url: &Url, headers: HeaderMap, timeout: Duration) -> Result<Response> {
        check_no_downgrade(&self.base, url)?;
        let mut request = Request::new(Method::GET, url.clone());
        *request.headers_mut() = headers;
        self.client.send(request, timeout).map_err(|error| {
            let origin = origin_of(url);
            if let RequestError::Untrusted(_) = error {
                let cure = "add its authority to the system's certificates, or name it in SSL_CERT_FILE";
                return anyhow!("{origin} is not trusted ({error}); {cure}");
            }
            let can_pass_flag = url.scheme() == "https" && self.restriction.is_none();
            let flag = if can_pass_flag { ", and pass --plain-http if it has no TLS" } else { "" };
            unanswered(error, |cause| {
                format!("no answer from {origin} ({cause}); check the name and the network{flag}")
            })
        })
    }

    /// Returns the `Authorization` value that answers a challenge from `challenger`, if there is one.
    fn answer_challenge(&self, challenge: &str, challenger: &Url) -> Result<Option<HeaderValue>> {
        // Only the registry itself may see the credentials, or choose the token service that does.
        let is_registry = challenger.origin() == self.base.origin();
        let credentials = if is_registry { self.credentials()? } else { None };
        if !challenge.to_ascii_lowercase().starts_with("bearer") {
            return credentials.as_ref().and_then(Credentials::basic).map(secret_header).transpose();
        }

        let parameters = challenge_parameters(challenge);
        let realm = parameters.get("realm").context("the registry's challenge names no place to log in")?;
        let realm = parse_url(realm)?;
        check_no_downgrade(&self.base, &realm)?;
        let pull_scope = format!("repository:{}:pull", self.reference.repository);
        let scope = match parameters.get("scope") {
            Some(scope) if !is_registry => scope,
            _ => pull_scope.as_str(),
        };
        let mut fields = vec![("scope", scope)];
        if let Some(service) = parameters.get("service") {
            fields.push(("service", service));
        }
        let token = self.fetch_token(token_request(realm, &fields, credentials.as_ref())?)?;
        secret_header(format!("Bearer {token}")).map(Some)
    }

    /// Returns the caller's credentials, or Docker's when the operator pulls.
    fn credentials(&self) -> Result<Option<Credentials>> {
        match &self.restriction {
            Some(RestrictedAccess { login, .. }) => {
                Ok(login.clone().map(|(user, password)| Credentials::Password { user, password }))
            }
            None => Credentials::find(&self.reference.registry),
        }
    }

    /// Sends a request to a token service, following no redirect, and returns the token.
    fn fetch_token(&self, request: Request) -> Result<String> {
        let response = self.client.send(request, REQUEST_TIMEOUT).map_err(|error| {
            unanswered(error, |cause| format!("no answer from the registry's token service ({cause})"))
        })?;
        if response.status() != 200 {
            return Err(self.status_error(response));
        }
        let answer: serde_json::Value = serde_json::from_reader(response.take(1 << 20)).map_err(transient)?;
        let token = ["token", "access_token"]
            .into_iter()
            .find_map(|key| answer[key].as_str().filter(|token| !token.is_empty()));
        Ok(token.context("the registry's token service gave no token")?.to_owned())
    }

    /// Converts a response that has an unexpected status into an error with a cure.
    fn status_error(&self, response: Response) -> anyhow::Error {
        let status = response.status();
        let retry_after = header_text(&response, header::RETRY_AFTER).parse().ok().map(Duration::from_secs);
        let body: serde_json::Value = serde_json::from_reader(response.take(64 << 10)).unwrap_or_default();
        let mut message = format!("the registry answered {status}");
        if let Some(reason) = body["errors"][0]["message"].as_str() {
            message += &format!(" ({})", last_lines(reason.as_bytes(), 1));
        }
        match status.as_u16() {
            408 | 429 | 500.. => TransientError { error: anyhow!(message), retry_after }.into(),
            401 | 403 if self.restriction.is_some() => {
                anyhow!("{message}; check the name, or give a user and a password in `fromImageRegistry`")
            }
            401 | 403 => anyhow!(
                "{message}; check the name, or put credentials for {} in Docker's config.json, as `docker login` does",
                self.reference.registry
            ),
            404 => anyhow!("{message}; check the name and the tag"),
            _ => anyhow!(message),
        }
    }
}

/// Calls `attempt` until it succeeds, fails for good, or has failed transiently `MAX_ATTEMPTS` times.
///
/// An attempt is given the count of failures, which it may reset if it makes progress.
fn with_retries<T>(mut attempt: impl FnMut(&mut u32) -> Result<T>) -> Result<T> {
    let mut failures = 0;
    loop {
        let TransientError { error, retry_after } = match attempt(&mut failures) {
            Ok(value) => return Ok(value),
            Err(error) => error.downcast()?,
        };
        failures += 1;
        if failures >= MAX_ATTEMPTS {
            return Err(error.context(format!("gave up after {MAX_ATTEMPTS} attempts")));
        }
        let backoff = FIRST_BACKOFF * (1 << (failures - 1));
        std::thread::sleep(retry_after.unwrap_or(backoff).min(MAX_BACKOFF));
    }
}

/// Builds the request for an access token: an OAuth form for a refresh token, and otherwise a query.
fn token_request(
    mut realm: Url,
    fields: &[(&str, &str)],
    credentials: Option<&Credentials>,
) -> Result<Request> {
    if let Some(Credentials::Refresh(token)) = credentials {
        // A form is encoded as a query is.
        let mut encoder = realm.clone();
        encoder.query_pairs_mut().clear().extend_pairs(fields).extend_pairs([
            ("grant_type", "refresh_token"),
            ("client_id", "flashpan"),
            ("refresh_token", token),
        ]);
        let mut request = Request::new(Method::POST, realm);
        let form_type = HeaderValue::from_static("application/x-www-form-urlencoded");
        request.headers_mut().insert(header::CONTENT_TYPE, form_type);
        *request.body_mut() = Some(encoder.query().unwrap_or_default().to_owned().into());
        return Ok(request);
    }
    realm.query_pairs_mut().extend_pairs(fields);
    let mut request = Request::new(Method::GET, realm);
    if let Some(basic) = credentials.and_then(Credentials::basic) {
        request.headers_mut().insert(header::AUTHORIZATION, secret_header(basic)?);
    }
    Ok(request)
}

/// Returns the `name="value"` and `name=value` pairs of a `WWW-Authenticate` header.
fn challenge_parameters(challenge: &str) -> HashMap<&str, &str> {
    static PARAMETER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(\w+)=(?:"([^"]*)"|([^,\s]*))"#).expect("the pattern is fixed"));
    let pairs = PARAMETER.captures_iter(challenge).map(|found| found.extract().1);
    pairs.map(|[name, value]| (name, value)).collect()
}

/// Returns a header value that debug output hides.
fn secret_header(text: String) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(text).context("the registry's token does not fit in a header")?;
    value.set_sensitive(true);
    Ok(value)
}

/// Returns a header's value, or an empty string if it is missing or is not ASCII.
fn header_text(response: &Response, name: HeaderName) -> &str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Fails if `url` lacks TLS although the registry at `base` has it.
fn check_no_downgrade(base: &Url, url: &Url) -> Result<()> {
    ensure!(
        url.scheme() == "https" || base.scheme() == "http",
        "the registry points to {}, which has no TLS",
        origin_of(url)
    );
    Ok(())
}

/// Resolves a `Location` header, which is a whole URL or an absolute path.
fn redirect_target(from: &Url, location: &str) -> Result<Url> {
    if location.starts_with('/') { parse_url(&(origin_of(from) + location)) } else { parse_url(location) }
}

fn parse_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.context("the registry points to something that is no URL")
}

/// Returns the scheme, host and port. They are the part of a URL that is safe to show, since the rest may be signed.
fn origin_of(url: &Url) -> String {
    url.origin().ascii_serialization()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::net::{IpAddr, TcpListener};

    use flashpan_host::http::DestinationCheck;

    use super::*;

    fn url(text: &str) -> Url {
        parse_url(text).unwrap()
    }

    #[test]
    fn a_registry_with_tls_may_not_point_to_plain_http() {
        check_no_downgrade(&url("https://a.test"), &url("https://b.test")).unwrap();
        check_no_downgrade(&url("http://a.test"), &url("http://b.test")).unwrap();
        let error =
            check_no_downgrade(&url("https://a.test"), &url("HTTP://b.test/?signature=x")).unwrap_err();
        assert_eq!(error.to_string(), "the registry points to http://b.test, which has no TLS");
    }

    #[test]
    fn a_redirect_is_a_web_url_or_a_path_on_the_same_origin() {
        let from = url("https://a.test:5000/v2/x");
        assert_eq!(redirect_target(&from, "/y?z").unwrap(), url("https://a.test:5000/y?z"));
        assert_eq!(redirect_target(&from, "https://b.test/y").unwrap(), url("https://b.test/y"));
        for location in ["", "y", "file:///y", "ftp://b.test/y"] {
            redirect_target(&from, location).unwrap_err();
        }
    }

    #[test]
    fn a_refresh_token_travels_in_a_form_and_not_in_the_url() {
        let credentials = Credentials::Refresh("a&b".into());
        let realm = url("https://a.test/token?x=1");
        let request = token_request(realm.clone(), &[("scope", "r:s")], Some(&credentials)).unwrap();
        assert_eq!((request.method(), request.url()), (&Method::POST, &realm));
        assert_eq!(
            request.body().unwrap().as_bytes().unwrap(),
            b"scope=r%3As&grant_type=refresh_token&client_id=flashpan&refresh_token=a%26b"
        );
    }

    /// Admits one port on loopback.
    #[derive(Debug)]
    struct OnlyPort(u16);

    impl DestinationCheck for OnlyPort {
        fn admit(&self, _host: &str, port: u16) -> Result<Vec<IpAddr>, RequestError> {
            if port == self.0 { Ok(vec![[127, 0, 0, 1].into()]) } else { Err(RequestError::Denied) }
        }
    }

    /// Returns a restricted client of a registry that gives one response, whose status line and headers are `head`.
    fn restricted_registry(head: String) -> RegistryClient {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || {
            // The first connection is the probe for TLS.
            drop(listener.accept().unwrap());
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(stream, "HTTP/1.1 {head}\r\ncontent-length: 0\r\n\r\n").unwrap();
        });
        let client = DownloadClient::restricted(OnlyPort(address.port()));
        let access = RestrictedAccess { client, login: None, fetched_before: HashSet::new() };
        RegistryClient::connect(&format!("{address}/app").parse().unwrap(), false, Some(access)).unwrap()
    }

    #[test]
    fn redirects_and_token_services_pass_through_the_restriction() {
        let forbidden = TcpListener::bind("127.0.0.1:0").unwrap();
        forbidden.set_nonblocking(true).unwrap();
        let address = forbidden.local_addr().unwrap();
        for head in [
            format!("307 Moved\r\nlocation: http://{address}/"),
            format!("401 Unauthorized\r\nwww-authenticate: Bearer realm=\"http://{address}/token\""),
        ] {
            let error = restricted_registry(head).fetch_manifest("latest").unwrap_err();
            assert!(matches!(error.downcast_ref(), Some(RequestError::Denied)), "{error:#}");
        }
        assert_eq!(forbidden.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    }
}

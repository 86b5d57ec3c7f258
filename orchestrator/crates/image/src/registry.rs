//! A client of one repository in an OCI registry.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{ErrorKind, Read, Seek, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashpan_host::{http_client, is_loopback, last_lines};
use hyper::Uri;
use regex::Regex;
use ureq::Body;
use ureq::http::Response;

use super::credentials::Credentials;
use super::name::{DOCKER_HUB, Reference};
use super::oci::{self, Descriptor};
use super::pull::Stranger;

const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;

const ACCEPTED: [&str; 4] = [
    oci::INDEX,
    oci::MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

/// A failure that another attempt may not meet, and how long the registry asked us to wait.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Passing(String, Option<Duration>);

fn passing(error: impl std::fmt::Display) -> anyhow::Error {
    Passing(error.to_string(), None).into()
}

/// A stranger's client refuses a host with `PermissionDenied`, and would do so again.
fn unanswered(error: &ureq::Error, message: String) -> anyhow::Error {
    match error {
        ureq::Error::Io(denial) if denial.kind() == ErrorKind::PermissionDenied => anyhow!("{denial}"),
        _ => passing(message),
    }
}

pub struct Registry {
    /// Absent when the operator pulls.
    pub stranger: Option<Stranger>,
    client: ureq::Agent,
    /// The scheme and the host.
    origin: String,
    reference: Reference,
    /// By origin, since a registry may send us on to another.
    authorizations: Mutex<HashMap<String, String>>,
}

impl Registry {
    /// As in Docker, TLS is tried first, and a registry on loopback need not have it.
    pub fn new(reference: &Reference, plain_http: bool, stranger: Option<Stranger>) -> Registry {
        let is_hub = reference.registry == DOCKER_HUB;
        let host = if is_hub { "registry-1.docker.io" } else { &reference.registry };
        let mut registry = Registry {
            client: stranger.as_ref().map_or_else(http_client, |stranger| stranger.client.clone()),
            stranger,
            origin: format!("https://{host}"),
            reference: reference.clone(),
            authorizations: Mutex::default(),
        };
        let lacks_tls = || {
            let answer = registry.send(&format!("{}/v2/", registry.origin), &[], Duration::from_secs(5));
            answer.is_err_and(|error| error.is::<Passing>())
        };
        if !is_hub && (plain_http || is_local(&registry.origin)) && lacks_tls() {
            registry.origin = format!("http://{host}");
        }
        registry
    }

    pub fn manifest(&self, target: &str) -> Result<Vec<u8>> {
        with_retries(|_| {
            let response =
                self.get(&format!("manifests/{target}"), &[("accept", &ACCEPTED.join(", "))], PATIENCE)?;
            let mut bytes = Vec::new();
            response
                .into_body()
                .into_reader()
                .take(oci::MAX_DOCUMENT + 1)
                .read_to_end(&mut bytes)
                .map_err(passing)?;
            ensure!(bytes.len() as u64 <= oci::MAX_DOCUMENT, "its manifest exceeds 4 MiB");
            Ok(bytes)
        })
    }

    /// An interrupted download goes on from where it stopped. `moved` counts the bytes that arrive.
    pub fn blob(&self, blob: &Descriptor, mut file: &File, moved: &AtomicU64) -> Result<()> {
        let (mut furthest, mut patience, mut buffer) = (0, PATIENCE, vec![0; 256 << 10]);
        with_retries(|failures| {
            let mut have = file.stream_position()?;
            let range = format!("bytes={have}-");
            // A blob that is gzip already must arrive as it is.
            let headers = [("accept-encoding", "identity"), ("range", &range)];
            let response = self.get(
                &format!("blobs/{}", blob.digest),
                &headers[..if have > 0 { 2 } else { 1 }],
                patience,
            )?;
            if have > 0 && response.status() != 206 {
                moved.fetch_sub(std::mem::take(&mut have), Ordering::Relaxed);
                file.set_len(0).and_then(|()| file.rewind())?;
                patience *= 4;
            }
            let mut body = response.into_body().into_reader();
            while have < blob.size {
                let length = body.read(&mut buffer).map_err(passing)?;
                ensure!(length > 0, passing("the download ended early"));
                have += length as u64;
                ensure!(have <= blob.size, "{} is larger than its manifest says", blob.digest);
                file.write_all(&buffer[..length])?;
                moved.fetch_add(length as u64, Ordering::Relaxed);
                // A slow line needs many attempts, and one that gained a fair step is not held against it.
                if have > furthest + (1 << 20) {
                    (furthest, *failures) = (have, 0);
                }
            }
            Ok(())
        })
    }

    /// Logs in when it is challenged to, and follows redirects.
    fn get(&self, path: &str, headers: &[(&str, &str)], patience: Duration) -> Result<Response<Body>> {
        let mut url = format!("{}/v2/{}/{path}", self.origin, self.reference.repository);
        let (mut tried, known) =
            (HashSet::new(), || self.authorizations.lock().unwrap_or_else(PoisonError::into_inner));
        for _ in 0..=MAX_REDIRECTS {
            let origin = origin_of(&url)?;
            let authorization = known().get(&origin).cloned();
            let mut headers = headers.to_vec();
            headers.extend(authorization.as_deref().map(|value| ("authorization", value)));
            let response = self.send(&url, &headers, patience)?;
            let header =
                |name| response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
            match response.status().as_u16() {
                200 | 206 => return Ok(response),
                401 if tried.insert(origin.clone()) => {
                    let value = self.log_in(header("www-authenticate"), origin == self.origin)?;
                    known().extend(value.map(|value| (origin, value)));
                }
                301 | 302 | 303 | 307 | 308 => {
                    let place = header("location");
                    url = if place.starts_with('/') { origin + place } else { place.into() };
                }
                _ => return Err(self.refusal(response)),
            }
        }
        bail!("the registry redirected more than {MAX_REDIRECTS} times")
    }

    fn check_scheme(&self, url: &str) -> Result<()> {
        let origin = origin_of(url)?;
        ensure!(
            origin.starts_with("https:") || self.origin.starts_with("http:"),
            "the registry points to {origin}, which has no TLS"
        );
        Ok(())
    }

    fn configure<B>(
        url: &str,
        request: ureq::RequestBuilder<B>,
        patience: Duration,
    ) -> ureq::RequestBuilder<B> {
        let config = request
            .config()
            .max_redirects(0)
            .timeout_recv_response(Some(patience))
            .timeout_recv_body(Some(patience));
        if is_local(url) {
            config.proxy(None).timeout_connect(Some(patience)).build()
        } else {
            config.build()
        }
    }

    fn send(&self, url: &str, headers: &[(&str, &str)], patience: Duration) -> Result<Response<Body>> {
        self.check_scheme(url)?;
        let request =
            headers.iter().fold(self.client.get(url), |request, (name, value)| request.header(*name, *value));
        let origin = origin_of(url)?;
        Registry::configure(url, request, patience).call().map_err(|error| {
            if error.to_string().contains("invalid peer certificate") {
                return anyhow!("{origin} is not trusted ({error}); add its authority to the system's certificates, or name it in SSL_CERT_FILE");
            }
            let has_flag = origin.starts_with("https:") && self.stranger.is_none();
            let cure = if has_flag { ", and pass --plain-http if it has no TLS" } else { "" };
            unanswered(&error, format!("no answer from {origin} ({error}); check the name and the network{cure}"))
        })
    }

    /// The value of the header that answers the challenge. Only the registry itself may see the credentials.
    fn log_in(&self, challenge: &str, is_own: bool) -> Result<Option<String>> {
        static PARAMETER: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"(\w+)=(?:"([^"]*)"|([^,\s]*))"#).expect("the pattern is fixed"));
        let credentials = match &self.stranger {
            _ if !is_own => None,
            Some(Stranger { login, .. }) => {
                login.clone().map(|(user, password)| Credentials::Password { user, password })
            }
            None => Credentials::find(&self.reference.registry)?,
        };
        let basic = credentials.as_ref().and_then(Credentials::basic);
        if !challenge.to_ascii_lowercase().starts_with("bearer") {
            return Ok(basic);
        }
        let parameters: HashMap<_, _> = PARAMETER
            .captures_iter(challenge)
            .map(|found| found.extract().1)
            .map(|[name, value]| (name, value))
            .collect();
        let realm = *parameters.get("realm").context("the registry's challenge names no place to log in")?;
        self.check_scheme(realm)?;
        let scope = format!("repository:{}:pull", self.reference.repository);
        let mut fields =
            vec![("scope", parameters.get("scope").copied().filter(|_| !is_own).unwrap_or(&scope))];
        fields.extend(parameters.get("service").map(|service| ("service", *service)));
        let response = if let Some(Credentials::Refresh(token)) = &credentials {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("client_id", "flashpan"),
                ("refresh_token", token),
            ]);
            Registry::configure(realm, self.client.post(realm), PATIENCE).send_form(fields)
        } else {
            let request = basic
                .iter()
                .fold(self.client.get(realm), |request, value| request.header("authorization", value));
            Registry::configure(realm, request.query_pairs(fields), PATIENCE).call()
        };
        let response = response.map_err(|error| {
            unanswered(&error, format!("no answer from the registry's token service ({error})"))
        })?;
        if response.status() != 200 {
            return Err(self.refusal(response));
        }
        let answer: serde_json::Value =
            serde_json::from_reader(response.into_body().into_reader().take(1 << 20)).map_err(passing)?;
        let token = ["token", "access_token"]
            .into_iter()
            .find_map(|key| answer[key].as_str().filter(|token| !token.is_empty()));
        Ok(Some(format!("Bearer {}", token.context("the registry's token service gave no token")?)))
    }

    fn refusal(&self, response: Response<Body>) -> anyhow::Error {
        let status = response.status();
        let pause = response.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
        let body: serde_json::Value =
            serde_json::from_reader(response.into_body().into_reader().take(64 << 10)).unwrap_or_default();
        let reason = body["errors"][0]["message"]
            .as_str()
            .map(|text| format!(" ({})", last_lines(text.as_bytes(), 1)));
        let said = format!("the registry answered {status}{}", reason.unwrap_or_default());
        match status.as_u16() {
            408 | 429 | 500.. => Passing(said, pause.map(Duration::from_secs)).into(),
            401 | 403 if self.stranger.is_some() => {
                anyhow!("{said}; check the name, or give a user and a password in `fromImageRegistry`")
            }
            401 | 403 => anyhow!(
                "{said}; check the name, or put credentials for {} in Docker's config.json, as `docker login` does",
                self.reference.registry
            ),
            404 => anyhow!("{said}; check the name and the tag"),
            _ => anyhow!(said),
        }
    }
}

/// An attempt that makes headway may reset the count of failures.
fn with_retries<T>(mut attempt: impl FnMut(&mut u32) -> Result<T>) -> Result<T> {
    let mut failures = 0;
    loop {
        let error = match attempt(&mut failures) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        failures += 1;
        match error.downcast_ref() {
            Some(Passing(_, asked)) if failures < ATTEMPTS => {
                std::thread::sleep(asked.unwrap_or(FIRST_PAUSE * (1 << (failures - 1))).min(MAX_PAUSE));
            }
            Some(_) => return Err(error.context(format!("gave up after {ATTEMPTS} attempts"))),
            None => return Err(error),
        }
    }
}

/// Also the part of a URL that is safe to show, since the rest may be signed.
fn origin_of(url: &str) -> Result<String> {
    let url: Option<Uri> = url.parse().ok();
    let parts = url.as_ref().and_then(|url| url.scheme_str().zip(url.authority()));
    parts
        .map(|(scheme, host)| format!("{scheme}://{host}"))
        .context("the registry points to something that is no URL")
}

fn is_local(url: &str) -> bool {
    url.parse().is_ok_and(|url| is_loopback(&url))
}

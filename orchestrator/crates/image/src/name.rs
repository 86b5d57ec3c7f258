//! How images are named: by reference, as Docker writes it, and by digest.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use flashpan_types::policy::quote;
use regex::Regex;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// This is the registry of a name that gives none.
pub const DOCKER_HUB: &str = "docker.io";
const PREFIX: &str = "sha256:";
const MAX_NAME: usize = 512;

/// A `Digest` is `sha256:` and 64 lower-case hex digits. It is always valid, so it is safe in a path or a URL.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    /// Returns the digest of `bytes`.
    pub fn of(bytes: &[u8]) -> Digest {
        Digest::from(Sha256::new_with_prefix(bytes))
    }

    /// Returns the 64 hex digits.
    pub fn hex(&self) -> &str {
        &self.0[PREFIX.len()..]
    }

    /// Returns the first 12 hex digits, which listings and cache keys use.
    pub fn short(&self) -> &str {
        &self.hex()[..12]
    }

    /// Returns whether `text` is this digest, or at least as much of its start as a listing shows.
    pub fn is_named_by(&self, text: &str) -> bool {
        let hex = text.strip_prefix(PREFIX).unwrap_or(text);
        hex.len() >= self.short().len() && self.hex().starts_with(hex)
    }
}

impl From<Sha256> for Digest {
    fn from(hash: Sha256) -> Digest {
        Digest(format!("{PREFIX}{}", hex::encode(hash.finalize())))
    }
}

impl TryFrom<String> for Digest {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Digest> {
        let is_hex =
            |hex: &str| hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        ensure!(
            text.strip_prefix(PREFIX).is_some_and(is_hex),
            "{} is not `sha256:` and 64 hex digits",
            quote(&text)
        );
        Ok(Digest(text))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

/// A `HashingReader` takes the digest of all that is read through it.
#[derive(Debug)]
pub struct HashingReader<R> {
    inner: R,
    hash: Sha256,
    /// This counts the bytes that have been read.
    pub bytes: u64,
}

impl<R> HashingReader<R> {
    /// Wraps a reader.
    pub fn new(inner: R) -> HashingReader<R> {
        HashingReader { inner, hash: Sha256::new(), bytes: 0 }
    }

    /// Returns the digest of what has been read so far.
    pub fn digest(&self) -> Digest {
        self.hash.clone().into()
    }
}

impl<R: Read> Read for HashingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.hash.update(&buffer[..length]);
        self.bytes += length as u64;
        Ok(length)
    }
}

/// A `Reference` is an image's name as Docker writes it: `[REGISTRY/]NAME[:TAG][@DIGEST]`.
///
/// It is displayed in its shortest spelling, which is the name that the image is stored under.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reference {
    pub registry: String,
    pub repository: String,
    /// This is `None` for `latest`.
    tag: Option<String>,
    pub digest: Option<Digest>,
}

impl Reference {
    /// Returns what the registry is asked for: the digest if there is one, and otherwise the tag.
    pub(crate) fn tag_or_digest(&self) -> &str {
        self.digest.as_ref().map(|digest| &digest.0).or(self.tag.as_ref()).map_or("latest", String::as_str)
    }
}

/// Returns the shortest spelling of a reference. Text that is no reference is returned as it is.
pub fn canonical_name(text: &str) -> String {
    text.parse::<Reference>().map_or(text.into(), |reference| reference.to_string())
}

impl FromStr for Reference {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Reference> {
        static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
            let label = "[a-zA-Z0-9][a-zA-Z0-9-]*";
            let part = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*";
            let port = ":[0-9]{1,5}";
            let host =
                format!(r"(?:localhost|{label}(?:\.{label})+|\[[0-9a-fA-F:]+\])(?:{port})?|{label}{port}");
            let tag = "[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,127}";
            Regex::new(&format!("^(?:({host})/)?({part}(?:/{part})*)(?::({tag}))?(?:@(.+))?$"))
                .expect("the pattern is fixed")
        });
        let parts = PATTERN.captures(text).filter(|_| text.len() <= MAX_NAME && !text.starts_with(PREFIX));
        let parts = parts.ok_or_else(|| {
            anyhow!(
                "{} is no image name; write [REGISTRY/]NAME[:TAG][@DIGEST], with NAME in lower case",
                quote(text)
            )
        })?;
        let part = |index| parts.get(index).map(|found| found.as_str().to_owned());
        let registry =
            part(1).filter(|host| !["index.docker.io", "registry-1.docker.io"].contains(&host.as_str()));
        let registry = registry.unwrap_or(DOCKER_HUB.into()).to_ascii_lowercase();
        let is_official = registry == DOCKER_HUB && !parts[2].contains('/');
        Ok(Reference {
            repository: format!("{}{}", if is_official { "library/" } else { "" }, &parts[2]),
            registry,
            tag: part(3).filter(|tag| tag != "latest"),
            digest: part(4).map(Digest::try_from).transpose()?,
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let official = self.repository.strip_prefix("library/").filter(|rest| !rest.contains('/'));
        match self.registry.as_str() {
            DOCKER_HUB => write!(out, "{}", official.unwrap_or(&self.repository)),
            registry => write!(out, "{registry}/{}", self.repository),
        }?;
        match (&self.digest, &self.tag) {
            (Some(digest), _) => write!(out, "@{digest}"),
            (None, Some(tag)) => write!(out, ":{tag}"),
            (None, None) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_reference_gives_one_name() {
        for (text, name, registry, repository) in [
            ("python:3.12", "python:3.12", "docker.io", "library/python"),
            ("index.docker.io/library/python:latest", "python", "docker.io", "library/python"),
            ("team/app", "team/app", "docker.io", "team/app"),
            ("localhost/app:1", "localhost/app:1", "localhost", "app"),
            ("GHCR.io:443/a/b_c", "ghcr.io:443/a/b_c", "ghcr.io:443", "a/b_c"),
        ] {
            let read: Reference = text.parse().unwrap();
            assert_eq!(
                (&*read.to_string(), &*read.registry, &*read.repository),
                (name, registry, repository)
            );
        }
    }

    #[test]
    fn text_that_could_change_a_url_or_a_path_is_no_reference() {
        for text in
            ["", "App", "a/../b", "a:b?c", "a@sha256:../x", "a b", "a\n", "http://a.b/c", "sha256:abc"]
        {
            text.parse::<Reference>().unwrap_err();
        }
    }
}

//! Finding Firecracker and its jailer: `FLASHPAN_FIRECRACKER`, then `PATH`, then the pinned release.

use std::env::consts::ARCH;
use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flashpan_host::progress::ProgressStep;
use flashpan_host::shortage::Shortage;
use flashpan_host::store::cache::{self, Cache, CacheClaim, CacheEntry};
use flashpan_host::{HostError, env_var, lock, tools};
use sha2::{Digest, Sha256};

/// The name of the cache's directory of downloaded releases.
pub const RELEASES: &str = "firecracker";

/// The version that is downloaded, and the oldest that is accepted. Earlier ones have faults in vsock after a restore.
const PINNED_VERSION: [u32; 3] = [1, 16, 1];
const TAG: &str = "v1.16.1";
const CACHE_KEY: &str = "v1-16-1";
#[cfg(target_arch = "x86_64")]
const SHA256: &str = "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6";
#[cfg(target_arch = "aarch64")]
const SHA256: &str = "8d0e69f6d6f9a1724551f607f18504052c16c1828ee3d4d7b6e6c73380871e0e";
const MAX_ARCHIVE: u64 = 128 << 20;

/// A `FirecrackerRelease` is an installed Firecracker.
#[derive(Debug, Clone)]
pub struct FirecrackerRelease {
    pub firecracker: PathBuf,
    /// Whether it came from the pinned archive. Other builds may install a seccomp filter that allows everything.
    pub is_official: bool,
}

/// A `FirecrackerVersion` is what a Firecracker reports about itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FirecrackerVersion {
    pub release: [u32; 3],
    pub snapshot_format: SnapshotFormat,
}

/// A `SnapshotFormat` is the version of the snapshots that a Firecracker writes. It also loads those of an earlier minor
/// version, and ignores the patch number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SnapshotFormat {
    pub major: u32,
    pub minor: u32,
}

impl FirecrackerRelease {
    /// Returns the Firecracker that is installed already, if there is one.
    pub fn find(cache: &Cache) -> Result<Option<FirecrackerRelease>> {
        let named = env_var("FLASHPAN_FIRECRACKER").map(PathBuf::from);
        let path = named
            .map(|path| if path.is_dir() { path.join("firecracker") } else { path })
            .or_else(|| tools::find("firecracker"));
        Ok(path
            .map(|path| FirecrackerRelease::at(&path))
            .transpose()?
            .or_else(|| cache.get(RELEASES, CACHE_KEY).map(FirecrackerRelease::official)))
    }

    /// Returns a Firecracker that is recent enough, downloading the pinned release if none is installed.
    pub async fn get(cache: &Cache) -> Result<FirecrackerRelease> {
        let release = match FirecrackerRelease::find(cache)? {
            Some(release) => release,
            None => FirecrackerRelease::install(cache).await?,
        };
        release.version()?;
        Ok(release)
    }

    fn at(path: &Path) -> Result<FirecrackerRelease> {
        // The jailer names the jail after the resolved file.
        let firecracker = path.canonicalize().map_err(|error| {
            let cure = "set FLASHPAN_FIRECRACKER to the program or its directory, or unset it";
            HostError::new(format!("there is no Firecracker at {} ({error})", path.display()), cure)
                .caused_by(&error)
        })?;
        Ok(FirecrackerRelease { firecracker, is_official: false })
    }

    fn official(entry: CacheEntry) -> FirecrackerRelease {
        FirecrackerRelease { firecracker: entry.dir.join("firecracker"), is_official: true }
    }

    /// Returns the jailer's path. It lies beside Firecracker and is named like it, or else is on `PATH`.
    pub fn jailer(&self) -> Result<PathBuf, HostError> {
        let name = self.firecracker.file_name().unwrap_or_default().to_string_lossy();
        let beside = [name.replacen("firecracker", "jailer", 1), "jailer".into()];
        let beside = beside.map(|name| self.firecracker.with_file_name(name));
        let found = beside.into_iter().find(|path| path.is_file() && *path != self.firecracker);
        found.or_else(|| tools::find("jailer")).ok_or_else(|| {
            let cause = format!("there is no jailer beside {}", self.firecracker.display());
            HostError::new(cause, "put the `jailer` of the same release there")
        })
    }

    /// Returns Firecracker's versions, and refuses a release that is too old. Each file is asked only once, since every
    /// fork of a sandbox would otherwise wait for that.
    pub fn version(&self) -> Result<FirecrackerVersion> {
        static LAST_VERSION: Mutex<Option<(String, FirecrackerVersion)>> = Mutex::new(None);
        let file = cache::file_identity(&self.firecracker)?;
        let mut last = lock(&LAST_VERSION);
        if let Some((identity, version)) = &*last
            && *identity == file
        {
            return Ok(*version);
        }
        let version = self.ask_version()?;
        *last = Some((file, version));
        Ok(version)
    }

    fn ask_version(&self) -> Result<FirecrackerVersion> {
        if let Some(release) = parse_version(&self.ask("--version")?, "Firecracker v")
            && release >= PINNED_VERSION
            && let Some([major, minor, _]) = parse_version(&self.ask("--snapshot-version")?, "v")
        {
            return Ok(FirecrackerVersion { release, snapshot_format: SnapshotFormat { major, minor } });
        }
        bail!(HostError::new(
            format!("{} is not Firecracker {TAG} or later", self.firecracker.display()),
            "upgrade it, or take it off PATH and FLASHPAN_FIRECRACKER so that the pinned release is fetched",
        ))
    }

    /// Returns what Firecracker prints for `flag`, which is nothing if the file is no program.
    fn ask(&self, flag: &str) -> Result<String> {
        match Command::new(&self.firecracker).arg(flag).output() {
            Ok(output) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            Err(error) if Shortage::of(&error).is_some() => Err(error).context("running Firecracker"),
            Err(_) => Ok(String::new()),
        }
    }

    async fn install(cache: &Cache) -> Result<FirecrackerRelease> {
        let entry = match cache.claim(RELEASES, CACHE_KEY).await? {
            CacheClaim::Ready(entry) => entry,
            CacheClaim::Vacant(staged) => {
                let official = "https://github.com/firecracker-microvm/firecracker/releases/download";
                let url = env_var("FLASHPAN_FIRECRACKER_URL")
                    .unwrap_or_else(|| format!("{official}/{TAG}/firecracker-{TAG}-{ARCH}.tgz"));
                let _step = ProgressStep::start(&format!("downloading Firecracker {TAG}"));
                // A plain thread, which an interrupted process need not wait for.
                let (sender, archive) = tokio::sync::oneshot::channel();
                std::thread::spawn(move || sender.send(download(&url, SHA256)));
                let archive = archive.await?.map_err(|error| {
                    let cure = format!(
                        "put {TAG}'s firecracker and jailer on PATH, or set FLASHPAN_FIRECRACKER_URL"
                    );
                    HostError::new(format!("Firecracker could not be fetched ({error:#})"), cure)
                        .caused_by(error.as_ref())
                })?;
                unpack(&archive, &staged.dir)?;
                staged.commit().await?
            }
        };
        Ok(FirecrackerRelease::official(entry))
    }
}

/// Returns the version that follows `prefix` at the start of a line. Firecracker's log may have lines there too.
fn parse_version(text: &str, prefix: &str) -> Option<[u32; 3]> {
    let mut numbers =
        text.lines().find_map(|line| line.strip_prefix(prefix))?.split(|c: char| !c.is_ascii_digit());
    let mut next = || numbers.next()?.parse().ok();
    Some([next()?, next()?, next()?])
}

fn download(url: &str, sha256: &str) -> Result<Vec<u8>> {
    let client = reqwest::blocking::ClientBuilder::from(flashpan_host::http::client_builder()).build()?;
    let sent = client.get(url).timeout(Duration::from_secs(600)).send();
    // The error would name the last redirect's URL, which may be signed.
    let response = sent.map_err(reqwest::Error::without_url).with_context(|| url.to_owned())?;
    ensure!(response.status().is_success(), "{url}: {}", response.status());
    let mut archive = Vec::new();
    response.take(MAX_ARCHIVE + 1).read_to_end(&mut archive)?;
    ensure!(archive.len() as u64 <= MAX_ARCHIVE, "{url} is larger than {} MiB", MAX_ARCHIVE >> 20);
    let actual = hex::encode(Sha256::digest(&archive));
    ensure!(actual == sha256, "{url} has the SHA-256 {actual}, not the pinned {sha256}");
    Ok(archive)
}

fn unpack(archive: &[u8], dir: &Path) -> Result<()> {
    for program in ["firecracker", "jailer"] {
        let wanted = format!("release-{TAG}-{ARCH}/{program}-{TAG}-{ARCH}");
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(archive));
        let mut entry = archive
            .entries()?
            .flatten()
            .find(|entry| entry.path().is_ok_and(|path| path.ends_with(&wanted)))
            .with_context(|| format!("the release has no {wanted}"))?;
        let mut file = fs::File::create(dir.join(program))?;
        std::io::copy(&mut entry, &mut file)?;
        file.set_permissions(Permissions::from_mode(0o755))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    fn archive() -> Vec<u8> {
        let mut builder =
            tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
        for name in ["firecracker-{}.debug", "firecracker-{}", "jailer-{}"] {
            let path = format!("release-{TAG}-{ARCH}/{}", name.replace("{}", &format!("{TAG}-{ARCH}")));
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            builder.append_data(&mut header, path, name.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap().finish().unwrap()
    }

    fn serve_once(body: Vec<u8>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/release.tgz", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
            stream.write_all(&body).unwrap();
        });
        url
    }

    #[test]
    fn a_release_with_the_pinned_checksum_is_unpacked() {
        let dir = tempfile::tempdir().unwrap();
        let downloaded = download(&serve_once(archive()), &hex::encode(Sha256::digest(archive()))).unwrap();
        unpack(&downloaded, dir.path()).unwrap();
        assert_eq!(fs::read_to_string(dir.path().join("firecracker")).unwrap(), "firecracker-{}");
        assert_eq!(fs::read_to_string(dir.path().join("jailer")).unwrap(), "jailer-{}");
    }

    #[test]
    fn a_release_with_another_checksum_is_refused() {
        let error = download(&serve_once(archive()), SHA256).unwrap_err();
        assert!(error.to_string().contains("not the pinned"), "{error}");
    }

    #[test]
    fn versions_compare_as_numbers() {
        assert!(parse_version("Firecracker v1.9.1\n", "Firecracker v") < Some(PINNED_VERSION));
        assert!(parse_version("Firecracker v1.17.0-dev\n", "Firecracker v") > Some(PINNED_VERSION));
    }
}

//! Copying out of a sandbox. Only the user's arguments choose the destination; the guest's names are checked,
//! and then written through a `Landing`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashpan_host::landing::{Landing, link_stays_inside};
use flashpan_protocol::{MAX_PATH, MAX_SHARED_ENTRIES};
use rustix::fs::{Mode, OFlags};

use super::copy::{left_out, name_of};
use crate::client::Sandbox;
use crate::client::files::Entry;

struct Download<'a> {
    sandbox: &'a Sandbox,
    landing: Landing,
    bytes_left: u64,
}

pub async fn download(sandbox: &Sandbox, source: &str, destination: &str, max_bytes: u64) -> Result<()> {
    let entry = sandbox.stat(source).await?.with_context(|| format!("the sandbox has no {source:?}"))?;
    ensure!(entry.is_dir() || entry.is_file(), "{source:?} is neither a file nor a directory");
    let target = target(source, destination)?;
    let unwritable = || format!("cannot write to {target:?}");
    let start = |dir| Landing::new(dir).map(|landing| Download { sandbox, landing, bytes_left: max_bytes });
    if entry.is_dir() {
        let made = fs::create_dir(&target);
        // An earlier copy may have left a link of this name.
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let dir = rustix::fs::open(&target, flags, Mode::empty())
            .map_err(|error| made.err().unwrap_or(error.into()));
        let root = Path::new(entry.symlink_target.as_ref().unwrap_or(&entry.path));
        dir.and_then(start).with_context(unwritable)?.tree(source, root).await
    } else {
        let name = target.file_name().and_then(|name| name.to_str()).with_context(unwritable)?;
        let dir = File::open(target.parent().unwrap_or(&target));
        let mut download = dir.and_then(|dir| start(dir.into())).with_context(unwritable)?;
        download.file(source, name, &entry).await.with_context(|| format!("copying {source:?}"))
    }
}

/// Absolute, with the user's own links resolved.
fn target(source: &str, destination: &str) -> Result<PathBuf> {
    if destination.ends_with('/') {
        fs::create_dir_all(destination).with_context(|| format!("cannot make {destination:?}"))?;
    }
    let Ok(existing) = fs::metadata(destination) else { return Ok(std::path::absolute(destination)?) };
    ensure!(
        existing.is_dir() || existing.is_file(),
        "{destination:?} is neither a file nor a directory; for a stream, use `flashpan sandbox exec ID cat PATH`"
    );
    let mut target = Path::new(destination).canonicalize()?;
    target.extend(name_of(source).filter(|_| existing.is_dir()));
    Ok(target)
}

/// The way from `dir` to `target`, if both are below `root`.
fn relative(root: &Path, dir: &str, target: &str) -> String {
    let Ok(inside) = Path::new(target).strip_prefix(root) else { return target.into() };
    let dir = Path::new(dir);
    let shared = dir.iter().zip(inside).take_while(|(ours, its)| ours == its).count();
    let way: PathBuf =
        dir.iter().skip(shared).map(|_| "..".as_ref()).chain(inside.iter().skip(shared)).collect();
    way.to_str().filter(|way| !way.is_empty()).unwrap_or(".").into()
}

impl Download<'_> {
    /// `root` is what links in the sandbox call `source`.
    async fn tree(&mut self, source: &str, root: &Path) -> Result<()> {
        let (source, mut count) = (source.trim_end_matches('/'), 0);
        // Each is empty or ends with a slash.
        let mut unread = vec![String::new()];
        while let Some(dir) = unread.pop() {
            let from = format!("{source}/{dir}");
            for entry in self.sandbox.list_dir(&from).await.with_context(|| format!("listing {from:?}"))? {
                let (name, path) = (entry.name.as_str(), format!("{dir}{}", entry.name));
                count += 1;
                ensure!(
                    count <= MAX_SHARED_ENTRIES && path.len() <= MAX_PATH,
                    "there are over {MAX_SHARED_ENTRIES} entries, or a path of over {MAX_PATH} bytes; copy an archive"
                );
                ensure!(
                    !matches!(name, "" | "." | "..") && !name.contains(['/', '\0']),
                    "the sandbox listed {name:?}, which is no file's name; do not trust what it holds"
                );
                let copied = match &entry.symlink_target {
                    _ if name.starts_with(flashpan_host::landing::STAGING) => {
                        left_out(&path, "Flashpan keeps that name for itself");
                        Ok(())
                    }
                    Some(target) => self.link(&path, &relative(root, &dir, target)),
                    None if entry.is_dir() => {
                        unread.push(format!("{path}/"));
                        self.landing.make_dir(&path, None).map_err(Into::into)
                    }
                    None if entry.is_file() => self.file(&format!("{from}{name}"), &path, &entry).await,
                    None => {
                        left_out(&path, "it is no file, directory or link");
                        Ok(())
                    }
                };
                copied.with_context(|| format!("copying {path:?}"))?;
            }
        }
        Ok(())
    }

    fn link(&mut self, path: &str, target: &str) -> Result<()> {
        if link_stays_inside(path, target) {
            let staged = self.landing.stage_link(target)?;
            self.landing.put(path, &staged, None)?;
        } else {
            left_out(path, "it is a link that may lead out of the copy");
        }
        Ok(())
    }

    async fn file(&mut self, source: &str, path: &str, entry: &Entry) -> Result<()> {
        let mut content = self.sandbox.read(source).await?;
        let (staged, mut file) = self.landing.stage_file(entry.mode & 0o755 | 0o600)?;
        while let Some(chunk) = content.chunk().await? {
            let left = self.bytes_left.checked_sub(chunk.len() as u64);
            self.bytes_left = left.context("the copy met its size limit; --max-mib raises it")?;
            file.write_all(&chunk)?;
        }
        Ok(self.landing.put(path, &staged, None)?)
    }
}

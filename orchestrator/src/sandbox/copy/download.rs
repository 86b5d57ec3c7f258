//! Copying out of a sandbox.
//!
//! Only the user's arguments choose the destination. The guest's names are checked, and nothing is written
//! outside that destination, whatever links it holds.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashpan_client::{RemoteEntry, RemoteSandbox};
use flashpan_host::output_dir::{OutputDir, link_stays_inside};
use flashpan_protocol::{MAX_PATH, MAX_SHARED_ENTRIES};
use rustix::fs::{Mode, OFlags};

use super::names::{name_inside_directory, report_skipped};

/// A `CopyOut` is a copy in progress.
struct CopyOut<'a> {
    sandbox: &'a RemoteSandbox,
    destination: OutputDir,
    bytes_left: u64,
}

/// Copies the sandbox's `source` to `destination` here, and fails once the files exceed `max_bytes`.
pub async fn download(
    sandbox: &RemoteSandbox,
    source: &str,
    destination: &str,
    max_bytes: u64,
) -> Result<()> {
    let entry = sandbox.stat(source).await?.with_context(|| format!("the sandbox has no {source:?}"))?;
    ensure!(entry.is_dir() || entry.is_file(), "{source:?} is neither a file nor a directory");
    let target = resolve_target(source, destination)?;
    let unwritable = || format!("cannot write to {target:?}");
    let copy_into = |dir: OwnedFd| {
        OutputDir::new(dir).map(|destination| CopyOut { sandbox, destination, bytes_left: max_bytes })
    };
    if entry.is_dir() {
        let mut copy = create_and_open_dir(&target).and_then(copy_into).with_context(unwritable)?;
        let resolved_source = Path::new(entry.symlink_target.as_ref().unwrap_or(&entry.path));
        copy.copy_tree(source, resolved_source).await
    } else {
        let name = target.file_name().and_then(|name| name.to_str()).with_context(unwritable)?;
        let dir = File::open(target.parent().unwrap_or(&target)).map(OwnedFd::from);
        let mut copy = dir.and_then(copy_into).with_context(unwritable)?;
        copy.copy_file(source, name, &entry).await.with_context(|| format!("copying {source:?}"))
    }
}

/// Opens the directory at `path`, making it if need be. It follows no link, which an earlier copy may have left.
fn create_and_open_dir(path: &Path) -> io::Result<OwnedFd> {
    let created = fs::create_dir(path);
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).map_err(|error| created.err().unwrap_or(error.into()))
}

/// Returns the absolute path of the copy, with the user's own links resolved.
fn resolve_target(source: &str, destination: &str) -> Result<PathBuf> {
    if destination.ends_with('/') {
        fs::create_dir_all(destination).with_context(|| format!("cannot make {destination:?}"))?;
    }
    let Ok(existing) = fs::metadata(destination) else { return Ok(std::path::absolute(destination)?) };
    ensure!(
        existing.is_dir() || existing.is_file(),
        "{destination:?} is neither a file nor a directory; for a stream, use `flashpan sandbox exec ID cat PATH`"
    );
    let mut target = Path::new(destination).canonicalize()?;
    if existing.is_dir()
        && let Some(name) = name_inside_directory(source)
    {
        target.push(name);
    }
    Ok(target)
}

/// Returns the relative path from `dir`, which is relative to `root`, to the absolute `target`. A target outside
/// `root` is returned as it is.
fn relative_link_target(root: &Path, dir: &str, target: &str) -> String {
    let Ok(inside) = Path::new(target).strip_prefix(root) else { return target.into() };
    let dir = Path::new(dir);
    let common_parts = dir.iter().zip(inside).take_while(|(left, right)| left == right).count();
    let up = dir.iter().skip(common_parts).map(|_| "..".as_ref());
    let relative: PathBuf = up.chain(inside.iter().skip(common_parts)).collect();
    relative.to_str().filter(|relative| !relative.is_empty()).unwrap_or(".").into()
}

impl CopyOut<'_> {
    /// Copies a directory's contents. `resolved_source` is the path by which links in the sandbox know `source`.
    async fn copy_tree(&mut self, source: &str, resolved_source: &Path) -> Result<()> {
        let source = source.trim_end_matches('/');
        let mut count = 0;
        // Each of these relative paths is empty or ends with a slash.
        let mut pending_dirs = vec![String::new()];
        while let Some(dir) = pending_dirs.pop() {
            let source_dir = format!("{source}/{dir}");
            for entry in
                self.sandbox.list_dir(&source_dir).await.with_context(|| format!("listing {source_dir:?}"))?
            {
                let name = entry.name.as_str();
                let path = format!("{dir}{name}");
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
                    _ if name.starts_with(flashpan_host::output_dir::STAGING_PREFIX) => {
                        report_skipped(&path, "Flashpan keeps that name for itself");
                        Ok(())
                    }
                    Some(target) => {
                        self.copy_link(&path, &relative_link_target(resolved_source, &dir, target))
                    }
                    None if entry.is_dir() => {
                        pending_dirs.push(format!("{path}/"));
                        self.destination.make_dir(&path, None).map_err(Into::into)
                    }
                    None if entry.is_file() => {
                        self.copy_file(&format!("{source_dir}{name}"), &path, &entry).await
                    }
                    None => {
                        report_skipped(&path, "it is no file, directory or link");
                        Ok(())
                    }
                };
                copied.with_context(|| format!("copying {path:?}"))?;
            }
        }
        Ok(())
    }

    fn copy_link(&mut self, path: &str, target: &str) -> Result<()> {
        if link_stays_inside(path, target) {
            let staged = self.destination.stage_link(target)?;
            self.destination.commit(path, &staged, None)?;
        } else {
            report_skipped(path, "it is a link that may lead out of the copy");
        }
        Ok(())
    }

    async fn copy_file(&mut self, source: &str, path: &str, entry: &RemoteEntry) -> Result<()> {
        let mut content = self.sandbox.read_file(source).await?;
        // A file that is replaced keeps its mode, and becomes executable for its readers if the copy is executable.
        let mode = match self.destination.file_mode(path) {
            Some(old) if entry.mode & 0o100 != 0 && old & 0o100 == 0 => old | (old & 0o444) >> 2,
            Some(old) => old,
            None => entry.mode & 0o755 | 0o600,
        };
        let (staged, mut file) = self.destination.stage_file(mode)?;
        while let Some(chunk) = content.chunk().await? {
            let left = self.bytes_left.checked_sub(chunk.len() as u64);
            self.bytes_left = left.context("the copy met its size limit; --max-mib raises it")?;
            file.write_all(&chunk)?;
        }
        Ok(self.destination.commit(path, &staged, None)?)
    }
}

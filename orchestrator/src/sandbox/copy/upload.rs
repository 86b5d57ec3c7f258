//! Copying into a sandbox.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashpan_client::{RemoteExit, RemoteProcessEvent, RemoteProcessSpec, RemoteSandbox};
use flashpan_host::{last_lines, scaled_timeout};
use flashpan_protocol::{CHUNK_BYTES, MAX_SHARED_ENTRIES};

use super::names::{name_inside_directory, report_skipped};

/// One `chmod` gets this many paths, which is well within the limit on a command line.
const PATHS_PER_CHMOD: usize = 64;

/// A `CopyIn` is a copy in progress.
struct CopyIn<'a> {
    sandbox: &'a RemoteSandbox,
    /// The copies of files that their owner can execute here.
    executable_files: Vec<String>,
    /// The copies of files that only their owner can read here.
    private_files: Vec<String>,
}

/// A `PendingDir` is a directory whose contents are still to be copied.
struct PendingDir {
    source: PathBuf,
    target: String,
}

/// Copies `source` here to `destination` in the sandbox.
pub async fn upload(sandbox: &RemoteSandbox, source: &str, destination: &str) -> Result<()> {
    let kind = fs::metadata(source).with_context(|| format!("cannot read {source:?}"))?;
    ensure!(
        kind.is_dir() || kind.is_file(),
        "{source:?} is neither a file nor a directory; for a stream, use `flashpan sandbox exec ID tee PATH`"
    );
    let is_into_dir =
        destination.ends_with('/') || sandbox.stat(destination).await?.is_some_and(|entry| entry.is_dir());
    let target = match name_inside_directory(source) {
        Some(name) if is_into_dir => format!("{}/{name}", destination.trim_end_matches('/')),
        _ => destination.into(),
    };
    let mut copy = CopyIn { sandbox, executable_files: Vec::new(), private_files: Vec::new() };
    if kind.is_dir() {
        copy.copy_tree(Path::new(source), &target).await?;
    } else {
        copy.copy_file(Path::new(source), &target).await.with_context(|| format!("copying {source:?}"))?;
    }
    copy.set_modes().await.context("the files were copied, but not their modes")
}

impl CopyIn<'_> {
    async fn set_modes(&self) -> Result<()> {
        for (change, files) in [("+x", &self.executable_files), ("go=", &self.private_files)] {
            for paths in files.chunks(PATHS_PER_CHMOD) {
                run_on_paths(self.sandbox, &["chmod", change], paths).await?;
            }
        }
        Ok(())
    }

    async fn copy_tree(&mut self, source: &Path, target: &str) -> Result<()> {
        let mut pending_dirs = vec![PendingDir { source: source.into(), target: target.into() }];
        let mut count = 0;
        while let Some(PendingDir { source: dir, target }) = pending_dirs.pop() {
            self.sandbox.make_dir(&target).await.with_context(|| format!("making {target:?}"))?;
            for entry in fs::read_dir(&dir).with_context(|| format!("cannot read {dir:?}"))? {
                let entry = entry?;
                let path = entry.path();
                let kind = entry.file_type()?;
                count += 1;
                ensure!(
                    count <= MAX_SHARED_ENTRIES,
                    "there are over {MAX_SHARED_ENTRIES} entries; copy an archive"
                );
                let name = entry.file_name().into_string().ok();
                let name =
                    name.with_context(|| format!("the name of {path:?} is not UTF-8; copy an archive"))?;
                let target = format!("{}/{name}", target.trim_end_matches('/'));
                if kind.is_dir() {
                    pending_dirs.push(PendingDir { source: path, target });
                } else if kind.is_symlink() {
                    self.copy_link(&path, &target)
                        .await
                        .with_context(|| format!("copying the link {path:?}"))?;
                } else if kind.is_file() {
                    self.copy_file(&path, &target).await.with_context(|| format!("copying {path:?}"))?;
                } else {
                    report_skipped(&path, "it is no file, directory or link");
                }
            }
        }
        Ok(())
    }

    async fn copy_file(&mut self, source: &Path, target: &str) -> Result<()> {
        let file = File::open(source)?;
        let mode = file.metadata()?.permissions().mode();
        self.sandbox.write_file_from(target, futures_util::stream::iter(read_chunks(file))).await?;
        if mode & 0o100 != 0 {
            self.executable_files.push(self.absolute_path(target).await?);
        }
        if mode & 0o077 == 0 {
            self.private_files.push(self.absolute_path(target).await?);
        }
        Ok(())
    }

    /// Copies a link as a link, because following it could send the guest a file from outside the source.
    async fn copy_link(&self, source: &Path, target: &str) -> Result<()> {
        let text = fs::read_link(source)?.into_os_string().into_string().ok().context("it is not UTF-8")?;
        let (dir, name) = target.rsplit_once('/').unwrap_or((".", target));
        let dir = self.absolute_path(&format!("{dir}/")).await?;
        run_on_paths(self.sandbox, &["ln", "-sfn"], &[text, format!("{dir}/{name}")]).await
    }

    /// Resolves a path for use in a command, which knows no `~` and may not start in the user's home.
    async fn absolute_path(&self, path: &str) -> Result<String> {
        Ok(self.sandbox.stat(path).await?.context("it was removed during the copy")?.path)
    }
}

fn read_chunks(file: File) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    std::iter::from_fn(move || {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        match (&file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk) {
            Ok(0) => None,
            Ok(_) => Some(Ok(chunk)),
            Err(error) => Some(Err(error)),
        }
    })
}

/// Runs `command` on `paths` in the sandbox, because the API for files can set no mode and make no link.
async fn run_on_paths(sandbox: &RemoteSandbox, command: &[&str], paths: &[String]) -> Result<()> {
    let mut argv: Vec<String> = command.iter().map(|&word| word.into()).collect();
    argv.push("--".into());
    argv.extend_from_slice(paths);
    let spec = RemoteProcessSpec { argv, timeout: Some(scaled_timeout(60)), ..Default::default() };
    let mut process = sandbox.spawn(spec).await?;
    let mut output = Vec::new();
    loop {
        match process.next().await? {
            RemoteProcessEvent::Output(_, bytes) => {
                output.extend(bytes.into_iter().take(CHUNK_BYTES - output.len()))
            }
            RemoteProcessEvent::Exited(RemoteExit::Code(0)) => return Ok(()),
            RemoteProcessEvent::Exited(_) => {
                bail!("{} failed in the sandbox: {}", command[0], last_lines(&output, 3))
            }
        }
    }
}

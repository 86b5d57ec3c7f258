//! Copying into a sandbox.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use axum::body::Body;
use flashpan_host::{last_lines, scaled_timeout};
use flashpan_protocol::{CHUNK, MAX_SHARED_ENTRIES};

use super::copy::{left_out, name_of};
use crate::client::Sandbox;
use crate::client::process::{Ending, Event, Launch};

/// Paths for one `chmod`, well within the limit on a command line.
const BATCH: usize = 64;

struct Upload<'a> {
    sandbox: &'a Sandbox,
    executables: Vec<String>,
    /// Only their owner could read them here.
    private: Vec<String>,
}

pub async fn upload(sandbox: &Sandbox, source: &str, destination: &str) -> Result<()> {
    let kind = fs::metadata(source).with_context(|| format!("cannot read {source:?}"))?;
    ensure!(
        kind.is_dir() || kind.is_file(),
        "{source:?} is neither a file nor a directory; for a stream, use `flashpan sandbox exec ID tee PATH`"
    );
    let is_dir = destination.ends_with('/') || sandbox.stat(destination).await?.is_some_and(|it| it.is_dir());
    let target = match name_of(source).filter(|_| is_dir) {
        Some(name) => format!("{}/{name}", destination.trim_end_matches('/')),
        None => destination.into(),
    };
    let mut upload = Upload { sandbox, executables: Vec::new(), private: Vec::new() };
    if kind.is_dir() {
        upload.tree(Path::new(source), &target).await?;
    } else {
        upload.file(Path::new(source), &target).await.with_context(|| format!("copying {source:?}"))?;
    }
    for (change, all) in [("+x", upload.executables), ("go=", upload.private)] {
        for paths in all.chunks(BATCH) {
            run(sandbox, &["chmod", change], paths)
                .await
                .context("the files were copied, but not their modes")?;
        }
    }
    Ok(())
}

impl Upload<'_> {
    async fn tree(&mut self, source: &Path, target: &str) -> Result<()> {
        let (mut unread, mut count) = (vec![(source.to_owned(), target.to_owned())], 0);
        while let Some((dir, target)) = unread.pop() {
            self.sandbox.make_dir(&target).await.with_context(|| format!("making {target:?}"))?;
            for entry in fs::read_dir(&dir).with_context(|| format!("cannot read {dir:?}"))? {
                let entry = entry?;
                let (path, kind) = (entry.path(), entry.file_type()?);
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
                    unread.push((path, target));
                } else if kind.is_symlink() {
                    self.link(&path, &target).await.with_context(|| format!("copying the link {path:?}"))?;
                } else if kind.is_file() {
                    self.file(&path, &target).await.with_context(|| format!("copying {path:?}"))?;
                } else {
                    left_out(&path, "it is no file, directory or link");
                }
            }
        }
        Ok(())
    }

    async fn file(&mut self, source: &Path, target: &str) -> Result<()> {
        let mut file = File::open(source)?;
        let mode = file.metadata()?.permissions().mode();
        let chunks = std::iter::from_fn(move || {
            let mut chunk = Vec::with_capacity(CHUNK);
            let read: io::Result<_> = file.by_ref().take(CHUNK as u64).read_to_end(&mut chunk);
            read.map(|length| (length > 0).then_some(chunk)).transpose()
        });
        self.sandbox.write(target, Body::from_stream(futures_util::stream::iter(chunks))).await?;
        if mode & 0o100 != 0 {
            self.executables.push(self.absolute(target).await?);
        }
        if mode & 0o077 == 0 {
            self.private.push(self.absolute(target).await?);
        }
        Ok(())
    }

    /// As a link: following it could send the guest a file from outside the source.
    async fn link(&self, source: &Path, target: &str) -> Result<()> {
        let text = fs::read_link(source)?.into_os_string().into_string().ok().context("it is not UTF-8")?;
        let (dir, name) = target.rsplit_once('/').unwrap_or((".", target));
        let dir = self.absolute(&format!("{dir}/")).await?;
        run(self.sandbox, &["ln", "-sfn"], &[text, format!("{dir}/{name}")]).await
    }

    /// A command knows no `~`, and may not start in the user's home.
    async fn absolute(&self, path: &str) -> Result<String> {
        Ok(self.sandbox.stat(path).await?.context("it was removed during the copy")?.path)
    }
}

/// The file calls can set no mode and make no link.
async fn run(sandbox: &Sandbox, command: &[&str], paths: &[String]) -> Result<()> {
    let argv =
        command.iter().chain(&["--"]).map(|word| (*word).into()).chain(paths.iter().cloned()).collect();
    let mut process =
        sandbox.start(Launch { argv, timeout: Some(scaled_timeout(60)), ..Launch::default() }).await?;
    let mut said = Vec::new();
    loop {
        match process.next().await? {
            Event::Output(_, bytes) => said.extend(bytes.into_iter().take(CHUNK - said.len())),
            Event::Ended(Ending::Code(0)) => return Ok(()),
            Event::Ended(_) => bail!("{} failed in the sandbox: {}", command[0], last_lines(&said, 3)),
        }
    }
}

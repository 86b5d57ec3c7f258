//! The instructions that make a layer.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flashpan_layer::Ignore;
use flashpan_protocol::{Ending, User};

use super::Builder;
use super::dockerfile::{Copy, Run};
use super::parcel::{Parcel, Placement};
use super::stage::Stage;
use super::words::Lexer;
use crate::host::last_lines;
use crate::image::Image;
use crate::sandbox::Status;

const ROOT: User = User::both(0);

impl Builder<'_> {
    /// Returns whether the cache had the layer.
    fn recall(&self, stage: &mut Stage, key: &str) -> Result<bool> {
        let known = self.images.store.step(key).filter(|_| self.build.use_cache);
        known.map(|layer| stage.push(layer)).transpose().map(|pushed| pushed.is_some())
    }

    pub(super) async fn run(&mut self, stage: &mut Stage, run: &Run) -> Result<()> {
        let settings = &stage.contents.config.config;
        let argv = match run {
            Run::Exec(words) => words.clone(),
            Run::Shell(line) => {
                [settings.shell.clone().unwrap_or(vec!["/bin/sh".into(), "-c".into()]), vec![line.clone()]]
                    .concat()
            }
        };
        let key = stage.key(&("RUN", &argv, stage.variables(), &settings.user, &settings.working_dir));
        if self.recall(stage, &key)? {
            eprintln!("flashpan:   cached");
            return Ok(());
        }
        let needs_root = !stage.contents.config.config.user.is_empty()
            && argv.iter().any(|word| word.split_whitespace().any(|word| word == "sudo"));
        let image = Image::unfinished(&stage.tree().await?, stage.guest().await?);
        let built = self.build.sandboxes.run(self.build.tiers, image, argv, self.output).await?;
        for denial in &built.denials {
            let why = match denial.reason.as_str() {
                "not_allowed" => "pass it to --allow-host",
                "private_address" => "its address is not public; pass that address to --allow-host too",
                _ => &denial.message,
            };
            let line = format!("denied {} {}: {why}", denial.kind, denial.target);
            eprintln!("flashpan:   {}", last_lines(line.as_bytes(), 1));
        }
        match (built.status, built.ending) {
            (Status::Ok, _) => {}
            (Status::Timeout, _) => bail!("it ran out of time; --timeout raises the limit"),
            (Status::MemoryLimit, _) => bail!("it ran out of memory; --memory-mib raises the limit"),
            (Status::DiskLimit, _) => {
                bail!("it wrote more than one step may, 16 GiB or a million files; split it")
            }
            (Status::ProcessLimit, _) => bail!("it started too many processes"),
            (Status::OutputLimit, _) => bail!("it printed more than 64 MiB; make it quieter"),
            (_, Ending::Code(code)) if needs_root => bail!(
                "it failed with exit code {code}; sudo does not work in a build, so put `USER root` before it"
            ),
            (_, Ending::Code(code)) => bail!("it failed with exit code {code}"),
            (_, Ending::Signal(signal)) => bail!("it was ended by signal {signal}"),
        }
        let room = self.allowance.total();
        let layer = self.images.store.put_written(async |tar| built.export(tar, room).await).await?;
        stage.admit(&key, layer, &mut self.allowance).await
    }

    pub(super) async fn enter(&mut self, stage: &mut Stage, path: &str) -> Result<()> {
        stage.contents.config.config.working_dir =
            Path::new("/").join(stage.locate(path)).display().to_string();
        self.make_dir(stage, ".").await
    }

    pub(super) async fn make_dir(&mut self, stage: &mut Stage, path: &str) -> Result<()> {
        let (dir, user) = (stage.locate(path), stage.contents.config.config.user.clone());
        let key = stage.key(&("WORKDIR", &dir, &user));
        if dir.as_os_str().is_empty() || self.recall(stage, &key)? {
            return Ok(());
        }
        let owner = stage.account(&user).await?.user;
        let layer = stage.layer_with(&dir, owner, None).await?;
        stage.admit(&key, layer, &mut self.allowance).await
    }

    pub(super) async fn copy(&mut self, stage: &mut Stage, copy: &Copy, lexer: Lexer<'_>) -> Result<()> {
        let expand = |word: &Option<String>| word.as_deref().map(|word| lexer.expand(word)).transpose();
        let (from, chown, written) =
            (expand(&copy.from)?, expand(&copy.chown)?, lexer.expand(&copy.destination)?);
        let octal = |text: String| {
            u32::from_str_radix(&text, 8)
                .ok()
                .filter(|mode| *mode <= 0o7777)
                .context("--chmod takes an octal mode, such as 755")
        };
        let mode = expand(&copy.chmod)?.map(octal).transpose()?;
        let patterns = copy.sources.iter().map(|word| lexer.expand(word)).collect::<Result<_>>()?;
        let parcel = self.gather(from.as_deref(), patterns).await?;

        let (destination, names_dir) =
            (stage.locate(&written), matches!(written.rsplit('/').next(), Some("" | "." | "..")));
        let key = stage.key(&(
            "COPY",
            &parcel.fingerprint,
            parcel.is_one_file,
            &destination,
            names_dir,
            &chown,
            mode,
        ));
        if self.recall(stage, &key)? {
            eprintln!("flashpan:   cached");
            return Ok(());
        }
        let mut owner = from.is_none().then_some(ROOT);
        if let Some(text) = &chown {
            // Here a number alone stands for the group too.
            let text = if text.parse::<u32>().is_ok() { &format!("{text}:{text}") } else { text };
            owner = Some(stage.account(text).await?.user);
        }
        let paths =
            parcel.dirs.iter().map(|dir| destination.join(dir)).chain([destination.clone()]).collect();
        let present = stage.dirs_among(paths).await?;
        let is_dir = names_dir || present.contains(&destination);
        ensure!(
            is_dir || parcel.names > 0 || !copy.sources.iter().any(|word| word.contains(['*', '?'])),
            "nothing matches its sources"
        );
        let renames = parcel.is_one_file && !is_dir;
        let dir = destination.parent().filter(|_| renames).unwrap_or(&destination).to_owned();
        let placement = Placement { destination, renames, present, owner, mode };
        let layer = stage.layer_with(&dir, owner.unwrap_or(ROOT), Some((parcel, placement))).await?;
        stage.admit(&key, layer, &mut self.allowance).await
    }

    async fn gather(&mut self, from: Option<&str>, patterns: Vec<String>) -> Result<Parcel> {
        let (store, build) = (&self.images.store, self.build);
        let Some(name) = from else {
            let ignore = Ignore::parse(&build.ignore).context("in .dockerignore")?;
            return Parcel::from_context(store, &build.context, patterns, ignore, self.allowance.total())
                .await;
        };
        let tree = match self.earlier(name) {
            Some(stage) => stage.tree().await?,
            None => self.open(name).await?.tree().await?,
        };
        Parcel::from_tree(store, &tree, patterns).await
    }
}
